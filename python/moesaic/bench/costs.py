"""What a call costs besides the GPU's time. On a CPU neither can be told apart from the call itself."""

import statistics
import time

import torch

from moesaic.bench.timing import Launch
from moesaic.bench.workload import Call

_BURSTS = 5


def host_us(layer: torch.nn.Module, calls: list[Call]) -> float | None:
    """An eager call as a model makes it, with no `out` and no workspace, until it returns.

    A burst is far shorter than the driver's queue, so the host never waits for the GPU.
    """
    if (device := calls[0].x.device).type == "cpu":
        return None
    arguments = [(call.x, *call.routing) for call in calls[:64]]
    seconds = []
    for _ in range(1 + _BURSTS):  # The first grows the workspace.
        layer(*arguments[0])  # The first launch after a wait is slow, and a model's calls follow no wait.
        start = time.perf_counter()
        for each in arguments:
            layer(*each)
        seconds.append(time.perf_counter() - start)
        torch.cuda.synchronize(device)
    return 1e6 * statistics.median(seconds[1:]) / len(arguments)


def peak_bytes(launch: Launch, device: torch.device) -> int | None:
    """The most that the launch holds of torch's allocator at once."""
    if device.type == "cpu":
        return None
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    launch()
    return torch.cuda.max_memory_allocated(device) - before
