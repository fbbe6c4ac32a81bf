"""What a measurement finds."""

from dataclasses import dataclass, field

from moesaic._plan import Plan
from moesaic.bench.floor import Floor
from moesaic.bench.formats import Formats
from moesaic.bench.shapes import Shape
from moesaic.bench.timing import Timing


@dataclass(frozen=True)
class Measurement:
    timing: Timing
    error: float
    num_calls: int
    num_copies: int
    cold_bytes: int


@dataclass(frozen=True)
class Skipped:
    reason: str


@dataclass(frozen=True)
class Result:
    plan: Plan
    ours: Measurement
    error_limit: float
    floor: Floor
    peers: dict[str, Measurement | Skipped] = field(default_factory=dict)

    @property
    def is_accurate(self) -> bool:
        return self.ours.error <= self.error_limit

    @property
    def floor_share(self) -> float:
        return self.floor.us / self.ours.timing.median_us

    @property
    def best_peer_us(self) -> float | None:
        times = (peer.timing.median_us for peer in self.peers.values() if isinstance(peer, Measurement))
        return min(times, default=None)

    def speedup(self, other_us: float) -> float:
        return other_us / self.ours.timing.median_us


@dataclass(frozen=True)
class Cell:
    """One layer at one batch size."""

    shape: Shape
    formats: Formats
    num_tokens: int
    outcome: Result | Skipped
