"""Quantised weights, expert by expert."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from moesaic._quantized import QuantizedTensor


class ExpertWeights(NamedTuple):
    """A layer's matrices, under the names that `MoE` gives them."""

    gate: QuantizedTensor  # [E, I, H]
    up: QuantizedTensor  # [E, I, H]
    down: QuantizedTensor  # [E, H, I]

    def to(self, device: torch.device | str) -> "ExpertWeights":
        return ExpertWeights(*(matrices.to(device) for matrices in self))


def stack_experts(experts: Sequence[QuantizedTensor]) -> QuantizedTensor:
    """Joins E matrices into one [E, N, K]."""
    return QuantizedTensor(
        experts[0].format,
        data=torch.stack([expert.data for expert in experts]),
        scales=torch.stack([expert.scales for expert in experts]),
        global_scale=torch.stack([expert.global_scale for expert in experts]),
    )


def select_expert(matrices: QuantizedTensor, expert_idx: int) -> QuantizedTensor:
    """A view of one matrix of [E, N, K]."""
    return QuantizedTensor(
        matrices.format,
        data=matrices.data[expert_idx],
        scales=matrices.scales[expert_idx],
        global_scale=matrices.global_scale[expert_idx],
    )
