"""What only a linear layer has: known answers, parts, and plain weights that torch shares."""

import pytest
import torch

import moesaic as ms
from moesaic._calls import plan
from support.cases import Backend, assert_same_bits, awkward_view, from_codes, rescaled
from support.pairings import (
    UNROUNDED,
    Pairing,
    Size,
    for_pairings,
    for_tokens,
    linear_case,
    random_matrices,
)

BF16, FP16 = Pairing("bf16"), Pairing("fp16")
FEW = plan.MAX_PLAIN_KERNEL_TOKENS
MANY = FEW + 1


@pytest.fixture
def with_amx(monkeypatch):
    """So that any CPU leaves large batches to torch, as a GPU does."""
    monkeypatch.setattr(plan, "_HAS_AMX", {"bf16": True, "fp16": True})


@for_tokens(1, 33, 200)
class TestKnownAnswers:
    @pytest.fixture
    def run(self, backend, num_tokens):
        """Gives the one row that every token gets, if all their values are `x`."""

        def run(weight, x=1.0, **options):
            tokens = torch.full((num_tokens, 256), x, dtype=torch.bfloat16, device=backend.device)
            y = backend.make(ms.Linear, weight, **options)(tokens).cpu()
            assert_same_bits(y, y[0].expand_as(y))
            return y[0].tolist()

        return run

    def test_the_least_and_the_greatest_nvfp4_scale(self, run):
        weight = from_codes(torch.full((2, 256), 2), torch.tensor([[0x01], [0x7E]]).repeat(1, 16), 1.0)
        assert run(weight) == [0.5, 114688]

    @pytest.mark.parametrize(
        "options", [{}, {"input_format": "nvfp4", "input_scale": 1.0}], ids=["16bit", "fp4"]
    )
    def test_a_subnormal_nvfp4_scale_is_read_as_the_quantiser_meant_it(self, run, options):
        value = 0.03515625  # Six times the scale 0x03.
        weight = ms.quantize(torch.full((16, 256), value), "nvfp4", scale=1.0)
        assert run(weight, value, **options) == [256 * value * value] * 16

    def test_an_mx_scale_of_tokens_is_rounded_up(self, run):
        """So 5.5 becomes 6, where an exponent one too small would clip it to 3."""
        assert run(ms.quantize(torch.ones(16, 256), "mxfp4"), 5.5, input_format="mxfp4") == [256 * 6] * 16

    @pytest.mark.parametrize("input_format", [None, "fp8_block"])
    @pytest.mark.parametrize(
        ("format", "grid"), [("fp8_block", (1, 2)), ("fp8_channel", (128,)), ("fp8_tensor", ())], ids=str
    )
    @pytest.mark.parametrize(
        ("dtype", "scale"),
        [(torch.float32, 0.75), (torch.bfloat16, 0.75), (torch.float8_e8m0fnu, 0.25)],
        ids=str,
    )
    def test_an_fp8_scale_is_not_rounded(self, run, dtype, scale, format, grid, input_format):
        ones, scales = torch.ones(128, 256).to(torch.float8_e4m3fn), torch.full(grid, scale).to(dtype)
        assert run(ms.QuantizedTensor(format, ones, scales), input_format=input_format) == [256 * scale] * 128


@for_tokens(5, 70)
@for_pairings(
    [
        *UNROUNDED,
        Pairing("nvfp4", "nvfp4"),
        Pairing("fp8_block", "fp8_block"),
        Pairing("fp8_tensor", "fp8_tensor"),
    ]
)
def test_parts_keep_their_own_scales(backend, pairing, num_tokens):
    rows = (144, 16, 43) if pairing.format == "fp8_block" else (131, 29, 43)
    case = linear_case(pairing, num_tokens, Size(416, sum(rows)), biases=True)
    gains = (1, 16, 1 / 16)
    parts = [
        rescaled(random_matrices(pairing.format, (n, 416), n), gain)
        for n, gain in zip(rows, gains, strict=True)
    ]
    biases = [bias * gain for bias, gain in zip(case.arguments["bias"].split(rows), gains, strict=True)]
    outputs = case.but(weight=parts, bias=torch.cat(biases)).run(backend).split(rows, dim=1)
    for part, bias, output in zip(parts, biases, outputs, strict=True):
        case.but(weight=part, bias=bias).check(output)


@pytest.mark.usefixtures("with_amx")
class TestPlainWeights:
    @for_tokens(FEW, MANY)
    @pytest.mark.parametrize(
        ("size", "view", "is_shared"),
        [
            pytest.param(Size(416, 160), lambda w: w, True, id="contiguous"),
            pytest.param(
                Size(416, 160),
                lambda w: torch.cat([w * torch.nan, w, w * torch.nan], 1)[:, 416:832],
                True,
                id="columns",
            ),
            pytest.param(
                Size(416, 160),
                lambda w: torch.cat([w * torch.nan, w, w * torch.nan])[160:320],
                True,
                id="rows",
            ),
            pytest.param(Size(416, 160), lambda w: w.T.contiguous().T, False, id="transposed"),
            pytest.param(
                Size(416, 160),
                lambda w: torch.cat([w[0, :1], w.flatten()])[1:].view_as(w),
                False,
                id="offset",
            ),
            pytest.param(Size(333, 70), lambda w: w, False, id="odd"),
        ],
    )
    def test_are_shared_where_alignment_allows(self, any_backend, size, view, is_shared, num_tokens):
        case = linear_case(BF16, num_tokens, size, biases=True)
        weight = view(case.arguments["weight"].to(any_backend.device))
        linear = case.but(weight=weight).build(any_backend)
        assert (linear.weight.data_ptr() == weight.data_ptr()) == is_shared
        case.check(linear(*case.inputs_on(any_backend.device)))

    @for_tokens(FEW, MANY)
    def test_are_one_copy_for_all_batches(self, any_backend, num_tokens):
        case, other = (linear_case(FP16, num_tokens, seed=seed) for seed in (0, 1))
        embedding = torch.nn.Parameter(other.arguments["weight"].to(any_backend.device, copy=True))
        linear = case.but(weight=embedding).build(any_backend)
        embedding.data.copy_(case.arguments["weight"])
        case.check(linear(*case.inputs_on(any_backend.device)))

    def test_go_to_torch_in_large_batches_unless_an_engine_is_named(self, any_backend, monkeypatch):
        case, calls, mm = linear_case(BF16, MANY), [], torch.mm
        linear, (x,) = case.build(any_backend), case.inputs_on(any_backend.device)
        monkeypatch.setattr(
            torch, "mm", lambda x, *args, **kwargs: (calls.append(len(x)), mm(x, *args, **kwargs))
        )
        for num_tokens in (1, FEW, MANY):
            case.check(linear(x[:num_tokens]), case.expected[:num_tokens])
        assert calls == ([] if any_backend.engine else [MANY])
        assert [count for count in (1, FEW, MANY) if linear.plan(count).engine == "torch"] == calls

    def test_stay_ours_on_a_cpu_without_amx(self, monkeypatch):
        monkeypatch.setitem(plan._HAS_AMX, "bf16", False)
        assert ms.Linear(**linear_case(BF16, 1).arguments).plan(MANY).engine == "cpu"

    @for_tokens(FEW, MANY)
    def test_take_any_views_of_x_and_out(self, any_backend, num_tokens):
        case = linear_case(BF16, num_tokens, Size(333, 70), biases=True)
        x, out = (
            awkward_view(matrix.to(any_backend.device))
            for matrix in (*case.inputs, case.expected.bfloat16() * torch.nan)
        )
        assert case.build(any_backend)(x, out=out) is out
        case.check(out)

    @for_tokens(FEW, MANY)
    @pytest.mark.parametrize("mode", ["grad", "inference", "autocast"])
    def test_no_mode_of_torch_matters(self, device, mode, num_tokens):
        case, modes = (
            linear_case(FP16, num_tokens, biases=True),
            {
                "grad": torch.enable_grad(),
                "inference": torch.inference_mode(),
                "autocast": torch.autocast(device.type, torch.bfloat16),
            },
        )
        x = case.inputs_on(device)[0].requires_grad_()
        with modes[mode]:
            linear = case.but(weight=case.arguments["weight"].clone()).build(Backend(device, None))
            y = linear(x)
        linear.load_weights(**case.weights)
        for output in (y, linear(x)):
            assert not output.requires_grad
            case.check(output)


@pytest.mark.usefixtures("with_amx")
class TestRefusals:
    WEIGHT = random_matrices("nvfp4", (160, 416), 0)

    @pytest.mark.parametrize(
        ("arguments", "error", "message"),
        [
            ({"weight": torch.ones(4, 16)}, TypeError, r"weight has dtype torch.float32.*quantize\(weight"),
            ({"weight": "w"}, TypeError, "weight is of type str"),
            ({"weight": []}, ValueError, "weight has no parts"),
            ({"weight": random_matrices("nvfp4", (2, 16, 16), 0)}, ValueError, r"must be \[N, K\]"),
            ({"weight": torch.ones(0, 16).half()}, ValueError, "out_features is 0"),
            (
                {"weight": torch.ones(1, 1).half().expand(262_145, 1)},
                ValueError,
                "out_features is 262145.*262144",
            ),
            (
                {"weight": [WEIGHT, random_matrices("mxfp4", (16, 416), 0)]},
                ValueError,
                r"weight\[1\] is in mxfp4",
            ),
            (
                {"weight": [WEIGHT, random_matrices("nvfp4", (16, 32), 0)]},
                ValueError,
                r"weight\[1\] has shape \[16, 32\], but must be \[16, 416\]",
            ),
            ({"weight": [random_matrices("fp8_block", (24, 32), 0)] * 2}, ValueError, r"weight\[1\].* 16"),
            ({"bias": torch.ones(16)}, ValueError, r"bias has shape \[16\], but must be \[160\]"),
            ({"bias": torch.ones(160).int()}, ValueError, "bias has dtype int32"),
            ({"input_format": "mxfp8"}, ValueError, "input_format is 'mxfp8'.*Use None or nvfp4"),
            ({"input_format": "nvfp4"}, ValueError, "input_scale is missing"),
            ({"input_format": "nvfp4", "input_scale": 0.0}, ValueError, "input.scale.* 0"),
            (
                {"input_format": "nvfp4", "input_scale": torch.ones(2)},
                ValueError,
                r"input_scale has shape \[2\]",
            ),
            ({"input_scale": 1.0}, ValueError, "input_scale is given"),
            ({"engine": "mma"}, ValueError, "engine is 'mma', which needs a GPU"),
        ],
    )
    def test_building(self, arguments, error, message):
        with pytest.raises(error, match=message):
            ms.Linear(**({"weight": self.WEIGHT} | arguments))

    @for_tokens(FEW, MANY)
    @pytest.mark.parametrize(
        ("spoil", "error", "message"),
        [
            (lambda x, out: (x.half(), None), ValueError, "x has dtype float16, but must be bfloat16"),
            (lambda x, out: (x[:, :32], None), ValueError, r"x has shape \[\d+, 32\].*in_features"),
            (lambda x, out: (x.tolist(), None), TypeError, "x is of type list"),
            (lambda x, out: (ms.quantize(x, "mxfp8"), None), ValueError, "x .*mxfp8"),
            (lambda x, out: (x, out.half()), ValueError, "out has dtype float16"),
            (lambda x, out: (x, out[:0]), ValueError, r"out has shape \[0, 64\]"),
            (lambda x, out: (x, out[:1].expand_as(out)), ValueError, "its elements may overlap"),
            (lambda x, out: (x, x), ValueError, "out overlaps x"),
        ],
    )
    def test_calling_whoever_multiplies(self, device, spoil, error, message, num_tokens):
        case = linear_case(BF16, num_tokens, Size(64, 64))
        (x,) = case.inputs_on(device)
        x, out = spoil(x, torch.empty_like(x))
        with pytest.raises(error, match=message):
            case.build(Backend(device, None))(x, out=out)


@pytest.mark.gpu
def test_max_sms_holds_for_every_batch():
    case = linear_case(Pairing("bf16"), 200)
    linear = ms.Linear(**case.arguments, device="cuda", max_sms=3)
    assert linear.plan(200).num_blocks == 3
    case.check(linear(*case.inputs_on("cuda")).cpu())


def test_max_sms_is_refused_on_the_cpu():
    with pytest.raises(ValueError, match="max_sms is 3, but the device is the CPU"):
        ms.Linear(**linear_case(Pairing("bf16"), 5).arguments, max_sms=3)
