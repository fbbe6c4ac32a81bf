"""The same batch gives the same bits, call after call and in another process."""

import os
import subprocess
import sys
import zlib

import pytest
import torch

from support.cases import Backend, Shape, assert_same_bits, random_batch, random_weights
from support.pairings import SAMPLE, moe_case
from support.paths import TESTS

SHAPE = Shape(intermediate=1024)
BATCHES = [(1, 1), (1, 8), (64, 1), (64, 8), (200, 8)]


def checksums(device):
    backend = Backend(device, None)
    outputs = [backend.run(random_weights(SHAPE), random_batch(*batch)) for batch in BATCHES]
    outputs += [backend.run(random_weights(), random_batch(count)) for count in (1, 7, 300, 5000)]
    cases = [moe_case(pairing, count) for pairing in SAMPLE for count in (1, 64)]
    outputs += [case.build(backend)(*case.inputs_on(device)).cpu() for case in cases]
    return [zlib.crc32(y.view(torch.uint8).numpy().tobytes()) for y in outputs]


def refuse_new_programs(event, arguments):
    assert event not in ("subprocess.Popen", "os.exec", "os.fork", "os.posix_spawn", "os.system"), arguments


@pytest.mark.parametrize(("num_tokens", "top_k"), BATCHES)
def test_call_after_call(backend, num_tokens, top_k):
    moe, batch = backend.build(random_weights(SHAPE)), random_batch(num_tokens, top_k).to(backend.device)
    num_calls = 200 if backend.device.type == "cuda" else 10
    outputs = torch.stack([moe(*batch) for _ in range(num_calls)])
    assert_same_bits(outputs, outputs[0].expand_as(outputs))


def test_in_another_process_with_no_compiler_no_cache_and_a_read_only_home(device, tmp_path):
    home = tmp_path / "home"
    home.mkdir(mode=0o500)
    bare = dict.fromkeys(["HOME", "PATH", "CUDA_HOME", "XDG_CACHE_HOME"], str(home))
    other = subprocess.run(
        [sys.executable, "-m", "layers.test_moe_repeats", str(device)],
        cwd=TESTS,
        env=os.environ | bare | {"CUDA_DISABLE_PTX_JIT": "1"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert other.stdout.strip() == str(checksums(device)), other.stderr
    assert [path for path in home.rglob("*") if path.is_file()] == []  # The mode does not stop root.


if __name__ == "__main__":
    sys.addaudithook(refuse_new_programs)
    print(checksums(torch.device(sys.argv[1])))
