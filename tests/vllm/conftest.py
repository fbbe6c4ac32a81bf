"""These tests run vLLM's real engine on the GPU, or on the CPU if there is none. They need vLLM."""

import importlib.util
import logging
import os

import pytest

from engine_fixtures import checkpoint  # noqa: F401
from moesaic._native import why_no_gpu

# vLLM reads these when it is imported, and other processes inherit them.
ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cuda",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # Nothing leaves this machine.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
CPU_ENVIRONMENT = ENVIRONMENT | {
    "VLLM_TARGET_DEVICE": "cpu",
    # With no device visible, vLLM keeps Triton, which then interprets its kernels.
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    # Where a model is compiled, its graph is traced whole, and then run without Inductor.
    "VLLM_CPU_CI_ENV": "1",
}


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := why_no_gpu()):
        pytest.skip(reason)


@pytest.fixture(scope="module", autouse=True)
def _environment(tmp_path_factory):
    if importlib.util.find_spec("vllm") is None:
        pytest.skip("vLLM is not installed. `make test-vllm` runs these tests.")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("MOESAIC_VLLM")]:
            patch.delenv(name)
        for name, value in (CPU_ENVIRONMENT if why_no_gpu() else ENVIRONMENT).items():
            patch.setenv(name, value)
        patch.setenv("VLLM_CACHE_ROOT", str(tmp_path_factory.getbasetemp() / "cache"))
        if why_no_gpu():
            importlib.import_module("torch_worker")  # Before any other part of vLLM.
        yield


@pytest.fixture
def cpu_only():
    if not why_no_gpu():
        pytest.skip("This test is for vLLM on a CPU. Run it with CUDA_VISIBLE_DEVICES set to nothing.")


@pytest.fixture
def summaries(monkeypatch):
    """A list of what the plugin logs."""
    messages = []

    def keep(record):
        messages.append(record.getMessage())
        return True

    monkeypatch.setattr(logging.getLogger("vllm.moesaic"), "filters", [keep])  # vLLM would drop a handler.
    return messages
