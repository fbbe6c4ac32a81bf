"""Refuses what would not fit in memory, before it is allocated."""

from pathlib import Path

import torch

OUT_OF_MEMORY = (MemoryError, torch.OutOfMemoryError)


def require_memory(num_bytes: int, device: torch.device, purpose: str) -> None:
    """Only the CPU needs this. A GPU's allocator says no itself, whereas Linux says yes and later kills."""
    available = available_host_bytes() if device.type == "cpu" else None
    if available is not None and num_bytes > available:
        raise MemoryError(
            f"{num_bytes / 1e9:,.1f} GB is needed for {purpose}, but {available / 1e9:,.1f} GB is free. "
            "Choose a smaller layer or fewer tokens."
        )


def available_host_bytes() -> int | None:
    """The lesser of what the machine has free and what its container may still take, if either is known."""
    limits = []
    if (free_kib := _read_number("/proc/meminfo", "MemAvailable:")) is not None:
        limits.append(free_kib * 1024)
    if (container_bytes := _read_number("/sys/fs/cgroup/memory.max")) is not None:
        limits.append(container_bytes - (_read_number("/sys/fs/cgroup/memory.stat", "anon") or 0))
    return min(limits, default=None)


def _read_number(path: str, label: str | None = None) -> int | None:
    """The number after `label`, or else the file's first."""
    try:
        words = Path(path).read_text().split()
        return int(words[words.index(label) + 1 if label else 0])
    except (OSError, ValueError):
        return None
