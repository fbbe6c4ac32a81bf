"""Times a sequence of calls: on a GPU as one CUDA graph between two events, on a CPU by the clock."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from moesaic.bench.shapes import LINEARS

WARM_UP_REPLAYS = 2
TIMED_REPLAYS = 11

Launch = Callable[[], object]
Replay = Callable[[], float]  # Runs every launch once, and returns the seconds that they took.


@dataclass(frozen=True)
class Timing:
    """Microseconds per call."""

    median_us: float
    min_us: float
    max_us: float


def min_calls(kind: str, num_tokens: int, device: torch.device) -> int:
    """Enough to average over routings and, on a GPU, to make light of starting the graph."""
    if device.type == "cpu":
        return 4 if num_tokens <= 64 else 2
    if kind == LINEARS:
        return 64 if num_tokens <= 512 else 8
    return 32 if num_tokens <= 64 else 16 if num_tokens <= 512 else 4


def time_launches(
    launches: Sequence[Launch], device: torch.device, before_last_replay: Launch = lambda: None
) -> Timing:
    replay = clock_replay(launches) if device.type == "cpu" else graph_replay(launches)
    seconds = [replay() for _ in range(WARM_UP_REPLAYS + TIMED_REPLAYS - 1)]
    before_last_replay()
    seconds.append(replay())
    timed_us = [1e6 * elapsed / len(launches) for elapsed in seconds[WARM_UP_REPLAYS:]]
    return Timing(statistics.median(timed_us), min(timed_us), max(timed_us))


def clock_replay(launches: Sequence[Launch]) -> Replay:
    def replay() -> float:
        start = time.perf_counter()
        for launch in launches:
            launch()
        return time.perf_counter() - start

    return replay


def graph_replay(launches: Sequence[Launch]) -> Replay:
    """Uses the current device."""
    launches[0]()  # cuBLAS and CUTLASS set themselves up on their first call, which capture forbids.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # Waits for the device first.
        for launch in launches:
            launch()
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def replay() -> float:
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        milliseconds: float = start.elapsed_time(stop)
        return milliseconds / 1e3

    return replay
