"""The time that no layer can beat: that of reading its bytes or of doing its arithmetic, if longer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import torch

from moesaic import _native
from moesaic._settings.config import dtype_name
from moesaic.bench.formats import Formats
from moesaic.bench.memory import require_memory
from moesaic.bench.rotation import Rotation
from moesaic.bench.timing import Launch, time_launches
from moesaic.bench.workload import Call, Workload

_LINE_BYTES = 64  # The read kernels' unit.
_PAGE_BYTES = 4096


@dataclass(frozen=True)
class Floor:
    read_bytes: float  # By the mean call.
    read_us: float
    flops: int
    compute_us: float
    operand_type: str  # Whose rate `compute_us` is at. In a block, each part is at its own.

    @property
    def us(self) -> float:
        return max(self.read_us, self.compute_us)

    @property
    def bound(self) -> str:
        return "memory" if self.read_us >= self.compute_us else "compute"


class Dense(NamedTuple):
    """Weights that every token meets: a block's router, its shared experts, or their gate."""

    num_bytes: int
    num_weights: int
    formats: Formats


def measure_floor(workload: Workload, rotation: Rotation, dense: Sequence[Dense] = ()) -> Floor:
    """A call must touch the experts that it hits, the tokens that choose them, and its output."""
    shape, device, x = workload.shape, workload.device, rotation.calls[0].x
    num_read, num_pairs = zip(*(_local_work(call, shape.top_k) for call in rotation.calls), strict=True)
    call_bytes = [
        len(experts) * rotation.expert_bytes
        + sum(part.num_bytes for part in dense)
        + (num_rows * shape.in_features + len(x) * shape.out_features) * x.itemsize
        for experts, num_rows in zip(rotation.experts_hit, num_read, strict=True)
    ]
    work = [(2 * shape.expert_weights * sum(num_pairs) // len(num_pairs), workload.formats)]
    work += [(2 * part.num_weights * len(x), part.formats) for part in dense]
    seconds = [
        flops / matmul_flops_per_second(device, formats.operand_dtype(device)) for flops, formats in work
    ]
    return Floor(
        read_bytes=sum(call_bytes) / len(call_bytes),
        read_us=_time_reads(call_bytes, rotation.num_copies, device),
        flops=sum(flops for flops, _ in work),
        compute_us=1e6 * sum(seconds),
        operand_type=dtype_name(workload.formats.operand_dtype(device)),
    )


def _local_work(call: Call, top_k: int) -> tuple[int, int]:
    """How many tokens, and how many of their choices, meet an expert that is held here."""
    if call.expert_map is None:
        return len(call.x), len(call.x) * top_k
    is_here = call.local_ids() >= 0
    return int(is_here.any(1).sum()), int(is_here.sum())


@cache
def matmul_flops_per_second(device: torch.device, dtype: torch.dtype) -> float:
    """The rate of a large product."""
    size, num_calls = (1536, 1) if device.type == "cpu" else (8192, 4)
    generator = torch.Generator(device).manual_seed(0)
    a, b = torch.randn(2, size, size, device=device, generator=generator).to(dtype)
    return 2e6 * size**3 / time_launches([_product(a, b.T)] * num_calls, device).median_us


def _product(a: torch.Tensor, b: torch.Tensor) -> Launch:
    if a.dtype != torch.float8_e4m3fn:
        return partial(torch.mm, a, b, out=torch.empty_like(a))
    one = torch.ones((), dtype=torch.float32, device=a.device)
    return partial(torch._scaled_mm, a, b, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)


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
