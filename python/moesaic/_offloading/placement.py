"""Which layers' experts go to the host, and whether a model fits. It needs sizes alone."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

# What "auto" leaves for keys and values, activations and workspaces: these bytes, and this share of the room.
_SPARE_BYTES, _SPARE_SHARE = 1_500_000_000, 1 / 16
_LAYERS_IN_FLIGHT = 2  # While one runs, the next arrives. Loading needs no more.


class Sizes(NamedTuple):
    """Of a loaded model, in bytes."""

    experts: Sequence[int]  # Each layer's routed experts.
    rest: int


class Placement(NamedTuple):
    num_offloaded: int  # The last layers' experts.
    device_bytes: int  # With room for the offloaded layers that are in flight.
    host_bytes: int


def as_experts_device(value: Any) -> str | None:
    name = str(value) if isinstance(value, torch.device) else value
    if name is not None and not (isinstance(name, str) and name in ("cpu", "auto")):
        raise ValueError(f'experts_device is {value!r}, but must be "cpu", "auto" or None.')
    return name


def place(sizes: Sizes, experts_device: str | None, device_room: int) -> Placement:
    """The room is what the GPU has free."""
    num_layers = len(sizes.experts)
    if experts_device != "auto":
        return _offloading(sizes, 0 if experts_device is None else num_layers)
    budget = device_room * (1 - _SPARE_SHARE) - _SPARE_BYTES
    choices = [_offloading(sizes, count) for count in range(num_layers + 1)]
    smallest = min(choices, key=lambda choice: choice.device_bytes)
    return next((choice for choice in choices if choice.device_bytes <= budget), smallest)


def _offloading(sizes: Sizes, count: int) -> Placement:
    num_kept = len(sizes.experts) - count
    kept, offloaded = sizes.experts[:num_kept], sizes.experts[num_kept:]
    in_flight = sum(sorted(offloaded)[-_LAYERS_IN_FLIGHT:])
    return Placement(count, sizes.rest + sum(kept) + in_flight, sum(offloaded))
