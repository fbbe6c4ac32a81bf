"""What the FP8 tensor cores' fast paths assume of the weights never decides the answer."""

import pytest
import torch

import moesaic as ms
from moesaic._reference import relative_l2
from support.cases import Backend, assert_same_bits, seeded
from support.pairings import (
    FP8_INPUTS,
    Pairing,
    Size,
    for_both_layers,
    for_pairings,
    for_tokens,
    linear_case,
    moe_case,
    quantized_tokens,
    random_matrices,
)
from support.streams import capture

MXFP4_WITH_FP8 = [Pairing("mxfp4", "fp8_block"), Pairing("mxfp4", "fp8_channel")]
FP8 = Pairing("fp8_block", "fp8_block")
GPU = torch.device("cuda", 0)


def with_wide_scales(q):
    """In the first of its matrices, every other block becomes 2^20 times smaller."""
    scales = q.scales.view(torch.uint8).clone()
    scales.view(-1, *scales.shape[-2:])[0, :, 1::2] -= 20
    return ms.QuantizedTensor("mxfp4", q.data, scales)


def irregular(case):
    """The tokens make up for the small scales, so that a block that was lost would show."""
    names = ("gate", "up") if case.layer_type is ms.MoE else ("weight",)
    x = case.inputs[0].unflatten(1, (-1, 32)).clone()
    x[::2, ::2] = 0
    x[::2] *= 2.0**20 if case.layer_type is ms.Linear else 1
    return case.but(x=x.flatten(1), **{name: with_wide_scales(case.arguments[name]) for name in names})


@for_tokens(3, 30, 300)
@for_pairings(MXFP4_WITH_FP8)
@for_both_layers
def test_mxfp4_scales_that_e4m3_cannot_span(backend, make_case, pairing, num_tokens):
    irregular(make_case(pairing, num_tokens)).check_on(backend)


@pytest.mark.gpu
@for_pairings(MXFP4_WITH_FP8)
def test_a_graph_follows_an_expert_that_becomes_irregular_and_moves(pairing):
    first = moe_case(pairing, 200)
    second = irregular(first)
    layer, inputs = first.build(Backend(GPU, None)), second.inputs_on(GPU)
    graph, y = capture(lambda: layer(*inputs))
    layer.load_weights(**second.weights)
    graph.replay()
    second.check(before := y.cpu())
    layer.packed.copy_(layer.packed.roll(2, dims=0))
    inputs[1].copy_((inputs[1] + 2) % len(layer.packed))
    graph.replay()
    assert_same_bits(y.cpu(), before)


@for_tokens(5, 130)
@pytest.mark.parametrize("k", [1024, 8192, 65_536])
@for_pairings(
    [*MXFP4_WITH_FP8, FP8, Pairing("fp8_channel", "fp8_channel"), Pairing("fp8_tensor", "fp8_channel")]
)
def test_long_sums_of_one_sign(backend, pairing, k, num_tokens):
    weight = ms.quantize(torch.randn(32, k, generator=seeded(0)).abs(), pairing.format)
    x = quantized_tokens(torch.randn(num_tokens, k, generator=seeded(1)).abs(), pairing.input_format)
    linear = backend.make(ms.Linear, weight, input_format=pairing.input_format)
    expected = x.dequantize().double() @ weight.dequantize().double().T
    assert relative_l2(linear(x.to(backend.device)).cpu(), expected) < 4e-3


@for_tokens(20, 200)
def test_fp8_parts_that_start_inside_a_block(backend, num_tokens):
    parts = [random_matrices("fp8_block", (rows, 416), seed) for seed, rows in enumerate((48, 272, 200))]
    linear_case(FP8, num_tokens).but(weight=parts).check_on(backend)


@pytest.mark.gpu
@for_tokens(9, 64, 100, 200)
@pytest.mark.parametrize("tile_rows", [32, 64, 128, 256])
@for_pairings([FP8, Pairing("fp8_channel", "fp8_channel"), Pairing("fp8_tensor", "fp8_tensor")])
@for_both_layers
def test_every_tile_of_the_wide_engine(make_case, pairing, tile_rows, num_tokens):
    case = make_case(pairing, num_tokens, Size(416, 328), biases=True)
    layer, inputs = case.build(Backend(GPU, None)), case.inputs_on(GPU)
    batch = {"min_tokens": 1, "max_tokens": num_tokens, "top_k": 2 if make_case is moe_case else 1}
    layer._follow([batch | {"engine": "wgmma_wide", "tile_rows": tile_rows}])
    case.check(layer(*inputs).cpu())


@for_pairings(
    [
        *(Pairing("fp8_block", name) for name in FP8_INPUTS),
        *MXFP4_WITH_FP8[:1],
        Pairing("nvfp4", "nvfp4"),
        Pairing("mxfp4", "mxfp8"),
    ]
)
def test_results_that_fc1_rounds_itself(gpu_backend, pairing):
    """With few blocks, even a small layer has tiles enough for that."""
    moe_case(pairing, 300, Size(416, 288), biases=True).check_on(gpu_backend, max_sms=2)
