"""Checks that name FlashInfer's arguments, where the layers' own would name ours."""

from collections.abc import Collection
from typing import Any

import torch

from moesaic._settings.arguments import as_name, check_tensors
from moesaic._weights.quantized import FLOATING_DTYPES, cut_multiple

CODE_DTYPES = (torch.uint8, torch.float4_e2m1fn_x2)
# FlashInfer labels the scale bytes of either format as either of the first two.
SCALE_DTYPES = (torch.uint8, torch.float8_e4m3fn, torch.float8_e8m0fnu)


def as_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if as_name(name, value).lower() not in choices:
        raise ValueError(f"{name} is {value!r}, which is not supported. Use one of {', '.join(choices)}.")
    return str(value).lower()


def refuse_given(reason: str, **arguments: Any) -> None:
    """For arguments of FlashInfer's that can only be None here. The reason ends in a remedy."""
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} is given, but {reason}.")


def check_tensor(
    name: str, tensor: Any, dtypes: Collection[torch.dtype], device: torch.device | None = None
) -> None:
    check_tensors(**{name: tensor})
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {tensor.dtype}, but must be {' or '.join(map(str, dtypes))}.")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the input is on {device}. Move it there.")


def check_axes(name: str, tensor: torch.Tensor, *axes: str) -> None:
    if tensor.dim() != len(axes):
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but must be [{', '.join(axes)}].")


def check_shape(name: str, tensor: torch.Tensor, shape: tuple[int, ...], meaning: str) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but must be {list(shape)}: {meaning}.")


def check_whole_blocks(name: str, k: int, format: str) -> None:
    if k % (block_size := cut_multiple(format)) != 0:
        raise ValueError(
            f"{name} has {k} values along K, but {format} needs a multiple of {block_size}, its scale block. "
            f"Pad it with zeros to {k + -k % block_size}."
        )


def as_global_scale(name: str, scale: Any, device: torch.device, num_experts: int = 1) -> torch.Tensor:
    """As float32 [1] or [num_experts]. It is a view, if the scale was float32 already."""
    check_tensor(name, scale, FLOATING_DTYPES, device)
    if scale.numel() not in (1, num_experts):
        others = f", or one for each of the {num_experts} experts" if num_experts > 1 else ""
        raise ValueError(f"{name} has shape {list(scale.shape)}, but must hold one value{others}.")
    return torch.detach(scale).float().reshape(-1)
