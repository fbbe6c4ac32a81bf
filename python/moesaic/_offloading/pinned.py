"""Host memory that a GPU can copy from while it computes.

torch's own pinned tensors are rounded up to a power of two, which would waste a quarter of a model's bytes.
"""

import mmap
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from moesaic._calls.memory import prefer_huge_pages

_FOR_EVERY_GPU = 1  # cudaHostRegisterPortable


class _Pages(mmap.mmap):
    """A tensor keeps them alive."""

    unpin: Callable[[], Any] | None = None

    def __del__(self) -> None:
        if self.unpin is not None:
            self.unpin()


def copy_to_host(packed: torch.Tensor, *, pins: bool) -> torch.Tensor:
    """In huge pages where the system has them, which are quicker both to pin and to read."""
    pages = _Pages(-1, packed.nbytes, flags=mmap.MAP_PRIVATE)
    copy = prefer_huge_pages(torch.frombuffer(pages, dtype=packed.dtype).view(packed.shape))
    if pins:
        copy.zero_()  # Every core takes page faults here, where pinning would take them on one.
        runtime = torch.cuda.cudart()
        if status := int(runtime.cudaHostRegister(copy.data_ptr(), copy.nbytes, _FOR_EVERY_GPU)):
            raise MemoryError(
                f"Pinning another {copy.nbytes / 1e9:,.1f} GB of host memory failed: "
                f"{torch.cuda.CudaError(status)}. With batch_invariant=True, nothing is pinned."
            )
        pages.unpin = partial(runtime.cudaHostUnregister, copy.data_ptr())
    return copy.copy_(packed)
