"""FlashInfer's layers and products compute what it documents."""

import inspect
import json
import re

import pytest
import torch

import moesaic as ms
from moesaic.compat import flashinfer
from support.cases import (
    MAX_LINEAR_ERROR,
    MAX_ROUNDED_ERROR,
    MAX_ROUNDED_TOKEN_ERROR,
    assert_close,
    assert_same_bits,
    golden,
    seeded,
)
from support.flashinfer_cases import SMALL, ExpertCase, ProductCase, as_arguments, swizzled, unscaled
from support.paths import DATA, ROOT
from support.streams import capture

MODES = ["nvfp4", "mxfp4", "w4a16"]
ROUNDED = {"max_error": MAX_ROUNDED_ERROR, "max_token_error": MAX_ROUNDED_TOKEN_ERROR}
SIGNATURES = json.loads((DATA / "flashinfer_signatures.json").read_text())


def assert_follows_the_formulas(case, **changes):
    limits = {} if case.options["quant_mode"] == "w4a16" else ROUNDED
    assert_close(case.run(**changes), case.expected(**changes), **limits)


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_arguments_are_flashinfers(name):
    function = flashinfer.B12xMoEWrapper.run if name.endswith(".run") else getattr(flashinfer, name)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
    ]
    actual = str(inspect.Signature(parameters)).replace("<SfLayout.layout_128x4: 0>", "SfLayout.layout_128x4")
    # FlashInfer's _UNSET reads its environment variables, and without those is None.
    assert actual == SIGNATURES[name].replace("_UNSET", "None")


@pytest.mark.parametrize("quant_mode", MODES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"swiglu_limit": 0.5},
        {"activation": "gelu_tanh"},
        {"activation": "relu2"},
        {"activation": "swigluoai_uninterleave"},
        {"activation": "swigluoai_uninterleave", "swiglu_alpha": 0.7, "swiglu_beta": 2, "swiglu_limit": 0.5},
    ],
    ids=str,
)
def test_experts_follow_the_formulas(device, quant_mode, options):
    assert_follows_the_formulas(ExpertCase(device, quant_mode, **options))


@pytest.mark.parametrize("quant_mode", ["nvfp4", "w4a16"])
@pytest.mark.parametrize("intermediate", [80, 176, 352])
def test_gate_may_begin_inside_a_tile_of_scales(device, quant_mode, intermediate):
    assert_follows_the_formulas(
        ExpertCase(device, quant_mode, shape=SMALL._replace(intermediate=intermediate))
    )


@pytest.mark.parametrize("quant_mode", MODES)
def test_padding_rows_and_ids_that_name_no_expert_add_nothing(device, quant_mode):
    case = ExpertCase(device, quant_mode)
    x, ids, shares = (case.arguments[name] for name in ("x", "token_selected_experts", "token_final_scales"))
    shares[:2, 1] = shares[2] = 0
    expected = case.expected()
    ids[0, 1], ids[1, 1], ids[2], x[2] = -1, SMALL.num_experts, -1, torch.nan
    shares[:2, 1] = shares[2] = 1
    actual = case.run()
    assert not actual[2].any()
    live = [0, 1, *range(3, len(x))]
    assert_close(actual[live], expected[live], **({} if quant_mode == "w4a16" else ROUNDED))


def test_a_small_alpha_is_not_folded_into_the_block_scales(device):
    """In E4M3, these scales times alpha would be 0, 1.53, 0.76 and 1.09 times what they should."""
    case = ProductCase(device, m=1, n=4, k=16)
    scales = torch.tensor([[32.0], [64], [128], [448]]).to(torch.float8_e4m3fn)
    case.b = ms.QuantizedTensor("nvfp4", case.b.data, scales, 1.0)
    case.arguments |= {"b_descale": swizzled(scales).to(device).T, "alpha": torch.tensor(2e-5, device=device)}
    torch.testing.assert_close(case.run().cpu().double(), case.expected(), rtol=2**-8, atol=0)


def test_one_input_scale_serves_all_experts(device):
    case = ExpertCase(device)
    one = torch.tensor(0.013, device=device)
    assert_follows_the_formulas(case, input_global_scale=one, fc2_input_scale=one[None])


def test_w1_alpha_alone_is_an_input_scale_and_cancels_out(device):
    case = ExpertCase(device)
    case.w1 = ms.quantize(case.w1.dequantize(), "nvfp4", scale=1.0)
    case.arguments |= as_arguments("w1", case.w1, device) | {"input_global_scale": None}
    alpha = torch.tensor([0.01, 0.02, 0.03, 0.05], device=device)
    assert_follows_the_formulas(case, w1_alpha=alpha)
    assert_close(case.run(w1_alpha=2 * alpha), case.expected(w1_alpha=alpha), **ROUNDED)


def test_compressed_tensors_alphas_divide(device):
    case = ExpertCase(device, "w4a16", source_format="compressed_tensors")
    assert_follows_the_formulas(case, **{name: 1 / case.arguments[name] for name in ("w1_alpha", "w2_alpha")})


def test_alphas_keep_the_power_of_two_that_large_mx_scales_lose(device):
    assert_follows_the_formulas(ExpertCase(device, "mxfp4", gain=2**20))


@pytest.mark.parametrize(("precision", "output"), [("fp4", "out_w4a4"), ("bf16", "out")])
def test_a_modelopt_checkpoint_gives_the_answer_of_transformers(device, precision, output):
    file = golden("moe_relu2_nvfp4")
    up, down = (
        ms.QuantizedTensor("nvfp4", *(file[f"{name}.weight{end}"] for end in ("", "_scale", "_scale_2")))
        for name in ("up_proj", "down_proj")
    )
    first_scale, second_scale = file["up_proj.input_scale"], file["down_proj.input_scale"]
    actual = flashinfer.b12x_fused_moe(
        file["x"].to(device),
        *as_arguments("w1", up, device).values(),
        *as_arguments("w2", down, device).values(),
        file["topk_ids"].to(device),
        file["topk_weights"].to(device),
        up.shape[0],
        file["topk_ids"].shape[1],
        w1_alpha=up.global_scale.to(device),
        w2_alpha=(down.global_scale * (second_scale if precision == "fp4" else 1)).to(device),
        input_global_scale=first_scale.to(device),
        fc2_input_scale=second_scale.to(device),
        activation="relu2",
        activation_precision=precision,
    )
    assert_close(actual, file[output].double(), **(ROUNDED if precision == "fp4" else {}))


def test_other_types_and_a_given_output_change_no_bit(device):
    case = ExpertCase(device)
    arguments, output = case.arguments, torch.empty_like(case.arguments["x"])
    result = case.run(
        w1_weight=arguments["w1_weight"].view(torch.float4_e2m1fn_x2),
        w2_weight_sf=arguments["w2_weight_sf"].view(torch.float8_e4m3fn).contiguous(),
        token_selected_experts=arguments["token_selected_experts"].short(),
        token_final_scales=arguments["token_final_scales"].double(),
        w1_alpha=torch.nn.Parameter(arguments["w1_alpha"].double()),
        quant_mode="W4A4",
        num_local_experts=SMALL.num_experts,
        output=output,
    )
    assert result is output
    assert_same_bits(output, case.run())


def test_no_tokens(device):
    case = ExpertCase(device)
    empty = {name: case.arguments[name][:0] for name in ("x", "token_selected_experts", "token_final_scales")}
    assert case.run(**empty).shape == (0, SMALL.hidden)
    assert ProductCase(device, m=0).run().shape == (0, 40)


@pytest.mark.parametrize("use_cuda_graph", [False, True])
def test_one_wrapper_serves_several_layers(device, use_cuda_graph):
    cases = [ExpertCase(device, seed=seed, activation="gelu_tanh") for seed in range(2)]
    wrapper = flashinfer.B12xMoEWrapper(
        SMALL.num_experts, 2, *SMALL[1:], use_cuda_graph=use_cuda_graph, device=device, activation="gelu_tanh"
    )
    outputs = []
    for case in cases:
        outputs.append(wrapper.run(**case.arguments))
        assert_same_bits(outputs[-1], case.run())
    assert (outputs[0].data_ptr() == outputs[1].data_ptr()) == use_cuda_graph


def test_wrappers_share_an_output(device):
    case, shared = ExpertCase(device), torch.zeros(12, SMALL.hidden, dtype=torch.bfloat16, device=device)
    wrapper = flashinfer.B12xMoEWrapper(
        4, 2, *SMALL[1:], use_cuda_graph=True, max_num_tokens=10, device=device, shared_output=shared
    )
    assert wrapper.run(**case.arguments).data_ptr() == shared.data_ptr()
    assert_same_bits(shared[:9], case.run())
    assert not shared[9:].any()


def as_rank(case):
    """The changes that make the case's four experts a share of seven, and ids that choose them as before."""
    expert_map = torch.tensor([-1, 2, 0, -1, 3, -1, 1], dtype=torch.int32)
    ids = case.arguments["token_selected_experts"]
    global_ids = torch.tensor([2, 6, 1, 4], device=ids.device)[ids]
    global_ids[0], global_ids[1, 0] = 3, 0
    ids[0], ids[1, 0] = -1, -1
    return {"num_experts": 7, "num_local_experts": 4, "expert_map": expert_map.to(ids.device)}, global_ids


@pytest.mark.parametrize("quant_mode", MODES)
def test_a_rank_adds_only_the_experts_that_its_map_names(device, quant_mode):
    case = ExpertCase(device, quant_mode)
    share, ids = as_rank(case)
    wrapper = flashinfer.B12xMoEWrapper(
        **share,
        top_k=2,
        hidden_size=SMALL.hidden,
        intermediate_size=SMALL.intermediate,
        quant_mode=quant_mode,
    )
    expected = case.run()
    assert_same_bits(case.run(**share, token_selected_experts=ids), expected)

    # The function reads the map in every call, and the wrapper has a copy.
    share["expert_map"].copy_(share["expert_map"].flip(0))
    assert_same_bits(case.run(**share, token_selected_experts=6 - ids), expected)
    assert_same_bits(wrapper.run(**case.arguments | {"token_selected_experts": ids}), expected)


BUFFER = torch.empty(8, SMALL.hidden, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shared_static_workspace": object()}, "shared_static_workspace is given.*Leave it out"),
        ({"shared_dynamic_workspace": object()}, "shared_dynamic_workspace is given.*Leave it out"),
        ({"shared_output": BUFFER, "use_cuda_graph": False}, "needs use_cuda_graph=True"),
        (
            {"shared_output": BUFFER[:7]},
            r"shared_output has shape \[7, 160\], but must be \[8 or more, 160\]",
        ),
        ({"shared_output": BUFFER[0]}, r"shared_output has shape \[160\]"),
        ({"shared_output": BUFFER.half()}, "shared_output has dtype torch.float16"),
        ({"expert_map": torch.tensor([0, 1, 1, 3]).int()}, r"expert_map has the places \[0, 1, 1, 3\]"),
    ],
)
def test_wrapper_refusals(options, message):
    usual = {"use_cuda_graph": True, "max_num_tokens": 8, "device": "cpu"}
    with pytest.raises((ValueError, TypeError), match=message):
        flashinfer.B12xMoEWrapper(4, 2, *SMALL[1:], **usual | options)


def test_the_wrapper_holds_calls_to_its_sizes():
    arguments = ExpertCase("cpu").arguments
    wrapper = flashinfer.B12xMoEWrapper(4, 2, *SMALL[1:], use_cuda_graph=True, max_num_tokens=8, device="cpu")
    with pytest.raises(ValueError, match="x has 9 tokens, but max_num_tokens is 8"):
        wrapper.run(**arguments)
    with pytest.raises(ValueError, match=r"w2_weight has shape \[4, 160, 48\], but must be \[4, 160, 32\]"):
        flashinfer.B12xMoEWrapper(4, 2, 160, 64).run(**arguments)
    with pytest.raises(ValueError, match="100"):
        flashinfer.B12xMoEWrapper(4, 2, 160, 100)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_local_experts": 2}, "num_local_experts is 2.*Pass an expert_map"),
        ({"expert_map": torch.arange(4)}, "expert_map has dtype torch.int64"),
        ({"expert_map": torch.arange(5).int()}, r"expert_map has shape \[5\], but must be \[4\]"),
        ({"expert_map": torch.arange(1, 5).int()}, "must have each from 0 to 3 once"),
        ({"output_dtype": torch.float16}, "output_dtype is torch.float16"),
        ({"output": torch.empty(9, 160)}, "output has dtype torch.float32"),
        ({"output": torch.empty(10, 160).bfloat16()}, r"output has shape \[10, 160\]"),
        ({"x": torch.empty(9, 160).half()}, "x has dtype torch.float16"),
        ({"activation": "gelu"}, "activation is 'gelu'"),
        ({"activation": "relu2"}, r"w1_weight has shape \[4, 192, 80\], but must be \[4, 96, 80\]"),
        ({"activation": "relu2", "swiglu_limit": 7}, "swiglu_limit is 7.0, but relu2 has none"),
        ({"swiglu_beta": 3}, "swiglu_beta is 3.0, but silu has none"),
        ({"quant_mode": "fp8"}, "quant_mode is 'fp8'"),
        ({"quant_mode": "mxfp4"}, "w2_weight_sf has shape"),
        ({"source_format": "compressed_tensors"}, "needs quant_mode='w4a16'"),
        ({"num_experts": 5}, r"must be \[5, 160, 48\]"),
        ({"top_k": 3}, r"token_selected_experts has shape \[9, 2\], but must be \[9, 3\]"),
        ({"w1_weight_sf": torch.zeros(4, 192, 10, dtype=torch.uint8)}, "convert_sf_to_mma_layout"),
        ({"w1_alpha": 1.0}, "w1_alpha is of type float"),
        ({"w2_alpha": torch.ones(3)}, "one for each of the 4 experts"),
        ({"fc2_input_scale": None}, "fc2_input_scale is None"),
    ],
)
def test_expert_refusals(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ExpertCase("cpu").run(**changes)


@pytest.mark.parametrize("value", [0.0, torch.nan, torch.inf])
@pytest.mark.parametrize("name", ["input_global_scale", "fc2_input_scale"])
def test_a_scale_that_calibration_missed_is_named(device, name, value):
    case = ExpertCase(device)
    case.arguments[name][3] = value
    for _ in range(2):
        with pytest.raises(ValueError, match=f"{name} is {value} for expert 3"):
            case.run()


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 7, 32), (5, 40, 96), (130, 200, 352), (3, 128, 2048)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_products_follow_the_formula(device, format, m, n, k, dtype):
    case = ProductCase(device, format, m=m, n=n, k=k)
    assert_close(case.run(out_dtype=dtype), case.expected(), dtype=dtype, max_error=MAX_LINEAR_ERROR)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_alpha_is_applied_before_the_output_is_rounded(device, format):
    case = ProductCase(device, format, gain=2**20)
    case.arguments["alpha"] /= 2**20 if format == "nvfp4" else 1
    out = torch.empty(5, 40, dtype=torch.float16, device=device)
    assert case.run(out=out) is out
    assert_close(out, case.expected(), dtype=torch.float16, max_error=MAX_LINEAR_ERROR)


def test_every_layout_gives_the_same_product(device):
    case = ProductCase(device, n=64)
    arguments = case.arguments
    for changes in (
        {"a_descale": swizzled(case.a.scales, 8).to(device), "use_8x4_sf_layout": True},
        {"b_descale": arguments["b_descale"].T.flatten().view(torch.float8_e4m3fn), "backend": "cutlass"},
        {"b": arguments["b"].contiguous().view(torch.float4_e2m1fn_x2), "enable_pdl": False},
        {"backend": "cutedsl_low_latency", "batch_invariant": False},
    ):
        assert_same_bits(case.run(**changes), case.run())


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_on_the_cpu_a_row_of_a_product_does_not_depend_on_its_batch(format):
    case = ProductCase("cpu", format, m=130, k=352)
    whole = case.run(batch_invariant=True)
    for rows in (slice(0, 1), slice(77, 80), slice(100, 130)):
        part = case.run(a=case.a.data[rows], a_descale=swizzled(case.a.scales[rows]), batch_invariant=True)
        assert_same_bits(part, whole[rows])


@pytest.mark.parametrize("backend", ["auto", "trtllm"])
def test_quantising_and_multiplying_comes_near_the_product(device, backend):
    a, b = (torch.randn(rows, 256, generator=seeded(rows)).bfloat16().to(device) for rows in (48, 128))
    a_gain, b_gain = (2688 / matrix.float().abs().max() for matrix in (a, b))
    a_codes, a_sf = flashinfer.nvfp4_quantize(a, a_gain)
    b_codes, b_sf = flashinfer.nvfp4_quantize(b, b_gain, do_shuffle=backend == "trtllm")
    actual = flashinfer.mm_fp4(a_codes, b_codes.T, a_sf, b_sf.T, 1 / (a_gain * b_gain), backend=backend)
    # Each matrix is off by 9.5%, and the two errors add in squares.
    assert_close(actual, a.cpu().double() @ b.cpu().double().T, max_error=0.15, max_token_error=0.2)


class OnGpu(torch.Tensor):
    is_cpu, is_cuda = False, True


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda case: {"block_size": 32}, "block_size is 32 with use_nvfp4=True"),
        (lambda case: {"backend": "cublas"}, "backend is 'cublas'"),
        (lambda case: {"backend": "trtllm"}, "40 rows.*32 at a time"),
        (lambda case: {"b": case.b.data}, r"b has shape \[40, 48\], but must be \[48, 48\]"),
        (lambda case: {"a": unscaled(case.a)}, "a has dtype torch.float64"),
        (lambda case: {"a_descale": case.a.scales}, r"a_descale has shape \[5, 6\].*\[128, 8\]"),
        (
            lambda case: {"b_descale": case.arguments["b_descale"].contiguous()},
            "without copying its transpose",
        ),
        (lambda case: {"use_8x4_sf_layout": True}, "layout_8x4"),
        (lambda case: {"alpha": torch.ones(2)}, "must hold one value"),
        (lambda case: {"alpha": torch.ones(5)}, "a value for each of the 5 rows.*multiply the output's rows"),
        (
            lambda case: {"a": case.a.data.as_subclass(OnGpu), "batch_invariant": True},
            "batch_invariant is True",
        ),
        (lambda case: {"out_dtype": torch.float32}, "out_dtype is torch.float32"),
        (lambda case: {"out": torch.empty(40, 5).half()}, r"out has shape \[40, 5\]"),
    ],
)
def test_product_refusals(change, message):
    case = ProductCase("cpu")
    with pytest.raises((ValueError, TypeError), match=message):
        case.run(**change(case))


@pytest.mark.parametrize(("m", "n", "k"), [(1, 32, 128), (8, 48, 64), (40, 16, 64), (3, 5, 21)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_tinygemm_reads_its_arguments_anew(device, m, n, k, has_bias):
    x, weight, out, bias = (
        torch.empty(shape, dtype=torch.bfloat16, device=device) for shape in ((m, k), (n, k), (m, n), (n,))
    )
    for seed in range(2):
        generator = seeded(seed)
        for tensor in (x, weight, bias):
            tensor.copy_(torch.randn(tensor.shape, generator=generator))
        assert flashinfer.tinygemm_bf16(x, weight, out, bias if has_bias else None) is None
        expected = x.double() @ weight.double().T + has_bias * bias.double()
        assert_close(out, expected.cpu(), max_error=MAX_LINEAR_ERROR)


@pytest.mark.gpu
@pytest.mark.parametrize("has_bias", [False, True])
def test_tinygemm_under_a_graph(has_bias):
    x, weight, out, bias = (
        torch.ones(shape, dtype=torch.bfloat16, device="cuda")
        for shape in ((2, 64), (16, 64), (2, 16), (16,))
    )
    arguments = x, weight, out, bias if has_bias else None
    flashinfer.tinygemm_bf16(*arguments)
    graph, _ = capture(lambda: flashinfer.tinygemm_bf16(*arguments))
    weight.fill_(2)
    bias.fill_(3)
    graph.replay()
    assert (out == 128 + 3 * has_bias).all()


def test_the_manuals_example_runs():
    manual = (ROOT / "docs" / "flashinfer.md").read_text()
    names = {}
    exec("".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), names)
    x, w1, w2 = (names[name].cpu().double() for name in ("x", "w1", "w2"))
    assert_close(names["y"], x @ w1[0].T, max_error=0.15, max_token_error=0.2)
    up, gate = torch.einsum("eik,tk->tei", w1, x).chunk(2, dim=-1)
    outputs = torch.einsum("ehi,tei->teh", w2, torch.nn.functional.silu(gate) * up)
    chosen = outputs.take_along_dim(names["ids"].cpu().long()[..., None], dim=1)
    # Three matrices, each off by 9.5%.
    assert_close(
        names["z"], (chosen * names["shares"].cpu()[..., None]).sum(1), max_error=0.2, max_token_error=0.3
    )


def test_tinygemm_refusals():
    x, weight, out = (torch.ones(shape, dtype=torch.bfloat16) for shape in ((2, 64), (16, 64), (2, 16)))
    with pytest.raises(TypeError, match=r"weight has dtype torch\.float16"):
        flashinfer.tinygemm_bf16(x, weight.half(), out)
    with pytest.raises(ValueError, match=r"out has shape \[16, 2\], but must be \[2, 16\]"):
        flashinfer.tinygemm_bf16(x, weight, out.T)
    with pytest.raises(ValueError, match=r"bias has shape \[1\], but must be \[16\]"):
        flashinfer.tinygemm_bf16(x, weight, out, torch.ones(1).bfloat16())
