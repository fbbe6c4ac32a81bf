"""How a layer would run, and whether it can. Nothing here launches or allocates on a GPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from moesaic._arguments import as_integer, as_name, refuse_input_rounding
from moesaic._native import device_index, lib, resolve_device, why_no_gpu


class Config(NamedTuple):
    """What an expert layer computes, as the library takes it."""

    format: str
    hidden: int
    intermediate: int
    num_experts: int
    activation: str
    dtype: str = "bfloat16"


class Tile(NamedTuple):
    weight_rows: int
    tokens: int
    k: int


@dataclass(frozen=True)
class Plan:
    """The values may change with each release."""

    engine: str
    tile: Tile  # Of the first GEMM, under even routing.
    stages: int
    shared_bytes: int
    num_blocks: int  # On a CPU, threads.
    workspace_bytes: int  # Suffices for every smaller batch too.


def plan(
    *,
    format: str,
    hidden: int,
    intermediate: int,
    num_experts: int,
    top_k: int,
    num_tokens: int,
    input_format: str | None = None,
    activation: str = "swiglu",
    dtype: torch.dtype = torch.bfloat16,
    gpu: str | torch.device | None = None,
) -> Plan:
    """Plans an expert layer.

    `gpu` is a device of this machine, or the name of a GPU that need not be present: h100, h200, b200,
    rtx-pro-6000, rtx-5090 or dgx-spark. The default is the current GPU, or the CPU if that cannot be used.
    """
    refuse_input_rounding(input_format=input_format)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype is {dtype!r}, but must be a torch.dtype.")
    if dtype != torch.bfloat16:
        raise ValueError(f"dtype is {dtype}, but tokens must be torch.bfloat16. Convert them.")
    config = Config(
        format=as_name("format", format),
        hidden=as_integer("hidden", hidden),
        intermediate=as_integer("intermediate", intermediate),
        num_experts=as_integer("num_experts", num_experts),
        activation=as_name("activation", activation),
    )
    batch = as_integer("num_tokens", num_tokens), as_integer("top_k", top_k)
    return from_fields(lib.plan_layer(tuple(config), *batch, _name_or_index(gpu)))


def supports(**arguments: Any) -> tuple[bool, str | None]:
    """Takes the arguments of `plan`, and returns (True, None) or (False, the reason)."""
    try:
        plan(**arguments)
    except (ValueError, RuntimeError) as error:
        return False, str(error)
    return True, None


def from_fields(fields: Sequence[Any]) -> Plan:
    """A plan as the library returns it."""
    engine, weight_rows, tokens, k, stages, shared_bytes, num_blocks, workspace_bytes = fields
    return Plan(str(engine), Tile(weight_rows, tokens, k), stages, shared_bytes, num_blocks, workspace_bytes)


def _name_or_index(gpu: str | torch.device | None) -> str | int:
    if gpu is None:
        gpu = "cpu" if why_no_gpu() else "cuda"
    if isinstance(gpu, str) and gpu.partition(":")[0] not in ("cpu", "cuda"):
        return gpu
    return device_index(resolve_device(gpu))
