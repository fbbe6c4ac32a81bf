"""What the layers should compute, in float64 on the CPU, from exactly decoded weights.

The keywords are those of the layers, and the arguments may be on any device.
"""

from collections.abc import Sequence
from typing import Any

import torch

from moesaic._calls.layer import Tokens
from moesaic._native import lib
from moesaic._settings.activation import Activation
from moesaic._settings.config import Config, config_fields, token_dtypes
from moesaic._weights.matrices import InputScale, InputScales, LinearWeights, Matrices, MoeWeights
from moesaic._weights.quantized import QuantizedTensor, as_fields

_CPU = torch.device("cpu")


def moe(
    x: Tokens,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    *,
    up: Matrices,
    down: Matrices,
    gate: Matrices | None = None,
    activation: str | Activation = "swiglu",
    gate_bias: torch.Tensor | None = None,
    up_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
    input_format: str | None = None,
    input_scales: InputScales | None = None,
    expert_map: torch.Tensor | None = None,
) -> torch.Tensor:
    weights = MoeWeights(
        up=up,
        down=down,
        gate=gate,
        gate_bias=gate_bias,
        up_bias=up_bias,
        down_bias=down_bias,
        input_scales=input_scales,
    )
    config = weights.config(activation, input_format)
    if expert_map is not None:
        expert_map = expert_map.to(_CPU, torch.int32).contiguous()
    out = _new_output(x, config.hidden)
    routing = _rows(topk_ids), _rows(topk_weights), expert_map
    lib.moe_reference(_fields(config), weights.fields(_CPU), _rows(x), *routing, _rows(out))
    return out


def linear(
    x: Tokens,
    weight: Matrices | Sequence[Matrices],
    *,
    bias: torch.Tensor | None = None,
    input_format: str | None = None,
    input_scale: InputScale | None = None,
) -> torch.Tensor:
    weights = LinearWeights(weight, bias, input_scale)
    config = weights.config(input_format)
    out = _new_output(x, config.out_features)
    lib.linear_reference(_fields(config), weights.fields(_CPU), _rows(x), _rows(out))
    return out


def relative_l2(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """|actual - expected| / |expected|: zero if they are equal, and NaN if either holds one."""
    if actual.shape != expected.shape:
        raise ValueError(f"actual has shape {list(actual.shape)}, but expected has {list(expected.shape)}.")
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    error = (actual - expected).norm()
    return 0.0 if error == 0 else float(error / expected.norm())


def _fields(config: Config) -> dict[str, Any]:
    return config_fields(config, token_dtypes(config)[0])


def _new_output(x: Tokens, out_features: int) -> torch.Tensor:
    return torch.empty(*x.shape[:-1], out_features, dtype=torch.float64, device=_CPU)


def _rows(tokens: Tokens) -> Any:
    if isinstance(tokens, QuantizedTensor):
        return as_fields(tokens.to(_CPU))
    return torch.atleast_2d(tokens.detach().cpu()).flatten(0, -2)
