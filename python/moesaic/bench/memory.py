"""Refuses what would not fit in memory, before it is allocated."""

import torch

from moesaic._calls.memory import available_host_bytes

OUT_OF_MEMORY = (MemoryError, torch.OutOfMemoryError)


def require_memory(num_bytes: int, device: torch.device, purpose: str) -> None:
    """Only the CPU needs this. A GPU's allocator says no itself, whereas Linux says yes and later kills."""
    available = available_host_bytes() if device.type == "cpu" else None
    if available is not None and num_bytes > available:
        raise MemoryError(
            f"{num_bytes / 1e9:,.1f} GB is needed for {purpose}, but {available / 1e9:,.1f} GB is free. "
            "Choose a smaller layer or fewer tokens."
        )
