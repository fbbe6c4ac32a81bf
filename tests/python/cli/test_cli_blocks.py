"""`--block` and `--batch-invariant`, of `moesaic run` and `moesaic bench`."""

import json

import pytest
import torch

import moesaic as ms
from moesaic.bench import plot
from moesaic.bench.blocks import random_block
from moesaic.bench.contenders import Ours
from moesaic.bench.formats import Formats
from moesaic.bench.measure_block import Whole
from moesaic.bench.shapes import find_blocks
from support import tiny_models

GATED, PLAIN = "8x128x64-top2+128", "8x128x64-top2"


def cells(moesaic, *arguments):
    status, out, err = moesaic(*arguments, "--json", "-")
    assert status == 0, err
    return json.loads(out)["cells"]


@pytest.mark.parametrize("formats", ["nvfp4", "nvfp4:nvfp4", "fp8_block:fp8_block", "fp16"])
def test_a_block_is_timed_beside_its_routed_experts_and_its_parts(moesaic, device, formats):
    shapes = "8x128x128-top2+128,8x128x128-top2"
    options = "--shape", shapes, "--tokens", "1,130", "--format", formats, "--device", device
    found = cells(moesaic, "bench", "--block", *options)
    assert [(cell["kind"], cell["shape"]["shared_intermediate"]) for cell in found] == [
        ("blocks", size) for size in (128, 128, 0, 0)
    ]
    for cell in found:
        for timed in (cell, cell["block"]["routed"], cell["block"]["parts"]):
            assert timed["us"] > 0
            assert 0 < timed["error"] < cell["error_limit"]
        assert (cell["block"]["launches"] == 1) == (device.type == "cuda" and cell["tokens"] == 1)


def test_the_floor_counts_the_router_and_the_shared_experts_in_their_own_format(moesaic, device):
    options = "--shape", GATED, "--tokens", 1, "--device", device, "--shared-format", "bf16"
    (cell,) = cells(moesaic, "run", "--block", *options)
    routed, dense = 2 * 3 * 128 * 64, 3 * 128 * 128 + (8 + 1) * 128
    assert cell["shape"]["shared_format"] == "bf16"
    assert cell["floor"]["read_bytes"] == routed * 9 / 16 + 2 * dense + 2 * 2 * 128
    assert cell["floor"]["flops"] == 2 * (routed + dense)


def test_each_copy_of_a_block_has_all_its_weights_to_itself():
    workload = random_block(*find_blocks([GATED], None), Formats("nvfp4"), torch.device("cpu"), None, False)
    whole = Whole(workload, Ours(workload.routed, 1), workload.block.workspace_bytes(1))
    call = next(workload.calls(1))
    before = workload.block(call.x)
    for idx in range(4):  # The routed experts, the router, the shared experts and their gate.
        weights = whole.copy_weights(list(range(8)))
        weights[idx].zero_()
        whole.run(weights, call, out := torch.empty_like(before))
        assert not out.equal(before)
    assert workload.block(call.x).equal(before)


def test_a_block_that_drops_its_shared_experts_is_caught(moesaic, monkeypatch):
    monkeypatch.setattr(
        ms.MoEBlock, "forward", lambda self, x, out, **_: self.experts(x, *self.router(x), out=out)
    )
    status, out, _ = moesaic("run", "--block", "--shape", GATED, "--device", "cpu")
    assert status == 1
    assert "OVER the limit" in out


def test_the_table_and_the_plot_show_what_is_beside_a_block(moesaic, device, tmp_path):
    options = "--shared-format", "bf16", "--batch-invariant", "--device", device, "--plot", tmp_path / "a.svg"
    status, out, _ = moesaic(
        "bench", "--block", "--shape", GATED, "--tokens", "1,2", *options, "--json", tmp_path / "a"
    )
    title = "Blocks in nvfp4, shared experts in bf16, batch-invariant"
    assert status == 0
    assert all(words in out for words in (title, "routed / ours", "parts / ours"))
    assert ("launches" in out) == (device.type == "cuda")
    panel = plot.read_report(json.loads((tmp_path / "a").read_text()))[1][title][GATED]
    assert {series.label: list(curve) for series, curve in panel.peers.items()} == {
        "Routed experts alone": [1, 2],
        "Parts launched apart": [1, 2],
    }


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_next", "deepseek_v3", "gpt_oss"])
def test_run_takes_a_block_of_a_checkpoint(moesaic, device, tmp_path, name):
    folder = tiny_models.save(tiny_models.family(name), tmp_path)
    status, out, err = moesaic("run", folder, "--block", "--device", device)
    assert status == 0, err
    assert all(f"\n{label}  " in out for label in ("Routed", "Parts"))
    assert ("a shared one" in out) == (name in ("qwen3_next", "deepseek_v3"))


@pytest.mark.parametrize(
    "arguments",
    [
        "run --shape small",
        "run --shape 64x128",
        f"run --block --shape {GATED}",
        "run MODEL",
        "run MODEL --block",
        "bench --shape small,64x128 --tokens 2 --peers none",
        f"bench --block --shape {GATED} --tokens 2",
    ],
)
def test_batch_invariant_reaches_every_layer_that_is_timed(moesaic, monkeypatch, tmp_path, arguments):
    if "MODEL" in arguments:
        arguments = arguments.replace(
            "MODEL", str(tiny_models.save(tiny_models.family("qwen3_next"), tmp_path))
        )
    seen = set()
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, *_: seen.update(
            part.batch_invariant for part in module.modules() if hasattr(part, "packed")
        )
    ):
        status, out, err = moesaic(*arguments.split(), "--batch-invariant", "--json", "-")
    assert status == 0, err
    assert json.loads(out)["batch_invariant"]
    assert seen == {True}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("run --shared-format bf16", "only for --block"),
        ("run --block --shared-format bf16", "has no shared experts"),
        (f"run --block --shape {GATED} --shared-format fp16", "for both, or for neither"),
        (f"run --block --shape {GATED} --shared-format fp3", "fp3"),
        (f"run --block --shape {PLAIN}+7", "the shared experts of"),
        ("run --block --shape 64x128", "There is no block"),
        ("bench --block --shape deepseek-v3", "There is no block"),
        ("bench --block --routing skewed", "--routing is not for --block"),
        ("bench --block --peers torch", "--peers is not for --block"),
        ("bench --block --startup", "--startup is not for --block"),
        ("bench --block --ranks 2", "--block is not for --ranks"),
        ("bench --batch-invariant --ranks 2", "--batch-invariant is not for --ranks"),
    ],
)
def test_what_would_have_no_effect_is_refused(moesaic, arguments, words):
    status, _, err = moesaic(*arguments.split())
    assert status != 0
    assert words in err
