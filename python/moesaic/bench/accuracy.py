"""Holds what the timed calls wrote to the FP64 formulas."""

import math

import torch

from moesaic._reference import relative_l2
from moesaic.bench.formats import Formats
from moesaic.bench.shapes import EXPERTS, LINEARS, Shape
from moesaic.bench.workload import Call, Checkable

# Relative L2.
_MAX_ERRORS = {EXPERTS: 6e-3, LINEARS: 3e-3}
_MAX_ROUNDED_ERROR = 2e-2  # With an input format, a value near a tie may fall either way.
MAX_PEER_ERROR = 1e-2  # A peer in BF16 also rounds the weights, and each step of the activation.
_MAX_LIBRARY_ERROR = 2e-2  # One that splits K may add the parts in BF16: Humming reaches 7e-3 on an H100.
# A library rounds its inputs in its own way, so it is held to the answer for inputs that are not rounded.
# Rounding moves a value by 2.7% in FP8 and by 10% in FP4, and SwiGLU's result meets three such errors.
_MAX_PEER_ERROR_FP8, _MAX_PEER_ERROR_FP4 = 6e-2, 0.22
_NUM_SAMPLES = 16


def error_limit(shape: Shape, formats: Formats) -> float:
    return _MAX_ERRORS[shape.kind] if formats.inputs is None else _MAX_ROUNDED_ERROR


def peer_error_limit(formats: Formats) -> float:
    """For a library that runs in these formats."""
    if formats.inputs is None:
        return _MAX_LIBRARY_ERROR
    return _MAX_PEER_ERROR_FP4 if formats.inputs.endswith("fp4") else _MAX_PEER_ERROR_FP8


class Sample:
    """A few tokens, spread evenly from the first of the first call to the last of the last."""

    def __init__(self, workload: Checkable, calls: list[Call]) -> None:
        num_tokens = len(calls[0].x)
        steps = range(_NUM_SAMPLES)
        self.places = sorted({(_spread(step, len(calls)), _spread(step, num_tokens)) for step in steps})
        rows = [
            [tensor[token_idx] for tensor in (calls[call_idx].x, *calls[call_idx].routing)]
            for call_idx, token_idx in self.places
        ]
        x, *routing = (torch.stack(column) for column in zip(*rows, strict=True))
        self._expected = workload.expected(Call(x, tuple(routing), calls[0].expert_map))

    def error(self, outputs: torch.Tensor) -> float:
        """`outputs` is [calls, T, N]. A value that is not finite, in the sample or not, makes it infinite."""
        if not outputs.isfinite().all():
            return math.inf
        sampled = torch.stack([outputs[place] for place in self.places])
        if not self._expected.any():  # On a rank, every choice of these tokens may be away.
            return math.inf if sampled.any() else 0.0
        return relative_l2(sampled, self._expected)


def _spread(step: int, size: int) -> int:
    return round(step * (size - 1) / (_NUM_SAMPLES - 1))
