"""Holds what the timed calls wrote to the FP64 reference."""

import math

import torch

from moesaic import _reference
from moesaic.bench.workload import Call, Workload

MAX_ERROR = 6e-3  # Relative L2.
MAX_PEER_ERROR = 1e-2  # A peer in BF16 also rounds the weights, and each step of the activation.
_NUM_SAMPLES = 16  # The reference is slow.


class Sample:
    """A few tokens, spread evenly from the first of the first call to the last of the last."""

    def __init__(self, workload: Workload, calls: list[Call]) -> None:
        num_tokens = len(calls[0].x)
        steps = range(_NUM_SAMPLES)
        self.places = sorted({(_spread(step, len(calls)), _spread(step, num_tokens)) for step in steps})
        rows = [[tensor[token_idx] for tensor in calls[call_idx]] for call_idx, token_idx in self.places]
        x, ids, weights = (torch.stack(column) for column in zip(*rows, strict=True))
        self._expected = _reference.moe(x, ids, weights, **workload.host_weights._asdict())

    def error(self, outputs: torch.Tensor) -> float:
        """`outputs` is [calls, T, H]. A value that is not finite, in the sample or not, makes it infinite."""
        if not outputs.isfinite().all():
            return math.inf
        actual = torch.stack([outputs[place] for place in self.places])
        return _reference.relative_l2(actual, self._expected)


def _spread(step: int, size: int) -> int:
    return round(step * (size - 1) / (_NUM_SAMPLES - 1))
