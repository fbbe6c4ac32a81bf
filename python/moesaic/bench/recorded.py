"""Other libraries' times, recorded once. They say something only beside ours on the same kind of card."""

import json
from dataclasses import dataclass
from importlib import resources
from typing import Any


@dataclass(frozen=True)
class Recording:
    peer: str
    label: str  # For a table's heading.
    title: str  # For a sentence.
    kind: str  # With the next two, the layers of ours that it stands beside.
    format: str
    input_format: str | None
    device: str
    date: str
    code: str
    software: str
    method: str
    us: dict[str, dict[str, float]]  # By shape, then by the number of tokens.

    def time_us(self, shape_name: str, num_tokens: int) -> float | None:
        return self.us.get(shape_name, {}).get(str(num_tokens))


def recordings_for(gpu_name: str) -> list[Recording]:
    recorded = _read()
    peers = recorded.pop("peers")
    return [Recording(**recorded, **peer) for peer in peers] if recorded["device"] == gpu_name else []


def recorded_labels() -> dict[str, str]:
    """By each peer's name."""
    return {peer["peer"]: peer["label"] for peer in _read()["peers"]}


def _read() -> Any:
    return json.loads((resources.files("moesaic.bench") / "recorded_h100.json").read_bytes())
