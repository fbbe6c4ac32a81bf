"""Weights in any format, expert by expert."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from moesaic._settings.activation import Activation
from moesaic._settings.config import PLAIN_FORMATS
from moesaic._weights.matrices import Matrices
from moesaic._weights.quantized import QuantizedTensor, quantize

PLAIN_DTYPES = {name: dtype for dtype, name in PLAIN_FORMATS.items()}


class ExpertWeights(NamedTuple):
    """A layer's matrices, under the names that `MoE` gives them."""

    gate: Matrices  # [E, I, H]
    up: Matrices  # [E, I, H]
    down: Matrices  # [E, H, I]


def token_dtype(format: str) -> torch.dtype:
    """What weights in this format meet their tokens in."""
    return PLAIN_DTYPES.get(format, torch.bfloat16)


def encode(values: torch.Tensor, format: str) -> Matrices:
    """A copy in any format, quantised or plain."""
    return values.to(PLAIN_DTYPES[format], copy=True) if format in PLAIN_DTYPES else quantize(values, format)


def decode(matrices: Matrices) -> torch.Tensor:
    return matrices.dequantize() if isinstance(matrices, QuantizedTensor) else matrices


def stored_bytes(matrices: Matrices) -> int:
    """Of the weights and their scales, as a checkpoint holds them: without our padding."""
    if isinstance(matrices, QuantizedTensor):
        return sum(
            each.nbytes for each in (matrices.data, matrices.scales, matrices.zeros) if each is not None
        )
    return matrices.nbytes


def stack_experts(experts: Sequence[Matrices]) -> Matrices:
    """Joins E matrices of one format into one [E, N, K]."""
    quantized = [expert for expert in experts if isinstance(expert, QuantizedTensor)]
    if not quantized:
        return torch.stack([decode(expert) for expert in experts])
    global_scales = [expert.global_scale for expert in quantized if expert.global_scale is not None]
    zeros = [expert.zeros for expert in quantized if expert.zeros is not None]
    return QuantizedTensor(
        quantized[0].format,
        data=torch.stack([expert.data for expert in quantized]),
        scales=torch.stack([expert.scales for expert in quantized]),
        global_scale=torch.stack(global_scales) if global_scales else None,
        zeros=torch.stack(zeros) if zeros else None,
    )


def select_expert(matrices: Matrices, expert_idx: int) -> Matrices:
    """A view of one matrix of [E, N, K]."""
    if isinstance(matrices, torch.Tensor):
        return matrices[expert_idx]
    return matrices._map(lambda member: member[expert_idx])


def activate(activation: Activation, gate: torch.Tensor | None, up: torch.Tensor) -> torch.Tensor:
    """The formulas of `Activation`, in torch. relu2 has no gate."""
    kind, limit = activation.kind, activation.limit
    up = up if limit is None else up.clamp(-limit, limit)
    if gate is None:
        return up.relu().square()
    if limit is not None and kind != "swiglu_step":
        gate = gate.clamp(max=limit)
    if activation.alpha is None:
        gate = torch.nn.functional.gelu(gate, approximate="tanh" if kind == "geglu_tanh" else "none")
    elif activation.alpha == 1:
        gate = torch.nn.functional.silu(gate)
    else:
        gate = gate * (activation.alpha * gate).sigmoid()
    if limit is not None and kind == "swiglu_step":
        gate = gate.clamp(max=limit)
    return gate * (up + activation.beta if activation.beta else up)
