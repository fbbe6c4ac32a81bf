"""Scratch memory for calls that are lent none. All layers share it."""

import threading
from typing import Any

import torch

# Calls on one stream run one after another, and so do those of one thread on the CPU.
_stream_buffers: dict[tuple[int, int], torch.Tensor] = {}
_this_thread = threading.local()


def default_workspace(device: torch.device, num_bytes: int) -> torch.Tensor:
    """At least `num_bytes` that nothing else uses while the next call on the current stream runs."""
    if device.type == "cpu":
        return _grown(_this_thread.__dict__, "buffer", device, num_bytes)
    if torch.cuda.is_current_stream_capturing():
        # It comes from the graph's own pool, which outlives the tensor. A kept buffer would be freed by
        # the next growth, and shared by graphs that may be replayed at once.
        return new_workspace(device, num_bytes)
    stream = torch._C._cuda_getCurrentRawStream(device.index)  # Microseconds quicker than a Stream object.
    return _grown(_stream_buffers, (device.index, stream), device, num_bytes)


def new_workspace(device: torch.device, num_bytes: int) -> torch.Tensor:
    return torch.empty(num_bytes, dtype=torch.uint8, device=device)


def _grown(
    buffers: dict[Any, torch.Tensor], key: object, device: torch.device, num_bytes: int
) -> torch.Tensor:
    buffer = buffers.get(key)
    if buffer is None or buffer.numel() < num_bytes:
        # Freed first, to lower the peak. torch hands it out again only behind this stream's earlier calls.
        del buffer
        buffers.pop(key, None)
        buffer = buffers[key] = new_workspace(device, _with_headroom(num_bytes))
    return buffer


def _with_headroom(num_bytes: int) -> int:
    """Rounds up by at most an eighth, so that slowly growing batches seldom allocate."""
    step = 1 << max(num_bytes.bit_length() - 4, 0)
    return num_bytes + -num_bytes % step
