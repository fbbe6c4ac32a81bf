"""Importing the package leaves the GPU alone, so that a process forked afterwards can use it."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from moesaic import _native

WATCH_THE_IMPORT = """
import os
import torch

questions, environment = [], dict(os.environ)
for name in ("is_available", "device_count", "_lazy_init"):
    setattr(torch.cuda, name, lambda name=name: questions.append(name))

import moesaic
import moesaic.cli
import moesaic.compat.flashinfer
import moesaic.integrations.vllm

assert questions == [], questions
assert dict(os.environ) == environment
"""

# A capture holds only what is launched on torch's current stream.
CAPTURE_IN_A_FORKED_CHILD = """
import multiprocessing
import torch
import moesaic as ms

def child():
    linear = ms.Linear(ms.quantize(torch.randn(128, 256, device="cuda"), "nvfp4"))
    x = torch.randn(4, 256, dtype=torch.bfloat16, device="cuda")
    expected = linear(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = linear(x)
    y.zero_()
    graph.replay()
    assert expected.any() and torch.equal(y, expected)

process = multiprocessing.get_context("fork").Process(target=child)
process.start()
process.join()
assert process.exitcode == 0
"""


def run(program, **environment):
    process = subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert process.returncode == 0, process.stderr


def test_importing_asks_nothing_of_cuda_and_changes_no_environment_variable():
    run(WATCH_THE_IMPORT)


@pytest.mark.gpu
@pytest.mark.parametrize("skips_c_interface", ["0", "1"], ids=["this-torch", "as-under-torch-2.8"])
def test_a_forked_child_runs_a_layer_on_its_current_stream(skips_c_interface):
    run(CAPTURE_IN_A_FORKED_CHILD, TVM_FFI_SKIP_DLPACK_C_EXCHANGE_API=skips_c_interface)


@pytest.mark.parametrize(
    ("why_no_cuda", "end"),
    [("nvcc was not found.", "GPU, because nvcc was not found."), ("", "GPU. Use another GPU, or the CPU.")],
)
def test_a_build_that_passed_over_a_gpu_says_so(why_no_cuda, end):
    library = SimpleNamespace(unserved_gpu=lambda: "SM75", why_no_cuda=lambda: why_no_cuda)
    with pytest.warns(UserWarning, match=f"no code for this machine's SM75 {end}$"):
        _native._warn_of_unserved_gpu(library)
