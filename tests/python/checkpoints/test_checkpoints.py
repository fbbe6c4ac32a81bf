"""load_moe gives the model's own block, and refuses what it would misread."""

import codecs

import pytest
import torch

import moesaic as ms
from moesaic._reference import relative_l2
from moesaic._weights.experts import decode, encode, token_dtype
from support import tiny_models
from support.tiny_models import (
    HIDDEN,
    NUM_LAYERS,
    edit_json,
    edit_tensors,
    expert_block,
    granite,
    qwen3,
    save,
)

LAYER = 1
INDEX = "model.safetensors.index.json"
UP_KEY = f"model.layers.{LAYER}.mlp.experts.3.up_proj.weight"
ROUTER_KEY = f"model.layers.{LAYER}.mlp.gate.weight"

MODELS = {
    "granite": granite,
    "qwen3": lambda: qwen3(norm_topk_prob=True),
    "qwen3 without renormalising": lambda: qwen3(norm_topk_prob=False),
}


@pytest.fixture
def folder(tmp_path):
    return save(qwen3(), tmp_path / "model")


@pytest.fixture
def sharded_folder(tmp_path):
    return save(qwen3(), tmp_path / "model", sharded=True)


def load(folder, **arguments):
    return ms.load_moe(folder, **{"layer": LAYER, "format": "nvfp4"} | arguments)


def tokens(*leading):
    return torch.randn(*leading, HIDDEN, generator=torch.Generator().manual_seed(1)).bfloat16()


@torch.no_grad()
def transformers_output(model, x, format="nvfp4"):
    """transformers' own block, with its router in 16 bits and its experts in FP32 on the decoded weights."""
    block = expert_block(model, LAYER)
    block.to(x.dtype).experts.float()
    for matrices in (*block.experts.gate_up_proj.chunk(2, dim=1), block.experts.down_proj):
        matrices.copy_(decode(encode(matrices.contiguous(), format)))
    block.experts.register_forward_pre_hook(lambda _, args: (args[0].float(), args[1], args[2].float()))
    return block(x)


@pytest.mark.parametrize("sharded", [False, True], ids=["one file", "sharded"])
@pytest.mark.parametrize("name", MODELS)
def test_block_matches_transformers(name, sharded, device, tmp_path):
    model = MODELS[name]()
    block = load(save(model, tmp_path, sharded=sharded), device=device)
    x = tokens(2, 9)
    y = block(x.to(device))
    assert isinstance(block.experts, ms.MoE)
    assert (y.shape, y.dtype) == (x.shape, torch.bfloat16)
    assert relative_l2(y.cpu(), transformers_output(model, x)) < 6e-3


@pytest.mark.parametrize(
    "format", ["mxfp4", "mxfp8", "fp8_block", "fp8_channel", "fp8_tensor", "bf16", "fp16"]
)
def test_every_format_matches_transformers(format, device, folder):
    block, x = load(folder, format=format, device=device), tokens(1, 9).to(token_dtype(format))
    assert (block.experts.format, block.experts.input_format) == (format, None)
    assert relative_l2(block(x.to(device)), transformers_output(qwen3(), x, format)) < 6e-3


@pytest.mark.parametrize(("format", "input_format"), [("mxfp4", "mxfp8"), ("fp8_block", "fp8_block_ue8m0")])
def test_inputs_are_rounded_as_asked(format, input_format, folder):
    block, x = load(folder, format=format, input_format=input_format), tokens(9)
    assert block.experts.input_format == input_format
    assert 1e-2 < relative_l2(block(x), load(folder, format=format)(x)) < 1e-1  # E4M3 keeps four bits.


@pytest.mark.parametrize(("dtype", "format"), [(torch.bfloat16, "bf16"), (torch.float16, "fp16")])
def test_by_default_the_stored_format_is_kept(dtype, format, tmp_path):
    folder, x = save(granite(), tmp_path, dtype=dtype), tokens(5).to(dtype)
    block = ms.load_moe(folder, layer=LAYER)
    assert block.experts.format == format
    assert torch.equal(block(x), load(folder, format=format)(x))


def test_a_stored_format_that_no_layer_runs_is_not_kept(folder, tmp_path):
    with pytest.raises(ValueError, match=r"are torch\.float32,.*Name a format"):
        load(save(qwen3(), tmp_path / "other", dtype=torch.float32), format=None)
    edit_tensors(folder, lambda tensors: tensors.update({UP_KEY: tensors[UP_KEY].half()}))
    with pytest.raises(ValueError, match=r"are torch\.bfloat16 and torch\.float16"):
        load(folder, format=None)


def test_a_weight_too_large_for_the_format_is_named(folder):
    edit_tensors(folder, lambda tensors: tensors[UP_KEY][0].fill_(2.0**17))
    with pytest.raises(ValueError, match=f"{UP_KEY}.*131072.*too large for torch.float16"):
        load(folder, format="fp16")


def test_quantised_weights_take_fp16_tokens_too(folder):
    block, x = load(folder), tokens(5)
    y = block(x.half())
    assert y.dtype == torch.float16
    assert relative_l2(y, block(x)) < 2**-8  # They differ by the output's rounding.


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_stored_dtype_makes_no_difference_to_the_experts(dtype, folder, tmp_path):
    other = save(qwen3(), tmp_path / "other", dtype=dtype)
    assert torch.equal(load(other).experts.packed, load(folder).experts.packed)


def test_only_expert_state_is_a_parameter(folder):
    assert [name for name, _ in load(folder).named_parameters()] == ["experts.packed"]


def test_an_empty_batch_gives_an_empty_output(folder):
    assert load(folder)(tokens(0)).shape == (0, HIDDEN)


def test_released_qwen3_configs_call_it_num_experts(folder):
    expected = load(folder)(tokens(5))
    edit_json(folder / "config.json", num_local_experts=None, num_experts=tiny_models.NUM_EXPERTS)
    assert torch.equal(load(folder)(tokens(5)), expected)


def test_json_may_have_a_byte_order_mark(sharded_folder):
    expected = load(sharded_folder)(tokens(5))
    for path in (sharded_folder / "config.json", sharded_folder / INDEX):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert torch.equal(load(sharded_folder)(tokens(5)), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"layer": NUM_LAYERS}, f"layer is {NUM_LAYERS}, but this model's layers are 0 to {NUM_LAYERS - 1}"),
        ({"layer": -1}, "layer is -1"),
        ({"format": "int3"}, "int3"),
        ({"format": "bf16", "input_format": "mxfp8"}, "mxfp8"),
        ({"input_format": "nvfp4"}, "input_format is 'nvfp4', which needs calibrated scales"),
        (
            {"format": "fp8_block", "input_format": "fp8_tensor"},
            "'fp8_tensor', which needs calibrated scales",
        ),
    ],
)
def test_bad_arguments_are_refused(folder, arguments, message):
    with pytest.raises(ValueError, match=message):
        load(folder, **arguments)


@pytest.mark.parametrize("layer", ["1", 1.0, True])
def test_layer_must_be_an_int(folder, layer):
    with pytest.raises(TypeError, match="must be an int"):
        load(folder, layer=layer)


@pytest.mark.parametrize("settings", [{"mlp_only_layers": [2]}, {"decoder_sparse_step": 2}])
def test_a_dense_layer_is_refused(settings, tmp_path):
    folder = save(qwen3(**settings), tmp_path)
    assert load(folder, layer=3).experts.num_experts == tiny_models.NUM_EXPERTS
    with pytest.raises(ValueError, match=r"Layer 2 is dense.*such as 1"):
        load(folder, layer=2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "jamba"}, "model_type is 'jamba'.*granitemoe, qwen3_moe"),
        ({"model_type": None}, "model_type is missing"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'.*'silu'"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method is 'hqq' in config.json"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "64"}, "hidden_size is '64'.*positive integer"),
        ({"norm_topk_prob": "false"}, "norm_topk_prob is 'false'.*bool"),
        ({"num_experts_per_tok": 7}, "num_experts_per_tok is 7.*at most the number of experts, 6"),
        ({"mlp_only_layers": list(range(NUM_LAYERS))}, "every layer is dense"),
        ({"moe_intermediate_size": 32}, r"gate_proj.weight .* shape \[96, 64\].*implies \[32, 64\]"),
    ],
)
def test_a_config_that_would_be_misread_is_refused(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        load(folder)


def test_an_unknown_scheme_in_modelopts_own_file_is_named(folder):
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "W4A8_AWQ"}}')
    with pytest.raises(ValueError, match=r"quantization\.quant_algo is 'W4A8_AWQ' in hf_quant_config\.json"):
        load(folder)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop(UP_KEY), UP_KEY),
        (lambda tensors: tensors[UP_KEY][0].fill_(torch.nan), UP_KEY),
        (lambda tensors: tensors[ROUTER_KEY][0].fill_(torch.inf), f"{ROUTER_KEY}.*infinity"),
        (lambda tensors: tensors.update({UP_KEY: tensors[UP_KEY].to(torch.float8_e4m3fn)}), "float8_e4m3fn"),
    ],
    ids=["missing", "NaN", "infinite router", "quantised"],
)
def test_a_bad_tensor_is_named(folder, edit, message):
    edit_tensors(folder, edit)
    with pytest.raises(ValueError, match=message):
        load(folder)


@pytest.mark.parametrize("content", [b"", b'{"model_type": ', b"[]", b"\x80\x81\x82\x83"])
@pytest.mark.parametrize("name", ["config.json", INDEX])
def test_broken_json_is_named(sharded_folder, name, content):
    (sharded_folder / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}.*JSON"):
        load(sharded_folder)


def test_a_truncated_file_is_named(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match=rf"the tensor model\.layers\.{LAYER}\..* from model\.safetensors"):
        load(folder)


@pytest.mark.parametrize(
    "shard", ["../model.safetensors", "/model.safetensors", "a/../../b", "..\\b", "C:b", "", "a\0", 3]
)
def test_an_index_cannot_lead_out_of_the_folder(sharded_folder, shard):
    edit_json(sharded_folder / INDEX, weight_map={ROUTER_KEY: shard})
    with pytest.raises(ValueError, match="must be inside its folder"):
        load(sharded_folder)


def test_a_tensor_that_the_index_lacks_is_named(sharded_folder):
    edit_json(sharded_folder / INDEX, weight_map={})
    with pytest.raises(ValueError, match=f"lists no tensor {ROUTER_KEY}"):
        load(sharded_folder)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_missing_file_is_named(folder, name):
    (folder / name).unlink()
    with pytest.raises(FileNotFoundError, match=f"has no {name}"):
        load(folder)


def test_the_folder_must_be_one(folder):
    with pytest.raises(FileNotFoundError, match="There is no folder"):
        load(folder / "absent")
    with pytest.raises(NotADirectoryError, match="is a file"):
        load(folder / "config.json")


def test_bad_tokens_are_refused_before_the_router(folder):
    block = load(folder)
    with pytest.raises(TypeError, match=r"torch\.float32.*torch\.bfloat16"):
        block(tokens(3).float())
    with pytest.raises(ValueError, match=rf"\[3, 5\].*\[\.\.\., {HIDDEN}\]"):
        block(tokens(3)[:, :5])
