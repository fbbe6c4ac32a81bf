"""How a layer would run, and whether it can. Nothing here launches or allocates on a GPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from moesaic._native import DeviceSpec, device_index, lib, resolve_device, why_no_gpu
from moesaic._settings.activation import Activation, as_activation
from moesaic._settings.arguments import as_integer, as_name
from moesaic._settings.config import (
    PLAIN_FORMATS,
    Config,
    LinearConfig,
    MoeConfig,
    as_input_format,
    config_fields,
)

# A linear layer with plain 16-bit weights runs our kernel up to here, and torch's product beyond.
MAX_PLAIN_KERNEL_TOKENS = 16

# On a CPU, torch's product is the faster only with AMX. With AVX2 it took 3 to 5 times as long as ours, for
# 1024 x 2048 weights and 64 or 256 tokens on an AMD EPYC.
_HAS_AMX = {
    "bf16": getattr(torch.cpu, "_is_amx_tile_supported", bool)(),
    "fp16": getattr(torch.cpu, "_is_amx_fp16_supported", bool)(),
}


class Tile(NamedTuple):
    weight_rows: int
    tokens: int
    k: int


@dataclass(frozen=True)
class Plan:
    """The values may change with each release."""

    engine: str  # "torch" where a linear layer leaves the batch to torch. Then only the workspace is known.
    tile: Tile  # Of the first GEMM, under even routing.
    stages: int
    shared_bytes: int
    num_blocks: int  # On a CPU, threads.
    workspace_bytes: int  # Suffices for every smaller batch too.


def plan(
    *,
    format: str,
    num_tokens: int,
    hidden: int | None = None,
    intermediate: int | None = None,
    num_experts: int | None = None,
    top_k: int | None = None,
    activation: str | Activation | None = None,
    in_features: int | None = None,
    out_features: int | None = None,
    input_format: str | None = None,
    dtype: torch.dtype = torch.bfloat16,
    gpu: str | torch.device | None = None,
    engine: str | None = None,
) -> Plan:
    """Plans an expert layer, or a linear one.

    An expert layer takes `hidden`, `intermediate`, `num_experts`, `top_k`, and an `activation` if that is not
    swiglu. A linear one takes `in_features` and `out_features`.

    `gpu` is a device of this machine, or the name of a GPU that need not be present, such as a100,
    rtx-4090, h100 or dgx-spark. The default is the current GPU, or the CPU if that cannot be used. `engine`
    is that of the layers.
    """
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype is {dtype!r}, but must be a torch.dtype.")
    if dtype not in PLAIN_FORMATS:
        raise ValueError(f"dtype is {dtype}, but tokens must be bfloat16 or float16. Convert them.")
    formats = as_name("format", format), as_input_format(input_format)
    num_tokens = as_integer("num_tokens", num_tokens)
    engine = None if engine is None else as_name("engine", engine)

    def plan_for(config: Config, num_tokens: int, top_k: int) -> Plan:
        return from_fields(
            lib.plan_layer(config_fields(config, dtype), num_tokens, top_k, name_or_index(gpu), engine)
        )

    if in_features is None and out_features is None:
        experts = MoeConfig(
            *formats,
            hidden=as_integer("hidden", hidden),
            intermediate=as_integer("intermediate", intermediate),
            num_experts=as_integer("num_experts", num_experts),
            activation=as_activation("swiglu" if activation is None else activation),
        )
        return plan_for(experts, num_tokens, as_integer("top_k", top_k))

    if any(value is not None for value in (hidden, intermediate, num_experts, top_k, activation)):
        raise TypeError(
            "A linear layer has no hidden, intermediate, num_experts, top_k or activation. "
            "Leave those out, or else in_features and out_features."
        )
    linear = LinearConfig(
        *formats, as_integer("in_features", in_features), as_integer("out_features", out_features)
    )
    ours = plan_for(linear, num_tokens, 1)
    if engine is None and is_left_to_torch(format, num_tokens, on_cpu=ours.engine == "cpu"):
        return torch_plan(plan_for(linear, MAX_PLAIN_KERNEL_TOKENS, 1).workspace_bytes)
    return ours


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


def is_left_to_torch(format: str, num_tokens: int, *, on_cpu: bool) -> bool:
    """Whether a linear layer's batch is, unless an engine has been named."""
    return (
        num_tokens > MAX_PLAIN_KERNEL_TOKENS
        and format in PLAIN_FORMATS.values()
        and (not on_cpu or _HAS_AMX[format])
    )


def torch_plan(workspace_bytes: int) -> Plan:
    """The workspace is for the smaller batches, which are ours."""
    return Plan(
        "torch", Tile(0, 0, 0), stages=0, shared_bytes=0, num_blocks=0, workspace_bytes=workspace_bytes
    )


def name_or_index(gpu: str | torch.device | None) -> str | int:
    """How the library is told of the `gpu` of a plan."""
    if gpu is None:
        gpu = "cpu" if why_no_gpu() else "cuda"
    if isinstance(gpu, str) and gpu.lower().partition(":")[0] not in ("cpu", "cuda"):
        return gpu
    return device_index(resolve_device(gpu.lower() if isinstance(gpu, str) else gpu))


def spec_of(gpu: str | torch.device | None) -> DeviceSpec:
    """Of the `gpu` of a plan."""
    return DeviceSpec(*lib.device_spec(name_or_index(gpu)))
