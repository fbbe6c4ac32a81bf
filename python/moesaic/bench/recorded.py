"""Marlin's times, recorded once. They say something only beside ours on the same kind of card."""

import json
from dataclasses import dataclass
from importlib import resources


@dataclass(frozen=True)
class Recording:
    peer: str
    device: str
    date: str
    code: str
    software: str
    method: str
    us: dict[str, dict[str, float]]  # By shape, then by the number of tokens.

    def time_us(self, shape_name: str, num_tokens: int) -> float | None:
        return self.us.get(shape_name, {}).get(str(num_tokens))


def recording_for(gpu_name: str) -> Recording | None:
    recording = Recording(**json.loads((resources.files("moesaic.bench") / "marlin_h100.json").read_bytes()))
    return recording if recording.device == gpu_name else None
