"""plan and supports are pure, and agree with the layer."""

import pytest
import torch

import moesaic as ms
from cases import random_weights
from moesaic import _native

BASE = {"format": "nvfp4", "hidden": 256, "intermediate": 128, "num_experts": 8, "top_k": 2, "num_tokens": 4}
DEEPSEEK = BASE | {"hidden": 7168, "intermediate": 2048, "num_experts": 256, "top_k": 8}
SHARED_BYTES = dict.fromkeys(["h100", "h200", "b200"], 232_448) | dict.fromkeys(
    ["rtx-pro-6000", "rtx-5090", "dgx-spark"], 101_376
)


@pytest.mark.parametrize("gpu", SHARED_BYTES)
@pytest.mark.parametrize("num_tokens", [1, 64, 4096, 50_000, 2**31 - 1])
def test_a_named_gpu_gets_a_plan_that_fits_it(gpu, num_tokens):
    arguments = DEEPSEEK | {"num_tokens": num_tokens, "gpu": gpu}
    assert ms.supports(**arguments) == (True, None)
    plan = ms.plan(**arguments)
    assert plan.engine in (("mma", "wgmma") if gpu in ("h100", "h200") else ("mma",))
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


def test_the_engine_asked_for_is_the_one_planned(gpu_backend):
    moe = gpu_backend.build(random_weights())
    allowed = {gpu_backend.engine} if gpu_backend.engine else {"mma", "wgmma"}
    assert {moe.plan(num_tokens, 2).engine for num_tokens in (1, 4096)} <= allowed


def test_the_default_is_this_machines_gpu_or_else_its_cpu():
    assert ms.plan(**BASE) == ms.plan(**BASE, gpu="cpu" if _native.why_no_gpu() else "cuda")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"format": "mxfp4"}, "format is 'mxfp4', which is not supported. Use nvfp4."),
        ({"input_format": "nvfp4"}, "input_format is 'nvfp4'"),
        ({"activation": "relu2"}, "activation is 'relu2'"),
        ({"dtype": torch.float16}, "dtype is torch.float16"),
        ({"hidden": 2888}, "hidden is 2888, but nvfp4 needs a multiple of 16"),
        ({"intermediate": 0}, "intermediate is 0"),
        ({"hidden": 2**70}, f"hidden is {2**70}"),
        ({"num_experts": 1025}, "num_experts is 1025, but must be from 1 to 1024"),
        ({"top_k": 33}, "top_k is 33, but must be from 1 to 32"),
        ({"num_tokens": -1}, "num_tokens is -1"),
        ({"gpu": "a100"}, "gpu is 'a100', which is not a known name. Use h100,"),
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
