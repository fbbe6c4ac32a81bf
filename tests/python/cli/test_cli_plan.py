"""`moesaic plan` prints what `moesaic.plan` returns."""

import json
import os
import subprocess
import sys

import pytest

import moesaic as ms
from moesaic import _native
from moesaic.bench.shapes import GRIDS

QWEN = {"hidden": 2048, "intermediate": 768, "num_experts": 128, "top_k": 8}


def test_both_grids_are_planned_with_no_gpu_and_no_figure_is_cut_in_a_narrow_terminal():
    command = [sys.executable, "-m", "moesaic", "plan", "--gpu", "rtx-pro-6000"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "COLUMNS": "40"}
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    lines = process.stdout.splitlines()
    assert lines[0] == "rtx-pro-6000, SM120, 188 SMs, 101,376 bytes of shared memory a block"
    printed = [tuple(line.split()[:2]) for line in lines if line.endswith("B")]
    grids = GRIDS["cuda"].values()
    assert printed == [(name, str(size)) for grid in grids for name in grid.shapes for size in grid.tokens]


@pytest.mark.parametrize("gpu", ["h100", "b200", "rtx-5090", "dgx-spark", "cpu"])
def test_the_table_and_the_json_hold_the_librarys_plans(moesaic, tmp_path, gpu):
    options = ["--shape", "qwen3-30b-a3b,512x4096", "--tokens", "1,300", "--format", "nvfp4,mxfp4:mxfp8"]
    status, out, _ = moesaic("plan", "--gpu", gpu, *options, "--json", tmp_path / "plans.json")
    document = json.loads((tmp_path / "plans.json").read_text())
    assert (status, document["version"]) == (0, 1)
    assert document["device"]["type"] == ("cpu" if gpu == "cpu" else "cuda")
    cases = [
        (format, input_format, name, sizes, num_tokens)
        for format, input_format in (("nvfp4", None), ("mxfp4", "mxfp8"))
        for name, sizes in (("qwen3-30b-a3b", QWEN), ("512x4096", {"out_features": 512, "in_features": 4096}))
        for num_tokens in (1, 300)
    ]
    rows = [line.split() for line in out.splitlines() if line.endswith("B")]
    for case, cell, row in zip(cases, document["cells"], rows, strict=True):
        format, input_format, name, sizes, num_tokens = case
        plan = ms.plan(format=format, input_format=input_format, num_tokens=num_tokens, gpu=gpu, **sizes)
        assert (cell["format"], cell["input_format"], cell["tokens"]) == (format, input_format, num_tokens)
        assert cell["shape"] == {"name": name, **sizes}
        assert cell["plan"] == vars(plan) | {"tile": plan.tile._asdict()}
        assert row[:4] == [name, str(num_tokens), plan.engine, "{}x{}x{}".format(*plan.tile)]
        assert row[4:7] == [str(plan.stages), f"{plan.shared_bytes:,}", str(plan.num_blocks)]
        workspace_bytes = float(row[7]) * {"kB": 1e3, "MB": 1e6}[row[8]]
        assert workspace_bytes == pytest.approx(plan.workspace_bytes, rel=0.05, abs=500)


def planned(moesaic, options):
    status, out, err = moesaic("plan", *options.split(), "--json", "-")
    assert status == 0, err
    return [cell["plan"] for cell in json.loads(out)["cells"]]


def test_experts_may_be_given_by_their_sizes(moesaic):
    named, sized = planned(moesaic, "--gpu dgx-spark --shape qwen3-30b-a3b,128x2048x768-top8 --tokens 64")
    assert named == sized


@pytest.mark.parametrize(
    ("option", "engine"), [("", "torch"), ("--engine mma", "mma"), ("--engine wgmma", "wgmma")]
)
def test_naming_an_engine_keeps_a_plain_linear_layer_from_torch(moesaic, option, engine):
    (plan,) = planned(moesaic, f"--gpu h100 --shape 512x512 --format bf16 --tokens 64 {option}")
    assert plan["engine"] == engine


def test_the_default_is_this_machines_gpu(moesaic):
    if _native.why_no_gpu():
        status, out, err = moesaic("plan")
        assert (status, out) == (2, "")
        assert "--gpu rtx-pro-6000" in err
    else:
        assert planned(moesaic, "") == planned(moesaic, "--gpu cuda")
