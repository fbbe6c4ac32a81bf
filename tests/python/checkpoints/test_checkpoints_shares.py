"""With tp and ep, load_moe reads one rank's share, and the ranks' parts add up to the layer."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import moesaic as ms
from moesaic._reference import relative_l2
from moesaic._weights.experts import decode, encode, token_dtype
from moesaic._weights.quantized import QUANTIZED_FORMATS
from moesaic.checkpoints.files import Checkpoint
from moesaic.checkpoints.share import Split, find_share
from support.tiny_models import HIDDEN, NUM_EXPERTS, expert_block, granite, qwen3, save

LAYER = 1
INTERMEDIATE = 288  # Two blocks of 128 and a partial one.
STEPS = {
    "nvfp4": 16,
    "mxfp4": 32,
    "mxfp8": 32,
    "fp8_block": 128,
    "fp8_channel": 1,
    "fp8_tensor": 1,
    "bf16": 1,
    "fp16": 1,
}
SCALED_BY_SLICE = ("nvfp4", "fp8_channel", "fp8_tensor")
TOLERANCE = 6e-3  # A layer's own. Each part is rounded to 16 bits once, as the whole is.


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    built = {"granite": granite(intermediate=INTERMEDIATE), "qwen3": qwen3(intermediate=INTERMEDIATE)}
    return {name: (model, save(model, tmp_path_factory.mktemp(name))) for name, model in built.items()}


@pytest.fixture
def folder(models):
    return models["qwen3"][1]


def load(folder, **arguments):
    return ms.load_moe(folder, **{"layer": LAYER, "format": "nvfp4"} | arguments)


def tokens(format="bf16"):
    return torch.randn(24, HIDDEN, generator=torch.Generator().manual_seed(1)).to(token_dtype(format))


def load_all(folder, tp_size, ep_size, **arguments):
    ranks = itertools.product(range(tp_size), range(ep_size))
    return [load(folder, tp=(tp, tp_size), ep=(ep, ep_size), **arguments) for tp, ep in ranks]


def sum_of_parts(blocks, x):
    return sum(block(x).double() for block in blocks)


def reference(model, x, routing, format, widths):
    """The layer in FP64, on transformers' own matrices, quantised in slices of these widths."""
    experts = expert_block(model, LAYER).experts

    def rounded(matrices, dim):
        slices = matrices.detach().split(widths, dim)
        return torch.cat([decode(encode(part.contiguous(), format)) for part in slices], dim).double()

    gate, up = (rounded(matrices, 1) for matrices in experts.gate_up_proj.chunk(2, dim=1))
    down, (ids, weights), x = rounded(experts.down_proj, 2), routing, x.double()
    gated = torch.nn.functional.silu(x @ gate.mT) * (x @ up.mT)
    chosen = (gated @ down.mT)[ids.long(), torch.arange(len(x))[:, None]]
    return (chosen * weights.double()[..., None]).sum(1)


@settings(max_examples=300)
@given(st.data(), st.sampled_from(list(STEPS)), st.integers(1, 40), st.integers(1, 3000))
def test_shares_tile_the_layer(data, format, num_experts, intermediate):
    config, step = SimpleNamespace(num_experts=num_experts, intermediate=intermediate), STEPS[format]
    tp_size = data.draw(st.integers(1, min(12, -(-intermediate // step))))
    ep_size = data.draw(st.integers(1, num_experts))
    shares = [
        [find_share(config, format, tp=Split(tp, tp_size), ep=Split(ep, ep_size)) for tp in range(tp_size)]
        for ep in range(ep_size)
    ]
    expert_runs = [row[0].experts for row in shares]
    channel_runs = [range(share.channels.start, share.channels.stop) for share in shares[0]]
    for ep, tp in itertools.product(range(ep_size), range(tp_size)):
        assert shares[ep][tp] == (expert_runs[ep], shares[0][tp].channels)
    for runs, count, unit in ((expert_runs, num_experts, 1), (channel_runs, intermediate, step)):
        assert list(itertools.chain(*runs)) == list(range(count))
        assert all(run.start % unit == 0 for run in runs)
        lengths = [-(-len(run) // unit) for run in runs]
        assert lengths == sorted(lengths, reverse=True)
        assert lengths[-1] >= max(1, lengths[0] - 1)


@pytest.mark.parametrize("format", STEPS)
@settings(max_examples=6)
@given(
    name=st.sampled_from(["granite", "qwen3"]),
    tp_size=st.sampled_from([2, 3, 1]),
    ep_size=st.sampled_from([4, 1, 2, NUM_EXPERTS]),
)
def test_parts_add_up_to_the_layer(models, device, format, name, tp_size, ep_size):
    (model, folder), x = models[name], tokens(format)
    blocks = load_all(folder, tp_size, ep_size, format=format, device=device)
    widths = [block.experts.intermediate for block in blocks[::ep_size]]
    routing = [values.cpu() for values in blocks[0].router(x.to(device))]
    expected = reference(model, x, routing, format, widths if format in SCALED_BY_SLICE else [INTERMEDIATE])
    assert relative_l2(sum_of_parts(blocks, x.to(device)).cpu(), expected) < TOLERANCE


@pytest.mark.parametrize("format", SCALED_BY_SLICE)
def test_scales_from_slices_cost_no_accuracy(folder, format):
    x = tokens()
    exact = load(folder, format="bf16")(x)
    whole_error = relative_l2(load(folder, format=format)(x), exact)
    # Two roundings of the same values differ by chance, by a few percent of their error.
    assert relative_l2(sum_of_parts(load_all(folder, 4, 1, format=format), x), exact) < 1.1 * whole_error


@pytest.mark.parametrize(
    ("format", "input_format"), [("mxfp4", "mxfp8"), ("mxfp4", "fp8_block"), ("fp8_channel", "fp8_channel")]
)
def test_a_share_may_round_its_inputs(folder, format, input_format):
    blocks, x = load_all(folder, 2, 2, format=format, input_format=input_format), tokens()
    assert 1e-2 < relative_l2(sum_of_parts(blocks, x), load(folder, format=format)(x)) < 1e-1  # Four bits.


def test_a_rank_holds_the_whole_layers_rows_for_its_experts(folder):
    whole, blocks = load(folder), load_all(folder, 1, 4)
    assert [block.experts.expert_map.tolist() for block in blocks] == [
        [0, 1, -1, -1, -1, -1],
        [-1, -1, 0, 1, -1, -1],
        [-1, -1, -1, -1, 0, -1],
        [-1, -1, -1, -1, -1, 0],
    ]
    assert torch.equal(torch.cat([block.experts.packed for block in blocks]), whole.experts.packed)
    assert all(torch.equal(block.router.weight, whole.router.weight) for block in blocks)
    assert whole.experts.expert_map is None


@pytest.mark.parametrize(
    ("format", "widths"),
    [
        ("nvfp4", [80, 80, 64, 64]),
        ("mxfp4", [160, 128]),
        ("fp8_block", [256, 32]),
        ("fp8_block", [64, 64, 128, 32]),  # With more ranks than blocks, some share one.
        (None, [58, 58, 58, 57, 57]),
    ],
)
def test_tp_cuts_between_scale_blocks(folder, format, widths):
    blocks = load_all(folder, len(widths), 1, format=format)
    assert [block.experts.intermediate for block in blocks] == widths


@pytest.mark.parametrize("format", [None, "nvfp4"])
def test_other_experts_tensors_are_not_opened(folder, format, monkeypatch):
    keys, tensor = set(), Checkpoint.tensor
    monkeypatch.setattr(Checkpoint, "tensor", lambda self, key: keys.add(key) or tensor(self, key))
    load(folder, format=format, ep=(1, 3))
    ours = (f"experts.{idx}.{matrix}_proj" for idx in (2, 3) for matrix in ("gate", "up", "down"))
    assert keys == {f"model.layers.{LAYER}.mlp.{name}.weight" for name in ("gate", *ours)}


@pytest.mark.parametrize("format", ["nvfp4", "fp8_channel", "bf16"])
def test_nothing_outside_the_share_of_a_stacked_tensor_is_used(models, format, tmp_path):
    """All else is made NaN, which the loader refuses wherever it reads one."""
    folder, experts, channels = models["granite"][1], slice(2, 4), slice(144, 288)
    tensors = load_file(folder / "model.safetensors")
    for name, shape, share in (
        ("input", (NUM_EXPERTS, 2, INTERMEDIATE, HIDDEN), (experts, slice(None), channels)),
        ("output", (NUM_EXPERTS, HIDDEN, INTERMEDIATE), (experts, slice(None), channels)),
    ):
        key = f"model.layers.{LAYER}.block_sparse_moe.{name}_linear.weight"
        stored, tensors[key] = tensors[key], torch.full_like(tensors[key], torch.nan)
        tensors[key].view(shape)[share] = stored.view(shape)[share]
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())

    ours = {"format": format, "tp": (1, 2), "ep": (1, 3)}
    assert torch.equal(load(tmp_path, **ours)(tokens()), load(folder, **ours)(tokens()))
    for other, expert_idx in (({"tp": (0, 2)}, 2), ({"ep": (2, 3)}, 4)):
        with pytest.raises(ValueError, match=f"Expert {expert_idx} of .* holds NaN"):
            load(tmp_path, **ours | other)


@pytest.mark.parametrize("format", QUANTIZED_FORMATS)
@pytest.mark.parametrize("share", [{}, {"tp": (1, 3), "ep": (1, 2)}, {"tp": (1, 4)}], ids=str)
def test_stacked_experts_are_quantised_at_once_as_they_would_be_singly(models, format, share, monkeypatch):
    def packed():
        return load(models["granite"][1], format=format, **share).experts.packed

    with monkeypatch.context() as patch:
        patch.delattr("moesaic.checkpoints.experts.stack")
        at_once = packed()
    monkeypatch.setattr("moesaic.checkpoints.experts.is_quantized_in_place", lambda *_: False)
    assert torch.equal(at_once, packed())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ep": (0, 7)}, r"ep is \(0, 7\).*only 6 experts.*at most 6"),
        ({"tp": (0, 19)}, r"tp is \(0, 19\).*288, is only 18 of nvfp4's scale blocks of 16.*at most 18"),
        ({"tp": (0, 289), "format": "fp8_block"}, r"tp is \(0, 289\).*only 288"),
        ({"tp": (0, 289), "format": None}, r"tp is \(0, 289\).*288, is smaller.*at most 288"),
        ({"tp": (2, 2)}, r"tp is \(2, 2\), but its rank must be from 0 to 1"),
        ({"ep": (-1, 2)}, r"ep is \(-1, 2\), but its rank must be from 0 to 1"),
        ({"ep": (0, 0)}, r"ep is \(0, 0\), but its size must be at least 1"),
        ({"tp": (0, 2), "format": "int3"}, "int3"),
    ],
)
def test_a_bad_split_is_refused(folder, arguments, message):
    with pytest.raises(ValueError, match=message):
        load(folder, **arguments)


@pytest.mark.parametrize("value", [2, None, "01", (0,), (0, 1, 2), (0, 2.0), (False, True)])
@pytest.mark.parametrize("name", ["tp", "ep"])
def test_a_split_must_be_two_integers(folder, name, value):
    with pytest.raises(TypeError, match=rf"^{name}.*must be (\(rank, size\)|an integer)"):
        load(folder, **{name: value})


def test_a_split_may_be_a_list(folder):
    assert load(folder, tp=[1, 2], ep=[1, 2]).experts.num_experts == 3
