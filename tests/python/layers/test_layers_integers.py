"""Integer weights in every size of group, with zero points and scales of either sign."""

import zlib

import pytest
import torch

import moesaic as ms
from moesaic.checkpoints.convert import cut
from support.cases import assert_same_bits, awkward, awkward_view, replaced, seeded
from support.pairings import INTEGERS, Size, for_both_layers, for_pairings, for_tokens, linear_case, moe_case

for_formats = pytest.mark.parametrize("format", ["int4", "int8"])
for_groups = pytest.mark.parametrize("group", [32, 64, 128, -1], ids="g{}".format)


def from_codes(format, codes, scales, zeros=None):
    data = codes if format == "int8" else codes[..., ::2] | codes[..., 1::2] << 4
    return ms.QuantizedTensor(format, data.to(torch.uint8), scales, zeros=zeros)


def by_the_formula(codes, scales, zeros, group):
    groups = torch.arange(codes.shape[-1]) // (group if group > 0 else codes.shape[-1])
    return (codes - zeros[..., groups].int()) * scales[..., groups].float()


def random_members(format, shape, group, seed, scale_dtype=torch.float16):
    """Codes, scales and zeros, for weights that keep values near 1."""
    generator, num_codes, k = seeded(seed), 16 if format == "int4" else 256, shape[-1]
    grid = (*shape[:-1], -(-k // group) if group > 0 else 1)
    signs = torch.randint(2, grid, generator=generator) * 2 - 1
    scales = signs * (1 + 3 * torch.rand(grid, generator=generator)) / num_codes / k**0.5
    zeros = torch.randint(num_codes, grid, generator=generator, dtype=torch.uint8)
    return torch.randint(num_codes, shape, generator=generator), scales.to(scale_dtype), zeros


def in_groups(case, *groups):
    """With other weights, whose matrices take these sizes of group in turn."""
    stacks = {name: q for name, q in case.arguments.items() if isinstance(q, ms.QuantizedTensor)}
    return case.but(
        **{
            name: from_codes(q.format, *random_members(q.format, q.shape, groups[idx % len(groups)], idx))
            for idx, (name, q) in enumerate(stacks.items())
        }
    )


@for_tokens(3, 200)
@for_groups
@for_pairings(INTEGERS)
@for_both_layers
def test_every_size_of_group(backend, make_case, pairing, group, num_tokens):
    in_groups(make_case(pairing, num_tokens), group).check_on(backend)


@for_pairings(INTEGERS[:2])
def test_groups_of_32_at_every_width_of_tile(backend, pairing):
    case = in_groups(linear_case(pairing, 136), 32)
    layer, (x,) = case.build(backend), case.inputs_on(backend.device)
    for count in range(8, 137, 8):
        case.check(layer(x[:count]), case.expected[:count])


@for_pairings(INTEGERS)
def test_gate_up_and_down_may_differ_in_their_groups(backend, pairing):
    in_groups(moe_case(pairing, 40), 128, -1, 32).check_on(backend)


@pytest.mark.parametrize("size", [Size(2, 6), Size(130, 66), Size(334, 70)], ids=str)
@for_pairings(INTEGERS)
def test_rows_may_end_inside_a_group(backend, pairing, size):
    in_groups(linear_case(pairing, 140, size, biases=True), 64).check_on(backend)


@for_groups
@for_pairings(INTEGERS)
def test_every_code_meets_every_zero_point(backend, pairing, group):
    """Under powers of two, and by tokens of a single 448, nothing is rounded but the result."""
    num_codes, k = 16 if pairing.format == "int4" else 256, 256
    rows, groups = torch.arange(4 * num_codes)[:, None], torch.arange(k // group if group > 0 else 1)
    codes, zeros = (rows + torch.arange(k)) % num_codes, ((rows // 4 + groups) % num_codes).to(torch.uint8)
    scales = (1 - (rows & 2)) * 2.0 ** -((rows + groups) % 29)
    weight = from_codes(pairing.format, codes, scales, zeros)
    layer = backend.make(ms.Linear, weight, input_format=pairing.input_format)
    y = layer(448 * torch.eye(k, dtype=torch.bfloat16, device=backend.device)).cpu()
    assert torch.equal(y, (448 * by_the_formula(codes, scales, zeros, group)).T.bfloat16())


@for_formats
def test_subnormal_float16_scales_are_kept_beside_large_ones(backend, format):
    codes, scales = torch.full((2, 32), 3), torch.tensor([[2.0**-24], [32]], dtype=torch.float16)
    layer = backend.make(ms.Linear, from_codes(format, codes, scales, torch.ones(2, 1, dtype=torch.uint8)))
    assert layer(torch.ones(1, 32, dtype=torch.bfloat16, device=backend.device)).tolist() == [
        [2.0**-18, 2048]
    ]


@for_pairings(INTEGERS)
def test_members_may_be_any_views_and_pack_alike_on_every_device(device, pairing):
    q = in_groups(moe_case(pairing, 3), 32).arguments["up"]
    q = ms.QuantizedTensor(q.format, q.data[1], q.scales[1], zeros=q.zeros[1])
    views = replaced(awkward(q, device), zeros=awkward_view(q.zeros.to(device)))
    layers = [ms.Linear(each, input_format=pairing.input_format) for each in (views, q)]
    assert_same_bits(*(layer.packed for layer in layers))


def test_the_packed_bytes_of_small_groups_do_not_change():
    idx = torch.arange(40 * 160).view(40, 160)
    weight = from_codes("int4", idx**2 % 13, (idx[:, :5] % 7 - 3) / 9, (idx[:, :5] % 11).to(torch.uint8))
    assert zlib.crc32(ms.Linear(weight).packed.numpy().tobytes()) == 0x3422E2A4


@pytest.mark.parametrize(
    ("format", "group", "input_format", "bits"),
    [
        ("int4", 32, None, 4.5),
        *(("int4", group, None, 4.25) for group in (64, 128, -1)),
        ("int4", 128, "fp8_block", 4.625),
        ("int8", 128, None, 8.75),
    ],
)
def test_the_bits_that_a_weight_takes(format, group, input_format, bits):
    layer = ms.Linear(ms.quantize(torch.ones(256, 1024), format, group_size=group), input_format=input_format)
    assert 8 * layer.packed.numel() / (256 * 1024) == pytest.approx(bits, abs=0.01)


@pytest.mark.parametrize("scale_dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@for_groups
@for_formats
def test_dequantize_follows_the_formula(device, format, group, scale_dtype):
    codes, scales, zeros = random_members(format, (2, 5, 302), group, 0, scale_dtype)
    middle = torch.full_like(zeros, 8 if format == "int4" else 128)
    for given, meant in ((zeros, zeros), (None, middle)):
        q = from_codes(format, codes, scales, given).to(device)
        assert q.group_size == (group if group > 0 else None)
        assert torch.equal(q.dequantize().cpu(), by_the_formula(codes, scales, meant, group))


@for_groups
@for_formats
def test_quantize_follows_the_rule(device, format, group):
    w, half = torch.randn(2, 7, 1302, generator=seeded(0)).bfloat16(), 8 if format == "int4" else 128
    w[0, 1], w[1, 2, :128] = 0, 0
    parts = w.float().split(group if group > 0 else 1302, dim=-1)
    scales = torch.stack([part.abs().amax(-1) / (half - 0.5) for part in parts], dim=-1).bfloat16()
    scales[scales == 0] = 2.0**-23
    units = torch.cat([part / scales[..., idx, None] for idx, part in enumerate(parts)], dim=-1)
    expected = from_codes(format, units.round().clamp(-half, half - 1).int() + half, scales)
    q = ms.quantize(w.to(device), format, group_size=group)
    assert_same_bits(q.scales, expected.scales)
    assert_same_bits(q.data, expected.data)
    assert q.zeros is None


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_is_refused_once_quantised(device, value):
    w = torch.ones(4, 256, device=device)
    w[2, 200] = value
    with pytest.raises(
        ValueError, match=r"weight has scale (nan|inf) at row 2, group 1, but it must be finite"
    ):
        ms.Linear(ms.quantize(w, "int4"))


@for_groups
@for_formats
def test_any_cut_at_multiples_of_32_or_inside_a_group_keeps_the_values(format, group):
    q = from_codes(format, *random_members(format, (6, 416), group, 0))
    runs = [slice(start, stop) for start in range(0, 416, 32) for stop in (start + 2, start + 96, 416)]
    for columns in (*runs, slice(130, 140)):
        assert torch.equal(cut("q", q, slice(1, 4), columns).dequantize(), q.dequantize()[1:4, columns])


class TestRefusals:
    codes, scales, zeros = random_members("int4", (4, 256), 64, 0)
    q = from_codes("int4", codes, scales, zeros)

    @pytest.mark.parametrize(
        ("members", "error", "message"),
        [
            ({"scales": scales[:, :3], "zeros": None}, ValueError, r"\[4, 3\].*one for every 1 x 128"),
            ({"zeros": zeros[:, :2]}, ValueError, r"zeros has shape \[4, 2\].*like the scales"),
            ({"zeros": zeros.float()}, TypeError, "zeros has dtype torch.float32"),
            ({"data": q.data.view(torch.int8)}, TypeError, r"two's complement.*\^ 0x88"),
            ({"global_scale": 1.0}, ValueError, "int4 has none"),
        ],
    )
    def test_of_members(self, members, error, message):
        with pytest.raises(error, match=message):
            replaced(self.q, **members)

    @pytest.mark.parametrize(
        ("format", "options", "message"),
        [
            ("int4", {"group_size": 48}, "group_size is 48, but must be 32, 64, 128, or -1"),
            ("int8", {"block": (1, 128)}, "Give group_size instead"),
            ("int4", {"scale": 1.0}, "computes all of its scales"),
            ("mxfp4", {"group_size": 32}, "only integers have groups"),
        ],
    )
    def test_of_options_for_quantising(self, format, options, message):
        with pytest.raises(ValueError, match=message):
            ms.quantize(torch.ones(4, 256), format, **options)

    def test_of_new_weights_leave_the_old(self, device):
        layer, zeros = ms.Linear(self.q, device=device), self.zeros.clone()
        before, zeros[3, 1] = layer.packed.clone(), 16
        for weight, message in (
            (
                replaced(self.q, zeros=zeros),
                "zero point 16 at row 3, group 1, but those of int4 are from 0 to 15",
            ),
            (replaced(self.q, scales=self.scales.float() * 2.0**110), r"row 0, group 0.*below 2\^100"),
            (ms.quantize(torch.ones(4, 256), "int4", group_size=32), "groups of 32, but the layer was built"),
        ):
            with pytest.raises(ValueError, match=message):
                layer.load_weights(weight)
        assert_same_bits(layer.packed, before)

    def test_of_integer_tokens(self):
        with pytest.raises(ValueError, match="x is in int4, which is for weights alone"):
            ms.Linear(self.q)(self.q)
