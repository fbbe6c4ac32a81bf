"""Keeps what is in FP32 from being narrowed, by a conversion of the whole model or by autocast."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

Conversion = Callable[[torch.Tensor], torch.Tensor]


def keeping_fp32(convert: Conversion) -> Conversion:
    """Under it, FP32 tensors only move."""

    def keeping(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype == torch.float32 and (target := convert(tensor.new_empty(0))).dtype != tensor.dtype:
            return tensor.to(target.device)
        return convert(tensor)

    return keeping


def apply_keeping_fp32(module: torch.nn.Module, convert: Conversion, recurse: bool = True) -> Any:
    """In place of `Module._apply`, which every move and conversion goes through."""
    return torch.nn.Module._apply(module, keeping_fp32(convert), recurse)


class KeepsFp32(torch.nn.Module):
    _apply = apply_keeping_fp32


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False)
