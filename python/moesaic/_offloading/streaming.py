"""Copies each layer's packed weights to the GPU while the layer before runs."""

import functools
import threading
import weakref
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch


class _Copy:
    """On its way to the GPU. Its memory belongs to the stream that was current."""

    def __init__(self, source: torch.Tensor, gpu: torch.device) -> None:
        self.source = weakref.ref(source)
        self.packed = torch.empty_like(source, device=gpu)
        stream = _copy_stream(gpu)
        stream.wait_stream(torch.cuda.current_stream(gpu))  # An earlier layer may still read that memory.
        with torch.cuda.stream(stream):
            self.packed.copy_(source, non_blocking=True)
        self.has_arrived = stream.record_event()

    def __del__(self) -> None:
        if hasattr(self, "has_arrived"):  # Otherwise the memory could be handed out while it is written.
            self.has_arrived.synchronize()


@functools.cache
def _copy_stream(gpu: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(gpu)


class Order:
    """A model's layers, as it calls them. Only within its call is a layer copied ahead of its own.

    So no copy outlasts the call, and weights that are rewritten between two calls are never stale.
    """

    def __init__(self, model: torch.nn.Module, layers: Sequence[torch.nn.Module]) -> None:
        self.following = dict(pairwise(layers))
        model.register_forward_pre_hook(self.enter)
        model.register_forward_hook(self.leave, always_call=True)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def enter(self, *_: Any) -> None:
        _this_thread.order, _this_thread.ahead = weakref.ref(self), None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def leave(self, *_: Any) -> None:
        _this_thread.order = _this_thread.ahead = None


class _Call(threading.local):
    order: "weakref.ref[Order] | None" = None
    ahead: _Copy | None = None


_this_thread = _Call()


def fetch(layer: Any, gpu: torch.device) -> torch.Tensor:
    """The layer's packed weights on the GPU. The following layer's are then on their way.

    The host waits for them, and so never gets more than a layer ahead, nor takes room for more than two.
    """
    copy, _this_thread.ahead = _this_thread.ahead, None
    if copy is None or copy.source() is not layer.packed:
        del copy
        copy = _Copy(layer.packed, gpu)
    order = _this_thread.order and _this_thread.order()
    following: Any = order and order.following.get(layer)
    if following is not None and following.packed.is_cpu:
        _this_thread.ahead = _Copy(following.packed, gpu)
    copy.has_arrived.synchronize()
    return copy.packed
