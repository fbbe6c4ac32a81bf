"""What a measurement finds."""

from dataclasses import dataclass, field

import torch

from moesaic._calls.plan import Plan
from moesaic.bench.contenders import TORCH_PEERS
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
    peak_bytes: int | None = None  # Of a call on a GPU, besides the weights, the input and the output.
    setting: str | None = None  # Of a peer that has several: the fastest, which this is.
    other_settings: dict[str, float | str] = field(default_factory=dict)  # Each one's time, or why not.


@dataclass(frozen=True)
class Skipped:
    reason: str

    @classmethod
    def because(cls, error: BaseException) -> "Skipped":
        if isinstance(error, torch.OutOfMemoryError):  # Whose own message is a paragraph.
            return cls("It does not fit in the GPU's free memory.")
        message = str(error).strip().partition("\n")[0]
        if isinstance(error, MemoryError):
            return cls(message or "It does not fit in memory.")
        return cls(f"{type(error).__name__}: {message}" if message else type(error).__name__)


@dataclass(frozen=True)
class BlockFigures:
    num_launches: int | None
    why_apart: str
    routed: Measurement | Skipped  # The routed experts alone, given their ids and weights.
    parts: Measurement | Skipped  # All of the block's parts, launched one by one.

    @property
    def beside(self) -> dict[str, Measurement | Skipped]:
        return {"routed": self.routed, "parts": self.parts}


@dataclass(frozen=True)
class Result:
    plan: Plan
    ours: Measurement
    error_limit: float
    floor: Floor
    peers: dict[str, Measurement | Skipped] = field(default_factory=dict)
    host_us: float | None = None  # Of an eager call on a GPU.
    block: BlockFigures | None = None

    @property
    def is_accurate(self) -> bool:
        return self.ours.error <= self.error_limit

    @property
    def floor_share(self) -> float:
        return self.floor.us / self.ours.timing.median_us

    @property
    def best_peer_us(self) -> float | None:
        """Of torch's own layers, which take the weights decoded."""
        return min(filter(None, map(self.peer_us, TORCH_PEERS)), default=None)

    def peer_us(self, name: str) -> float | None:
        peer = self.peers.get(name)
        return peer.timing.median_us if isinstance(peer, Measurement) else None

    def speedup(self, other_us: float) -> float:
        return other_us / self.ours.timing.median_us


@dataclass(frozen=True)
class Cell:
    """One layer at one batch size."""

    shape: Shape
    formats: Formats
    num_tokens: int
    outcome: Result | Skipped
    routing: str | None = None  # Of random experts. A linear layer has none, and a model has its router.
