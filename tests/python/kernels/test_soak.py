"""Many calls of mixed sizes, from two threads, give the same bits, end, and keep no memory.

On a GPU each thread has a stream, and a third multiplies matrices. A launch leaves its counters at zero, so
the only one that can wrap is an exchange's 8-bit number of the call. Each thread wraps one many times.
"""

import ctypes
import faulthandler
import gc
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import NamedTuple

import pytest
import torch

from support.blocks import block_case
from support.cases import Backend
from support.pairings import Pairing, Size, linear_case, moe_case
from support.spread import on_one_rank, whole_layer

SMALL = Size(160, 96)
ROUND_CALLS = 100
DEADLINE_SECONDS = 300


class Lane:
    """One thread's calls. Their outputs lie in one buffer, so that one comparison checks a round."""

    def __init__(self, device, layers, seed):
        self.random, self.thread = random.Random(seed), ThreadPoolExecutor(1)
        self.stream = torch.cuda.Stream() if device.type == "cuda" else None
        batches = [self.batch(*layers[idx % len(layers)], device) for idx in range(ROUND_CALLS)]
        sizes = [expected.numel() for *_, expected in batches]
        self.outputs = torch.empty(sum(sizes), dtype=torch.int16, device=device)
        self.calls = []
        for (case, layer, inputs, expected), bits in zip(batches, self.outputs.split(sizes), strict=True):
            out = bits.view(case.dtype).view_as(expected)
            case.check(layer(*inputs, out=out), expected)
            self.calls.append((layer, inputs, out))
        self.first_outputs = self.outputs.clone()
        self.num_changed = torch.zeros((), dtype=torch.int64, device=device)

    def batch(self, case, layer, counts, device):
        count = self.random.choice(counts)
        return case, layer, [tensor[:count].to(device) for tensor in case.inputs], case.expected[:count]

    def run(self, num_rounds, disturb):
        with torch.cuda.stream(self.stream) if self.stream else nullcontext():
            for _ in range(num_rounds):
                self.random.shuffle(self.calls)
                self.outputs.fill_(-1)
                disturb()
                for layer, inputs, out in self.calls:
                    layer(*inputs, out=out)
                self.num_changed += (self.outputs != self.first_outputs).sum()


def shared_layers(device, counts):
    """Each with its case and the sizes of its batches."""
    experts = [
        Pairing("nvfp4"),
        Pairing("nvfp4", "nvfp4"),
        Pairing("mxfp4", "mxfp8"),
        Pairing("fp8_block", "fp8_block"),
    ]
    cases = [
        *((moe_case(pairing, max(counts), SMALL), counts) for pairing in (*experts, Pairing("fp16"))),
        (linear_case(Pairing("mxfp8", "mxfp8"), max(counts), SMALL), counts),
        (linear_case(Pairing("bf16"), 16, Size(8192, 48)), (1, 16)),  # Blocks share its K.
        (block_case(Pairing("nvfp4"), 33, SMALL, num_experts=130), (1, 3, 16, 33)),
        (block_case(Pairing("fp8_block", "fp8_block"), 16, SMALL, shared_pairing=Pairing("bf16")), (1, 16)),
    ]
    return [(case, case.build(Backend(device, None)), sizes) for case, sizes in cases]


class MallocInfo(ctypes.Structure):
    _fields_ = (("others", ctypes.c_int * 7), ("used_bytes", ctypes.c_int), ("rest", ctypes.c_int * 2))


class Memory(NamedTuple):
    heap_bytes: int
    objects: int
    tensor_bytes: int = 0  # On the GPU, like the next.
    driver_bytes: int = 0

    @classmethod
    def in_use(cls, device):
        gc.collect()
        mallinfo = ctypes.CDLL(None).mallinfo
        mallinfo.restype = MallocInfo
        on_host = mallinfo().used_bytes, sys.getallocatedblocks()
        if device.type == "cpu":
            return cls(*on_host)
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        is_alone = "PYTEST_XDIST_WORKER" not in os.environ  # The driver counts all processes.
        return cls(*on_host, torch.cuda.memory_allocated(), (total_bytes - free_bytes) * is_alone)

    def since(self, earlier):
        growth = Memory(*(now - then for now, then in zip(self, earlier, strict=True)))
        return growth._replace(heap_bytes=ctypes.c_int(growth.heap_bytes).value)  # glibc's count wraps.


def soak(device, lanes, num_calls, disturb):
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None

    def run(num_rounds):
        wait()
        for future in [lane.thread.submit(lane.run, num_rounds, disturb) for lane in lanes]:
            future.result()
        wait()
        return Memory.in_use(device)

    num_rounds = num_calls // (ROUND_CALLS * len(lanes))
    warm = run(num_rounds // 5)  # Workspaces and queues grow to their sizes.
    growth = run(num_rounds).since(warm)
    assert [int(lane.num_changed) for lane in lanes] == [0] * len(lanes)
    # The least that a call could lose is 32 bytes of heap, an object, or a set of counters of 4 KiB.
    assert growth.heap_bytes < 24 * num_calls, growth
    assert growth.objects < num_calls / 10, growth
    assert growth.tensor_bytes <= 0, growth
    assert growth.driver_bytes < 1024 * num_calls, growth


@pytest.fixture(autouse=True)
def deadline(capfd):
    """Nothing can interrupt a wait for a kernel that hangs, so this ends the process, with all its stacks."""
    with capfd.disabled():
        terminal = os.dup(2)
    faulthandler.dump_traceback_later(DEADLINE_SECONDS, exit=True, file=terminal)
    yield
    faulthandler.cancel_dump_traceback_later()
    os.close(terminal)


def test_2000_calls_on_the_cpu():
    device = torch.device("cpu")
    layers = shared_layers(device, (0, 8, 9, 33, 70))
    soak(device, [Lane(device, layers, seed) for seed in range(2)], 2000, disturb=lambda: None)


@pytest.mark.gpu
@pytest.mark.soak
def test_100_000_calls_on_two_streams_beside_another_kernel():
    device, spread_case = torch.device("cuda", 0), whole_layer(Pairing("nvfp4"), SMALL)
    layers, local = (
        shared_layers(device, (1, 8, 9, 12, 33, 70, 200, 600)),
        spread_case.build(Backend(device, None)),
    )
    spread = [on_one_rank(local, spread_case) for _ in range(2)]
    lanes = [
        Lane(device, [*layers, (spread_case, layer, (0, 1, 9, 130))], seed)
        for seed, layer in enumerate(spread)
    ]
    stream, (matrix, product) = (
        torch.cuda.Stream(),
        torch.ones(2, 4096, 4096, dtype=torch.bfloat16, device=device),
    )

    def disturb():
        with torch.cuda.stream(stream):
            for _ in range(8):
                torch.mm(matrix, matrix, out=product)

    soak(device, lanes, 100_000, disturb)
    for layer in spread:
        layer.exchange.check()
