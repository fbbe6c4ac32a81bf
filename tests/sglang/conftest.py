"""These tests run SGLang's real engine on a CPU. They need SGLang, but not its compiled kernels."""

import importlib.util
import os
from pathlib import Path

import pytest

from engine_fixtures import checkpoint  # noqa: F401

# SGLang reads these when it is imported, and other processes inherit them.
ENVIRONMENT = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "TORCHDYNAMO_DISABLE": "1",  # Or it would compile some small functions in each engine.
    # Nothing leaves this machine.
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
}


@pytest.fixture(scope="module", autouse=True)
def _environment():
    if importlib.util.find_spec("sglang") is None:
        pytest.skip("SGLang is not installed. `make test-sglang` runs these tests.")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("MOESAIC_SGLANG")]:
            patch.delenv(name)
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        stand_ins = Path(__file__).parent / "cpu"
        patch.syspath_prepend(stand_ins)
        patch.setenv("PYTHONPATH", str(stand_ins), prepend=os.pathsep)
        yield
