"""The same batch gives the same bits: call after call, from several threads, and in another process."""

import os
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support.cases import (
    Backend,
    Shape,
    assert_same_bits,
    random_batch,
    random_weights,
)
from support.pairings import (
    SAMPLE,
    Size,
    for_pairings,
    for_tokens,
    linear_case,
    moe_case,
)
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


@for_tokens(1, 64)
@for_pairings(SAMPLE)
@pytest.mark.parametrize(
    ("make_case", "size", "options"),
    [(moe_case, Size(256, 1024), {"top_k": 8}), (linear_case, Size(8192, 48), {})],
    ids=["moe", "linear"],
)
def test_the_same_bits_call_after_call(backend, make_case, size, options, pairing, num_tokens):
    case = make_case(pairing, num_tokens, size, **options)
    layer, inputs = case.build(backend), case.inputs_on(backend.device)
    outputs = torch.stack([layer(*inputs) for _ in range(200 if backend.device.type == "cuda" else 3)])
    assert bool((outputs.view(torch.int16) == outputs[0].view(torch.int16)).all())


def test_threads_may_share_a_layer(backend):
    moe = backend.build(random_weights())
    batches = [
        random_batch(num_tokens, seed=num_tokens).to(backend.device) for num_tokens in (1, 40, 200, 600)
    ]
    expected = [moe(*batch) for batch in batches]
    with ThreadPoolExecutor(4) as pool:
        for outputs, output in zip(
            pool.map(lambda b: [moe(*b) for _ in range(10)], batches), expected, strict=True
        ):
            assert_same_bits(torch.stack(outputs), output.expand(10, -1, -1))


def test_in_another_process_with_no_compiler_no_cache_and_a_read_only_home(device, tmp_path):
    home = tmp_path / "home"
    home.mkdir(mode=0o500)
    bare = dict.fromkeys(["HOME", "PATH", "CUDA_HOME", "XDG_CACHE_HOME"], str(home))
    other = subprocess.run(
        [sys.executable, "-m", "layers.test_layers_repeats", str(device)],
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
