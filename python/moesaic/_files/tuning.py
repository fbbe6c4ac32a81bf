"""Tuning files: for each device and problem, the hints that timing found best for some batches."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch

from moesaic._files.json import read_json
from moesaic._files.output import write_output
from moesaic._modules.packed import PackedModule
from moesaic._native import DeviceSpec, device_spec, lib
from moesaic._settings.config import Config, Hints, MoeConfig

KIND = "moesaic tuning"
VERSION = 1  # Rises when a field is removed or changes its meaning.


class Problem(NamedTuple):
    """All of a layer that its plans depend on."""

    kind: str  # experts, ungated experts or linear.
    format: str
    input_format: str | None
    sizes: str  # ExHxI or NxK.

    @classmethod
    def of(cls, config: Config) -> "Problem":
        formats = config.format, config.input_format
        if not isinstance(config, MoeConfig):
            return cls("linear", *formats, f"{config.out_features}x{config.in_features}")
        kind = "ungated experts" if config.activation.kind == "relu2" else "experts"
        return cls(kind, *formats, f"{config.num_experts}x{config.hidden}x{config.intermediate}")

    def __str__(self) -> str:
        inputs = "" if self.input_format is None else f":{self.input_format}"
        return f"{self.kind} {self.sizes} in {self.format}{inputs}"


class Entry(NamedTuple):
    """The outcome at one batch size. No hints means that the planner's own choice won."""

    device: DeviceSpec
    problem: Problem
    top_k: int
    num_tokens: int
    hints: Hints
    default_us: float
    tuned_us: float

    @property
    def key(self) -> tuple[DeviceSpec, Problem, int, int]:
        return self.device, self.problem, self.top_k, self.num_tokens


def load_tuning(module: torch.nn.Module, path: str | os.PathLike[str]) -> int:
    """Gives a layer, or all the layers of a model, their plans from a file that `moesaic tune` wrote.

    Returns how many layers the file has entries for. The others are left as they are. Graphs that were
    captured before keep their plans.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"module is of type {type(module).__name__}, but must be a layer or a model.")
    entries = read_entries(path)
    layers = [layer for layer in module.modules() if isinstance(layer, PackedModule)]
    if not layers:
        raise ValueError(f"{type(module).__name__} has none of moesaic's layers. Put them in first.")

    by_layer: dict[tuple[DeviceSpec, Problem], list[Entry]] = {}
    for entry in entries:
        by_layer.setdefault((entry.device, entry.problem), []).append(entry)
    keys = [(device_spec(layer.packed.device), Problem.of(layer._config)) for layer in layers]
    matches = [(layer, by_layer[key]) for layer, key in zip(layers, keys, strict=True) if key in by_layer]
    if not matches:
        raise ValueError(_why_no_match(path, entries, *keys[0]))
    for layer, own in matches:
        layer._follow(_ranges_of(own))
    return len(matches)


def read_entries(path: str | os.PathLike[str]) -> list[Entry]:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path is {path!r}, but must be a string or a path.")
    from moesaic._files import schema, tuning_schema  # Importing the package does not pay for these.

    document, name = read_json(Path(path).expanduser()), os.fspath(path)
    if str(document.get("kind")).strip().lower() != KIND:
        raise ValueError(f"{name} is not a tuning file. Make one with `moesaic tune`.")
    if (version := schema.validated({"version": schema.integer(1)}, document, name)["version"]) > VERSION:
        raise ValueError(
            f"{name} has version {version}, but moesaic {lib.version()} reads up to {VERSION}. "
            "Update moesaic, or tune again into another file."
        )
    try:
        entries = tuning_schema.entries_of(document, name)
    except ValueError as error:
        raise ValueError(f"{error} Mend the file, or tune again into another.") from None
    return [_from_json(entry) for entry in entries]


def add_entries(path: Path, entries: list[Entry]) -> None:
    """Keeps what the file has for other devices, problems and batches. A failure leaves it as it was."""
    kept = read_entries(path) if path.exists() else []
    merged = {entry.key: entry for entry in (*kept, *entries)}
    document = {"kind": KIND, "version": VERSION, "entries": [_to_json(entry) for entry in merged.values()]}
    write_output(path, f"{json.dumps(document, indent=1, allow_nan=False)}\n".encode())


def _to_json(entry: Entry) -> dict[str, Any]:
    return entry._asdict() | {"device": entry.device._asdict(), "problem": entry.problem._asdict()}


def _from_json(entry: dict[str, Any]) -> Entry:
    device = DeviceSpec._make(entry["device"][key] for key in DeviceSpec._fields)
    problem = Problem._make(entry["problem"].get(key) or None for key in Problem._fields)
    return Entry._make(entry[key] for key in Entry._fields)._replace(device=device, problem=problem)


def _ranges_of(entries: list[Entry]) -> list[Hints]:
    """A winner also serves batches down to half its size, which need no more tiles. The nearest holds."""
    return [
        {"top_k": entry.top_k, "min_tokens": entry.num_tokens // 2 + 1, "max_tokens": entry.num_tokens}
        | entry.hints
        for entry in sorted(entries, key=lambda entry: entry.num_tokens)
    ]


def _why_no_match(path: object, entries: list[Entry], device: DeviceSpec, problem: Problem) -> str:
    devices = dict.fromkeys(entry.device for entry in entries)
    if device not in devices:
        tuned = "; ".join(map(str, devices)) or "no device"
        return f"{path} was tuned for {tuned}, but the layer is on {device}. Run `moesaic tune` on this one."
    problems = dict.fromkeys(str(entry.problem) for entry in entries if entry.device == device)
    return f"{path} has {'; '.join(problems)}, but not {problem}. Run `moesaic tune` on that too."
