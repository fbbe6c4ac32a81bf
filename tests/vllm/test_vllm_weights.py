"""What becomes of the weights: they are released, moved, reloaded, quantised, or refused."""

import random

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import moesaic as ms
from engine_answers import TOLERANCE, assert_agree, errors
from vllm_engines import (
    assert_generates_like,
    call_experts,
    device,
    expert_layers,
    generate,
    model_of,
    running,
)

ROUNDING_INPUTS = {"input_format": "checkpoint"}


def held_bytes(layer):
    """Of all that a layer's parameters keep alive."""
    return sum(parameter.untyped_storage().nbytes() for parameter in layer.parameters())


def test_only_the_packed_weights_stay(checkpoint):
    model = checkpoint("qwen3_moe", "modelopt:nvfp4")
    with running(model) as llm:
        layers = [layer for layer in model_of(llm).modules() if hasattr(layer, "moesaic_packed")]
        assert len(layers) == 6
        assert all(held_bytes(layer) == layer.moesaic_packed.nbytes for layer in layers)
        stored = sum(q.data.nbytes + q.scales.nbytes for q in model.matrices.values())
        assert stored <= sum(map(held_bytes, layers)) <= 1.02 * stored


@pytest.mark.parametrize(
    ("family", "convention", "settings"),
    [
        ("qwen3_moe", "modelopt:nvfp4", ROUNDING_INPUTS),
        ("qwen3_moe", "compressed:fp8_channel", None),
        ("deepseek_v3", "fp8:fp8_block", {"keep_router": "1"}),  # A block's shared experts are not laid so.
        ("gpt_oss", "gpt_oss", None),  # Its experts are padded.
        ("qwen3_moe", "bf16", None),
    ],
)
def test_each_layer_frees_a_block_that_fits_the_next(checkpoint, monkeypatch, family, convention, settings):
    """In sleep mode, memory that is freed in any other size stays taken until the model is loaded."""
    from moesaic.integrations.core.parameters import SourceParameters

    packing, blocks, sizes = SourceParameters.packing, [], {}

    def watched_packing(self, layer, name):
        assert all(block.expired() for block in blocks)
        block = max((weight.untyped_storage() for weight in layer.parameters()), key=len)
        blocks.append(StorageWeakRef(block))
        sizes[layer] = len(block)
        return packing(self, layer, name)

    monkeypatch.setattr(SourceParameters, "packing", watched_packing)
    with running(checkpoint(family, convention), settings=settings):
        assert len(sizes) > 1
        assert list(sizes.values()) == [layer.moesaic_packed.nbytes for layer in sizes]


def test_experts_keep_fp32_biases(checkpoint, tmp_path):
    name, model = "model.layers.0.mlp.experts", checkpoint("gpt_oss", "gpt_oss")
    gate_up_bias, down_bias = torch.randn(4, 320), torch.randn(4, 256)
    biases = {f"{name}.gate_up_proj_bias": gate_up_bias, f"{name}.down_proj_bias": down_bias}
    x, (weights, ids) = torch.randn(9, 256).bfloat16(), torch.randn(9, 4).softmax(-1).topk(2)
    with running(model.copy(tmp_path, lambda tensors, _: tensors.update(biases))) as llm:
        y = call_experts(expert_layers(model_of(llm))[0], x, weights, ids.int())

    def with_biases_in(dtype):
        gate_up, down = (model.decoded[f"{name}.{part}_proj"].mT for part in ("gate_up", "down"))
        moe = ms.MoE(
            gate=ms.quantize(gate_up[:, ::2], "mxfp4"),
            up=ms.quantize(gate_up[:, 1::2], "mxfp4"),
            down=ms.quantize(down, "mxfp4"),
            gate_bias=gate_up_bias[:, ::2].to(dtype),
            up_bias=gate_up_bias[:, 1::2].to(dtype),
            down_bias=down_bias.to(dtype),
            activation="swiglu_oai",
            device=device(),
        )
        return moe(*(tensor.to(device()) for tensor in (x, ids, weights))).cpu()

    assert torch.equal(y, with_biases_in(torch.float32))
    assert not torch.equal(y, with_biases_in(torch.bfloat16))


def test_16_bit_linear_weights_are_not_copied(checkpoint):
    with running(checkpoint("qwen3_moe", "bf16")) as llm:
        layer = model_of(llm).model.layers[0].self_attn.qkv_proj
        assert layer.quant_method._linear.weight is layer.weight


@pytest.mark.parametrize(
    ("family", "convention", "settings"),
    [
        ("qwen3_5_moe_text", "modelopt:nvfp4", ROUNDING_INPUTS),
        ("gpt_oss", "gpt_oss", None),
        ("deepseek_v3", "fp8:fp8_block", None),
        ("qwen3_moe", "bf16", None),
    ],
)
def test_permuted_experts_give_the_permuted_answer(checkpoint, family, convention, settings):
    """Scales and biases must move with their experts."""
    x = torch.randn(16, 256).bfloat16()
    with running(checkpoint(family, convention), settings=settings) as llm:
        for layer in expert_layers(model_of(llm)):
            num_experts = layer.local_num_experts
            weights, ids = torch.randn(16, num_experts).softmax(-1).topk(2)
            before = call_experts(layer, x, weights, ids)

            old_ids = torch.tensor([*random.Random(0).sample(range(1, num_experts), num_experts - 1), 0])
            for rows in layer.get_expert_weights():
                rows.copy_(rows[old_ids])

            assert torch.equal(call_experts(layer, x, weights, old_ids.argsort()[ids]), before)
            assert errors(call_experts(layer, x, weights, ids), before).median() > 0.5


def test_experts_permuted_with_their_router_leave_the_logits_alone(checkpoint):
    old_ids = torch.tensor([2, 0, 3, 1])
    with running(checkpoint("qwen3_5_moe_text", "modelopt:nvfp4")) as llm:
        _, before = generate(llm)
        for layer in expert_layers(model_of(llm)):
            for rows in layer.get_expert_weights():
                rows.copy_(rows[old_ids])
        assert errors(generate(llm)[1], before).median() > 10 * TOLERANCE

        for layer in model_of(llm).model.layers:
            layer.mlp.gate.weight.data.copy_(layer.mlp.gate.weight[old_ids])
        assert_agree(generate(llm)[1], before)


def test_padding_rows_are_zero(checkpoint):
    """vLLM marks them with the id -1, and they may hold anything."""
    x, ids = torch.randn(3, 256).bfloat16(), torch.tensor([[0, 3], [-1, -1], [1, -1]], dtype=torch.int32)
    with running(checkpoint("qwen3_moe", "modelopt:nvfp4"), settings=ROUNDING_INPUTS) as llm:
        layer = expert_layers(model_of(llm))[0]
        clean = call_experts(layer, x, torch.ones(3, 2), ids)
        x[1] = torch.nan
        assert torch.equal(call_experts(layer, x, torch.ones(3, 2), ids), clean)
    assert [bool(row.any()) for row in clean] == [True, False, True]


@pytest.mark.parametrize(
    ("family", "convention", "settings"),
    [
        ("qwen3_moe", "modelopt:nvfp4", ROUNDING_INPUTS),
        ("gpt_oss", "gpt_oss", {"dense_format": "nvfp4"}),
        ("qwen3_moe", "fp8:fp8_block", None),
        ("qwen3_moe", "modelopt:fp8_tensor", ROUNDING_INPUTS),
        ("qwen3_moe", "bf16", None),
        ("deepseek_v3", "modelopt:nvfp4", ROUNDING_INPUTS),  # It has shared experts.
        ("qwen3_moe", "gptq:int4", None),
        ("qwen3_moe", "bf16", {"layers": "linear"}),  # Nothing is released, so vLLM may reload directly.
    ],
)
def test_a_reload_is_in_place_and_like_a_fresh_start(checkpoint, family, convention, settings):
    first, second = checkpoint(family, convention), checkpoint(family, convention, seed=1)
    with running(second, settings=settings) as llm:
        _, fresh = generate(llm)

    def addresses():
        return {
            name: tensor.data_ptr() for name, tensor in model_of(llm).named_parameters() if tensor.numel()
        }

    with running(first, settings=settings) as llm:
        old_addresses = addresses()
        assert errors(generate(llm)[1], fresh).median() > 0.5
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(second.folder)})
        assert torch.equal(generate(llm)[1], fresh)
        assert addresses() == old_addresses


@pytest.mark.parametrize("part", ["self_attn.k_proj", "mlp.experts.1.up_proj"])
def test_writing_to_released_weights_is_refused(checkpoint, part):
    key = f"model.layers.0.{part}.weight"
    model = checkpoint("qwen3_moe", "modelopt:nvfp4")
    with (
        running(model) as llm,
        pytest.raises(RuntimeError, match="Change weights with vLLM's reload_weights"),
    ):
        model_of(llm).load_weights([(key, model.matrices[key.removesuffix(".weight")].data)])


@pytest.mark.parametrize("convention", ["modelopt:nvfp4", "compressed:mxfp8"])
def test_dummy_weights_run_until_real_ones_come(checkpoint, convention):
    """As a trainer starts its engine."""
    from safetensors.torch import load_file

    model = checkpoint("qwen3_moe", convention)
    with running(model, load_format="dummy") as llm:
        assert generate(llm)[1].isfinite().all()
        tensors = load_file(model.folder / "model.safetensors")
        llm.collective_rpc("reload_weights", kwargs={"weights_iterator": tensors.items()})
        assert_generates_like(llm, model)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8", "fp8_block", "fp8_channel", "fp8_tensor"])
def test_dense_format_quantises_the_layers_left_in_bf16(checkpoint, summaries, format):
    """gpt-oss's attention is such, and has biases."""
    model = checkpoint("gpt_oss", "gpt_oss", num_key_value_heads=4)
    with running(model, settings={"dense_format": format}) as llm:
        tokens, log_probabilities = generate(llm)
    assert f"2 qkv_proj, 2 o_proj: {format} weights, quantised on loading" in summaries[0]

    rounded = {
        key: ms.quantize(value, format).dequantize()
        for key, value in model.decoded.items()
        if key.endswith("_proj.weight")
    }
    logits = torch.func.functional_call(model.reference, rounded, torch.tensor([tokens[:-1]])).logits
    assert_agree(log_probabilities, logits[0].detach())
    assert errors(log_probabilities, model.log_probabilities(tokens)).median() > TOLERANCE


DOWN = "model.layers.1.mlp.experts.3.down_proj"
UP = "model.layers.1.mlp.experts.2.up_proj"


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        (f"{DOWN}.input_scale", 0.0, "layers.1.mlp.experts: w2_input_scale of local expert 3 is 0.0"),
        (f"{UP}.input_scale", torch.inf, "w13_input_scale of local expert 2 is inf"),
        (f"{UP}.input_scale", None, "w13_input_scale of local expert 2 is missing or NaN"),
        ("model.layers.0.self_attn.k_proj.input_scale", None, "qkv_proj: input_scale of part 1 is missing"),
        (f"{UP}.weight_scale_2", None, "layers.1.mlp.experts: up has global scale nan for expert 2"),
    ],
)
def test_a_bad_or_missing_scale_is_named(checkpoint, tmp_path, key, value, message):
    def spoil(tensors, _):
        del tensors[key]
        if value is not None:
            tensors[key] = torch.tensor(value)

    spoilt = checkpoint("qwen3_moe", "modelopt:nvfp4").copy(tmp_path, spoil)
    with pytest.raises(ValueError, match=message), running(spoilt, settings=ROUNDING_INPUTS):
        pass


def test_16_bit_inputs_need_no_input_scales(checkpoint, tmp_path):
    def drop_them(tensors, _):
        for key in [key for key in tensors if key.endswith("input_scale")]:
            del tensors[key]

    model = checkpoint("qwen3_moe", "modelopt:nvfp4").copy(tmp_path, drop_them)
    with running(model, settings={"input_format": "none"}) as llm:
        assert_generates_like(llm, model)
