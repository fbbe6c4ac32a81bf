"""SM120's engine: which layers get it, and every tile of it. On Hopper these need the emulated build."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import moesaic as ms
from support.cases import assert_same_bits, on_engine, replaced
from support.pairings import (
    FP8_INPUTS,
    NUM_EXPERTS,
    PAIRINGS,
    Pairing,
    Size,
    for_both_layers,
    for_pairings,
    moe_case,
    quantized_tokens,
)

NVFP4, FP8 = Pairing("nvfp4", "nvfp4"), Pairing("fp8_block", "fp8_block")
FOUR_BIT = [NVFP4, Pairing("mxfp4", "mxfp4")]
EIGHT_BIT = [Pairing("mxfp4", "mxfp8"), Pairing("mxfp8", "mxfp8")]
KERNELS = [*FOUR_BIT, *EIGHT_BIT, FP8]

on_block_scaled = on_engine("block_scaled")


@pytest.mark.parametrize("gpu", ["rtx-pro-6000", "rtx-5090", "dgx-spark"])
@for_pairings(PAIRINGS)
def test_sm120_takes_it_wherever_it_has_an_instruction(gpu, pairing):
    is_served = pairing in KERNELS or (
        pairing.format.startswith("fp8") and pairing.input_format in FP8_INPUTS
    )
    problem = {
        **pairing._asdict(),
        "dtype": pairing.dtype,
        "hidden": 2048,
        "intermediate": 768,
        "num_experts": 128,
        "top_k": 8,
    }
    engines = {ms.plan(**problem, num_tokens=count, gpu=gpu).engine for count in (1, 64, 4096)}
    assert engines == {"block_scaled" if is_served else "mma"}


# The tokens and SMs that lead the planner to each tile, and the pairings that have room for it.
TILES = {
    (128, 128, 64): (320, 20, [*FOUR_BIT, *EIGHT_BIT]),
    (128, 128, 128): (960, 40, [*FOUR_BIT, FP8]),
    (256, 128, 64): (320, 10, [*FOUR_BIT, *EIGHT_BIT]),
    (128, 256, 64): (640, 20, [*FOUR_BIT, *EIGHT_BIT]),
}


@on_block_scaled
@pytest.mark.parametrize(
    ("tile", "pairing"), [(tile, pairing) for tile in TILES for pairing in TILES[tile][-1]], ids=str
)
def test_every_tile(backend, tile, pairing):
    """K ends half way through an atom. Every expert gets as many tokens as the tile holds."""
    num_tokens, max_sms, _ = TILES[tile]
    case = moe_case(pairing, num_tokens, Size(416, 512), biases=True)
    case = case.routed(torch.arange(2 * num_tokens).view(-1, 2) % NUM_EXPERTS)
    assert case.build(backend, max_sms=max_sms).plan(num_tokens, 2).tile == tile
    case.check_on(backend, max_sms=max_sms)


@on_block_scaled
@pytest.mark.parametrize("max_sms", [1, None], ids=["many_strips", "few_strips"])
@for_pairings(KERNELS)
def test_every_width_up_to_the_widest(backend, pairing, max_sms):
    """The batch is planned for groups of 256, and only so many of its tokens name an expert."""
    case = moe_case(pairing, 600, biases=True).routed(torch.tensor([[3, -1]]).expand(600, -1))
    moe, (x, ids, weights) = case.build(backend, max_sms=max_sms), case.inputs_on("cuda")
    for count in (*range(8, 265, 8), 1, 33, 65, 129, 255):
        y = moe(x, ids.where(torch.arange(600, device="cuda")[:, None] < count, -1), weights)
        case.check(y[:count], case.expected[:count])


@on_block_scaled
@for_pairings(KERNELS)
@for_both_layers
@given(
    size=st.builds(Size, *[st.integers(2, 20).map(lambda blocks: 32 * blocks)] * 2),
    num_tokens=st.integers(8, 700),
    max_sms=st.sampled_from([1, 5, 48]),
)
def test_any_size(backend, make_case, pairing, size, num_tokens, max_sms):
    options = {"max_sms": max_sms} if make_case is moe_case else {}
    make_case(pairing, num_tokens, size).check_on(backend, **options)


@pytest.mark.parametrize("num_tokens", [3, 40])
@for_both_layers
def test_a_negative_scale_of_quantised_tokens_negates_its_block(backend, make_case, num_tokens):
    """The MMA reads no sign in a scale."""
    case = make_case(NVFP4, num_tokens)
    x = quantized_tokens(case.inputs[0], "nvfp4")
    twice_negated = replaced(
        x, data=x.data ^ 0x88, scales=(x.scales.view(torch.uint8) ^ 0x80).view(x.scales.dtype)
    )
    assert_same_bits(case.but(x=twice_negated).run(backend), case.but(x=x).run(backend))
