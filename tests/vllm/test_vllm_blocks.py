"""The router, the routed experts and the shared ones run as one block of ours."""

from unittest import mock

import pytest
import torch

from engine_answers import PROMPT
from vllm_engines import assert_generates_like, device, generate, model_of, running


def blocks_of(llm):
    return [vars(each)["block"] for each in model_of(llm).modules() if "block" in vars(each)]


@pytest.mark.parametrize(
    ("family", "convention", "parts"),
    [
        ("qwen3_moe", "fp8:fp8_block", "2 experts: fp8_block weights"),
        ("gpt_oss", "gpt_oss", "2 router: bf16 weights"),  # The model calls this one itself.
        ("mixtral", "bf16", "2 gate, 2 experts: bf16 weights"),
        ("qwen3_5_moe_text", "modelopt:nvfp4", "2 gate_up_proj, 2 down_proj, 2 experts: nvfp4 weights"),
        ("qwen3_5_moe_text", "modelopt_experts:nvfp4", "2 gate_up_proj, 2 down_proj: bf16 weights"),
        (
            "deepseek_v3",
            "compressed:fp8_tensor",
            "1 gate_up_proj, 1 down_proj, 1 experts: fp8_tensor weights",
        ),
    ],
)
def test_a_block_gives_the_logits_of_its_parts(checkpoint, summaries, family, convention, parts):
    model = checkpoint(family, convention)
    with running(model, settings={"layers": "experts"} if "_experts" in convention else {}) as llm:
        assert blocks_of(llm)
        assert_generates_like(llm, model)
    with running(model, settings={"keep_router": "1"}) as llm:
        assert not blocks_of(llm)
        assert_generates_like(llm, model)
    assert f"{parts}, 16-bit inputs, in our expert block" in summaries[0]
    assert "MOESAIC_VLLM_KEEP_ROUTER is 1" in summaries[1]


def test_a_block_routes_as_vllm_does(checkpoint, tmp_path):
    """The other checkpoints' routers have no bias, so groups and the selection bias would not show."""

    def at_random(tensors, _):
        for name in [name for name in tensors if ".mlp.gate." in name]:
            tensors[name] = (torch.randn(tensors[name].shape) * (0.3 if "bias" in name else 0.06)).bfloat16()

    x, outputs = torch.randn(40, 256, device=device()).bfloat16(), []
    model = checkpoint("deepseek_v3", "bf16").copy(tmp_path, at_random)
    for keeps_router in "01":
        with running(model, settings={"keep_router": keeps_router}) as llm:
            mlp = model_of(llm).model.layers[1].mlp
            mlp.register_forward_pre_hook(lambda _, inputs: (x[: len(inputs[0])].clone(),))
            mlp.register_forward_hook(lambda _, __, y: outputs.append(y.float().cpu()))
            generate(llm, PROMPT * 2, 1)
    ours, theirs = outputs
    errors = (ours - theirs).norm(dim=1) / theirs.norm(dim=1)
    assert (errors < 0.01).sum() >= 38  # vLLM's logits are in 16 bits, which can tip a near tie.


def test_padding_takes_no_expert_and_choices_can_be_recorded(checkpoint):
    with running(checkpoint("qwen3_moe", "bf16")) as llm:
        runner, chosen = model_of(llm).model.layers[0].mlp.experts, []
        runner.router.set_capture_fn(chosen.append)
        x, is_padding = torch.randn(4, 256, device=device()).bfloat16(), torch.arange(4, device=device()) > 2
        with mock.patch("moesaic.integrations.vllm._block.get_moe_padding_mask", return_value=is_padding):
            y = runner._forward_impl(x, x, None)
        assert y.any(1).tolist() == [True, True, True, False]
        assert torch.equal(chosen[0][:3], blocks_of(llm)[0].router(x)[0][:3])


def test_shared_experts_that_we_lack_leave_the_router_to_vllm(checkpoint, summaries, monkeypatch):
    monkeypatch.setattr("moesaic.integrations.vllm._shared._MLP_CLASSES", ())
    model = checkpoint("deepseek_v3", "bf16")
    with running(model) as llm:
        assert_generates_like(llm, model)
    assert "vLLM: 1 gate: the shared experts are the model's own kind, DeepseekV2MLP" in summaries[0]


def test_a_block_takes_shared_experts_whose_layers_had_gone_to_vllm(checkpoint, summaries, monkeypatch):
    """As FP8 ones have on a GPU. For a CPU, vLLM has no kernel to seek."""
    from vllm.model_executor.layers.quantization.fp8 import Fp8LinearMethod
    from vllm.model_executor.layers.quantization.online.requantization import (
        skip_checkpoint_backend_selection,
    )

    for name in ("__init__", "create_weights"):
        monkeypatch.setattr(
            Fp8LinearMethod, name, skip_checkpoint_backend_selection()(getattr(Fp8LinearMethod, name))
        )
    objection = "moesaic.integrations.vllm._linear.objection"
    monkeypatch.setattr(objection, lambda _, layer, __: "it is shared" if "shared" in layer.prefix else None)
    model = checkpoint("deepseek_v3", "fp8:fp8_block")
    with running(model, "1") as llm:
        assert_generates_like(llm, model)
    assert "1 gate_up_proj, 1 down_proj, 1 experts: fp8_block weights, 16-bit inputs, in our" in summaries[0]


def test_half_of_a_shared_expert_cannot_be_reloaded(checkpoint):
    model = checkpoint("deepseek_v3", "bf16")
    name = "model.layers.1.mlp.shared_experts.down_proj.weight"
    with running(model) as llm:
        with pytest.raises(ValueError, match="only one of the two layers of the shared experts"):
            llm.collective_rpc(
                "reload_weights", kwargs={"weights_iterator": [(name, model.decoded[name].bfloat16())]}
            )
        assert_generates_like(llm, model)


def test_our_layers_are_batch_invariant_on_request(checkpoint, monkeypatch):
    monkeypatch.setattr("moesaic.integrations.vllm._engine.VllmEngine.is_batch_invariant", True)
    with running(checkpoint("qwen3_5_moe_text", "modelopt:nvfp4")) as llm:
        linear = model_of(llm).model.layers[1].self_attn.o_proj
        x = torch.randn(300, 256, device=device()).bfloat16()
        for layer in (blocks_of(llm)[0], lambda x: linear(x)[0]):
            assert all(torch.equal(layer(x[:size]), layer(x)[:size]) for size in (1, 9, 40))
        assert blocks_of(llm)[0].shared.batch_invariant
        assert linear.quant_method.packed.module.batch_invariant
