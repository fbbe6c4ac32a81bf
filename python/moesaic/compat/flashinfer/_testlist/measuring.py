"""Times one case as its flags ask, with cold caches, and checks what the timed calls wrote."""

import argparse
import math
import statistics
from functools import partial
from typing import NamedTuple

import torch

from moesaic._reference import relative_l2
from moesaic.bench import rotation, timing
from moesaic.bench.memory import require_memory
from moesaic.bench.workload import Call
from moesaic.compat.flashinfer._testlist.routines import Routine

_CHECKED_ROWS = 4


class Measurement(NamedTuple):
    median_ms: float
    deviation_ms: float
    tflops: float
    tb_per_sec: float
    is_cold: bool
    error: float | None  # Relative L2, with --refcheck.


def measure(routine: Routine, flags: argparse.Namespace, device: torch.device) -> Measurement:
    min_calls = timing.min_calls(routine.shape.kind, routine.num_tokens, device)
    turns = rotation.plan_rotation(rotation.CallSequence(routine.calls()), min_calls, routine.expert_bytes)
    layer_bytes = routine.shape.num_experts * routine.expert_bytes
    require_memory(
        turns.num_copies * layer_bytes * 9 // 8, device, f"{turns.num_copies} copies of the weights"
    )
    copies = [routine.copy_weights() for _ in range(turns.num_copies)]
    for copy in copies:  # Which converts it.
        out = routine.run(copy, turns.calls[0])

    def launch(call_idx: int) -> None:
        nonlocal out
        out = routine.run(copies[call_idx % len(copies)], turns.calls[call_idx])

    launches = [partial(launch, call_idx) for call_idx in range(len(turns.calls))]
    if device.type == "cpu":
        replay = timing.clock_replay(launches)
    elif flags.no_cuda_graph:
        torch.cuda.synchronize()
        replay = timing.clock_replay([*launches, torch.cuda.synchronize])
    else:
        replay = timing.graph_replay(launches)
    for _ in range(flags.dry_run_iters):
        replay()
    out.fill_(torch.nan)  # So that what is checked was written by a timed call.
    times_ms = [1e3 * replay() / len(launches) for _ in range(flags.num_iters)]

    median_ms = statistics.median(times_ms)
    counted_bytes = routine.counted_bytes(statistics.fmean(map(len, turns.experts_hit)))
    return Measurement(
        median_ms,
        statistics.pstdev(times_ms),
        tflops=routine.flops / median_ms / 1e9,
        tb_per_sec=counted_bytes / median_ms / 1e9,
        is_cold=turns.cold_bytes >= rotation.COLD_BYTES,
        error=_error(routine, turns.calls[-1], out) if flags.refcheck else None,
    )


def _error(routine: Routine, call: Call, out: torch.Tensor) -> float:
    """Of a few rows, from first to last. A value that is not finite, in any row, makes it infinite."""
    if not out.isfinite().all():
        return math.inf
    rows = sorted({step * (len(out) - 1) // (_CHECKED_ROWS - 1) for step in range(_CHECKED_ROWS)})
    return relative_l2(out[rows], routine.expected(call, rows))
