"""Where tests run. Those marked `gpu` are skipped, with the reason, where there is none."""

import functools
import os
import sys
from typing import NamedTuple

import hypothesis
import pytest
import torch

import moesaic as ms
from moesaic import _native, cli
from moesaic.bench import rotation
from moesaic.bench.shapes import SHAPES, ExpertShape
from support.cases import Backend

# Ranks that share a GPU wait for each other, so their streams must not share a hardware queue.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture, hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.register_profile(
    "long", hypothesis.settings.get_profile("seeded"), derandomize=False, max_examples=1000, print_blob=True
)
hypothesis.settings.load_profile("seeded")

# Each worker holds torch and its cached cases, and on a GPU a context too.
MAX_WORKERS, MAX_WORKERS_ON_A_GPU = 16, 7

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
CPU_ENGINE = pytest.param(Backend(CPU, "cpu"), id="cpu")
GPU_ENGINES = [
    pytest.param(Backend(GPU, engine), id=f"cuda-{engine}", marks=pytest.mark.gpu)
    for engine in _native.GPU_ENGINES
]
DEFAULT_ENGINES = [
    pytest.param(Backend(CPU, None), id="cpu-auto"),
    pytest.param(Backend(GPU, None), id="cuda-auto", marks=pytest.mark.gpu),
]


def pytest_configure(config):
    """Not in pyproject.toml, which also governs the tests that run vLLM's code."""
    config.addinivalue_line("filterwarnings", "error")
    for of_torch_itself in (".*Profiler clears events", "`torch.jit.script_method` is deprecated"):
        config.addinivalue_line("filterwarnings", f"ignore:{of_torch_itself}")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """A worker for each core. Beyond the most workers, each has several threads."""
    num_cores = len(os.sched_getaffinity(0))
    num_workers = min(num_cores, MAX_WORKERS if _native.why_no_gpu() else MAX_WORKERS_ON_A_GPU)
    os.environ.setdefault("OMP_NUM_THREADS", str(num_cores // num_workers))
    return num_workers


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := _native.why_no_gpu()):
        pytest.skip(reason)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """After a fault every use of the GPU fails, which would bury the one test that is to blame."""
    report = yield
    if report.failed and item.get_closest_marker("gpu") and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            item.session.shouldstop = f"{item.nodeid} left the GPU unusable. Leave it out with -k to go on."
    return report


@pytest.fixture(params=[pytest.param(CPU, id="cpu"), pytest.param(GPU, id="cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=[CPU_ENGINE, *GPU_ENGINES])
def backend(request):
    """Every device, with every engine that it has."""
    return skip_if_missing(request.param)


@pytest.fixture(params=GPU_ENGINES)
def gpu_backend(request):
    return skip_if_missing(request.param)


@pytest.fixture(params=[CPU_ENGINE, *GPU_ENGINES, *DEFAULT_ENGINES])
def any_backend(request):
    """Also with the engine left to the layer."""
    return skip_if_missing(request.param)


@functools.cache
def own_engine(gpu):
    """The library is asked, and not torch, since an emulated build makes Hopper pass for SM120."""
    sizes = {"in_features": 64, "out_features": 64, "num_tokens": 4096}
    return ms.plan(format="nvfp4", input_format="nvfp4", gpu=gpu, **sizes).engine


def skip_if_missing(backend):
    family = backend.engine and backend.engine.removesuffix("_wide")
    if backend.device.type == "cuda" and family not in (None, "mma", own_engine(backend.device)):
        pytest.skip(f"This GPU has no {backend.engine} engine.")
    return backend


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def moesaic(monkeypatch, capsys):
    """Runs the command in this process, which also knows a shape called small."""
    monkeypatch.setitem(
        SHAPES, "small", ExpertShape("small", hidden=128, intermediate=64, num_experts=8, top_k=2)
    )
    monkeypatch.setattr(rotation, "MAX_COPIES", 3)

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["moesaic", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return Outcome(exit_info.value.code, *capsys.readouterr())

    return run
