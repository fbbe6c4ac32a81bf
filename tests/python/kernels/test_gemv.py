"""The kernel for the fewest tokens: experts with one, and linear layers with up to eight."""

import functools

import hypothesis
import pytest
import torch
from hypothesis import strategies

import moesaic as ms
from support.cases import Backend, assert_same_bits, awkward_view
from support.pairings import (
    PAIRINGS,
    Pairing,
    Size,
    for_pairings,
    for_sizes,
    for_tokens,
    linear_case,
    moe_case,
    quantized_tokens,
)
from support.streams import kernels_of, run_at_once

pytestmark = pytest.mark.gpu
GPU = Backend(torch.device("cuda", 0), "mma")
NVFP4, FP8, BF16 = Pairing("nvfp4"), Pairing("fp8_block", "fp8_block"), Pairing("bf16")


def test_it_is_the_kernel_that_runs():
    for case in (moe_case(NVFP4, 1), moe_case(FP8, 1), linear_case(BF16, 8)):
        (name,) = kernels_of(functools.partial(case.build(GPU), *case.inputs_on("cuda")))
        assert "gemv" in name


@for_pairings(PAIRINGS)
@pytest.mark.parametrize("biases", [False, True], ids=["plain", "biases"])
@pytest.mark.parametrize("max_sms", [3, None])
def test_each_pairing(pairing, biases, max_sms):
    for case in (moe_case(pairing, 1, biases=biases, top_k=3), linear_case(pairing, 5, biases=biases)):
        case.check_on(GPU, max_sms=max_sms)


@for_pairings([NVFP4, FP8, BF16])
@for_sizes((2048, 768), (4096, 256), (1024, 2048))
@pytest.mark.parametrize("max_sms", [37, None])
def test_rings_that_go_round(pairing, size, max_sms):
    moe_case(pairing, 1, size, top_k=7).check_on(GPU, max_sms=max_sms)


@hypothesis.given(
    size=strategies.builds(Size, strategies.integers(32, 1500), strategies.integers(32, 300)),
    pairing=strategies.sampled_from([BF16, Pairing("fp16"), Pairing("fp8_channel"), FP8]),
    top_k=strategies.integers(1, 16),
    max_sms=strategies.integers(1, 100),
    is_gated=strategies.booleans(),
)
def test_any_shape(size, pairing, top_k, max_sms, is_gated):
    case = moe_case(pairing, 1, size, top_k=top_k)
    (case if is_gated else case.but(activation="relu2", gate=None)).check_on(GPU, max_sms=max_sms)
    linear_case(pairing, 1 + top_k % 8, size).check_on(GPU, max_sms=max_sms)


@pytest.mark.parametrize("ids", [[-1, -1, -1], [4, -1, 4], [9, 2, -5]], ids=str)
def test_slots_with_no_expert(ids):
    case = moe_case(NVFP4, 1, top_k=3).routed(torch.tensor([ids]))
    y = case.run(GPU)
    case.check(y) if case.expected.any() else assert_same_bits(y, torch.zeros_like(y))


@for_tokens(1, 8)
def test_strided_and_quantised_tokens_give_the_same_bits(num_tokens):
    case = (moe_case if num_tokens == 1 else linear_case)(FP8, num_tokens)
    layer, (x, *routing) = case.build(GPU), case.inputs_on("cuda")
    for tokens in (awkward_view(x), quantized_tokens(x, "fp8_block")):
        assert_same_bits(layer(tokens, *routing), layer(x, *routing))


@for_pairings([NVFP4, FP8, BF16])
def test_two_launches_at_once_each_hold_only_some_sms(pairing):
    cases = [moe_case(pairing, 1, Size(2048, 768), top_k=7, seed=seed) for seed in (0, 1)]
    calls = [
        functools.partial(ms.MoE(**case.arguments, device="cuda", max_sms=100), *case.inputs_on("cuda"))
        for case in cases
    ]
    for call, outputs in zip(calls, run_at_once(*calls, repeats=30), strict=True):
        assert_same_bits(outputs, call().expand_as(outputs))
