"""plan and supports are pure, and agree with the layer."""

import pytest
import torch

import moesaic as ms
from moesaic import _native
from moesaic.checkpoints.inputs import choose_input_format
from support.cases import Backend, random_weights
from support.pairings import (
    FP8_INPUTS,
    INPUT_FORMATS,
    PAIRINGS,
    SIZE,
    Pairing,
    for_pairings,
    for_tokens,
    linear_case,
)

BASE = {"format": "nvfp4", "hidden": 256, "intermediate": 128, "num_experts": 8, "top_k": 2, "num_tokens": 4}
DEEPSEEK = BASE | {"hidden": 7168, "intermediate": 2048, "num_experts": 256, "top_k": 8}
LINEAR = {"format": "nvfp4", "in_features": 7168, "out_features": 512, "num_tokens": 4}
HOPPER = ["h100", "h200", "h20"]
DESKTOP = ["a10", "rtx-3090", "l4", "l40s", "rtx-4090", "rtx-pro-6000", "rtx-5080", "rtx-5090", "dgx-spark"]
SHARED_BYTES = (
    dict.fromkeys([*HOPPER, "b200", "b300"], 232_448) | dict.fromkeys(DESKTOP, 101_376) | {"a100": 166_912}
)


@pytest.mark.parametrize("gpu", SHARED_BYTES)
@pytest.mark.parametrize("num_tokens", [1, 64, 4096, 50_000, 2**31 - 1])
def test_a_named_gpu_gets_a_plan_that_fits_it(gpu, num_tokens):
    arguments = DEEPSEEK | {"num_tokens": num_tokens, "gpu": gpu}
    assert ms.supports(**arguments) == (True, None)
    plan = ms.plan(**arguments)
    assert plan.engine in ("mma", "wgmma" if gpu in HOPPER else "tcgen05" if gpu[0] == "b" else None)
    assert 0 < plan.shared_bytes <= SHARED_BYTES[gpu]
    assert 0 < plan.workspace_bytes <= 1 << 30
    assert min(*plan.tile, plan.stages, plan.num_blocks) > 0


@pytest.mark.parametrize("num_tokens", [0, 1, 5000])
def test_a_layer_follows_the_plan_for_its_device(device, num_tokens):
    moe, plan = (
        ms.MoE(**random_weights(), device=device),
        ms.plan(**(BASE | {"num_tokens": num_tokens}), gpu=device),
    )
    assert moe.plan(num_tokens, 2) == plan
    assert moe.workspace_bytes(num_tokens, 2) == plan.workspace_bytes
    assert (plan.engine == "cpu") == (device.type == "cpu")


@for_pairings(PAIRINGS)
@pytest.mark.parametrize(
    "problem",
    [DEEPSEEK, BASE | {"hidden": 3072, "intermediate": 1024, "top_k": 8}, LINEAR],
    ids=["many_experts", "few_experts", "linear"],
)
def test_every_pairing_fits_every_gpu_and_its_workspace_never_shrinks(problem, pairing):
    problem = problem | pairing._asdict() | {"dtype": pairing.dtype}
    for gpu, shared_bytes in SHARED_BYTES.items():
        counts = (0, 1, 8, 16, 17, 64, 128, 129, 512, 4096, 50_000, 70_000, 2**31 - 1)
        plans = [ms.plan(**(problem | {"num_tokens": count}), gpu=gpu) for count in counts]
        sizes = [plan.workspace_bytes for plan in plans]
        assert max(plan.shared_bytes for plan in plans) <= shared_bytes, gpu
        assert sizes == sorted(sizes), gpu
        assert sizes[-1] <= 1 << 30, gpu


@pytest.mark.parametrize("problem", [BASE, LINEAR], ids=["moe", "linear"])
def test_no_other_pairing_is_supported(problem):
    for format in INPUT_FORMATS:
        for input_format in (None, "nvfp4", "mxfp4", "mxfp8", *FP8_INPUTS):
            pairing = Pairing(format, input_format)
            ok, reason = ms.supports(**(problem | pairing._asdict()), dtype=pairing.dtype, gpu="h100")
            assert ok == (pairing in PAIRINGS)
            assert ok or f"input_format is '{input_format}'" in reason


@for_tokens(0, 1, 5000)
@for_pairings([Pairing("fp8_block", "fp8_block"), Pairing("bf16")])
def test_a_linear_layer_follows_the_plan_for_its_device(device, pairing, num_tokens):
    linear = linear_case(pairing, 1).build(Backend(device, None))
    plan = ms.plan(
        **pairing._asdict(), in_features=SIZE.k, out_features=SIZE.n, num_tokens=num_tokens, gpu=device
    )
    assert (linear.plan(num_tokens), linear.workspace_bytes(num_tokens)) == (plan, plan.workspace_bytes)


def test_a_linear_layer_has_limits_of_its_own():
    assert ms.supports(**(LINEAR | {"out_features": 262_143})) == (True, None)
    assert "in_features is 24, but nvfp4 needs" in ms.supports(**(LINEAR | {"in_features": 24}))[1]
    with pytest.raises(TypeError, match="A linear layer has no hidden"):
        ms.supports(**LINEAR, top_k=2)


def test_the_engine_asked_for_is_the_one_planned(gpu_backend):
    moe = gpu_backend.build(random_weights(), input_format="nvfp4", input_scales=(1.0, 1.0))
    assert {moe.plan(num_tokens, 2).engine for num_tokens in (1, 4096)} == {gpu_backend.engine}


def test_the_default_is_this_machines_gpu_or_else_its_cpu():
    assert ms.plan(**BASE) == ms.plan(**BASE, gpu="cpu" if _native.why_no_gpu() else "cuda")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"format": "int3"}, "format is 'int3', which is not supported. Use nvfp4, mxfp4,"),
        ({"input_format": "fp8_block"}, "no kernel pairs that with nvfp4 weights. Use None or nvfp4."),
        ({"activation": "gelu"}, "activation is 'gelu'"),
        ({"dtype": torch.float32}, "dtype is torch.float32"),
        ({"dtype": torch.float16, "format": "bf16"}, "bf16 weights take tokens of their own type"),
        ({"intermediate": 80, "format": "mxfp4"}, "intermediate is 80, but mxfp4 needs a multiple of 32"),
        ({"hidden": 2888}, "hidden is 2888, but nvfp4 needs a multiple of 16"),
        ({"intermediate": 0}, "intermediate is 0"),
        ({"hidden": 2**70}, f"hidden is {2**70}"),
        ({"num_experts": 1025}, "num_experts is 1025, but must be from 1 to 1024"),
        ({"top_k": 33}, "top_k is 33, but must be from 1 to 32"),
        ({"num_tokens": -1}, "num_tokens is -1"),
        ({"gpu": "t4"}, "gpu is 't4', which is not a known name. Use a100,"),
    ],
)
def test_supports_gives_the_reason_that_plan_raises(change, reason):
    arguments = BASE | {"gpu": "h100"} | change
    with pytest.raises(ValueError, match=next(iter(change))) as refusal:
        ms.plan(**arguments)
    assert reason in str(refusal.value)
    assert ms.supports(**arguments) == (False, str(refusal.value))


def test_supports_says_why_this_machines_gpu_cannot_be_used():
    reason = _native.why_no_gpu()
    assert ms.supports(**BASE, gpu=torch.device("cuda")) == (reason is None, reason)


def test_an_argument_of_the_wrong_type_is_an_error_even_for_supports():
    with pytest.raises(TypeError, match=r"hidden is 256\.0"):
        ms.supports(**(BASE | {"hidden": 256.0}))


@pytest.mark.parametrize("gpu", ["H100", "RTX-5090", "Dgx-Spark", "CPU"])
def test_a_gpu_is_named_in_any_letter_case(gpu):
    problem = {"format": "nvfp4", "in_features": 256, "out_features": 256, "num_tokens": 8}
    assert ms.plan(**problem, gpu=gpu) == ms.plan(**problem, gpu=gpu.lower())


@pytest.mark.parametrize(
    ("gpu", "has_fp8", "has_fp4"),
    [
        ("a100", False, False),
        ("rtx-3090", False, False),
        ("rtx-4090", True, False),
        ("h100", True, False),
        ("rtx-5090", True, True),
    ],
)
def test_a_checkpoints_inputs_are_kept_where_the_card_multiplies_them(gpu, has_fp8, has_fp4):
    kept = [
        choose_input_format("auto", format, format, True, gpu, "a layer") for format in ("fp8_block", "nvfp4")
    ]
    assert kept == ["fp8_block" if has_fp8 else None, "nvfp4" if has_fp4 else None]
