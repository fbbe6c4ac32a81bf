"""A layer's weights as users give them: the configuration that they imply, and how the library takes them."""

from collections.abc import Sequence
from typing import Any

import torch

from moesaic._settings.activation import Activation, as_activation
from moesaic._settings.arguments import check_tensors
from moesaic._settings.config import PLAIN_FORMATS, LinearConfig, MoeConfig, as_input_format
from moesaic._weights.quantized import QuantizedTensor, as_fields

Matrices = QuantizedTensor | torch.Tensor
InputScale = torch.Tensor | float
InputScales = tuple[InputScale, InputScale]


class MoeWeights:
    def __init__(
        self,
        *,
        up: Matrices,
        down: Matrices,
        gate: Matrices | None = None,
        gate_bias: torch.Tensor | None = None,
        up_bias: torch.Tensor | None = None,
        down_bias: torch.Tensor | None = None,
        input_scales: InputScales | None = None,
    ) -> None:
        self.up, self.down = as_matrices("up", up, "[E, N, K]"), as_matrices("down", down, "[E, N, K]")
        self.gate = None if gate is None else as_matrices("gate", gate, "[E, N, K]")
        self.biases = [
            _bias("gate_bias", gate_bias),
            _bias("up_bias", up_bias),
            _bias("down_bias", down_bias),
        ]
        if input_scales is not None and not (isinstance(input_scales, Sequence) and len(input_scales) == 2):
            raise TypeError(
                f"input_scales is of type {type(input_scales).__name__}, but must be a pair: "
                "the first GEMM's and the second's."
            )
        self.input_scales = [
            _input_scale(f"input_scales[{idx}]", scale)
            for idx, scale in enumerate(input_scales or (None, None))
        ]

    def config(self, activation: str | Activation, input_format: str | None) -> MoeConfig:
        num_experts, intermediate, hidden = self.up.shape
        first_scale = self.input_scales[0]
        has_gate_bias, has_up_bias, has_down_bias = (bias is not None for bias in self.biases)
        return MoeConfig(
            format_of(self.up),
            as_input_format(input_format),
            hidden,
            intermediate,
            num_experts,
            as_activation(activation),
            has_expert_input_scales=first_scale is not None and first_scale.dim() > 0,
            has_gate_bias=has_gate_bias,
            has_up_bias=has_up_bias,
            has_down_bias=has_down_bias,
            has_small_groups=_has_small_groups([self.up, self.gate, self.down]),
        )

    def fields(self, device: torch.device) -> list[Any]:
        return [
            *(_matrix_fields(matrices, device) for matrices in (self.gate, self.up, self.down)),
            *(moved(tensor, device) for tensor in (*self.biases, *self.input_scales)),
        ]


class LinearWeights:
    def __init__(
        self, weight: Matrices | Sequence[Matrices], bias: torch.Tensor | None, input_scale: InputScale | None
    ) -> None:
        if not isinstance(weight, list | tuple):
            self.parts = [as_matrices("weight", weight, "[N, K]")]
        elif weight:
            self.parts = [as_matrices(f"weight[{idx}]", part, "[N, K]") for idx, part in enumerate(weight)]
        else:
            raise ValueError("weight has no parts, but needs at least one.")
        self.bias = _bias("bias", bias)
        self.input_scale = _input_scale("input_scale", input_scale)

    def config(self, input_format: str | None) -> LinearConfig:
        return LinearConfig(
            format_of(self.parts[0]),
            as_input_format(input_format),
            in_features=self.parts[0].shape[1],
            out_features=sum(part.shape[0] for part in self.parts),
            num_parts=len(self.parts),
            has_bias=self.bias is not None,
            has_small_groups=_has_small_groups(self.parts),
        )

    def fields(self, device: torch.device) -> list[Any]:
        parts = [_matrix_fields(part, device) for part in self.parts]
        return [parts, moved(self.bias, device), moved(self.input_scale, device)]


def format_of(matrices: Matrices) -> str:
    return matrices.format if isinstance(matrices, QuantizedTensor) else PLAIN_FORMATS[matrices.dtype]


def _has_small_groups(matrices: Sequence[Matrices | None]) -> bool:
    """The first has the layer's format."""
    is_int4 = isinstance(matrices[0], QuantizedTensor) and matrices[0].format == "int4"
    return is_int4 and any(isinstance(each, QuantizedTensor) and each.group_size == 32 for each in matrices)


def moved(tensor: torch.Tensor | None, device: torch.device) -> torch.Tensor | None:
    return None if tensor is None else tensor.to(device)


def _matrix_fields(matrices: Matrices | None, device: torch.device) -> Any:
    return None if matrices is None else as_fields(matrices.to(device))


def _plain(name: str, tensor: Any) -> torch.Tensor:
    """As DLPack would describe it."""
    check_tensors(**{name: tensor})
    return torch.detach(tensor).resolve_neg()


def as_matrices(name: str, matrices: Any, axes: str) -> Matrices:
    checked = matrices if isinstance(matrices, QuantizedTensor) else _plain(name, matrices)
    if isinstance(checked, torch.Tensor) and checked.dtype not in PLAIN_FORMATS:
        raise TypeError(
            f"{name} has dtype {checked.dtype}, but must be torch.bfloat16, torch.float16 or a "
            f"QuantizedTensor. Convert it, or pass moesaic.quantize({name}, format)."
        )
    if len(checked.shape) != len(axes.split()):
        raise ValueError(f"{name} has shape {list(checked.shape)}, but must be {axes}.")
    return checked


def _bias(name: str, bias: Any) -> torch.Tensor | None:
    return None if bias is None else _plain(name, bias)


def _input_scale(name: str, scale: Any) -> torch.Tensor | None:
    """As float32. One value serves all experts, whatever its shape."""
    if scale is None:
        return None
    if isinstance(scale, int | float):
        return torch.tensor(scale, dtype=torch.float32, device="cpu")
    values = _plain(name, scale)
    if not values.is_floating_point():
        raise TypeError(f"{name} has dtype {values.dtype}, but must be torch.float32. Convert it.")
    return values.float().squeeze()
