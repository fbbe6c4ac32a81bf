"""Finds where a layer's time does not follow its batch size."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from moesaic.bench.results import Cell, Result
from moesaic.bench.shapes import Shape

DROP, JUMP = "drop", "jump"
_MAX_DROP = 0.05  # Of the time. Beyond it, padding the smaller batch would pay.
_MAX_LOST_SHARE = 0.25  # Of our share of the floor, over a step that at most doubles the batch.


class Cliff(NamedTuple):
    kind: str
    shape: Shape
    from_tokens: int
    to_tokens: int
    time_ratio: float  # The larger batch's over the smaller's.
    floor_ratio: float


def find_cliffs(cells: list[Cell]) -> Iterator[Cliff]:
    """Between neighbouring batch sizes of each shape. The cells have one format and one routing."""
    curves: dict[Shape, dict[int, Result]] = {}
    for cell in cells:
        if isinstance(cell.outcome, Result):
            curves.setdefault(cell.shape, {})[cell.num_tokens] = cell.outcome
    for shape, results in curves.items():
        for fewer, more in pairwise(sorted(results)):
            before, after = results[fewer], results[more]
            time_ratio = after.ours.timing.median_us / before.ours.timing.median_us
            step = (shape, fewer, more, time_ratio, after.floor.us / before.floor.us)
            if time_ratio < 1 - _MAX_DROP:
                yield Cliff(DROP, *step)
            elif more <= 2 * fewer and after.floor_share < (1 - _MAX_LOST_SHARE) * before.floor_share:
                yield Cliff(JUMP, *step)
