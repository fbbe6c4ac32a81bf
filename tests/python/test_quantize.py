"""quantize and QuantizedTensor, against ModelOpt's and compressed-tensors' own values."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import moesaic as ms
from cases import assert_same_bits, awkward_view, from_codes, golden, random_weights, replaced, seeded

GOLDEN = golden("nvfp4")
CASES = ["normal", "edge", "huge", "tiny"]


def without_negative_zeros(data):
    codes = torch.stack([data & 15, data >> 4]).cpu()
    return torch.where(codes == 8, 0, codes)


def assert_same_members(actual, expected):
    for member in ("global_scale", "scales", "data"):
        assert_same_bits(getattr(actual, member), getattr(expected, member))


@pytest.mark.parametrize("case", CASES)
def test_quantize_matches_modelopt(case, device):
    q = ms.quantize(GOLDEN[f"{case}.x"].to(device), "nvfp4")
    assert (q.format, q.shape, q.device) == ("nvfp4", GOLDEN[f"{case}.x"].shape, device)
    assert_same_bits(q.global_scale, GOLDEN[f"{case}.modelopt.weight_scale_2"])
    assert_same_bits(q.scales, GOLDEN[f"{case}.modelopt.weight_scale"])
    assert torch.equal(
        without_negative_zeros(q.data), without_negative_zeros(GOLDEN[f"{case}.modelopt.weight"])
    )


@pytest.mark.parametrize("case", [*CASES, "clip"])
def test_dequantize_matches_modelopt(case, device):
    members = (GOLDEN[f"{case}.modelopt.{name}"] for name in ("weight", "weight_scale", "weight_scale_2"))
    values = ms.QuantizedTensor("nvfp4", *members).to(device).dequantize()
    assert torch.equal(values.cpu(), GOLDEN[f"{case}.modelopt.dequant"])


@pytest.mark.parametrize("case", [*CASES, "clip"])
def test_dequantize_matches_compressed_tensors(case, device):
    data, scales, encode_scale, expected = (
        GOLDEN[f"{case}.ct.{name}"]
        for name in ("weight_packed", "weight_scale", "weight_global_scale", "dequant")
    )
    values = ms.QuantizedTensor("nvfp4", data, scales, 1 / encode_scale).to(device).dequantize()
    # It divides by its global scale: five roundings of 2^-24 lie between the two results.
    torch.testing.assert_close(values.cpu(), expected, rtol=5 * 2**-24, atol=0)


def test_every_code_and_scale_decodes(device):
    scalars = golden("scalars")
    q = from_codes(torch.arange(16).expand(256, 16), torch.arange(256)[:, None], 1.0).to(device)
    expected = scalars["e4m3.decode"][:, None] * scalars["e2m1.decode"]
    torch.testing.assert_close(q.dequantize().cpu(), expected, rtol=0, atol=0, equal_nan=True)


def test_a_subnormal_scale_makes_an_exact_round_trip(device):
    w = torch.tensor(
        [[0.03515625] * 16, [2688.0] * 16], device=device
    )  # The second row makes the global scale 1.
    q = ms.quantize(w, "nvfp4")
    assert q.global_scale.item() == 1
    assert q.scales.view(torch.uint8).tolist() == [[0x03], [0x7E]]
    assert q.data.unique().tolist() == [0x77]
    assert torch.equal(q.dequantize(), w)


@given(
    shape=st.tuples(
        st.integers(1, 5), st.integers(1, 70), st.integers(1, 20).map(lambda blocks: 16 * blocks)
    ),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32, torch.float64]),
)
def test_a_matrix_gives_the_same_bits_from_any_dtype_view_stack_and_device(device, shape, dtype):
    generator = seeded(0)
    w = (
        torch.randn(shape, generator=generator)
        * (3 * torch.randn(shape[:2], generator=generator)).exp()[..., None]
    )
    w = w.clamp(-6e4, 6e4).to(dtype)
    q = ms.quantize(awkward_view(w.to(device)), "nvfp4")
    for idx, matrix in enumerate(w):
        part = ms.QuantizedTensor("nvfp4", q.data[idx], q.scales[idx], q.global_scale[idx])
        assert_same_members(part, ms.quantize(matrix.float(), "nvfp4"))


def test_dequantize_takes_any_views(device):
    q = random_weights()["up"].to(device)
    views = ms.QuantizedTensor("nvfp4", *map(awkward_view, (q.data, q.scales, q.global_scale)))
    assert_same_bits(views.dequantize(), random_weights()["up"].dequantize())


@pytest.mark.parametrize("largest", [0.0, 1e-44, 1e-40, torch.finfo(torch.bfloat16).max])
def test_the_ends_of_the_range_stay_finite_and_zeros_stay_zero(largest, device):
    w = torch.zeros(2, 32)
    w[0, 3] = largest
    q = ms.quantize(w.to(device), "nvfp4")
    assert q.global_scale.item() > 0
    assert q.data.count_nonzero() <= 1
    torch.testing.assert_close(q.dequantize().cpu(), w, rtol=0.05, atol=1e-44)


@pytest.mark.parametrize("shape", [(0, 32), (0, 4, 32), (3, 0, 32), (4, 0)])
def test_empty_weights_are_no_error(shape, device):
    assert ms.quantize(torch.zeros(shape, device=device), "nvfp4").dequantize().shape == shape


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
def test_a_weight_that_is_not_finite_is_named(value, device):
    w = torch.ones(3, 40, 64, dtype=torch.bfloat16, device=device)
    w[2, 17, 33] = value
    with pytest.raises(ValueError, match=rf"w\[2, 17, 33\] is {value}"):
        ms.quantize(w, "nvfp4")


@pytest.mark.parametrize(
    "global_scale", [0.5, torch.tensor(0.5), torch.tensor([0.5]), torch.full((8, 1), 0.5).half()]
)
def test_a_global_scale_may_come_in_any_shape_that_checkpoints_use(global_scale):
    q = replaced(random_weights()["up"], global_scale=global_scale)
    assert_same_bits(q.global_scale, torch.full((8,), 0.5))


@pytest.mark.parametrize(
    ("w", "format", "error", "message"),
    [
        (torch.zeros(4, 32), "mxfp4", ValueError, "format is 'mxfp4'.*Use nvfp4"),
        (torch.zeros(4, 24), "nvfp4", ValueError, "24 weights in a row.*multiple of 16.*to 32"),
        (torch.zeros(32), "nvfp4", ValueError, r"shape \[32\].*\[N, K\]"),
        (torch.zeros(4, 32, dtype=torch.int32), "nvfp4", TypeError, "dtype torch.int32"),
        (torch.zeros(4, 32, device="meta"), "nvfp4", ValueError, "w is on meta"),
        ([[0.0] * 32], "nvfp4", TypeError, "type list"),
    ],
)
def test_quantize_refuses(w, format, error, message):
    with pytest.raises(error, match=message):
        ms.quantize(w, format)


@pytest.mark.parametrize(
    ("members", "error", "message"),
    [
        ({"data": torch.zeros(8, 128, 128)}, TypeError, "data has dtype torch.float32"),
        ({"scales": torch.zeros(8, 128, 16, dtype=torch.uint8)}, TypeError, r"view\(torch.float8_e4m3fn\)"),
        (
            {"scales": torch.zeros(8, 2048, dtype=torch.float8_e4m3fn)},
            ValueError,
            r"\[8, 2048\].*\[8, 128, 16\]",
        ),
        ({"global_scale": torch.ones(7)}, ValueError, r"shape \[7\], but must be \[8\]"),
        ({"global_scale": None}, ValueError, "global_scale is None"),
    ],
)
def test_a_quantized_tensor_refuses(members, error, message):
    with pytest.raises(error, match=message):
        replaced(random_weights()["up"], **members)
