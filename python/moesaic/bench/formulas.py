"""What a layer should compute, in FP64, and the input scales that its data calls for.

The library's reference is too slow for layers of billions of weights, so this is the same in torch, on the
weights' own device. The tests hold the two together.
"""

from typing import NamedTuple

import torch

from moesaic._settings.activation import Activation
from moesaic._weights.experts import ExpertWeights, activate, decode, select_expert
from moesaic._weights.matrices import Matrices
from moesaic._weights.quantized import quantize, quantize_tokens


class Epilogue(NamedTuple):
    """What follows the experts' products, under the names that `MoE` gives it."""

    activation: Activation = Activation("swiglu")
    gate_bias: torch.Tensor | None = None
    up_bias: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None

    @property
    def has_gate(self) -> bool:
        return self.activation.kind != "relu2"


SWIGLU = Epilogue()


def rounded(rows: torch.Tensor, input_format: str | None, scale: torch.Tensor | None) -> torch.Tensor:
    """A GEMM's input, [T, K], as its format holds it."""
    if input_format is None:
        return rows
    return quantize_tokens(rows.float(), input_format, scale).dequantize()


def calibrate(rows: torch.Tensor, input_format: str) -> torch.Tensor:
    """The stored scale at which the largest of these values just fits."""
    quantized = quantize(rows.float(), input_format)
    return quantized.scales if quantized.global_scale is None else quantized.global_scale


def product(rows: torch.Tensor, matrix: Matrices) -> torch.Tensor:
    return rows.double() @ decode(matrix).double().T


def _expert_product(
    rows: torch.Tensor, matrices: Matrices, biases: torch.Tensor | None, expert_idx: int
) -> torch.Tensor:
    result = product(rows, select_expert(matrices, expert_idx))
    return result if biases is None else result + biases[expert_idx].to(result)


def intermediate(
    rows: torch.Tensor, weights: ExpertWeights, expert_idx: int, epilogue: Epilogue = SWIGLU
) -> torch.Tensor:
    gate = _expert_product(rows, weights.gate, epilogue.gate_bias, expert_idx) if epilogue.has_gate else None
    return activate(
        epilogue.activation, gate, _expert_product(rows, weights.up, epilogue.up_bias, expert_idx)
    )


def expert_layer(
    x: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    weights: ExpertWeights,
    input_format: str | None,
    input_scales: tuple[torch.Tensor, torch.Tensor] | None,
    epilogue: Epilogue = SWIGLU,
) -> torch.Tensor:
    """For a few tokens: each expert that is hit takes them all, with a weight of zero for the others'."""
    rows = rounded(x, input_format, None if input_scales is None else input_scales[0]).double()
    shares = rows.new_zeros(len(x), weights.up.shape[0])
    shares.scatter_add_(1, topk_ids.long(), topk_weights.double())
    out = torch.zeros_like(rows)
    for expert_idx in topk_ids.unique().tolist():
        scale = None if input_scales is None else input_scales[1][expert_idx]
        activated = rounded(intermediate(rows, weights, expert_idx, epilogue), input_format, scale)
        down = _expert_product(activated, weights.down, epilogue.down_bias, expert_idx)
        out.addcmul_(down, shares[:, expert_idx, None])
    return out
