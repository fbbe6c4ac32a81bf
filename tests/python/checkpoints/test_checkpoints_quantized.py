"""Checkpoints that were quantised by their conventions' own tools give those tools' own output."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

import moesaic as ms
from moesaic._reference import relative_l2
from moesaic.checkpoints import experts as experts_module
from support.cases import MAX_ERROR
from support.paths import DATA
from support.tiny_models import edit_json, edit_tensors, skip_if_it_cannot_run, typical_error

FOLDER = DATA / "checkpoints"
EXPERT = "model.layers.0.mlp.experts.{}_proj"
MAX_ROUNDED_ERROR = 2e-2
MAX_LOGITS_ERROR = 2e-2  # A layer rounds to BF16 some thirty times, by up to 2^-8, and the errors are random.

# The experts' format, their inputs', and the format of attention.
FORMATS = {
    "ct_nvfp4": ("nvfp4", "nvfp4", "nvfp4"),
    "ct_mxfp4": ("mxfp4", None, "mxfp4"),
    "ct_mxfp8": ("mxfp8", "mxfp8", "mxfp8"),
    "ct_fp8_tensor": ("fp8_tensor", "fp8_tensor", "fp8_tensor"),
    "ct_fp8_channel": ("fp8_channel", "fp8_channel", "fp8_channel"),
    "ct_fp8_block": ("fp8_block", "fp8_block", "fp8_block"),
    "ct_mixed": ("nvfp4", None, "nvfp4"),
    "ct_gpt_oss": ("nvfp4", "nvfp4", "bf16"),
    "ct_stacked_nvfp4": ("nvfp4", "nvfp4", "nvfp4"),
    "ct_stacked_mxfp8": ("mxfp8", "mxfp8", "mxfp8"),
    "ct_stacked_gpt_oss": ("nvfp4", "nvfp4", "bf16"),
    "ct_w4a16": ("int4", None, "bf16"),
    "ct_w4a16_asym": ("int4", None, "int4"),
    "ct_w4afp8": ("int4", "fp8_channel", "int4"),
    "ct_w8a16": ("int8", None, "int8"),
    "ct_w8a8": ("int8", None, "int8"),
    "auto_round": ("int4", None, "int8"),
    "awq": ("int4", None, "int4"),
    "gptq": ("int4", None, "int4"),
    "gptq_v2": ("int8", None, "int8"),
    "modelopt_nvfp4": ("nvfp4", "nvfp4", "nvfp4"),
    "modelopt_mxfp4": ("mxfp4", "mxfp4", "mxfp4"),
    "modelopt_w4a8_mxfp4": ("mxfp4", None, "mxfp4"),
    "modelopt_gpt_oss_fp8": ("fp8_channel", "fp8_channel", "fp8_channel"),
    "modelopt_w4a16": ("nvfp4", None, "nvfp4"),
    "modelopt_fp8_tensor": ("fp8_tensor", "fp8_tensor", "fp8_tensor"),
    "modelopt_fp8_channel": ("fp8_channel", "fp8_channel", "fp8_channel"),
    "modelopt_fp8_block": ("fp8_block", None, "fp8_block"),
    "modelopt_mxfp8": ("mxfp8", "mxfp8", "mxfp8"),
    "modelopt_mixed": ("nvfp4", "nvfp4", "fp8_tensor"),
    "modelopt_gpt_oss": ("nvfp4", "nvfp4", "bf16"),
    "fp8": ("fp8_block", "fp8_block", "fp8_block"),
    "deepseek_v4": ("mxfp4", "fp8_block_ue8m0", "fp8_block"),
    "gpt_oss": ("mxfp4", None, "bf16"),
}
ROUNDED = [
    name for name in FORMATS if re.match("ct_.*nvfp4|ct_(w4a)?fp8|modelopt_fp8", name) and FORMATS[name][1]
]


def expected(name):
    return load_file(FOLDER / name / "expected.safetensors")


def load(folder, **arguments):
    return ms.load_moe(folder, **{"layer": 0, "input_format": None} | arguments)


@pytest.fixture
def copy_of(tmp_path):
    return lambda name: shutil.copytree(FOLDER / name, tmp_path / name)


@pytest.mark.parametrize("name", FORMATS)
def test_a_block_gives_the_producers_output(name, device):
    block, values = load(FOLDER / name, device=device), expected(name)
    assert block.experts.format == FORMATS[name][0]
    assert relative_l2(block(values["x"].to(device)).cpu(), values["y"]) < MAX_ERROR


@pytest.mark.parametrize("name", ROUNDED)
def test_inputs_are_rounded_as_the_producer_rounds_them(name, device):
    block, values = load(FOLDER / name, input_format=FORMATS[name][1], device=device), expected(name)
    assert relative_l2(values["y"], values["y_rounded"]) > MAX_ROUNDED_ERROR
    assert relative_l2(block(values["x"].to(device)).cpu(), values["y_rounded"]) < MAX_ROUNDED_ERROR


@pytest.mark.parametrize("name", FORMATS)
def test_a_whole_model_gives_the_producers_logits(name, device):
    model, values = ms.from_pretrained(FOLDER / name, input_format=None, device=device), expected(name)
    layer = model.model.layers[0]
    assert (layer.mlp.experts.format, next(layer.self_attn.children()).format) == FORMATS[name][::2]
    skip_if_it_cannot_run(name)
    logits = model(values["input_ids"].to(device)).logits
    assert typical_error(logits, values["logits"]) < MAX_LOGITS_ERROR


@pytest.mark.parametrize("name", FORMATS)
def test_the_ranks_parts_keep_the_stored_codes(name):
    size, values = {"nvfp4": 2, "mxfp4": 1, "mxfp8": 1}.get(FORMATS[name][0], 3), expected(name)
    splits = [{"tp": (tp, size), "ep": (ep, 2)} for tp in range(size) for ep in range(2)]
    y = sum(load(FOLDER / name, **split)(values["x"]).double() for split in splits)
    assert relative_l2(y, values["y"]) < MAX_ERROR


@pytest.mark.parametrize("gpu", ["cpu", "h100", "rtx-pro-6000"])
@pytest.mark.parametrize("name", FORMATS)
def test_auto_rounds_inputs_only_where_there_are_tensor_cores_for_it(name, gpu, moesaic):
    format, own, _ = FORMATS[name]
    has_fp8_inputs = str(own).startswith("fp8")
    is_native_on_sm120 = own == format or format.startswith("fp8")
    has_cores = {"cpu": False, "h100": has_fp8_inputs, "rtx-pro-6000": is_native_on_sm120}[gpu]
    experts = json.loads(moesaic("inspect", FOLDER / name, "--gpu", gpu, "--json", "-").out)["layers"][0]
    assert (experts["format"], experts["input_format"]) == (format, own if has_cores else None)


@pytest.mark.parametrize("name", ["modelopt_nvfp4", "modelopt_fp8_tensor", "ct_stacked_gpt_oss", "gpt_oss"])
def test_a_layer_that_is_packed_in_runs_has_the_same_bytes(name, device, monkeypatch):
    options = {"input_format": FORMATS[name][1], "device": device}
    whole, sizes, stack = load(FOLDER / name, **options).experts, [], experts_module.stack
    monkeypatch.setattr(experts_module, "_LEAST_RUN_WEIGHTS", 1)
    monkeypatch.setattr(
        experts_module, "stack", lambda each, count: sizes.append(count) or stack(each, count)
    )
    in_runs = load(FOLDER / name, **options).experts
    assert (sizes, repr(in_runs)) == ([2] * 6, repr(whole))
    assert torch.equal(in_runs.packed, whole.packed)


def test_a_named_format_converts_quantised_weights():
    block, values = load(FOLDER / "ct_mxfp4", format="bf16"), expected("ct_mxfp4")
    assert block.experts.format == "bf16"
    assert relative_l2(block(values["x"]), values["y"]) < MAX_ERROR


@pytest.mark.parametrize("name", ["modelopt_nvfp4", "modelopt_mixed"])
def test_either_of_modelopts_two_files_is_enough(name, copy_of):
    folder, x = copy_of(name), expected(name)["x"]
    y = load(folder, input_format="nvfp4")(x)
    assert 1e-2 < relative_l2(y, expected(name)["y"]) < 0.3  # E2M1 keeps two bits.
    edit_json(folder / "config.json", quantization_config=None)
    assert torch.equal(load(folder, input_format="nvfp4")(x), y)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ct_fp8_tensor", {"quant_method": "fp8", "activation_scheme": "static"}),
        (
            "modelopt_nvfp4",
            {"quant_method": "fp8", "weight_block_size": [128, 128], "moe_quant_algo": "NVFP4"},
        ),
        ("modelopt_nvfp4", {"quant_method": "modelopt", "quantization": {"quant_algo": "NVFP4"}}),
        (
            "modelopt_nvfp4",
            {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {
                    "model.layers.0.mlp.experts": {"quant_algo": "NVFP4"},
                    "model.layers.1.mlp.experts": {"quant_algo": "W4A16_NVFP4"},
                },
            },
        ),
    ],
    ids=["FP8 by tensor", "NVIDIA's DeepSeek-V4", "nested", "a whole set of experts"],
)
def test_other_configs_describe_the_same_tensors(name, settings, copy_of):
    folder, x, inputs = copy_of(name), expected(name)["x"], {"input_format": FORMATS[name][1]}
    edit_json(folder / "config.json", quantization_config=settings)
    assert torch.equal(load(folder, **inputs)(x), load(FOLDER / name, **inputs)(x))


def test_gate_and_up_keep_their_own_global_scales(copy_of):
    """Up enters linearly, so ten times its scale and a tenth of down's is the same layer."""

    def edit(tensors):
        for idx in range(4):
            tensors[EXPERT.format(f"{idx}.up") + ".weight_scale_2"] *= 10
            tensors[EXPERT.format(f"{idx}.down") + ".weight_scale_2"] /= 10

    folder, values = copy_of("modelopt_nvfp4"), expected("modelopt_nvfp4")
    edit_tensors(folder, edit)
    assert relative_l2(load(folder)(values["x"]), values["y"]) < MAX_ERROR


@pytest.mark.parametrize("value", [0, torch.nan, torch.inf])
@pytest.mark.parametrize(
    ("name", "scale"),
    [("modelopt_nvfp4", "input_scale"), ("ct_nvfp4", "input_global_scale"), ("ct_fp8_tensor", "input_scale")],
)
def test_an_expert_that_calibration_never_reached_is_named(name, scale, value, copy_of):
    folder, values = copy_of(name), expected(name)
    edit_tensors(folder, lambda tensors: tensors[f"{EXPERT.format('2.down')}.{scale}"].fill_(value))
    with pytest.raises(ValueError, match=r"Expert 2 of .*down_proj.*input scale.*input_format=None"):
        load(folder, input_format=FORMATS[name][1])
    assert relative_l2(load(folder)(values["x"]), values["y"]) < MAX_ERROR


def test_without_input_scales_the_inputs_keep_16_bits(copy_of, moesaic):
    folder = copy_of("modelopt_nvfp4")
    edit_tensors(folder, lambda tensors: [tensors.pop(key) for key in list(tensors) if "input_scale" in key])
    assert "nvfp4   16-bit" in moesaic("inspect", folder, "--gpu", "rtx-pro-6000").out.splitlines()[2]
    with pytest.raises(ValueError, match="needs calibrated scales"):
        load(folder, input_format="nvfp4")


@pytest.mark.parametrize("name", ["modelopt_nvfp4", "ct_nvfp4", "ct_mxfp4", "fp8", "deepseek_v4", "gpt_oss"])
def test_each_missing_tensor_of_an_expert_is_named(name, copy_of):
    folder, keys = copy_of(name), load_file(FOLDER / name / "model.safetensors")
    needed = [key for key in keys if re.search(r"\.experts\.(1\.down|1\.w2|down)(?!.*input)", key)]
    assert len(needed) > 1
    for key in needed:
        shutil.copy(FOLDER / name / "model.safetensors", folder)
        edit_tensors(folder, lambda tensors, key=key: tensors.pop(key))
        start = key.removesuffix("_packed").removesuffix("_blocks")
        with pytest.raises(ValueError, match=rf"model\.safetensors .* lists no tensor .*{start}"):
            load(folder)


@pytest.mark.parametrize(
    ("name", "suffix", "change", "message"),
    [
        (
            "modelopt_nvfp4",
            "weight_scale",
            lambda t: t[:, :1].contiguous(),
            "weight_scale in .* does not fit",
        ),
        ("modelopt_nvfp4", "weight_scale_2", lambda t: t * torch.nan, r"experts of model\.layers\.0\.mlp in"),
        ("ct_fp8_block", "weight_scale", lambda t: t.repeat(2, 2), "fits no format"),
        ("ct_fp8_tensor", "weight", lambda t: t.bfloat16(), "has the scales of a quantised tensor"),
        ("ct_mxfp8", "weight", lambda t: t.view(torch.float8_e5m2), "float8_e5m2"),
    ],
)
def test_tensors_that_would_be_misread_are_refused(name, suffix, change, message, copy_of):
    folder, key = copy_of(name), f"{EXPERT.format('1.up')}.{suffix}"
    edit_tensors(folder, lambda tensors: tensors.update({key: change(tensors[key])}))
    with pytest.raises(ValueError, match=message):
        load(folder)


def test_a_quantised_checkpoint_without_its_scheme_is_refused(copy_of):
    edit_json((folder := copy_of("ct_nvfp4")) / "config.json", quantization_config=None)
    with pytest.raises(ValueError, match=r"weight_packed in .* config\.json .* names no scheme"):
        load(folder)


def test_experts_in_two_formats_must_be_converted(copy_of, moesaic):
    def edit(tensors):
        module = EXPERT.format("1.up")
        scale = tensors.pop(f"{module}.weight_scale")
        tensors[f"{module}.weight"] = (tensors[f"{module}.weight"].float() * scale).bfloat16()

    folder, values = copy_of("ct_fp8_tensor"), expected("ct_fp8_tensor")
    edit_tensors(folder, edit)
    outcome = moesaic("inspect", folder)
    assert (outcome.status, "refused" in outcome.out, "Name a format" in outcome.err) == (1, True, True)
    assert relative_l2(load(folder, format="bf16")(values["x"]), values["y"]) < MAX_ERROR


@pytest.mark.parametrize("name", ["modelopt_nvfp4", "ct_fp8_block", "gpt_oss", "awq"])
def test_quantised_weights_are_never_expanded(name, monkeypatch):
    monkeypatch.delattr(ms.QuantizedTensor, "dequantize")
    assert ms.from_pretrained(FOLDER / name).model.layers[0].mlp.experts.format == FORMATS[name][0]
