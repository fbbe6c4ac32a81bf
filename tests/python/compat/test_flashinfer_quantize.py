"""FlashInfer's quantisers and layouts give its own bytes."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moesaic.compat import flashinfer
from moesaic.compat.flashinfer import SfLayout, _layouts, _quantize
from support.cases import assert_same_bits, golden, seeded
from support.flashinfer_cases import code_values, swizzled
from support.streams import capture


def normal(*shape):
    return torch.randn(shape, generator=seeded(0)).bfloat16()


@pytest.mark.parametrize("case", ["normal", "edge", "clip"])
def test_nvfp4_matches_flashinfer(device, case, monkeypatch):
    monkeypatch.setattr(_quantize, "_PIECE_VALUES", 700)
    file = golden("nvfp4")
    x, gain = (file[f"{case}.{name}"].to(device) for name in ("x", "flashinfer.global_scale"))
    codes, scales = flashinfer.fp4_quantize(x, gain, is_sf_swizzled_layout=False)
    assert (codes.dtype, scales.dtype) == (torch.uint8, torch.uint8)
    assert torch.equal(code_values(codes), file[f"{case}.flashinfer.values"].float())
    assert torch.equal(
        scales.cpu().view(torch.float8_e4m3fn).float(), file[f"{case}.flashinfer.scale"].float()
    )


def test_every_tie_rounds_as_cuda_does(device):
    file = golden("scalars")
    values, expected = file["e2m1.x"], file["e2m1.code"]
    assert_same_bits(_quantize._e2m1_codes(values.abs().to(device)), expected & 7)


@pytest.mark.parametrize("case", ["normal", "edge", "extreme"])
def test_mxfp4_matches_the_rceil_rule(device, case):
    file = golden("mxfp4")
    codes, scales = flashinfer.fp4_quantize(file[f"{case}.x"].to(device), None, 32, True)
    assert torch.equal(code_values(codes), code_values(file[f"{case}.rceil.data"]))
    assert_same_bits(scales, swizzled(file[f"{case}.rceil.scale"]))


@pytest.mark.parametrize("case", range(6))
def test_the_layouts_match_torchao_and_flashinfer(device, case):
    file = golden("swizzle")
    linear, expected, view = (
        file[f"case{case}.{name}"].to(device) for name in ("linear", "swizzled", "mma6d")
    )
    num_experts, num_rows, num_columns = linear.shape
    assert_same_bits(_layouts.swizzle(linear, SfLayout.layout_128x4).flatten(1), expected)

    actual = flashinfer.convert_sf_to_mma_layout(expected, num_rows, 16 * num_columns, num_experts)
    assert_same_bits(actual, view)
    assert actual.data_ptr() == expected.data_ptr()
    assert list(actual.stride()) == file[f"case{case}.mma6d_strides"].tolist()
    for same_indices in (actual, view):
        assert_same_bits(_layouts.from_mma_layout(same_indices, num_rows, num_columns), linear)


@given(num_rows=st.integers(0, 300), num_blocks=st.integers(1, 9), tile_rows=st.sampled_from([128, 8]))
def test_scales_of_any_shape_land_at_their_offsets(device, num_rows, num_blocks, tile_rows):
    x = normal(num_rows, 16 * num_blocks).to(device)
    layout = SfLayout.layout_128x4 if tile_rows == 128 else SfLayout.layout_8x4
    linear_codes, linear = flashinfer.nvfp4_quantize(x, 100.0, SfLayout.layout_linear)
    codes, scales = flashinfer.nvfp4_quantize(x, torch.tensor(100.0), layout)
    assert_same_bits(codes, linear_codes)
    assert_same_bits(scales, swizzled(linear, tile_rows))
    assert scales.is_contiguous()
    assert_same_bits(_layouts.unswizzle(scales, num_rows, num_blocks, layout), linear)


def test_other_ways_to_ask_give_the_same_bytes(device):
    x, gain = normal(6, 64).to(device), torch.tensor([64.0], device=device)
    codes, scales = flashinfer.fp4_quantize(x, gain)
    stacked, transposed = flashinfer.fp4_quantize(x.view(2, 3, 64), gain), flashinfer.fp4_quantize(x.T, gain)
    assert stacked[0].shape == (2, 3, 32)
    for actual in (
        flashinfer.fp4_quantize(x, 1 / gain, is_global_scale_inversed=True),
        flashinfer.fp4_quantize(x * 64),
        flashinfer.nvfp4_quantize(x, gain.bfloat16(), 0, enable_pdl=True, backend="cute-dsl"),
        (stacked[0].flatten(0, 1), stacked[1]),
        (transposed[0].T, transposed[1].T),
    ):
        assert_same_bits(actual[0], codes)
        assert_same_bits(actual[1], scales)


def test_shuffling_moves_rows_with_their_scales(device):
    x = normal(64, 64).to(device)
    codes, scales = flashinfer.nvfp4_quantize(x, 100.0, SfLayout.layout_linear)
    sources = [first + row for first in (0, 32) for start in range(4) for row in range(start, 32, 4)]
    shuffled_codes, shuffled_scales = flashinfer.nvfp4_quantize(x, 100.0, do_shuffle=True)
    assert_same_bits(shuffled_codes, codes[sources])
    assert_same_bits(shuffled_scales, swizzled(scales[sources]))


def test_nan_stays_in_its_block(device):
    x = normal(1, 32).to(device)
    _, clean = flashinfer.fp4_quantize(x, is_sf_swizzled_layout=False)
    x[0, 3] = torch.nan
    _, scales = flashinfer.fp4_quantize(x, is_sf_swizzled_layout=False)
    assert [scales[0, 0] & 0x7F, scales[0, 1]] == [0x7F, clean[0, 1]]


@pytest.mark.gpu
def test_a_graph_reads_the_values_and_the_scale_anew():
    x, gain = normal(5, 64).cuda(), torch.ones(1, device="cuda")
    graph, results = capture(lambda: flashinfer.fp4_quantize(x, gain))
    x.neg_()
    gain.fill_(77)
    graph.replay()
    for actual, expected in zip(results, flashinfer.fp4_quantize(x.cpu(), 77.0), strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize(
    "quantize",
    [
        lambda x, **options: flashinfer.nvfp4_quantize(x, 400.0, SfLayout.layout_linear, **options),
        lambda x, **options: flashinfer.fp4_quantize(x, None, 32, True, False, **options),
    ],
    ids=["nvfp4", "mxfp4"],
)
def test_a_row_does_not_depend_on_its_batch_or_the_backend(device, quantize):
    x = normal(130, 96).to(device)
    whole = quantize(x, backend="cuda")
    for rows in (slice(0, 1), slice(77, 130)):
        part = quantize(x[rows], backend="auto", nvfp4_4over6=None, batch_invariant=True)
        for actual, expected in zip(part, whole, strict=True):
            assert_same_bits(actual, expected[rows])


X = torch.ones(8, 64, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: flashinfer.fp4_quantize(X, sf_vec_size=32), "sf_vec_size is 32 with sf_use_ue8m0=False"),
        (lambda: flashinfer.fp4_quantize(X, backend="triton"), "backend is 'triton'"),
        (lambda: flashinfer.fp4_quantize(X[:, :40]), "40 values along K.*to 48"),
        (lambda: flashinfer.fp4_quantize(X[0]), r"input has shape \[64\]"),
        (lambda: flashinfer.fp4_quantize(X.to(torch.float8_e4m3fn)), "input has dtype torch.float8_e4m3fn"),
        (lambda: flashinfer.fp4_quantize(X, torch.ones(8)), "must hold one value"),
        (lambda: flashinfer.fp4_quantize(X, torch.tensor(torch.inf)), "global_scale is inf"),
        (lambda: flashinfer.nvfp4_quantize(X, 1.0, per_token_activation=True), "per_token_activation"),
        (
            lambda: flashinfer.nvfp4_quantize(X, 1.0, out_scale=torch.ones(1)),
            "out_scale is given.*Leave it out",
        ),
        (
            lambda: flashinfer.nvfp4_quantize(X, 1.0, nvfp4_4over6=object()),
            "nvfp4_4over6 is given.*Pass None",
        ),
        (lambda: flashinfer.fp4_quantize(X, nvfp4_4over6=object()), "nvfp4_4over6 is given.*Pass None"),
        (lambda: flashinfer.nvfp4_quantize(X, 1.0, 3), "sfLayout is 3"),
        (lambda: flashinfer.nvfp4_quantize(X, 1.0, 1, do_shuffle=True), "needs layout_128x4"),
        (lambda: flashinfer.nvfp4_quantize(X, 1.0, do_shuffle=True), "8 rows.*32 at a time"),
        (lambda: flashinfer.convert_sf_to_mma_layout(X, 8, 64, 2), "512 scales.*have 1024"),
        (lambda: flashinfer.convert_sf_to_mma_layout(X.T, 8, 64), "must be contiguous"),
        (lambda: flashinfer.convert_sf_to_mma_layout(X, 8, 64, 1, 0), "sf_vec_size is 0"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
