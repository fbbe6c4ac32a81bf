"""Kernels overlap in a CUDA graph only where the driver cannot hang on it."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import moesaic as ms
from moesaic._calls import graphs

DROPPING_GRAPHS = """
import faulthandler, torch, moesaic as ms
faulthandler.dump_traceback_later(100, exit=True)
weights = {key: ms.quantize(torch.randn(8, 512, 512, device="cuda") / 22, "nvfp4") for key in ("up", "down")}
moe, x = ms.MoE(**weights, activation="relu2"), torch.randn(1, 512, device="cuda").bfloat16()
routing = ms.route(torch.randn(1, 8, device="cuda"), 4, renormalize=True)
model = lambda: sum(moe(x, *routing) for _ in range(6))
expected, streams, differences = model(), [torch.cuda.Stream() for _ in range(5)], []
torch.cuda.synchronize()
for idx in range(60):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(streams[4]):
        graph.capture_begin()
        y = model()
        graph.capture_end()
    with torch.cuda.stream(streams[idx % 4]):
        for _ in range(5):
            graph.replay()
        differences.append((y != expected).any())
    del graph, y
torch.cuda.synchronize()
assert not any(differences)
"""


@pytest.fixture(autouse=True)
def by_default():
    ms.allow_overlap_in_graphs(False)
    yield
    ms.allow_overlap_in_graphs(False)


def test_only_the_stream_of_torchs_own_captures_is_trusted_unasked(monkeypatch):
    monkeypatch.setattr(torch.cuda.graph, "default_capture_stream", None)
    assert not graphs._is_safe(7)
    monkeypatch.setattr(torch.cuda.graph, "default_capture_stream", SimpleNamespace(cuda_stream=7))
    assert (graphs._is_safe(7), graphs._is_safe(8)) == (True, False)
    ms.allow_overlap_in_graphs()
    assert graphs._is_safe(8)


def test_the_choice_is_true_or_false():
    with pytest.raises(TypeError, match="allowed is 1"):
        ms.allow_overlap_in_graphs(1)


@pytest.mark.gpu
def test_graphs_may_be_dropped_while_they_run_on_several_streams():
    """The hang shows only while the GPU lags behind the host, as it does when processes share it."""
    processes = [subprocess.Popen([sys.executable, "-c", DROPPING_GRAPHS]) for _ in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
