"""Keeps the caches cold.

In a model, all the other layers' weights pass through the caches between two calls of one layer. Here the
calls take turns over copies of the weights, to the same effect.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from moesaic.bench.workload import Call

COLD_BYTES = 256_000_000  # Of other weights, to be read between two uses of a copy.
MAX_COPIES = 256  # A layer so small that it would need more stays partly in cache, and the report says so.


class CallSequence:
    """Draws calls as they are asked for, so that all who are timed get the same ones."""

    def __init__(self, source: Iterator[Call]) -> None:
        self._source = source
        self._calls: list[Call] = []
        self._experts_hit: list[set[int]] = []

    def first(self, num_calls: int) -> list[Call]:
        while len(self._calls) < num_calls:
            call = next(self._source)
            self._calls.append(call)
            self._experts_hit.append(call.experts_hit())
        return self._calls[:num_calls]

    def experts_hit(self, num_calls: int) -> list[set[int]]:
        self.first(num_calls)
        return self._experts_hit[:num_calls]


@dataclass(frozen=True)
class Rotation:
    """Call i uses copy i % num_copies. The calls make whole laps, so one replay follows on from the last."""

    calls: list[Call]
    experts_hit: list[set[int]]  # By each call.
    num_copies: int
    expert_bytes: int

    @property
    def cold_bytes(self) -> int:
        """At least this much of other copies is read between two uses of one."""
        # Summed call by call, since on a rank a small batch may hit no expert at all.
        totals = list(accumulate(map(len, self.experts_hit * 2), initial=0))
        between = (totals[idx + self.num_copies] - totals[idx + 1] for idx in range(len(self.calls)))
        return min(between) * self.expert_bytes

    def experts_of_copy(self, copy_idx: int) -> list[int]:
        """Only these need be filled in. On a CPU the others then take no memory."""
        return sorted(set().union(*self.experts_hit[copy_idx :: self.num_copies]))

    @property
    def filled_bytes(self) -> int:
        return sum(len(self.experts_of_copy(idx)) for idx in range(self.num_copies)) * self.expert_bytes


def plan_rotation(
    sequence: CallSequence, min_calls: int, expert_bytes: int, *, is_cold: bool = True
) -> Rotation:
    """The fewest copies that are cold, or else just two."""
    for num_copies in range(2, MAX_COPIES + 1):
        num_calls = math.ceil(min_calls / num_copies) * num_copies
        calls, experts_hit = sequence.first(num_calls), sequence.experts_hit(num_calls)
        rotation = Rotation(calls, experts_hit, num_copies, expert_bytes)
        if not is_cold or rotation.cold_bytes >= COLD_BYTES:
            break
    return rotation
