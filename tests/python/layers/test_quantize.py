"""quantize and QuantizedTensor, against the values of each rule's author."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import moesaic as ms
from support.cases import assert_same_bits, awkward_view, golden, seeded
from support.streams import capture, kernels_of

NVFP4, FP8, SCALARS = golden("nvfp4"), golden("fp8"), golden("scalars")
MX = {format: golden(format) for format in ("mxfp4", "mxfp8")}
NVFP4_CASES = ["normal", "edge", "huge", "tiny"]
MX_CASES = ["normal", "edge", "extreme"]
E4M3, UE8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu

# Every way of calling quantize.
RECIPES = {
    "nvfp4": {"format": "nvfp4"},
    "nvfp4-stored": {"format": "nvfp4", "scale": 0.01},
    "mxfp4": {"format": "mxfp4"},
    "mxfp8": {"format": "mxfp8"},
    "fp8_block": {"format": "fp8_block"},
    "fp8_block-tokens": {"format": "fp8_block", "block": (1, 128)},
    "fp8_block_ue8m0": {"format": "fp8_block_ue8m0"},
    "fp8_block_ue8m0-tokens": {"format": "fp8_block_ue8m0", "block": (1, 128)},
    "fp8_channel": {"format": "fp8_channel"},
    "fp8_tensor": {"format": "fp8_tensor"},
    "fp8_tensor-stored": {"format": "fp8_tensor", "scale": 0.05},
}
every_recipe = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)


def row_length(recipe, at_least):
    multiple = {"nvfp4": 16, "mxfp4": 32, "mxfp8": 32}.get(recipe["format"], 1)
    return at_least + -at_least % multiple


def varied_values(shape, seed=0):
    """Rows of very different sizes, all within float16's range."""
    generator = seeded(seed)
    gains = (3 * torch.randn(*shape[:-1], 1, generator=generator)).exp()
    return (torch.randn(shape, generator=generator) * gains).clamp(-6e4, 6e4)


def members_of(q):
    return [member for member in (q.data, q.scales, q.global_scale) if member is not None]


def assert_same_members(actual, expected):
    for actual_member, expected_member in zip(members_of(actual), members_of(expected), strict=True):
        assert_same_bits(actual_member, expected_member)


def assert_same_codes(actual, expected):
    """The producers differ on the sign of zero."""

    def codes(data):
        if data.dtype == E4M3:
            return data.cpu().float()
        return SCALARS["e2m1.decode"][torch.stack([data & 15, data >> 4]).cpu().long()]

    assert torch.equal(codes(actual), codes(expected))


def pack_nibbles(codes):
    return (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8)


@pytest.mark.parametrize("case", [*NVFP4_CASES, "clip"])
def test_nvfp4_matches_modelopt(case, device):
    x = NVFP4[f"{case}.x"].to(device)
    data, scales, global_scale, values = (
        NVFP4[f"{case}.modelopt.{name}"] for name in ("weight", "weight_scale", "weight_scale_2", "dequant")
    )
    q = ms.quantize(x, "nvfp4", scale=global_scale.to(device) if case == "clip" else None)
    assert (q.format, q.shape, q.device) == ("nvfp4", x.shape, device)
    assert_same_bits(q.global_scale, global_scale)
    assert_same_bits(q.scales, scales)
    assert_same_codes(q.data, data)
    assert torch.equal(
        ms.QuantizedTensor("nvfp4", data, scales, global_scale).to(device).dequantize().cpu(), values
    )


@pytest.mark.parametrize("case", [*NVFP4_CASES, "clip"])
def test_nvfp4_decodes_as_compressed_tensors_does(case, device):
    data, scales, encode_scale, expected = (
        NVFP4[f"{case}.ct.{name}"]
        for name in ("weight_packed", "weight_scale", "weight_global_scale", "dequant")
    )
    values = ms.QuantizedTensor("nvfp4", data, scales, 1 / encode_scale).to(device).dequantize()
    # It divides by its global scale: five roundings of 2^-24 lie between the two results.
    torch.testing.assert_close(values.cpu(), expected, rtol=5 * 2**-24, atol=0)


@pytest.mark.parametrize("format", MX)
@pytest.mark.parametrize("case", MX_CASES)
def test_mx_quantises_by_rceil_and_decodes_every_rule(format, case, device):
    file = MX[format]
    q = ms.quantize(file[f"{case}.x"].to(device), format)
    assert_same_bits(q.scales, file[f"{case}.rceil.scale"])
    assert_same_codes(q.data, file[f"{case}.rceil.data"])
    for rule in ["floor", "rceil", "even"] if format == "mxfp4" else ["floor", "rceil"]:
        q = ms.QuantizedTensor(format, file[f"{case}.{rule}.data"], file[f"{case}.{rule}.scale"])
        assert torch.equal(q.to(device).dequantize().cpu(), file[f"{case}.{rule}.dequant"])


def test_mxfp4_decodes_as_released_checkpoints_hold_it(device):
    file = MX["mxfp4"]
    gpt_oss = ms.QuantizedTensor("mxfp4", file["gptoss.blocks"].flatten(-2), file["gptoss.scales"])
    assert torch.equal(gpt_oss.to(device).dequantize().cpu(), file["gptoss.dequant"].mT.float())
    deepseek = ms.QuantizedTensor("mxfp4", file["dsv4.weight"], file["dsv4.scale"])
    assert torch.equal(deepseek.to(device).dequantize().cpu(), file["dsv4.dequant"].float())


@pytest.mark.parametrize(
    ("case", "recipe"),
    [
        ("tensor", "fp8_tensor"),
        ("tensor_ties", "fp8_tensor"),
        ("channel", "fp8_channel"),
        ("block.f32", "fp8_block"),
        ("block.ue8m0", "fp8_block_ue8m0"),
        ("group.f32", "fp8_block-tokens"),
        ("group.ue8m0", "fp8_block_ue8m0-tokens"),
    ],
)
def test_fp8_matches_compressed_tensors_and_deepgemm(case, recipe, device):
    data, scales = FP8[f"{case}.data"], FP8[f"{case}.scale"]
    q = ms.quantize(FP8[f"{case.split('.')[0]}.x"].to(device), **RECIPES[recipe])
    assert_same_bits(q.scales.cpu().float().reshape(scales.shape), scales)
    assert_same_codes(q.data, data)
    values = ms.QuantizedTensor(q.format, data, scales).to(device).dequantize().cpu()
    assert torch.equal(q.dequantize().cpu(), values)
    if case != "block.ue8m0":
        assert torch.equal(values, FP8[f"{case}.dequant"])


def test_fp8_elements_round_and_saturate_as_cuda_does(device):
    q = ms.quantize(SCALARS["e4m3.x"][None].to(device), "fp8_tensor", scale=1.0)
    assert_same_bits(q.data[0].view(torch.uint8), SCALARS["e4m3.code"])


def test_fp4_elements_round_as_cuda_does(device):
    in_range = SCALARS["e2m1.x"].abs() <= 6
    x = torch.full((int(in_range.sum()), 32), 6.0)  # Which makes every scale 1.
    x[:, 0] = SCALARS["e2m1.x"][in_range]
    assert_same_bits(ms.quantize(x.to(device), "mxfp4").data[:, 0] & 15, SCALARS["e2m1.code"][in_range])


@pytest.mark.parametrize(
    ("format", "element", "scale", "scale_dtype", "block"),
    [
        ("nvfp4", "e2m1", "e4m3", E4M3, 16),
        ("mxfp4", "e2m1", "ue8m0", torch.uint8, 32),
        ("mxfp8", "e4m3", "ue8m0", UE8M0, 32),
        ("fp8_block", "e4m3", "ue8m0", UE8M0, 128),
        ("fp8_channel", "e4m3", "ue8m0", torch.uint8, 256),
    ],
)
def test_every_code_and_scale_decodes(format, element, scale, scale_dtype, block, device):
    elements = SCALARS[f"{element}.decode"]
    codes = torch.arange(256).expand(256, 256) % len(elements)
    data = pack_nibbles(codes) if element == "e2m1" else codes.to(torch.uint8).view(E4M3)
    scales = torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, 256 // block).view(scale_dtype)
    q = ms.QuantizedTensor(format, data, scales, 1.0 if format == "nvfp4" else None)
    expected = SCALARS[f"{scale}.decode"][:, None] * elements[codes]
    torch.testing.assert_close(q.to(device).dequantize().cpu(), expected, rtol=0, atol=0, equal_nan=True)


def test_a_subnormal_nvfp4_scale_makes_an_exact_round_trip(device):
    w = torch.full((1, 16), 0.03515625, device=device)
    q = ms.quantize(w, "nvfp4", scale=1.0)
    assert q.scales.view(torch.uint8).tolist() == [[0x03]]
    assert q.data.unique().tolist() == [0x77]
    assert torch.equal(q.dequantize(), w)


def test_an_mx_scale_is_rounded_up_so_that_nothing_clips(device):
    q = ms.quantize(torch.full((1, 32), 5.5, device=device), "mxfp4")
    assert q.scales.tolist() == [[127]]
    assert q.dequantize().unique().tolist() == [6]


@every_recipe
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 140), st.integers(1, 300)),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32, torch.float64]),
)
def test_a_matrix_gives_the_same_bits_from_any_dtype_view_stack_and_device(recipe, device, shape, dtype):
    w = varied_values((*shape[:2], row_length(recipe, shape[2]))).to(dtype)
    q = ms.quantize(awkward_view(w.to(device)), **recipe)
    for idx, matrix in enumerate(w):
        part = ms.QuantizedTensor(q.format, *(member[idx] for member in members_of(q)))
        assert_same_members(part, ms.quantize(matrix.float(), **recipe))


@every_recipe
def test_rounding_moves_a_value_by_no_more_than_the_formats_precision(recipe, device):
    w = torch.randn(2, 150, row_length(recipe, 333), generator=seeded(0))
    errors = ms.quantize(w.to(device), **recipe).dequantize().cpu() - w
    # E4M3 is within 2^-4 of any value in its range. E2M1's widest step is 2, and a block's largest is over 3.
    bound = w.abs().max() / 3 if "fp4" in recipe["format"] else w.abs() / 16 + 1e-4
    assert (errors.abs() <= bound).all()


@every_recipe
def test_dequantize_takes_any_views(recipe, device):
    q = ms.quantize(varied_values((3, 140, row_length(recipe, 200))), **recipe)
    views = (awkward_view(member.to(device)) for member in members_of(q))
    assert_same_bits(ms.QuantizedTensor(q.format, *views).dequantize(), q.dequantize())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, UE8M0])
@pytest.mark.parametrize(
    ("format", "scale_shape"),
    [
        ("fp8_tensor", ()),
        ("fp8_tensor", (1,)),
        ("fp8_channel", (130,)),
        ("fp8_channel", (130, 1)),
        ("fp8_block", (2, 3)),
        ("fp8_block", (2, 1, 3, 1)),
        ("fp8_block", (130, 3)),
    ],
)
def test_fp8_scales_may_come_in_any_shape_and_dtype_that_checkpoints_use(format, scale_shape, dtype, device):
    scales = torch.randint(-8, 8, scale_shape, generator=seeded(0)).float().exp2()
    q = ms.QuantizedTensor(format, torch.ones(130, 257).to(E4M3), scales.to(dtype))
    expected = scales.reshape(scale_shape[0] if scale_shape else 1, -1)
    if format == "fp8_block":
        expected = expected.repeat_interleave(128, 1).repeat_interleave(128 if len(expected) == 2 else 1, 0)
    assert torch.equal(q.to(device).dequantize().cpu(), expected[:130, :257].expand(130, 257))


@pytest.mark.parametrize(
    "scale", [0.5, torch.tensor(0.5), torch.tensor([0.5]), torch.full((8, 1), 0.5).half()]
)
def test_a_global_scale_may_come_in_any_shape_that_checkpoints_use(scale):
    q = ms.quantize(torch.ones(8, 4, 16), "nvfp4")
    assert_same_bits(ms.QuantizedTensor("nvfp4", q.data, q.scales, scale).global_scale, torch.full((8,), 0.5))


@pytest.mark.parametrize("format", ["nvfp4", "fp8_tensor"])
def test_each_matrix_may_have_its_own_stored_scale(format, device):
    w, scales = varied_values((3, 4, 32)), torch.tensor([0.01, 0.1, 1])
    q = ms.quantize(w.to(device), format, scale=scales.to(device))
    for idx, matrix in enumerate(w):
        assert_same_bits(q.data[idx], ms.quantize(matrix, format, scale=scales[idx]).data)
    assert_same_bits(members_of(q)[-1], scales)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8", "fp8_block", "fp8_channel", "fp8_tensor"])
@pytest.mark.parametrize("largest", [0.0, 1e-44, 1e-40, 1e38])
def test_the_ends_of_the_range_stay_finite_and_zeros_stay_zero(format, largest, device):
    w = torch.zeros(2, 32)
    w[0, 3] = largest
    values = ms.quantize(w.to(device), format).dequantize().cpu()
    assert values.count_nonzero() <= 1
    torch.testing.assert_close(values, w, rtol=0.2, atol=1e-40)


@every_recipe
@pytest.mark.parametrize("shape", [(0, 32), (0, 4, 32), (3, 0, 32), (4, 0)])
def test_empty_weights_are_no_error(recipe, shape, device):
    q = ms.quantize(torch.zeros(shape, device=device), **recipe)
    assert q.dequantize().shape == shape
    assert (members_of(q)[-1].cpu().float() > 0).all()


@pytest.mark.parametrize(
    "recipe", ["nvfp4-stored", "mxfp4", "mxfp8", "fp8_block-tokens", "fp8_channel", "fp8_tensor-stored"]
)
def test_a_token_of_nan_stays_nan_and_leaves_the_others_alone(recipe, device):
    x = varied_values((3, 256))
    expected = ms.quantize(x, **RECIPES[recipe]).dequantize()
    x[1, 7] = torch.nan
    values = ms.quantize(x.to(device), **RECIPES[recipe]).dequantize().cpu()
    assert values[1, 7].isnan()
    assert torch.equal(values[::2], expected[::2])


@pytest.mark.parametrize(
    "format", ["nvfp4", "mxfp4", "mxfp8", "fp8_block", "fp8_block_ue8m0", "fp8_channel", "fp8_tensor"]
)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_never_reaches_a_layer(format, value, device):
    w = torch.ones(40, 512, device=device)
    w[17, 33] = value
    with pytest.raises(ValueError, match=r"must be finite|beyond bfloat16"):
        ms.Linear(ms.quantize(w, format))


@pytest.mark.parametrize("format", ["nvfp4", "fp8_tensor"])
def test_on_the_cpu_a_value_that_would_spoil_a_whole_matrix_is_named(format):
    w = torch.ones(3, 40, 64, dtype=torch.bfloat16)
    w[2, 17, 33] = -torch.inf
    with pytest.raises(ValueError, match=r"w\[2, 17, 33\] is -inf"):
        ms.quantize(w, format)


def with_scale_on_the_gpu(recipe):
    return {name: torch.tensor(value).cuda() if name == "scale" else value for name, value in recipe.items()}


# A few tokens, one long row, and more tiles than a GPU holds at once.
GPU_SHAPES = [(3, 2048), (1, 65536), (3, 1500, 2080)]


@pytest.mark.gpu
@every_recipe
@pytest.mark.parametrize("shape", GPU_SHAPES)
def test_a_captured_quantize_gives_the_cpus_bits_for_each_new_input(recipe, shape):
    w, options = varied_values(shape).bfloat16(), with_scale_on_the_gpu(recipe)
    on_gpu = w.cuda()
    assert_same_members(ms.quantize(on_gpu, **options), ms.quantize(w, **recipe))
    graph, q = capture(lambda: ms.quantize(on_gpu, **options))
    graph.replay()
    on_gpu /= 3  # Smaller, so that a maximum left over from the first replay would show.
    graph.replay()
    assert_same_members(q, ms.quantize(on_gpu.cpu(), **recipe))


@pytest.mark.gpu
def test_each_quantize_is_one_kernel_and_nothing_else():
    inputs = [torch.randn(shape, device="cuda") for shape in GPU_SHAPES]
    calls = [(w, with_scale_on_the_gpu(recipe)) for w in inputs for recipe in RECIPES.values()]
    names = kernels_of(lambda: [ms.quantize(w, **options) for w, options in calls])
    assert len(names) == len(calls)
    assert all("quantize_by" in name for name in names)


@pytest.mark.parametrize(
    ("w", "options", "error", "message"),
    [
        (torch.zeros(4, 32), {"format": "int3"}, ValueError, "format is 'int3'.*nvfp4, mxfp4"),
        (torch.zeros(4, 32), {"format": "bf16"}, ValueError, "Pass a plain tensor"),
        (torch.zeros(4, 24), {"format": "nvfp4"}, ValueError, "24 weights in a row.*multiple of 16.*to 32"),
        (torch.zeros(4, 48), {"format": "mxfp8"}, ValueError, "48 weights in a row.*multiple of 32.*to 64"),
        (torch.zeros(32), {"format": "nvfp4"}, ValueError, r"shape \[32\].*\[N, K\]"),
        (torch.zeros(4, 32, dtype=torch.int32), {"format": "nvfp4"}, TypeError, "dtype torch.int32"),
        (torch.zeros(4, 32, device="meta"), {"format": "nvfp4"}, ValueError, "w is on meta"),
        ([[0.0] * 32], {"format": "nvfp4"}, TypeError, "type list"),
        (torch.zeros(4, 32), {"format": "fp8_block", "block": (64, 64)}, ValueError, r"Use \(128, 128\) or"),
        (torch.zeros(4, 32), {"format": "mxfp4", "block": (1, 128)}, ValueError, "mxfp4 does not have"),
        (torch.zeros(4, 32), {"format": "mxfp4", "scale": 1.0}, ValueError, "scale is given"),
        (torch.zeros(4, 32), {"format": "nvfp4", "scale": 0.0}, ValueError, "scale holds 0.0"),
        (torch.zeros(4, 32), {"format": "fp8_tensor", "scale": torch.ones(4)}, ValueError, r"shape \[4\]"),
    ],
)
def test_quantize_refuses(w, options, error, message):
    with pytest.raises(error, match=message):
        ms.quantize(w, **options)


@pytest.mark.parametrize(
    ("format", "members", "error", "message"),
    [
        ("nvfp4", {"data": torch.zeros(8, 130, 128)}, TypeError, "data has dtype torch.float32"),
        ("nvfp4", {"scales": torch.zeros(8, 130, 16).byte()}, TypeError, r"view\(torch.float8_e4m3fn\)"),
        ("nvfp4", {"scales": torch.zeros(8, 2080, dtype=E4M3)}, ValueError, r"\[8, 2080\].*\[8, 130, 16\]"),
        ("nvfp4", {"global_scale": torch.ones(7)}, ValueError, r"shape \[7\], but must be \[8\]"),
        ("nvfp4", {"global_scale": None}, ValueError, "global_scale is None"),
        ("mxfp4", {"global_scale": 1.0}, ValueError, "mxfp4 has none"),
        ("mxfp8", {"scales": torch.ones(8, 130, 8)}, TypeError, "scales has dtype torch.float32"),
        ("fp8_block", {"scales": torch.ones(8, 3, 4)}, ValueError, r"\[8, 2, 2\].*or \[8, 130, 2\]"),
        ("fp8_channel", {"scales": torch.ones(8, 256)}, ValueError, r"\[8, 130, 1\]"),
        ("fp8_tensor", {"scales": torch.ones(8, 2)}, ValueError, "one for each matrix"),
    ],
)
def test_a_quantized_tensor_refuses(format, members, error, message):
    q = ms.quantize(torch.zeros(8, 130, 256), format)
    with pytest.raises(error, match=message):
        ms.QuantizedTensor(
            format, **{"data": q.data, "scales": q.scales, "global_scale": q.global_scale} | members
        )


def test_the_blocks_of_weights_and_of_tokens_are_not_mistaken_for_each_other():
    w = varied_values((130, 256))
    with pytest.raises(ValueError, match="1 x 128, as tokens do"):
        ms.Linear(ms.quantize(w, "fp8_block", block=(1, 128)))
    linear = ms.Linear(ms.quantize(w, "fp8_block"), input_format="fp8_block")
    with pytest.raises(ValueError, match=r"block=\(1, 128\)"):
        linear(ms.quantize(w, "fp8_block"))
