"""These tests run vLLM's real engine on the CPU. Without vLLM they are skipped."""

import functools
import importlib.util
import logging
import os

import pytest

# vLLM reads these when it is imported, and the ranks' processes inherit them.
ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # With no device visible, vLLM keeps Triton, which then interprets its kernels.
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    # Nothing leaves this machine.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


@pytest.fixture(scope="module", autouse=True)
def _environment(tmp_path_factory):
    if importlib.util.find_spec("vllm") is None:
        pytest.skip("vLLM is not installed. `make test-vllm` runs these tests.")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("MOESAIC_VLLM")]:
            patch.delenv(name)
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        patch.setenv("VLLM_CACHE_ROOT", str(tmp_path_factory.getbasetemp() / "cache"))
        importlib.import_module("torch_worker")  # Before any other part of vLLM.
        yield


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Takes a family and a convention, and writes each such checkpoint once."""

    @functools.cache
    def written(*names, **changes):
        import vllm_models

        return vllm_models.write(tmp_path_factory.mktemp("checkpoint"), *names, **changes)

    return written


@pytest.fixture
def summaries(monkeypatch):
    """A list of what the plugin logs."""
    messages = []

    def keep(record):
        messages.append(record.getMessage())
        return True

    monkeypatch.setattr(logging.getLogger("vllm.moesaic"), "filters", [keep])  # vLLM would drop a handler.
    return messages
