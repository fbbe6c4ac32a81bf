"""A real engine generates through the plugin, and gives transformers' logits and its own kernels'."""

from unittest import mock

import pytest
import torch

import moesaic as ms
from engine_answers import TOLERANCE, assert_agree, errors
from engine_models import INTEGER_CONVENTIONS
from moesaic._weights.experts import stack_experts
from vllm_engines import (
    assert_generates_like,
    call_experts,
    device,
    expert_layers,
    generate,
    model_of,
    running,
)

MODELS = [
    ("qwen3_5_moe_text", "modelopt:nvfp4"),
    ("gpt_oss", "gpt_oss"),
    ("gpt_oss", "bf16"),
    ("deepseek_v3", "fp8:fp8_block"),
    ("deepseek_v3", "modelopt:nvfp4"),
    ("deepseek_v3", "bf16"),
    ("qwen3_moe", "modelopt_experts:nvfp4"),
    ("deepseek_v3", "compressed:int4"),
    *(("qwen3_moe", convention) for convention in INTEGER_CONVENTIONS),
]

# With each one's own input format.
CONVENTIONS = {
    "modelopt:nvfp4": "nvfp4",
    "modelopt:mxfp8": "mxfp8",
    "modelopt:fp8_tensor": "fp8_tensor",
    "compressed:nvfp4": "nvfp4",
    "compressed:mxfp4": "mxfp4",
    "compressed:mxfp8": "mxfp8",
    "compressed:fp8_block": "fp8_block",
    "compressed:fp8_channel": "fp8_channel",
    "compressed:fp8_tensor": "fp8_tensor",
    "fp8:fp8_block": "fp8_block",
    "fp8:fp8_tensor": "fp8_channel",
}


@pytest.mark.parametrize(("family", "convention"), MODELS)
def test_a_model_gives_the_logits_of_transformers(checkpoint, summaries, family, convention):
    model = checkpoint(family, convention)
    with running(model) as llm:
        assert_generates_like(llm, model)
    (summary,) = summaries
    assert any("moesaic:" in line and "experts" in line for line in summary.splitlines())


@pytest.mark.parametrize("format", ["fp8_channel", "fp8_block"])
def test_formats_that_modelopt_has_for_linear_layers_alone(checkpoint, summaries, format):
    model = checkpoint("qwen3", f"modelopt:{format}")
    with running(model) as llm:
        assert_generates_like(llm, model)
    assert f"2 down_proj: {format} weights" in summaries[0]


@pytest.mark.parametrize(("family", "format"), [("qwen3_moe", "mxfp4"), ("qwen3", "fp8_channel")])
def test_a_checkpoint_that_does_not_round_its_inputs(checkpoint, summaries, tmp_path, family, format):
    def drop_input_format(_, config):
        config["quantization_config"]["config_groups"]["group_0"]["input_activations"] = None

    model = checkpoint(family, f"compressed:{format}").copy(tmp_path, drop_input_format)
    with running(model, settings={"input_format": "checkpoint"}) as llm:
        assert_generates_like(llm, model)
    assert f"{format} weights, 16-bit inputs" in summaries[0]


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "stock_limit"), [("qwen3_moe", 0.083), ("deepseek_v3", 0.1)])
def test_our_fp8_experts_between_vllms_linear_layers_are_as_close_as_its_own(
    checkpoint, summaries, family, stock_limit
):
    """Both round their inputs, as the checkpoint asks. DeepSeek's attention does so twice as often."""
    model = checkpoint(family, "fp8:fp8_block")
    medians = []
    for switch in ("1", "0"):
        with running(model, switch, {"input_format": "auto", "even_if_slower": "0"}) as llm:
            tokens, log_probabilities = generate(llm)
        medians.append(errors(log_probabilities, model.log_probabilities(tokens)).median().item())
    ours, stock = medians
    print(f"In the median, logits differ by {ours:.4f} with the plugin, and by {stock:.4f} without.")
    assert "moesaic serves 4 of" in summaries[0]
    assert stock < stock_limit
    assert ours <= 1.2 * stock


@pytest.mark.parametrize("input_format", ["fp8_channel", "fp8_block"])
def test_four_bit_weights_take_fp8_inputs_on_request(checkpoint, summaries, input_format):
    """Rounding to FP8 moves the logits a little."""
    model = checkpoint("qwen3_moe", "compressed:mxfp4")
    with running(model, settings={"input_format": input_format}) as llm:
        tokens, log_probabilities = generate(llm)
    assert f"2 experts: mxfp4 weights, {input_format} inputs" in summaries[0]
    assert TOLERANCE < errors(log_probabilities, model.log_probabilities(tokens)).median() < 0.1


def test_experts_in_mxfp4_beside_fp8(checkpoint, summaries, tmp_path):
    model = checkpoint("qwen3_moe", "fp8_experts:mxfp4")
    with running(model) as llm:
        assert_generates_like(llm, model)

    model = model.copy(tmp_path, lambda _, config: config["quantization_config"].update(scale_fmt="UE8M0"))
    with running(model, settings={"input_format": "checkpoint"}):
        assert "2 experts: mxfp4 weights, fp8_block_ue8m0 inputs" in summaries[1]


@pytest.mark.parametrize("convention", ["modelopt:nvfp4", "compressed:nvfp4", "compressed:fp8_tensor"])
def test_experts_without_a_gate(checkpoint, monkeypatch, convention):
    from vllm.model_executor.layers.fused_moe import config

    if device() == "cpu":  # vLLM 0.35 refuses them there, since its own kernels lack them.
        platform = mock.Mock(wraps=config.current_platform, is_xpu=lambda: True)
        monkeypatch.setattr(config, "current_platform", platform)
    model = checkpoint("nemotron_h", convention)
    with running(model) as llm:
        assert_generates_like(llm, model)


def test_a_model_runs_in_float16(checkpoint):
    model = checkpoint("qwen3_moe", "modelopt:nvfp4")
    attention = {"backend": "TRITON_ATTN"} if device() == "cuda" else {}  # Every build has it for float16.
    with running(model, dtype="float16", attention_config=attention) as llm:
        assert_generates_like(llm, model)


def drafted(model, switch):
    """The model's answer under speculative decoding, and the logits of each of its drafts."""
    with running(model, switch, speculative_config={"method": "mtp", "num_speculative_tokens": 2}) as llm:
        (draft,) = llm.collective_rpc(lambda worker: worker.model_runner.speculator.model)
        logits = []
        draft.logits_processor.register_forward_hook(
            lambda _, __, out: logits.append(out.to("cpu", copy=True))
        )
        return *generate(llm), torch.cat(logits)


def test_multi_token_prediction_gives_the_drafts_of_vllm(checkpoint, summaries, tmp_path):
    model = checkpoint("qwen3_5_moe_text", "modelopt:nvfp4")
    tokens, log_probabilities, drafts = drafted(model, "strict")
    stock_tokens, stock_log_probabilities, stock_drafts = drafted(model.in_bf16(tmp_path), "0")

    assert tokens == stock_tokens
    assert_agree(log_probabilities, model.log_probabilities(tokens))
    assert_agree(log_probabilities, stock_log_probabilities)
    assert len(drafts) >= 4
    assert_agree(drafts, stock_drafts)
    _, draft_summary = summaries
    assert "1 experts: nvfp4 weights" in draft_summary


@pytest.mark.usefixtures("cpu_only")  # On a GPU, test_vllm_processes.py compiles.
@pytest.mark.parametrize("convention", ["modelopt:nvfp4", "bf16"])
def test_a_compiled_model_gives_the_same_logits(checkpoint, convention):
    model = checkpoint("qwen3_moe", convention)
    with running(model, enforce_eager=False) as llm:
        assert_generates_like(llm, model)
        with torch.profiler.profile() as profile:
            generate(llm)
    assert {"moesaic::block", "moesaic::linear"} <= {event.name for event in profile.events()}


def assert_close(actual, expected):
    """Input scales that are stored as reciprocals lose a bit. Other rounding of the inputs costs 0.03."""
    assert (actual.float().cpu() - expected.float().cpu()).norm() <= 2e-3 * expected.float().norm().item()


@pytest.mark.parametrize(("convention", "input_format"), CONVENTIONS.items())
def test_layers_hold_the_checkpoints_matrices_and_scales(checkpoint, convention, input_format):
    """Gate and up have global scales far apart, and so have q and k. Each down has its own input scale."""
    model = checkpoint("qwen3_moe", convention, num_hidden_layers=1)
    has_scales = input_format in ("nvfp4", "fp8_tensor")
    x = torch.randn(9, 256, device=device()).bfloat16()
    weights, ids = torch.randn(9, 4, device=device()).softmax(-1).topk(2)
    with running(model, settings={"input_format": "checkpoint"}) as llm:
        qkv = model_of(llm).model.layers[0].self_attn.qkv_proj(x)[0]
        y = call_experts(expert_layers(model_of(llm))[0], x, weights, ids.int())

    names = [f"model.layers.0.self_attn.{part}_proj" for part in "qkv"]
    scale = model.input_scales[names[0]] if has_scales else None
    options = {"input_format": input_format, "device": device()}
    linear = ms.Linear([model.matrices[name] for name in names], input_scale=scale, **options)
    assert_close(qkv, linear(x))

    def of_experts(table, part):
        return [table[f"model.layers.0.mlp.experts.{idx}.{part}_proj"] for idx in range(4)]

    matrices = {part: stack_experts(of_experts(model.matrices, part)) for part in ("gate", "up", "down")}
    scales = [torch.stack(of_experts(model.input_scales, part)) for part in ("up", "down")]
    moe = ms.MoE(**matrices, input_scales=scales if has_scales else None, **options)
    assert_close(y, moe(x, ids, weights))
