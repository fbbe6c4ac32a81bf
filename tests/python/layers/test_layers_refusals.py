"""Bad input gets an error that names the value, and leaves a live layer as it was."""

import pytest
import torch

import moesaic as ms
from support.cases import Shape, assert_same_bits, random_batch, random_weights, replaced
from support.pairings import Pairing, moe_case

WEIGHTS = random_weights()
UP = WEIGHTS["up"]


@pytest.fixture
def moe(device):
    return ms.MoE(**WEIGHTS, device=device)


def arguments_on(device):
    return random_batch(4).to(device)._asdict()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"gate": None}, ValueError, "gate is missing, but swiglu needs one"),
        ({"up": torch.zeros(8, 128, 256)}, TypeError, r"up has dtype torch.float32.*quantize\(up"),
        (
            {"up": ms.quantize(torch.ones(128, 256), "nvfp4")},
            ValueError,
            r"up has shape \[128, 256\].*\[E, N, K\]",
        ),
        ({"down": UP}, ValueError, r"down has shape \[8, 128, 256\], but must be \[8, 256, 128\]"),
        (
            {"gate": random_weights(Shape(7))["gate"]},
            ValueError,
            r"gate has shape \[7, 128, 256\], but must be \[8,",
        ),
        (
            {"up": ms.quantize(torch.ones(8, 24, 256), "nvfp4")},
            ValueError,
            "intermediate is 24.*multiple of 16",
        ),
        (random_weights(Shape(1025, 16, 16)), ValueError, "num_experts is 1025.*1024"),
        ({"down": torch.zeros(8, 256, 128).bfloat16()}, ValueError, "down is in bf16, but .* all in nvfp4"),
        ({"activation": "gelu"}, ValueError, "activation is 'gelu'.*swiglu, swiglu_oai"),
        ({"activation": torch.relu}, TypeError, "activation is .*relu.*must be a string"),
        ({"activation": "relu2"}, ValueError, "gate is given, but relu2 has none"),
        (
            {"activation": "relu2", "gate": None, "gate_bias": torch.zeros(8, 128)},
            ValueError,
            "gate_bias is given, but relu2 has no gate",
        ),
        ({"activation": ms.Activation("swiglu", limit=0)}, ValueError, "limit is 0, but must be above 0"),
        ({"activation": ms.Activation("swiglu", alpha=torch.nan)}, ValueError, "alpha is nan"),
        ({"gate_bias": torch.zeros(128)}, ValueError, r"gate_bias has shape \[128\], but must be \[8, 128\]"),
        ({"up_bias": torch.zeros(8, 128).long()}, ValueError, "up_bias has dtype int64"),
        ({"down_bias": 0.0}, TypeError, "down_bias is of type float"),
        ({"input_format": "int8"}, ValueError, "input_format is 'int8', which is not supported"),
        ({"input_format": "mxfp4"}, ValueError, "input_format is 'mxfp4'.*nvfp4 weights. Use None or nvfp4"),
        ({"input_format": "nvfp4"}, ValueError, r"input_scales\[0\] is missing"),
        ({"input_format": "nvfp4", "input_scales": torch.ones(2)}, TypeError, "must be a pair"),
        (
            {"input_format": "nvfp4", "input_scales": (1.0, torch.ones(7))},
            ValueError,
            r"input_scales\[1\] has shape \[7\], but must be \[8\]",
        ),
        ({"input_scales": (1.0, 1.0)}, ValueError, r"input_scales\[0\] is given, but input_format None"),
        ({"input_scales": (torch.ones(8), 1.0)}, ValueError, "input_scales is given, but input_format None"),
        ({"expert_map": torch.arange(9)}, ValueError, r"expert_map\[8\] is 8, but must be from 0 to 7"),
        ({"expert_map": torch.zeros(8)}, TypeError, "expert_map has dtype torch.float32"),
        ({"expert_map": torch.arange(8)[None]}, ValueError, r"expert_map has shape \[1, 8\]"),
        ({"deterministic": "no"}, TypeError, "deterministic is 'no'"),
        ({"engine": "umma"}, ValueError, "engine is 'umma'.*mma, wgmma, block_scaled, wgmma_wide or tcgen05"),
        ({"engine": "mma"}, ValueError, "engine is 'mma', which needs a GPU"),
        ({"max_sms": 4}, ValueError, "max_sms is 4, but the device is the CPU"),
        ({"max_sms": 4.5}, TypeError, "max_sms is 4.5"),
        ({"device": "meta"}, ValueError, "device is 'meta'"),
        ({"device": "gpu"}, ValueError, "device is 'gpu'"),
    ],
)
def test_building(options, error, message):
    with pytest.raises(error, match=message):
        ms.MoE(**(WEIGHTS | options))


@pytest.mark.parametrize(
    ("kind", "name"), [("geglu", "alpha"), ("geglu_tanh", "alpha"), ("relu2", "alpha"), ("relu2", "beta")]
)
def test_a_parameter_that_an_activation_lacks(kind, name):
    with pytest.raises(ValueError, match=f"{name} is 1.0, but {kind} has none"):
        ms.Activation(kind, **{name: 1.0})


@pytest.mark.parametrize("value", [0, -1, torch.nan, torch.inf])
@pytest.mark.parametrize("gemm_idx", [0, 1])
def test_an_input_scale_that_calibration_never_reached(device, gemm_idx, value):
    scales = torch.ones(2, 8)
    scales[gemm_idx, 5] = value
    with pytest.raises(ValueError, match="expert 5"):
        ms.MoE(**WEIGHTS, input_format="nvfp4", input_scales=tuple(scales), device=device)


@pytest.mark.parametrize(
    ("input_format", "tokens", "message"),
    [
        (None, lambda x: ms.quantize(x, "fp8_channel"), "x .*fp8_channel"),
        ("fp8_block", lambda x: ms.quantize(x, "fp8_channel"), "x .*fp8_channel"),
        ("fp8_block", lambda x: ms.quantize(x, "fp8_block"), "128"),
        ("fp8_channel", lambda x: ms.quantize(x[:, :32], "fp8_channel"), r"x has shape \[4, 32\]"),
        ("fp8_channel", lambda x: ms.quantize(x[None], "fp8_channel"), r"must be \[tokens, hidden\]"),
    ],
)
def test_quantised_tokens_that_the_layer_does_not_take(input_format, tokens, message):
    case = moe_case(Pairing("fp8_block", input_format), 4)
    x, *routing = case.inputs
    with pytest.raises(ValueError, match=message):
        ms.MoE(**case.arguments)(tokens(x), *routing)


def test_a_gpu_that_cannot_be_used_is_refused_with_the_reason():
    with pytest.raises(RuntimeError, match=r"for the CPU alone, because|CUDA finds no GPU|no device cuda:99"):
        ms.MoE(**WEIGHTS, device="cuda:99")


@pytest.mark.gpu
@pytest.mark.parametrize("max_sms", [0, 1000])
def test_max_sms_must_be_within_the_gpus(max_sms):
    num_sms = torch.cuda.get_device_properties().multi_processor_count
    with pytest.raises(ValueError, match=f"max_sms is {max_sms}, but must be from 1 to {num_sms}"):
        ms.MoE(**WEIGHTS, device="cuda", max_sms=max_sms)


@pytest.mark.parametrize("name", ["gate", "up", "down"])
class TestScales:
    def check_refused(self, moe, message, name, **members):
        weights, before = dict(random_weights(seed=1)), moe.packed.clone()
        weights[name] = replaced(weights[name], **members)
        with pytest.raises(ValueError, match=message):
            moe.load_weights(**weights)
        assert_same_bits(moe.packed, before)

    @pytest.mark.parametrize(("code", "value"), [(0x7F, "nan"), (0xFF, "nan"), (0xB8, "-1")])
    def test_a_block_scale_that_is_nan_or_negative(self, moe, name, code, value):
        scales = WEIGHTS[name].scales.clone()
        scales.view(torch.uint8)[5, 77, 3] = scales.view(torch.uint8)[6, 0, 0] = code
        self.check_refused(
            moe, f"{name} has block scale {value} at expert 5, row 77, block 3", name, scales=scales
        )

    @pytest.mark.parametrize(
        ("value", "message"),
        [
            (torch.nan, "global scale nan for expert 5"),
            (torch.inf, "global scale inf for expert 5"),
            (1e37, r"global scale 1e\+37 for expert 5"),
            (1e36, r"a weight beyond bfloat16's 3.39e\+38 at expert 5"),
        ],
    )
    def test_a_global_scale_that_is_not_finite_or_too_large(self, moe, name, value, message):
        global_scale = WEIGHTS[name].global_scale.clone()
        global_scale[5] = value
        self.check_refused(moe, f"{name} has {message}", name, global_scale=global_scale)


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("x", lambda x: x.float(), ValueError, "x has dtype float32, but must be bfloat16 or float16"),
        ("x", lambda x: x.bool(), ValueError, "has dtype bool"),
        ("x", lambda x: x[:, :128], ValueError, r"x has shape \[4, 128\], but must be \[4, 256\]"),
        ("x", lambda x: x[0, 0], ValueError, r"x has shape \[\]"),
        ("x", lambda x: x.to("meta"), ValueError, "x is on meta"),
        ("x", lambda x: x.tolist(), TypeError, "x is of type list"),
        (
            "topk_ids",
            lambda ids: ids.float(),
            ValueError,
            "topk_ids has dtype float32, but must be int32 or int64",
        ),
        ("topk_ids", lambda ids: ids[:3], ValueError, r"topk_ids has shape \[3, 2\], but must be \[4, 2\]"),
        ("topk_ids", lambda ids: ids[:, 0], ValueError, r"topk_ids has shape \[4\]"),
        ("topk_ids", lambda ids: ids[:, :0], ValueError, "top_k is 0"),
        ("topk_ids", lambda ids: ids.repeat(1, 17), ValueError, "top_k is 34, but must be from 1 to 32"),
        ("topk_weights", lambda w: w.double(), ValueError, "topk_weights has dtype float64"),
        (
            "topk_weights",
            lambda w: w[:, :1],
            ValueError,
            r"topk_weights has shape \[4, 1\], but must be \[4, 2\]",
        ),
        ("out", lambda out: out.float(), ValueError, "out has dtype float32, but must be bfloat16"),
        ("out", lambda out: out[:3], ValueError, r"out has shape \[3, 256\], but must be \[4, 256\]"),
        (
            "out",
            lambda out: out[:1].expand(4, -1),
            ValueError,
            r"strides \[0, 1\], so its elements may overlap",
        ),
        (
            "workspace",
            lambda memory: memory[:-1],
            ValueError,
            r"workspace has \d+ bytes, but 4 tokens at top_k 2 need",
        ),
        ("workspace", lambda memory: memory.repeat(2)[::2], ValueError, "workspace .* must be contiguous"),
    ],
)
def test_calling(moe, device, name, spoil, error, message):
    arguments = arguments_on(device)
    valid = arguments | {
        "out": torch.empty_like(arguments["x"]),
        "workspace": torch.empty(moe.workspace_bytes(4, 2), dtype=torch.uint8, device=device),
    }
    with pytest.raises(error, match=message):
        moe(**(arguments | {name: spoil(valid[name])}))


def test_what_is_written_may_overlap_nothing_else(moe, device):
    x, ids, weights = random_batch(4).to(device)
    memory = x.new_zeros(moe.workspace_bytes(4, 2))
    rows = memory[: 5 * 256].view(5, 256)
    with pytest.raises(ValueError, match="out overlaps x"):
        moe(rows[:4], ids, weights, out=rows[1:])
    with pytest.raises(ValueError, match="out overlaps topk_weights"):
        moe(x, ids, rows[:4, :2], out=rows[:4])
    with pytest.raises(ValueError, match="workspace overlaps x"):
        moe(rows[:4], ids, weights, workspace=memory)
    with pytest.raises(ValueError, match="workspace overlaps out"):
        moe(x, ids, weights, out=rows[:4], workspace=memory)
    with pytest.raises(ValueError, match="workspace overlaps packed"):
        moe(x, ids, weights, workspace=moe.packed)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["x", "topk_ids", "topk_weights", "out", "workspace"])
def test_an_argument_on_another_device(name):
    moe = ms.MoE(**WEIGHTS, device="cuda:0")
    strays = arguments_on("cpu") | {
        "out": random_batch(4).x,
        "workspace": torch.empty(1 << 20, dtype=torch.uint8),
    }
    with pytest.raises(ValueError, match=f"{name} is on cpu, but the layer is on cuda:0"):
        moe(**(arguments_on("cuda:0") | {name: strays[name]}))
