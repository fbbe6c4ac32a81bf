"""Tells whether a tensor's memory may have been written to, without reading it or waiting for a GPU.

A tensor's version counter is not enough. Inference tensors have none, and `weight.data.copy_(...)`, which is
how engines reload, counts on another. So the storage itself is marked copy-on-write, with nobody to share
it. torch takes that mark off, copying and moving nothing, before it lets anyone have a pointer to write
through: from any view, in any mode, for its own kernels or for another library's.

Memory that torch did not allocate cannot be marked, and is left to the version counter.
"""

import torch

Stamp = tuple[int, int | None]


class Watch:
    """Of one storage, which it does not keep alive."""

    def __init__(self) -> None:
        self._num_writes = 0
        self._is_marked = True

    def stamp(self, tensor: torch.Tensor) -> Stamp:
        """It equals an earlier one only if no write has been seen since."""
        if self._is_marked and not torch._C._is_cow_tensor(tensor):  # type: ignore[attr-defined, unused-ignore]
            self._num_writes += 1
            self.mark(tensor)
        return self._num_writes, None if self._is_marked or tensor.is_inference() else tensor._version

    def mark(self, tensor: torch.Tensor) -> None:
        """Also for after our own reading, since DLPack hands out pointers that could be written through."""
        try:
            torch._lazy_clone(tensor)
        except RuntimeError:
            self._is_marked = False

    def is_blind(self, tensor: torch.Tensor) -> bool:
        return not self._is_marked and tensor.is_inference()
