"""Captures a step as CUDA graphs, between which its offloaded experts run on the host.

    graph -> layer 0's experts -> graph -> layer 1's experts -> ... -> graph

A step with no such experts is one graph.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch

Action = Callable[[], Any]
Runner = Callable[[Action], Any]

_MODE = "relaxed"  # The only one in which pinned memory may be allocated.
_interrupt: ContextVar[Runner | None] = ContextVar("interrupt", default=None)


def capture(step: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    """What it returns replays the step, and gives the same tensor each time."""
    actions: list[Action] = []
    capturing = torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode=_MODE)

    def interrupt(call: Action) -> None:
        ended = capturing.cuda_graph
        ended.capture_end()
        actions.extend((ended.replay, call))
        capturing.cuda_graph = torch.cuda.CUDAGraph()
        capturing.cuda_graph.capture_begin(pool=ended.pool(), capture_error_mode=_MODE)

    token = _interrupt.set(interrupt)
    try:
        with capturing:
            result = step()
    finally:
        _interrupt.reset(token)
    actions.append(capturing.cuda_graph.replay)

    def replay() -> torch.Tensor:
        for action in actions:
            action()
        return result

    return replay


def between_graphs() -> Runner:
    """During a capture. It takes a call that each replay is to make there, and that must hold its tensors."""
    if (interrupt := _interrupt.get()) is None:
        raise RuntimeError(
            "Offloaded experts need the host in every call, so a CUDA graph cannot hold them. "
            "Run the model without one, or load it without experts_device."
        )
    return interrupt
