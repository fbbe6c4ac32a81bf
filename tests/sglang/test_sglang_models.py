"""A real engine generates through the plugin, and gives transformers' logits."""

import pytest
import torch

from engine_answers import PROMPT, TOLERANCE, assert_agree, errors
from engine_models import INTEGER_CONVENTIONS
from sglang_engines import assert_generates_like, generate, generate_batch, running

CONVENTIONS = [
    *INTEGER_CONVENTIONS,
    *("modelopt:nvfp4", "modelopt:fp8_tensor", "fp8:fp8_block", "fp8:fp8_tensor"),
    *(f"compressed:{name}" for name in ("nvfp4", "mxfp4", "mxfp8", "fp8_block", "fp8_channel", "fp8_tensor")),
]


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_each_convention(checkpoint, convention):
    model = checkpoint("qwen3_moe", convention)
    with running(model) as engine:
        assert_generates_like(engine, model)
        assert f"2 qkv_proj, 2 o_proj, 2 experts: {convention.partition(':')[2]} weights" in engine.log()


@pytest.mark.parametrize(
    ("family", "convention"),
    [
        ("qwen3_moe", "bf16"),
        ("gpt_oss", "gpt_oss"),
        ("gpt_oss", "bf16"),
        ("glm4_moe", "modelopt_experts:nvfp4"),
    ],
)
def test_each_family(checkpoint, family, convention):
    model = checkpoint(family, convention)
    with running(model) as engine:
        assert_generates_like(engine, model)
        assert "moesaic: " in engine.log()


@pytest.mark.parametrize(
    ("family", "convention", "options"),
    [
        ("qwen3_moe", "modelopt:nvfp4", {}),
        ("qwen3_moe", "awq:int4", {}),
        ("qwen3_moe", "fp8:fp8_block", {"ep_size": 2}),
        ("gpt_oss", "gpt_oss", {}),  # The ranks get three blocks and two.
    ],
)
def test_two_ranks(checkpoint, family, convention, options):
    model = checkpoint(family, convention)
    with running(model, tp_size=2, **options) as engine:
        assert_generates_like(engine, model)
        assert engine.log().count("moesaic serves") == 1


@pytest.mark.parametrize("convention", ["fp8:fp8_block", "modelopt:nvfp4", "compressed:int4"])
def test_shared_experts_that_sglang_fuses_with_the_routed_ones(checkpoint, convention):
    model = checkpoint("glm4_moe", convention, first_k_dense_replace=0)
    with running(model, fuses_shared_experts=True) as engine:
        assert_generates_like(engine, model)
        assert "moesaic serves 6 of 6" in engine.log()  # The shared experts have no layers of their own.


def test_shared_experts_of_another_format_are_not_taken_with_the_routed_ones(checkpoint):
    """`test_each_family` runs this checkpoint without the fusion."""
    model = checkpoint("glm4_moe", "modelopt_experts:nvfp4")
    remedy = "shared experts of another format. Set --disable-shared-experts-fusion"
    with pytest.raises(RuntimeError, match=remedy), running(model, fuses_shared_experts=True):
        pass


def test_an_answer_does_not_depend_on_the_batch(checkpoint):
    model = checkpoint("qwen3_moe", "modelopt:nvfp4")
    with running(model, enable_deterministic_inference=True) as engine:
        tokens, alone = generate(engine)
        _, together = generate_batch(engine, [PROMPT[::-1] * 2, PROMPT])[1]
        assert "layers, batch-invariantly." in engine.log()
    assert torch.equal(alone, together)
    assert_agree(alone, model.log_probabilities(tokens))


def test_inputs_are_rounded_by_the_checkpoints_scales(checkpoint):
    """Rounding to FP8 moves the logits a little. A wrong scale would move them far."""
    model = checkpoint("qwen3_moe", "modelopt:fp8_tensor")
    with running(model, settings={"input_format": "checkpoint"}) as engine:
        tokens, log_probabilities = generate(engine)
        assert "2 experts: fp8_tensor weights, fp8_tensor inputs" in engine.log()
    assert TOLERANCE < errors(log_probabilities, model.log_probabilities(tokens)).median() < 0.1


def test_a_dense_format_quantises_on_loading(checkpoint):
    model = checkpoint("qwen3_moe", "bf16")
    with running(model, settings={"dense_format": "mxfp8"}) as engine:
        tokens, log_probabilities = generate(engine)
        assert "2 qkv_proj, 2 o_proj: mxfp8 weights, quantised on loading" in engine.log()
    assert errors(log_probabilities, model.log_probabilities(tokens)).median() < 0.05


def test_an_order_of_inputs_that_the_config_hides_is_refused(checkpoint, tmp_path):
    def reorder(tensors, _):
        name = "model.layers.0.self_attn.o_proj.g_idx"
        tensors[name] = tensors[name].flip(0)

    model = checkpoint("qwen3_moe", "gptq:int4").copy(tmp_path, reorder)
    with pytest.raises(RuntimeError, match="g_idx reorders"), running(model):
        pass
