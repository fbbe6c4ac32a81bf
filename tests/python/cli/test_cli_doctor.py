"""`moesaic doctor` tests all that a machine has, and reports it whatever goes wrong."""

import os
import platform
import re
import shutil
import subprocess
import sys
import warnings

import pytest
import torch

import moesaic as ms
from moesaic import _native
from moesaic.bench import self_test
from moesaic.bench.contenders import Ours
from moesaic.bench.formats import Formats
from moesaic.cli import doctor, environment
from support.pairings import PAIRINGS

PASSED = re.compile(r"^  (\S+) +MoE \S+ ok +Linear \S+ ok$", re.MULTILINE)
TIMED = re.compile(r"^  (\S+) +\d+ tokens? +[\d.]+ [um]s +tile \S+ +\S+ ok$", re.MULTILINE)
ALL_PAIRINGS = {Formats(*pairing).option for pairing in PAIRINGS}
FEW_PAIRINGS = ["nvfp4:nvfp4", "mxfp4", "bf16"]


@pytest.fixture
def check_cpu(moesaic, monkeypatch):
    """Runs the doctor on a few pairings."""
    monkeypatch.setattr(self_test, "CANDIDATES", list(map(Formats.parse, FEW_PAIRINGS)))
    return lambda: moesaic("doctor", "--device", "cpu")


def sections(report):
    """What follows each engine's heading, by engine."""
    return dict(re.findall(r"^Engine (\w+) on \S+\n(.*?)\n\n", report, re.MULTILINE | re.DOTALL))


def test_with_no_gpu_the_cpu_is_tested_and_the_report_names_no_path():
    command = [sys.executable, "-m", "moesaic", "doctor"]
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, ""), process.stdout
    facts = dict(re.findall(r"^(\S+(?: \S+)?)  +(.+)$", process.stdout, re.MULTILINE))
    assert (facts["moesaic"], facts["Python"]) == (ms.__version__, platform.python_version())
    assert facts["torch"].startswith(torch.__version__)
    assert {"tvm-ffi", "Compiled for", "Machine", "cpu", "No GPU"} <= set(facts)
    assert ("Driver" in facts) == ("CUDA runtime" in facts) == ("sm_" in facts["Compiled for"])
    assert set(PASSED.findall(process.stdout)) == ALL_PAIRINGS
    assert TIMED.findall(process.stdout) == ["nvfp4", "nvfp4", "nvfp4:nvfp4", "nvfp4:nvfp4"]
    assert facts["Result"] == f"{2 * len(PAIRINGS) + 4} checks passed, 0 failed"
    assert not re.search(r"\s/\w|<path>", process.stdout)


@pytest.mark.gpu
def test_every_engine_of_the_gpu_is_tested_and_timed(moesaic):
    status, out, _ = moesaic("doctor", "--device", "cuda:0")
    assert status == 0, out
    assert f"cuda:0        {_native.describe(torch.device('cuda', 0))}, SM" in out
    found = sections(out)
    assert list(found) == ["mma", "wgmma", "wgmma_wide", "block_scaled", "tcgen05"]
    assert set(PASSED.findall(found["mma"])) == ALL_PAIRINGS
    for engine, text in found.items():
        timed = "fp8_block:fp8_block" if engine == "wgmma_wide" else "nvfp4:nvfp4"
        assert text.startswith("  Not available: ") or TIMED.findall(text).count(timed) == 2


@pytest.mark.parametrize("factor", [1.01, float("nan")])
def test_a_wrong_answer_fails_its_own_check_alone(check_cpu, monkeypatch, factor):
    forward = ms.MoE.forward

    def forward_wrongly(self, x, *routing, **options):
        out = forward(self, x, *routing, **options)
        return out.mul_(factor) if self.format == "mxfp4" and len(x) > 100 else out

    monkeypatch.setattr(ms.MoE, "forward", forward_wrongly)
    status, out, err = check_cpu()
    assert (status, err) == (1, "Error: 1 check failed. Please report it, with this output.\n")
    assert re.search(r"mxfp4 +MoE \S+ FAILED \(limit 6e-03\) +Linear \S+ ok", out)
    assert PASSED.findall(out) == ["nvfp4:nvfp4", "bf16"]


def test_an_output_that_is_never_written_fails(check_cpu, monkeypatch):
    monkeypatch.setattr(ms.Linear, "forward", lambda self, x, out: out)
    status, out, _ = check_cpu()
    assert status == 1
    assert out.count("Linear inf FAILED") == len(FEW_PAIRINGS)


def test_an_engine_that_the_device_lacks_is_no_failure(check_cpu, monkeypatch):
    monkeypatch.setitem(self_test.ENGINES, "cpu", ("mma", "cpu"))
    status, out, _ = check_cpu()
    assert status == 0
    assert sections(out)["mma"].startswith("  Not available: engine is 'mma', which needs a GPU")
    assert PASSED.findall(out) == FEW_PAIRINGS


def test_an_engine_that_takes_only_fp8_is_available_and_timed_in_that(check_cpu, monkeypatch):
    layer = self_test.Layer

    def take_only_fp8(config, *arguments):
        if config.format != "fp8_block":
            raise ValueError("It takes FP8 with FP8.")
        return layer(config, *arguments)

    monkeypatch.setattr(self_test, "Layer", take_only_fp8)
    self_test.CANDIDATES.append(Formats.parse("fp8_block:fp8_block"))
    status, out, _ = check_cpu()
    assert (status, "Not available" in out) == (0, False)
    assert TIMED.findall(out) == ["fp8_block:fp8_block"] * 2


def test_a_failed_known_answer_test_is_reported_with_its_text(check_cpu, monkeypatch):
    layer = self_test.Layer

    def distrust_nvfp4(config, *arguments):
        if config.format == "nvfp4":
            raise RuntimeError("An SM120/121 instruction gave 3, and not 4.")
        return layer(config, *arguments)

    monkeypatch.setattr(self_test, "Layer", distrust_nvfp4)
    status, out, _ = check_cpu()
    assert status == 1
    assert re.search(r"nvfp4:nvfp4 +FAILED: RuntimeError: An SM120/121 instruction gave 3, and not 4.\n", out)
    assert PASSED.findall(out) == ["mxfp4", "bf16"]
    assert "Speed" not in out


def test_the_next_engine_is_tested_after_one_fails_its_known_answer_test(check_cpu, monkeypatch):
    layer = self_test.Layer

    def distrust_block_scaled(config, device, engine):
        if engine != "block_scaled":
            return layer(config, device, engine)
        if config.input_format is None:
            raise ValueError("It takes no 16-bit inputs.")
        raise RuntimeError("Report this at https://example.org/moesaic/issues.")

    monkeypatch.setattr(self_test, "Layer", distrust_block_scaled)
    monkeypatch.setitem(self_test.ENGINES, "cpu", ("block_scaled", "cpu"))
    status, out, _ = check_cpu()
    found = sections(out)
    assert status == 1
    assert " ".join(found["block_scaled"].split()) == (
        "nvfp4:nvfp4 FAILED: RuntimeError: Report this at https://example.org/moesaic/issues."
    )
    assert PASSED.findall(found["cpu"]) == FEW_PAIRINGS


@pytest.mark.filterwarnings("always:Raised at")
def test_refused_weights_are_a_failure_and_paths_are_left_out(check_cpu, monkeypatch):
    def refuse(*arguments):
        warnings.warn("Raised at /home/ada/torch/cuda.cpp:12", stacklevel=1)
        raise ValueError("A scale in '/home/ada/x.py' or ~/y is NaN.\nAdvice follows.")

    monkeypatch.setattr(self_test.Layer, "pack", refuse)
    status, out, err = check_cpu()
    assert status == 1
    assert out.count("FAILED: ValueError: A scale in '<path>' or <path> is NaN.\n") == len(FEW_PAIRINGS) + 2
    assert out.count("Warning       Raised at <path>:12\n") == 1
    assert "ada" not in out + err


def test_a_speed_case_that_does_not_fit_is_skipped(check_cpu, monkeypatch):
    def run_out(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Ours, "copy_weights", run_out)
    status, out, _ = check_cpu()
    assert (status, out.count("skipped: it does not fit")) == (0, 2)


def test_a_fault_ends_the_devices_checks_but_not_the_report(check_cpu, monkeypatch):
    def fault(device):
        raise RuntimeError("CUDA error: an illegal instruction was encountered")

    monkeypatch.setattr(doctor, "_raise_any_fault", fault)
    status, out, _ = check_cpu()
    assert status == 1
    assert "left out. FAILED: RuntimeError: CUDA error: an illegal instruction" in out
    assert out.endswith("2 checks passed, 1 failed\n")


def test_a_gpu_that_cannot_be_used_is_described_with_the_reason(check_cpu, monkeypatch):
    monkeypatch.setattr(
        environment, "installed_gpus", lambda: [_native.DeviceSpec("A10", 86, 72, 101_376)] * 100
    )
    status, out, _ = check_cpu()
    assert status == 0
    assert re.search(r"cuda:99 +A10, SM86, 72 SMs, 101,376 bytes .*\n +Not tested: \w", out)


@pytest.mark.skipif(not _native.lib.cuda_targets(), reason="This build has no CUDA runtime.")
@pytest.mark.skipif(not shutil.which("c++"), reason="There is no compiler to build an old driver with.")
def test_an_old_driver_is_named_beside_the_one_needed(tmp_path):
    source = 'extern "C" int cuDriverGetVersion(int* version) { *version = 11040; return 0; }'
    build = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=source, text=True, check=True)
    folders = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")]))
    command = [sys.executable, "-m", "moesaic", "doctor", "--device", "cuda"]
    process = subprocess.run(
        command, env=os.environ | {"LD_LIBRARY_PATH": folders}, capture_output=True, text=True
    )
    assert process.returncode == 2
    assert re.search(
        r"driver is .+ \(CUDA 11\.4\), but this build needs (525|580) \(CUDA 1[23]\.0\)", process.stderr
    )
