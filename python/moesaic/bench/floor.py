"""The time that no layer can beat: that of reading its bytes or of doing its arithmetic, if longer."""

import math
from dataclasses import dataclass
from functools import cache, partial

import torch

from moesaic import _native
from moesaic.bench.memory import require_memory
from moesaic.bench.rotation import Rotation
from moesaic.bench.timing import time_launches

_LINE_BYTES = 64  # The read kernels' unit.
_PAGE_BYTES = 4096


@dataclass(frozen=True)
class Floor:
    read_bytes: float  # By the mean call.
    read_us: float
    flops: int
    compute_us: float

    @property
    def us(self) -> float:
        return max(self.read_us, self.compute_us)

    @property
    def bound(self) -> str:
        return "memory" if self.read_us >= self.compute_us else "compute"


def measure_floor(rotation: Rotation, flops: int, device: torch.device) -> Floor:
    """A call must touch the experts that it hits, its tokens, and an output of their size."""
    call_bytes = [
        len(experts) * rotation.expert_bytes + 2 * call.x.nbytes
        for call, experts in zip(rotation.calls, rotation.experts_hit, strict=True)
    ]
    return Floor(
        read_bytes=sum(call_bytes) / len(call_bytes),
        read_us=_time_reads(call_bytes, rotation.num_copies, device),
        flops=flops,
        compute_us=1e6 * flops / matmul_flops_per_second(device),
    )


@cache
def matmul_flops_per_second(device: torch.device) -> float:
    """The rate of a large product, in the type that our layer multiplies in there."""
    size, dtype, num_calls = (1536, torch.float32, 1) if device.type == "cpu" else (8192, torch.bfloat16, 4)
    generator = torch.Generator(device).manual_seed(0)
    a, b, out = torch.randn(3, size, size, dtype=dtype, device=device, generator=generator)
    timing = time_launches([partial(torch.mm, a, b.T, out=out)] * num_calls, device)
    return 2e6 * size**3 / timing.median_us


def _time_reads(call_bytes: list[int], num_copies: int, device: torch.device) -> float:
    copy_bytes = _round_up(max(call_bytes), _PAGE_BYTES)
    require_memory(num_copies * copy_bytes, device, "the floor")
    words = torch.empty(num_copies, copy_bytes // 8, dtype=torch.int64, device=device)
    copies = words.random_(generator=torch.Generator(device).manual_seed(0)).view(torch.uint8)
    found = torch.zeros(1, dtype=torch.int32, device=device)
    launches = [
        partial(_native.lib.read_memory, copies[idx % num_copies, : _round_up(size, _LINE_BYTES)], found)
        for idx, size in enumerate(call_bytes)
    ]
    return time_launches(launches, device).median_us


def _round_up(value: int, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple
