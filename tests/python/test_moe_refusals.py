"""Bad input gets an error that names the value, and leaves a live layer as it was."""

import pytest
import torch

import moesaic as ms
from cases import Shape, assert_same_bits, random_batch, random_weights, replaced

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
        ({"gate": None}, ValueError, "gate is None, but swiglu needs one"),
        ({"up": torch.zeros(8, 128, 256)}, TypeError, r"up is of type Tensor.*quantize\(up"),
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
        ({"activation": "geglu"}, ValueError, "activation is 'geglu'.*Use swiglu"),
        ({"gate_bias": torch.zeros(8, 128)}, ValueError, "gate_bias is given"),
        ({"up_bias": torch.zeros(8, 128)}, ValueError, "up_bias is given"),
        ({"down_bias": torch.zeros(8, 256)}, ValueError, "down_bias is given"),
        ({"input_format": "nvfp4"}, ValueError, "input_format is 'nvfp4'"),
        ({"input_scales": (torch.ones(()), torch.ones(()))}, ValueError, "input_scales is given"),
        ({"expert_map": torch.arange(8)}, ValueError, "expert_map is given"),
        ({"deterministic": False}, ValueError, "deterministic is False"),
        ({"engine": "tcgen05"}, ValueError, "engine is 'tcgen05'.*mma or wgmma"),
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
        ("x", lambda x: x.half(), ValueError, "x has dtype float16, but must be bfloat16"),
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
