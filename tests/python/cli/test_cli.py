"""The moesaic command, as a user meets it."""

import json
import os
import subprocess
import sys
from importlib import metadata

import pytest
import torch

import moesaic as ms
from moesaic import __version__
from moesaic.bench import memory
from moesaic.bench.contenders import Ours
from moesaic.bench.formats import Formats
from moesaic.bench.model_layers import checkpoint_workload
from moesaic.bench.shapes import GRIDS, Grid
from support import tiny_models


def facts(text):
    """The lines of `moesaic run`, by label."""
    return {label: fact.strip() for label, _, fact in (line.partition("  ") for line in text.splitlines())}


def test_version(moesaic):
    assert moesaic("--version") == (0, f"moesaic {metadata.version('moesaic')}\n", "")


def test_run_needs_no_argument_no_network_and_no_gpu():
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "moesaic", "run"]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    printed = facts(process.stdout)
    assert list(printed) == ["Device", "No GPU", "Layer", "Batch", "Plan", "Time", "Floor", "Error"]
    assert "within the limit" in printed["Error"]


def test_run_takes_a_layer_of_a_checkpoint(moesaic, device, tmp_path):
    folder = tiny_models.save(tiny_models.granite(), tmp_path)
    status, out, _ = moesaic("run", folder, "--layer", 2, "--tokens", 5, "--device", device, "--json", "-")
    (cell,) = json.loads(out)["cells"]
    assert status == 0
    assert (cell["shape"]["name"], cell["shape"]["hidden"]) == (f"{folder}, layer 2", tiny_models.HIDDEN)
    assert cell["tokens"] == 5
    assert 0 < cell["error"] < 6e-3


@pytest.mark.parametrize(
    ("options", "words"),
    [("--format fp16", "in fp16"), ("--format mxfp4 --input-format mxfp8", "in mxfp4 with mxfp8 inputs")],
)
def test_run_puts_a_checkpoint_in_the_format_asked_for(moesaic, tmp_path, options, words):
    status, out, _ = moesaic("run", tiny_models.save(tiny_models.granite(), tmp_path), *options.split())
    assert status == 0
    assert facts(out)["Layer"].endswith(words)


def test_run_has_no_stored_input_scales_for_a_checkpoint(moesaic, tmp_path):
    status, _, err = moesaic(
        "run", tiny_models.save(tiny_models.granite(), tmp_path), "--input-format", "nvfp4"
    )
    assert status == 2
    assert "needs calibrated scales" in err


def test_run_takes_a_linear_layer(moesaic, device):
    options = ["--shape", "100x64", "--format", "bf16", "--tokens", 300, "--device", device]
    printed = facts(moesaic("run", *options).out)
    assert (printed["Layer"], printed["Batch"]) == ("100x64: linear, from 64 to 100, in bf16", "300 tokens")
    assert "within the limit of 3e-03" in printed["Error"]
    if device.type == "cuda":
        assert printed["Plan"] == "torch's own product"


@pytest.mark.parametrize(
    ("name", "routing"),
    [
        ("gpt_oss", None),
        ("nemotron_h with Mamba and a latent", None),
        ("deepseek_v4 by hash", "uniform"),
        ("mellum", "uniform"),  # Only transformers knows its experts.
    ],
)
def test_run_measures_the_experts_that_from_pretrained_builds(moesaic, tmp_path, name, routing):
    sizes = {"moe_intermediate_size": 96, "num_experts": 6} if name == "mellum" else {}
    folder = tiny_models.save(tiny_models.family(name, **sizes), tmp_path)
    status, out, _ = moesaic("run", folder, "--layer", 1, "--device", "cpu", "--json", "-")
    (cell,) = json.loads(out)["cells"]
    assert (status, cell["routing"]) == (0, routing)
    assert 0 < cell["error"] < 6e-3
    measured = checkpoint_workload(str(folder), 1, Formats("nvfp4"), torch.device("cpu")).layer
    built = tiny_models.expert_block(ms.from_pretrained(folder, "nvfp4")).experts
    assert (repr(measured), measured.packed.tolist()) == (repr(built), built.packed.tolist())


def test_run_takes_the_largest_linear_layer_of_a_model_without_experts(moesaic, tmp_path):
    folder = tiny_models.save(tiny_models.family("llama", intermediate_size=96), tmp_path)
    printed = facts(moesaic("run", folder, "--layer", 1, "--device", "cpu").out)
    assert printed["Layer"].endswith("model.layers.1.mlp.gate_proj: linear, from 64 to 96, in nvfp4")
    assert "within the limit" in printed["Error"]
    assert "that has a linear layer, such as 1" in moesaic("run", folder, "--layer", 2).err


def test_run_defaults_to_the_first_layer_with_experts(moesaic, tmp_path):
    folder = tiny_models.save(tiny_models.qwen3(mlp_only_layers=[0, 1]), tmp_path)
    assert ", layer 2:" in facts(moesaic("run", folder).out)["Layer"]
    assert "that has experts, such as 2" in moesaic("run", folder, "--layer", 0).err


def test_run_says_when_the_weights_may_be_in_cache(moesaic):
    assert "stayed in cache" in facts(moesaic("run", "--shape", "small").out)["Note"]


def test_a_path_is_never_read_as_markup(moesaic, tmp_path):
    folder = tiny_models.save(tiny_models.granite(), tmp_path / "[bold]:smile:[" / "x]")
    assert str(folder) in moesaic("run", folder).out
    assert str(folder / "absent") in moesaic("run", folder / "absent").err


@pytest.mark.parametrize("command", ["run", "bench"])
@pytest.mark.parametrize("factor", [1.01, float("nan")])
def test_a_wrong_answer_fails_the_command(moesaic, monkeypatch, tmp_path, command, factor):
    run = Ours.run

    def run_wrongly(self, weights, call, out):
        run(self, weights, call, out)
        out.mul_(factor)

    monkeypatch.setattr(Ours, "run", run_wrongly)
    status, out, err = moesaic(command, "--shape", "small", "--tokens", 2, "--json", tmp_path / "out.json")
    assert status == 1
    assert "small" in out
    assert "over the limit of 6e-03" in err
    (cell,) = json.loads((tmp_path / "out.json").read_text())["cells"]
    assert cell["error"] is None or cell["error"] > 6e-3


def test_bench_prints_a_table_and_writes_json(moesaic, device, tmp_path):
    path = tmp_path / "out.json"
    status, out, _ = moesaic(
        "bench", "--shape", "small", "--tokens", "1, 3", "--tokens", 70, "--device", device, "--json", path
    )
    document = json.loads(path.read_text())
    assert status == 0
    assert document["version"] == 1
    assert document["device"]["type"] in str(device)
    assert document["versions"]["moesaic"] == __version__
    assert [cell["tokens"] for cell in document["cells"]] == [1, 3, 70]
    rows = [line.split() for line in out.splitlines() if line.split()[:1] == ["small"]]
    for cell, row in zip(document["cells"], rows, strict=True):
        floor = cell["floor"]
        assert floor["share"] == max(floor["read_us"], floor["compute_us"]) / cell["us"]
        assert row[1:4] == [str(cell["tokens"]), f"{cell['us']:.1f}", f"{floor['share']:.0%}"]


def test_bench_runs_each_grid_in_each_format(moesaic, monkeypatch):
    monkeypatch.setitem(
        GRIDS, "cpu", {"experts": Grid(("small",), (2,)), "linears": Grid(("96x64",), (1, 3))}
    )
    options = "--format fp8_block,bf16:none --input-format fp8_channel --peers linears --device cpu --json -"
    status, out, _ = moesaic("bench", *options.split())
    document = json.loads(out)
    assert status == 0
    assert [
        (cell["kind"], cell["format"], cell["input_format"], cell["tokens"], cell["error_limit"])
        for cell in document["cells"]
    ] == [
        ("experts", "fp8_block", "fp8_channel", 2, 2e-2),
        ("linears", "fp8_block", "fp8_channel", 1, 2e-2),
        ("linears", "fp8_block", "fp8_channel", 3, 2e-2),
        ("experts", "bf16", None, 2, 6e-3),
        ("linears", "bf16", None, 1, 3e-3),
        ("linears", "bf16", None, 3, 3e-3),
    ]
    assert document["cells"][1]["shape"] == {"name": "96x64", "out_features": 96, "in_features": 64}
    assert [list(group["summary"]) for group in document["groups"]] == [[], ["torch-linear"]] * 2
    assert document["summary"]["torch-linear"]["cells"] == 4


def test_bench_can_leave_out_the_peers(moesaic):
    status, out, _ = moesaic("bench", "--shape", "small,96x64", "--tokens", 1, "--peers", "none")
    assert status == 0
    assert {"Experts in nvfp4", "Linears in nvfp4"} <= set(out.splitlines())
    assert "torch" not in out


def test_bench_on_a_cpu_counts_the_faster_torch(moesaic):
    outcome = moesaic("bench", "--shape", "small", "--tokens", 2, "--device", "cpu", "--json", "-")
    document = json.loads(outcome.out)
    (cell,) = document["cells"]
    assert list(cell["peers"]) == ["torch-bf16", "torch-fp32"]
    faster_us = min(peer["us"] for peer in cell["peers"].values())
    assert document["summary"]["torch"]["geomean"] == pytest.approx(faster_us / cell["us"])
    assert document["recorded"] == {}


def test_bench_keeps_the_cells_before_a_failure(moesaic, monkeypatch):
    run = Ours.run

    def fail_beyond_one_token(self, weights, call, out):
        if len(call.x) > 1:
            raise RuntimeError("The device failed.")
        run(self, weights, call, out)

    monkeypatch.setattr(Ours, "run", fail_beyond_one_token)
    status, out, err = moesaic(
        "bench", "--shape", "small", "--tokens", "1,2", "--device", "cpu", "--json", "-"
    )
    assert (status, err) == (1, "Error: The device failed.\n")
    assert [cell["tokens"] for cell in json.loads(out)["cells"]] == [1]


@pytest.mark.parametrize(("tokens", "expected_status"), [("1,1000000", 0), ("1000000", 1)])
def test_bench_reports_what_does_not_fit(moesaic, monkeypatch, tokens, expected_status):
    monkeypatch.setattr(memory, "available_host_bytes", lambda: 10**8)
    status, out, _ = moesaic("bench", "--shape", "small", "--tokens", tokens, "--device", "cpu")
    assert status == expected_status
    assert "small, 1000000 tokens: 3.1 GB is needed" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run ./absent", "There is no folder './absent'"),
        ("run --layer 3", "--layer is 3"),
        ("run . --shape small", "--shape is small"),
        ("run --shape huge", "no shape 'huge'"),
        ("run --device tpu", "device is 'tpu'"),
        ("run --device cuda:99", "--device is cuda:99"),
        ("run --shape small --engine turbo", "turbo"),
        ("run --shape small --device cpu --engine wgmma", "wgmma"),
        ("run --tokens 0", "--tokens is 0"),
        ("run --json absent/out.json", "cannot be written"),
        ("bench --tokens 1,,8", "--tokens has ''"),
        ("bench --tokens -4", "--tokens has '-4'"),
        ("bench --shape small,huge", "no shape 'huge'"),
        ("run --format int3", "int3"),
        ("run --format nvfp4,mxfp4", "'nvfp4,mxfp4'"),
        ("run --format mxfp4:mxfp8 --input-format mxfp4", "--input-format is mxfp4"),
        ("run --shape 64x40", "Cannot run 64x40 in nvfp4"),
        ("bench --shape small,0x64", "Cannot run 0x64"),
        ("bench --shape 64x", "no shape '64x'"),
        ("bench --shape small --format nvfp4,bf16 --input-format nvfp4", "small in bf16 with nvfp4 inputs"),
        ("bench --shape small --format nvfp4:", "input_format is ''"),
        ("bench --peers marlin", "--peers is 'marlin'"),
        ("bench --peers none,torch", "--peers is 'none'"),
        ("bench --json .", "cannot be written"),
        ("bench --routing hot", "--routing has 'hot'"),
        ("bench --shape 64x64 --routing skewed", "--routing is for experts"),
        ("bench --shape 9of8x64x64-top1", "holds 9 of 8 experts"),
        ("bench --shape 0of8x64x64-top1", "Cannot run 0of8x64x64-top1"),
        ("bench --ranks 2 --startup", "--startup is not for --ranks"),
        ("bench --from in.json", "Give --plot too"),
        ("bench --output_path out.csv", "--output_path is only for --testlist"),
        ("bench --testlist list.txt --json -", "--json is not for --testlist"),
        ("bench --testlist list.txt --input-format none", "--input-format is not for --testlist"),
        ("bench --testlist list.txt --startup", "--startup is not for --testlist"),
        ("bench --shape 2x64x64-top3", "chooses 3 of 2 experts"),
        ("plan --gpu rtx-6000", "rtx-pro-6000"),
        ("plan --gpu cuda:99", "--gpu is cuda:99"),
        ("plan --gpu rtx-5090 --engine wgmma", "only SM90"),
        ("plan --gpu h100 --engine turbo", "turbo"),
        ("plan --gpu h100 --shape small,64x40", "Cannot run 64x40 in nvfp4"),
        ("plan --gpu h100 --shape 2000x64x64-top1", "num_experts is 2000"),
        ("plan --gpu h100 --format bf16:nvfp4", "no kernel pairs that"),
        ("plan --gpu h100 --tokens 0", "--tokens has '0'"),
        ("plan --gpu h100 --tokens 3000000000", "num_tokens is 3000000000"),
        ("plan --gpu h100 --tokens 100000000000000000000", "num_tokens is 100000000000000000000"),
        ("plan --gpu h100 --json .", "cannot be written"),
        ("doctor --device cuda:99", "--device is cuda:99"),
    ],
)
def test_bad_input_gets_one_line(moesaic, monkeypatch, tmp_path, arguments, message):
    monkeypatch.chdir(tmp_path)
    status, out, err = moesaic(*arguments.split())
    assert (status, out) == (2, "")
    (line,) = err.splitlines()
    assert line.startswith("Error: ")
    assert message in line


@pytest.mark.parametrize("arguments", ["run --fast", "run --layer first", "bench --json"])
def test_what_cannot_be_parsed_is_named(moesaic, arguments):
    status, out, err = moesaic(*arguments.split())
    assert (status, out) == (2, "")
    assert arguments.split()[1] in err.splitlines()[-1]
