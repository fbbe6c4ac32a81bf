"""Scratch memory for calls that are lent none. All layers share it."""

import threading
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

Scratch = Callable[[int], torch.Tensor]  # Gives at least that many bytes.
_Kept = dict[Any, tuple[int, torch.Tensor]]  # Buffers, with their sizes.

# Asking torch for GPU memory takes 3 microseconds, which only a small batch would notice. What is kept for
# those is bounded, since nothing tells when a stream has had its last call.
_MAX_KEPT_GPU_BYTES, _MAX_KEPT_STREAMS = 4 << 20, 4

# Calls on one stream run one after another, and so do those of one thread on the CPU.
_by_gpu_and_stream: defaultdict[int, _Kept] = defaultdict(dict)
_this_thread = threading.local()


def kept_scratch(device: torch.device) -> Scratch:
    """Its memory is used by nothing else while the next call on the current stream runs."""
    if device.type == "cpu":
        return lambda num_bytes: _grown(_this_thread.__dict__, "buffer", device, num_bytes)

    # Every eager call comes here. torch's public ways to these take microseconds more.
    is_capturing, current_stream = torch._C._cuda_isCurrentStreamCapturing, torch._C._cuda_getCurrentRawStream
    device_idx, by_stream = device.index, _by_gpu_and_stream[device.index]

    def scratch(num_bytes: int) -> torch.Tensor:
        # During a capture it comes from the graph's own pool, which outlives the tensor. A kept buffer would
        # be freed by the next growth, and shared by graphs that may be replayed at once.
        if num_bytes > _MAX_KEPT_GPU_BYTES or is_capturing():
            return new_workspace(device, num_bytes)
        return _grown(by_stream, current_stream(device_idx), device, num_bytes)

    return scratch


def fresh_scratch(device: torch.device) -> Scratch:
    return partial(new_workspace, device)


def new_workspace(device: torch.device, num_bytes: int) -> torch.Tensor:
    return torch.empty(num_bytes, dtype=torch.uint8, device=device)


def _grown(buffers: _Kept, key: object, device: torch.device, num_bytes: int) -> torch.Tensor:
    kept = buffers.get(key)
    if kept is None or kept[0] < num_bytes:
        # Freed first, to lower the peak. torch hands a buffer out again only behind its stream's calls.
        del kept
        buffers.pop(key, None)
        if len(buffers) >= _MAX_KEPT_STREAMS:
            buffers.clear()
        size = _with_headroom(num_bytes)
        kept = buffers[key] = size, new_workspace(device, size)
    return kept[1]


def _with_headroom(num_bytes: int) -> int:
    """Rounds up by at most an eighth, so that slowly growing batches seldom allocate."""
    step = 1 << max(num_bytes.bit_length() - 4, 0)
    return num_bytes + -num_bytes % step
