"""Writes a call's global scales into packed weights, on the device.

FlashInfer takes them with each call, and we keep them at the head of each expert, as a GemmScales of
format/layout.h for each GEMM. Rewriting those costs two small launches, which a graph captures, so a replay
too reads what the caller's tensors hold by then.
"""

from typing import NamedTuple

import torch

_FIELDS = 4  # Scales of the even rows, the odd rows and the input, and flags that are zero in these formats.


class GemmScales(NamedTuple):
    """Each is float32 [1] or [E], or None for 1. The weights are multiplied by gain / divisor."""

    gain: torch.Tensor | None = None
    divisor: torch.Tensor | None = None  # For NVFP4 alone.
    input: torch.Tensor | None = None  # It multiplies on decoding.


class Header:
    """Of weights that were packed with global scales of 1."""

    def __init__(self, packed: torch.Tensor, num_gemms: int) -> None:
        self._fields = packed.detach().view(torch.float32)[:, : num_gemms * _FIELDS]
        self._ones = self._fields.new_ones(len(packed))
        # Packing may take a power of two out of an MX matrix's block scales, and leave it here.
        self._reciprocals = self._fields.reciprocal()
        self._divisors = self._reciprocals.unbind(1)

    def note_repacking(self) -> None:
        torch.reciprocal(self._fields, out=self._reciprocals)

    def write(self, *gemms: GemmScales) -> None:
        """Each field is written once, so calls with equal scales may overlap on several streams."""
        ones, dividends, divisors = self._ones, [], []
        for idx, gemm in enumerate(gemms):
            gain, divisor, input = (None if scale is None else scale.expand_as(ones) for scale in gemm)
            even, odd, _, unused = self._divisors[idx * _FIELDS : (idx + 1) * _FIELDS]
            dividends += [ones if scale is None else scale for scale in (gain, gain, input, None)]
            divisors += [*((even, odd) if divisor is None else (divisor, divisor)), ones, unused]
        torch.div(*torch.stack(dividends + divisors, dim=1).chunk(2, dim=1), out=self._fields)
