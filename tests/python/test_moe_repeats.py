"""The same batch gives the same bits, call after call and in another process."""

import subprocess
import sys
import zlib

import pytest
import torch

from cases import Backend, Shape, assert_same_bits, random_batch, random_weights

SHAPE = Shape(intermediate=1024)
BATCHES = [(1, 1), (1, 8), (64, 1), (64, 8), (200, 8)]


def checksums(device):
    outputs = (Backend(device, None).run(random_weights(SHAPE), random_batch(*batch)) for batch in BATCHES)
    return [zlib.crc32(y.view(torch.uint8).numpy().tobytes()) for y in outputs]


@pytest.mark.parametrize(("num_tokens", "top_k"), BATCHES)
def test_call_after_call(backend, num_tokens, top_k):
    moe, batch = backend.build(random_weights(SHAPE)), random_batch(num_tokens, top_k).to(backend.device)
    num_calls = 200 if backend.device.type == "cuda" else 10
    outputs = torch.stack([moe(*batch) for _ in range(num_calls)])
    assert_same_bits(outputs, outputs[0].expand_as(outputs))


def test_in_another_process(device):
    other = subprocess.run(
        [sys.executable, __file__, str(device)], capture_output=True, text=True, timeout=120
    )
    assert other.stdout.strip() == str(checksums(device)), other.stderr


if __name__ == "__main__":
    print(checksums(torch.device(sys.argv[1])))
