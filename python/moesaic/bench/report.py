"""Everything that one command measured, and its JSON."""

import dataclasses
import math
import platform
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from moesaic import __version__, _native
from moesaic.bench.floor import matmul_flops_per_second
from moesaic.bench.recorded import Recording, recording_for
from moesaic.bench.results import Cell, Measurement, Result, Skipped
from moesaic.bench.workload import FORMAT

JSON_VERSION = 1  # Rises when a field is removed or changes its meaning.


@dataclass
class Report:
    device: torch.device
    device_name: str
    recording: Recording | None = None
    cells: list[Cell] = field(default_factory=list)

    @classmethod
    def start(cls, device: torch.device) -> "Report":
        recording = recording_for(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
        return cls(device, _native.describe(device), recording)

    @property
    def results(self) -> list[Result]:
        return [cell.outcome for cell in self.cells if isinstance(cell.outcome, Result)]

    def torch_us(self, cell: Cell) -> float | None:
        return cell.outcome.best_peer_us if isinstance(cell.outcome, Result) else None

    def recorded_us(self, cell: Cell) -> float | None:
        return self.recording.time_us(cell.shape.name, cell.num_tokens) if self.recording else None

    def speedups(self, peer_us: Callable[[Cell], float | None]) -> list[float]:
        """A peer's time over ours, in each cell that has both."""
        return [
            cell.outcome.speedup(time_us)
            for cell in self.cells
            if isinstance(cell.outcome, Result) and (time_us := peer_us(cell)) is not None
        ]

    def to_json(self) -> dict[str, Any]:
        summary = {"torch": _summary_json(self.speedups(self.torch_us))}
        recorded = {}
        if self.recording:
            summary[self.recording.peer] = _summary_json(self.speedups(self.recorded_us))
            source = dataclasses.asdict(self.recording)
            recorded[self.recording.peer] = {key: source[key] for key in source if key not in ("peer", "us")}
        return {
            "version": JSON_VERSION,
            "device": {
                "type": self.device.type,
                "name": self.device_name,
                "matmul_tflops": matmul_flops_per_second(self.device) / 1e12,
            },
            "versions": {
                "moesaic": __version__,
                "python": platform.python_version(),
                "torch": torch.__version__,
                "torch_cuda": torch.version.cuda,
            },
            "recorded": recorded,
            "cells": [self._cell_json(cell) for cell in self.cells],
            "summary": {peer: figures for peer, figures in summary.items() if figures},
        }

    def _cell_json(self, cell: Cell) -> dict[str, Any]:
        case = {"shape": dataclasses.asdict(cell.shape), "format": FORMAT, "tokens": cell.num_tokens}
        result = cell.outcome
        if isinstance(result, Skipped):
            return case | {"skipped": result.reason}
        peers = {name: _peer_json(peer, result) for name, peer in result.peers.items()}
        if self.recording and (time_us := self.recorded_us(cell)) is not None:
            peers[self.recording.peer] = {"us": time_us, "speedup": result.speedup(time_us), "recorded": True}
        floor = result.floor
        return case | {
            "plan": dataclasses.asdict(result.plan) | {"tile": result.plan.tile._asdict()},
            **_measurement_json(result.ours),
            "floor": {"us": floor.us, "share": result.floor_share, **dataclasses.asdict(floor)},
            "peers": peers,
        }


def _measurement_json(measurement: Measurement) -> dict[str, Any]:
    return {
        "us": measurement.timing.median_us,
        "min_us": measurement.timing.min_us,
        "max_us": measurement.timing.max_us,
        "error": measurement.error if math.isfinite(measurement.error) else None,  # JSON has no infinity.
        "calls": measurement.num_calls,
        "copies": measurement.num_copies,
        "cold_bytes": measurement.cold_bytes,
    }


def _peer_json(peer: Measurement | Skipped, result: Result) -> dict[str, Any]:
    if isinstance(peer, Skipped):
        return {"skipped": peer.reason}
    return _measurement_json(peer) | {"speedup": result.speedup(peer.timing.median_us)}


def _summary_json(speedups: list[float]) -> dict[str, Any] | None:
    if not speedups:
        return None
    return {"cells": len(speedups), "geomean": statistics.geometric_mean(speedups), "min": min(speedups)}
