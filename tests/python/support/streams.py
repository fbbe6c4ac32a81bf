"""Ways to run calls on a GPU: in graphs, on several streams, and under the profiler."""

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

DELAY_CYCLES = 20_000_000  # About 10 ms, for the host to queue work behind.


def capture(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result


def run_at_once(*calls, repeats):
    """Queues each call on a stream of its own, behind a delay. Returns each one's results, stacked."""
    torch.cuda.synchronize()
    streams, results = [torch.cuda.Stream() for _ in calls], [[] for _ in calls]
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(DELAY_CYCLES)
    for _ in range(repeats):
        for call, stream, outputs in zip(calls, streams, results, strict=True):
            with torch.cuda.stream(stream):
                outputs.append(call())
    torch.cuda.synchronize()
    return [torch.stack(outputs) for outputs in results]


def replayer(call):
    graph, result = capture(call)

    def replay():
        result.zero_()
        graph.replay()
        return result.clone()

    return replay


def kernels_of(call):
    """The names of all that the GPU does for a call, copies and memsets included."""
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        call()
        torch.cuda.synchronize()
    return [event.name for event in trace.events() if event.device_type == DeviceType.CUDA]
