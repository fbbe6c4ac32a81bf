"""The reference and the layer match what transformers computed for each family's experts."""

import functools

import pytest
import torch

import moesaic as ms
from moesaic import _reference
from support.cases import golden
from support.pairings import Case

OUTPUTS = {
    "swiglu_bf16": ["out", "out_masked", "out_clamped", "out_geglu_tanh"],
    "relu2_bf16": ["out", "out_masked"],
    "gptoss_mxfp4": ["out", "out_masked"],
    "swiglu_nvfp4": ["out", "out_masked", "out_w4a4"],
    "relu2_nvfp4": ["out", "out_masked", "out_w4a4"],
    "swiglu_fp8_block": ["out", "out_masked"],
}
for_every_output = pytest.mark.parametrize(
    ("name", "output"), [(name, output) for name, outputs in OUTPUTS.items() for output in outputs]
)


def gpt_oss_arguments(file):
    """Gate's rows and up's alternate, in the bias too."""
    arguments = {"activation": "swiglu_oai"}
    for name, prefix, rows in (
        ("gate", "gate_up_proj", slice(0, None, 2)),
        ("up", "gate_up_proj", slice(1, None, 2)),
        ("down", "down_proj", slice(None)),
    ):
        blocks, scales, bias = (
            file[f"{prefix}_{member}"][:, rows] for member in ("blocks", "scales", "bias")
        )
        arguments |= {name: ms.QuantizedTensor("mxfp4", blocks.flatten(-2), scales), f"{name}_bias": bias}
    return arguments


def arguments_in(file, name):
    activation, format = name.split("_", 1)
    if activation == "gptoss":
        return gpt_oss_arguments(file)

    def matrices(prefix):
        if format == "bf16":
            return file[prefix]
        scales = ("weight_scale", "weight_scale_2") if format == "nvfp4" else ("weight_scale_inv",)
        return ms.QuantizedTensor(format, *(file[f"{prefix}.{member}"] for member in ("weight", *scales)))

    projections = ("up", "down") if activation == "relu2" else ("gate", "up", "down")
    return {"activation": activation} | {name: matrices(f"{name}_proj") for name in projections}


@functools.cache
def golden_case(name, output):
    file = golden(f"moe_{name}")
    inputs = (
        file["x"],
        file["topk_ids_masked" if output == "out_masked" else "topk_ids"],
        file["topk_weights"],
    )
    case = Case(ms.MoE, arguments_in(file, name), inputs, torch.bfloat16)
    if output == "out_clamped":
        case = case.but(activation=ms.Activation("swiglu", limit=file["limit"].item()))
    if output == "out_geglu_tanh":
        case = case.but(activation="geglu_tanh")
    if output == "out_w4a4":
        case = case.but(
            input_format="nvfp4", input_scales=(file["up_proj.input_scale"], file["down_proj.input_scale"])
        )
    return case, file[output]


@pytest.mark.parametrize("name", OUTPUTS)
def test_no_output_is_left_out(name):
    assert {key for key in golden(f"moe_{name}") if key.startswith("out")} == set(OUTPUTS[name])


@for_every_output
def test_the_reference(name, output):
    case, expected = golden_case(name, output)
    # Its weights and its output were rounded to FP32.
    assert _reference.relative_l2(case.expected, expected) < 3e-7


@for_every_output
def test_the_layer(any_backend, name, output):
    case, expected = golden_case(name, output)
    case.check(case.run(any_backend), expected)
