"""Checks of what Python alone can get wrong. The library checks shapes, dtypes and devices."""

import numbers
import operator
from typing import Any

import torch

from moesaic._native import LIMITS

# The library's limits, for calls that would otherwise allocate their outputs before it could refuse them.
MAX_TOKENS, MAX_EXPERTS, MAX_TOP_K = LIMITS["tokens"], LIMITS["experts"], LIMITS["top_k"]


def as_integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not (isinstance(value, int) or hasattr(value, "__index__")):
        raise TypeError(f"{name} is {value!r}, but must be an integer.")
    integer = operator.index(value)
    if abs(integer) >= 2**63:
        raise ValueError(f"{name} is {integer}, but must fit in 64 bits.")
    return integer


def as_real(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}, but must be a number.")
    return float(value)


def as_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}, but must be True or False.")
    return value


def as_name(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} is {value!r}, but must be a string.")
    return value


def check_tensors(**tensors: Any) -> None:
    """Refuses what DLPack cannot describe."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} is of type {type(tensor).__name__}, but must be a torch.Tensor.")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(f"{name} is sparse or nested, but must be a dense tensor. Convert it.")
        if not (tensor.is_cpu or tensor.is_cuda):
            raise ValueError(f"{name} is on {tensor.device}, but must be on the CPU or a CUDA GPU. Move it.")
