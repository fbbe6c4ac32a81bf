"""How much memory is free, and how the host's is mapped."""

import ctypes
import mmap
from pathlib import Path

import torch

_HUGE_PAGE_BYTES = 2 << 20


def available_bytes(device: torch.device) -> int | None:
    """What this process may still take, if that is known. Some GPUs share the host's memory."""
    if device.type == "cpu" or torch.cuda.get_device_properties(device).is_integrated:
        return available_host_bytes()
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)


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


def prefer_huge_pages(tensor: torch.Tensor) -> torch.Tensor:
    """For one that is not yet written. Small pages' faults would take a fifth of a model's loading."""
    if tensor.is_cpu and tensor.nbytes >= _HUGE_PAGE_BYTES:
        start = ctypes.c_void_p(tensor.data_ptr() & -mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(tensor.nbytes), mmap.MADV_HUGEPAGE)
    return tensor


def bytes_text(num_bytes: int) -> str:
    unit, name = (1e9, "GB") if num_bytes >= 1e9 else (1e6, "MB") if num_bytes >= 1e6 else (1e3, "kB")
    return f"{num_bytes / unit:.1f} {name}"
