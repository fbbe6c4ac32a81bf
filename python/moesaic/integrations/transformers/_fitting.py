"""Whether a model fits in the memory that is free, before any of it is loaded."""

from typing import Any

import torch

from moesaic._calls.memory import available_bytes, bytes_text
from moesaic._offloading.placement import as_experts_device, place
from moesaic.integrations.transformers._replacement import Replacement

_SMALLER = "Choose a smaller format or dense_format"


def check_experts_device(experts_device: Any, device: torch.device | str | None) -> str | None:
    """`device` has been resolved, or is None under a device_map."""
    name = as_experts_device(experts_device)
    if name is not None and not (isinstance(device, torch.device) and device.type == "cuda"):
        where = "device_map places the model" if device is None else "the whole model is on the CPU"
        raise ValueError(
            f"experts_device is {name!r}, which is for a model on one GPU, but {where}. "
            'Give device="cuda", or leave it out.'
        )
    return name


def count_offloaded(replacement: Replacement, device: torch.device, experts_device: str | None) -> int:
    """The layers whose experts go to the host. Refuses a model that either memory has no room for."""
    name, sizes, room = replacement.checkpoint.name, replacement.sizes(), available_bytes(device)
    if experts_device is not None and not sizes.experts:
        raise ValueError(f"experts_device is {experts_device!r}, but {name} has no experts. Leave it out.")
    placement = place(sizes, experts_device, room or 0)

    if room is not None and placement.device_bytes > room:
        remedy = _SMALLER
        if device.type == "cuda" and (least := place(sizes, "cpu", room).device_bytes) <= room:
            remedy += f', or experts_device="auto", which needs as little as {bytes_text(least)}'
        raise (MemoryError if device.type == "cpu" else torch.OutOfMemoryError)(
            f"{name} needs {bytes_text(placement.device_bytes)} on {device}, but {bytes_text(room)} is free "
            f"there. {remedy}."
        )
    host_room = available_bytes(torch.device("cpu"))
    if host_room is not None and placement.host_bytes > host_room:
        remedy = "Choose a smaller format"
        if (least := place(sizes, "auto", room or 0).host_bytes) <= host_room:
            remedy += f', or experts_device="auto", which needs {bytes_text(least)}'
        raise MemoryError(
            f"The experts of {placement.num_offloaded} layers of {name} need "
            f"{bytes_text(placement.host_bytes)} of host memory, but {bytes_text(host_room)} is free. "
            f"{remedy}."
        )
    return placement.num_offloaded
