"""Everything that one command measured, and its JSON."""

import dataclasses
import math
import platform
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from moesaic import __version__, _native
from moesaic._calls.plan import Plan
from moesaic.bench.cliffs import find_cliffs
from moesaic.bench.contenders import TORCH_PEERS
from moesaic.bench.floor import matmul_flops_per_second
from moesaic.bench.formats import Formats
from moesaic.bench.peers import TORCH, find_peer, version
from moesaic.bench.recorded import Recording, recordings_for
from moesaic.bench.results import Cell, Measurement, Result, Skipped
from moesaic.bench.routing import SKEWED
from moesaic.bench.shapes import BLOCKS, EXPERTS, LINEARS, Shape
from moesaic.bench.startup import Startup

JSON_VERSION = 1  # Rises when a field is removed or changes its meaning.
_TORCH_NAMES = {EXPERTS: "torch", LINEARS: "torch-linear"}  # In a summary: the best peer that was run.
_SOURCE_FIELDS = ("device", "date", "code", "software", "method")

PeerTime = Callable[[Cell], float | None]


@dataclass(frozen=True)
class Group:
    """The cells of one kind of layer, format and routing: what a mean is taken over."""

    kind: str
    formats: Formats
    routing: str | None
    cells: list[Cell]
    recordings: list[Recording]

    def torch_us(self, cell: Cell) -> float | None:
        return cell.outcome.best_peer_us if isinstance(cell.outcome, Result) else None

    @property
    def library_peers(self) -> dict[str, PeerTime]:
        """Those that were tried in this run, besides torch's own layers."""
        results = (cell.outcome for cell in self.cells if isinstance(cell.outcome, Result))
        names = (name for result in results for name in result.peers if name not in TORCH_PEERS)
        return {name: partial(_peer_us, name) for name in names}

    def speedups(self, peer_us: PeerTime) -> list[float]:
        """A peer's time over ours, in each cell that has both."""
        return [
            cell.outcome.speedup(time_us)
            for cell in self.cells
            if isinstance(cell.outcome, Result) and (time_us := peer_us(cell)) is not None
        ]

    def speedups_by_peer(self) -> dict[str, list[float]]:
        if self.kind == BLOCKS:
            speedups = self.speedups(partial(block_part_us, "parts"))
            return {"parts": speedups} if speedups else {}
        peers = {_TORCH_NAMES[self.kind]: self.speedups(self.torch_us)}
        peers |= {name: self.speedups(peer_us) for name, peer_us in self.library_peers.items()}
        peers |= {each.peer: self.speedups(partial(recorded_us, each)) for each in self.recordings}
        return {name: speedups for name, speedups in peers.items() if speedups}


def recorded_us(recording: Recording, cell: Cell) -> float | None:
    return recording.time_us(cell.shape.name, cell.num_tokens)


def block_part_us(name: str, cell: Cell) -> float | None:
    block = cell.outcome.block if isinstance(cell.outcome, Result) else None
    part = None if block is None else block.beside[name]
    return part.timing.median_us if isinstance(part, Measurement) else None


def _peer_us(name: str, cell: Cell) -> float | None:
    return cell.outcome.peer_us(name) if isinstance(cell.outcome, Result) else None


@dataclass
class Report:
    device: torch.device
    device_name: str
    recordings: list[Recording] = field(default_factory=list)
    cells: list[Cell] = field(default_factory=list)
    startups: list[Startup] = field(default_factory=list)
    batch_invariant: bool = False

    @classmethod
    def start(cls, device: torch.device, batch_invariant: bool = False) -> "Report":
        recordings = recordings_for(torch.cuda.get_device_name(device)) if device.type == "cuda" else []
        return cls(device, _native.describe(device), recordings, batch_invariant=batch_invariant)

    @property
    def results(self) -> list[Result]:
        return [cell.outcome for cell in self.cells if isinstance(cell.outcome, Result)]

    @property
    def groups(self) -> list[Group]:
        cells: dict[tuple[str, Formats, str | None], list[Cell]] = {}
        for cell in self.cells:
            cells.setdefault((cell.shape.kind, cell.formats, cell.routing), []).append(cell)
        return [Group(*key, members, self._recordings_beside(*key)) for key, members in cells.items()]

    @property
    def libraries(self) -> set[str]:
        """Those of which a peer was tried, whether or not it ran."""
        return {find_peer(name).library for group in self.groups for name in group.library_peers}

    def _recordings_beside(self, kind: str, formats: Formats, routing: str | None) -> list[Recording]:
        layers = (kind, *formats)
        matches = [each for each in self.recordings if (each.kind, each.format, each.input_format) == layers]
        return [] if routing == SKEWED else matches  # They are of uniform routing.

    def _matmul_tflops(self) -> float | None:
        """None if the device has failed before this was measured, which must not cost the cells."""
        try:
            return matmul_flops_per_second(self.device, Formats("bf16").operand_dtype(self.device)) / 1e12
        except RuntimeError:
            return None

    def to_json(self) -> dict[str, Any]:
        groups = self.groups
        speedups: dict[str, list[float]] = {}
        for group in groups:
            for name, ratios in group.speedups_by_peer().items():
                speedups.setdefault(name, []).extend(ratios)
        return {
            "version": JSON_VERSION,
            "device": {
                "type": self.device.type,
                "name": self.device_name,
                "matmul_tflops": self._matmul_tflops(),
            },
            "versions": {
                "moesaic": __version__,
                "python": platform.python_version(),
                "torch": torch.__version__,
                "torch_cuda": torch.version.cuda,
                **{library: version(library) for library in sorted(self.libraries - {TORCH})},
            },
            "batch_invariant": self.batch_invariant,
            "recorded": {
                recording.peer: {key: getattr(recording, key) for key in _SOURCE_FIELDS}
                for group in groups
                for recording in group.recordings
            },
            "cells": [_cell_json(cell, group) for group in groups for cell in group.cells],
            "summary": _summary_json(speedups),
            "groups": [_group_json(group) for group in groups],
            "startup": [_startup_json(startup) for startup in self.startups],
        }


def case_json(shape: Shape, formats: Formats, num_tokens: int) -> dict[str, Any]:
    return {"shape": dataclasses.asdict(shape), **_layers_json(shape.kind, formats), "tokens": num_tokens}


def plan_json(plan: Plan) -> dict[str, Any]:
    return dataclasses.asdict(plan) | {"tile": plan.tile._asdict()}


def _layers_json(kind: str, formats: Formats) -> dict[str, Any]:
    return {"kind": kind, "format": formats.weights, "input_format": formats.inputs}


def _group_json(group: Group) -> dict[str, Any]:
    return _layers_json(group.kind, group.formats) | {
        "routing": group.routing,
        "summary": _summary_json(group.speedups_by_peer()),
        "cliffs": [cliff._asdict() | {"shape": cliff.shape.name} for cliff in find_cliffs(group.cells)],
    }


def _startup_json(startup: Startup) -> dict[str, Any]:
    figures = {name: value for name, value in vars(startup).items() if name.endswith(("_s", "_bytes"))}
    return case_json(startup.shape, startup.formats, startup.num_tokens) | {
        **figures,
        "from_import_s": startup.from_import_s,
        "from_build_s": startup.from_build_s,
        "error": _error_json(startup.error),
        "error_limit": startup.error_limit,
    }


def _error_json(error: float) -> float | None:
    return error if math.isfinite(error) else None  # JSON has no infinity.


def _cell_json(cell: Cell, group: Group) -> dict[str, Any]:
    case = case_json(cell.shape, cell.formats, cell.num_tokens) | {"routing": cell.routing}
    result = cell.outcome
    if isinstance(result, Skipped):
        return case | {"skipped": result.reason}
    peers = {name: _peer_json(peer, result) for name, peer in result.peers.items()}
    for recording in group.recordings:
        if (time_us := recorded_us(recording, cell)) is not None:
            peers[recording.peer] = {"us": time_us, "speedup": result.speedup(time_us), "recorded": True}
    if (block := result.block) is not None:
        beside = {name: _peer_json(each, result) for name, each in block.beside.items()}
        case["block"] = {"launches": block.num_launches, "why_apart": block.why_apart, **beside}
    floor = result.floor
    return case | {
        "plan": plan_json(result.plan),
        **_measurement_json(result.ours),
        "error_limit": result.error_limit,
        "host_us": result.host_us,
        "floor": {"us": floor.us, "share": result.floor_share, **dataclasses.asdict(floor)},
        "peers": peers,
    }


def _measurement_json(measurement: Measurement) -> dict[str, Any]:
    return {
        "us": measurement.timing.median_us,
        "min_us": measurement.timing.min_us,
        "max_us": measurement.timing.max_us,
        "error": _error_json(measurement.error),
        "calls": measurement.num_calls,
        "copies": measurement.num_copies,
        "cold_bytes": measurement.cold_bytes,
        "peak_bytes": measurement.peak_bytes,
    }


def _peer_json(peer: Measurement | Skipped, result: Result) -> dict[str, Any]:
    if isinstance(peer, Skipped):
        return {"skipped": peer.reason}
    settings = {"setting": peer.setting, "other_settings": peer.other_settings} if peer.setting else {}
    return _measurement_json(peer) | {"speedup": result.speedup(peer.timing.median_us)} | settings


def _summary_json(speedups: dict[str, list[float]]) -> dict[str, Any]:
    return {
        peer: {"cells": len(ratios), "geomean": statistics.geometric_mean(ratios), "min": min(ratios)}
        for peer, ratios in speedups.items()
    }
