"""A linear layer from a stored module."""

from typing import Any, NamedTuple

import torch

from moesaic._calls.plan import plan
from moesaic._modules.linear import Linear
from moesaic._settings.arguments import as_name
from moesaic._settings.config import PLAIN_FORMATS
from moesaic._weights.experts import PLAIN_DTYPES, token_dtype
from moesaic._weights.matrices import Matrices
from moesaic._weights.quantized import (
    INTEGER_FORMATS,
    QUANTIZED_FORMATS,
    STORED_SCALE_FORMATS,
    QuantizedTensor,
    cut_multiple,
)
from moesaic.checkpoints.convert import EVERYTHING, convert, copy_to
from moesaic.checkpoints.inputs import AUTO, choose_input_format
from moesaic.checkpoints.modules import StoredModule


def check_dense_format(dense_format: str | None) -> None:
    if dense_format is not None and dense_format not in QUANTIZED_FORMATS:
        raise ValueError(
            f"dense_format is {dense_format!r}, but must be one of {', '.join(QUANTIZED_FORMATS)}, "
            "or None to keep 16 bits."
        )


def linear_format(stored: StoredModule, dense_format: str | None, dtype: torch.dtype) -> str:
    """Quantised weights keep their own."""
    if isinstance(stored.weights, QuantizedTensor):
        return stored.weights.format
    return dense_format or PLAIN_FORMATS[dtype]


class Conversion(NamedTuple):
    """What a whole model's layers become. The fields are the arguments of `from_pretrained`."""

    format: str | None = None
    dense_format: str | None = None
    input_format: str | None = AUTO

    def check(self) -> None:
        check_dense_format(self.dense_format)
        if self.format is not None:
            dtype = token_dtype(as_name("format", self.format))
            named = None if self.input_format == AUTO else self.input_format
            sizes: dict[str, Any] = {"in_features": 128, "out_features": 128, "num_tokens": 1}
            plan(format=self.format, input_format=named, dtype=dtype, gpu="cpu", **sizes)

    def of_linear(self, stored: StoredModule, dtype: torch.dtype, is_covered: bool) -> tuple[str, str | None]:
        """The formats of its weights and inputs. Without experts, `format` covers all but the head."""
        format = linear_format(stored, self.dense_format, dtype)
        if not is_covered:
            return format, beside_experts(stored, self.input_format)
        if self.format is not None:
            format = (self.format in PLAIN_DTYPES and self.dense_format) or self.format
        return format, self.input_format


def beside_experts(stored: StoredModule, input_format: str | None) -> str | None:
    """A named input format is meant for the experts. It holds for another module only if it is its own."""
    return input_format if input_format in (AUTO, stored.input_format) else None


def _fits(in_features: int, format: str) -> bool:
    """Whether rows of this length can be quantised. Block FP8 and integers may end inside a block."""
    return format in ("fp8_block", *INTEGER_FORMATS) or in_features % cut_multiple(format) == 0


class LinearArguments(NamedTuple):
    weight: Matrices
    bias: torch.Tensor | None
    input_format: str | None
    input_scale: torch.Tensor | None

    def build(self) -> Linear:
        return Linear(**self._asdict())


def linear_arguments(
    stored: StoredModule,
    format: str,
    input_format: str | None,
    device: torch.device,
    rows: slice = EVERYTHING,
    columns: slice = EVERYTHING,
) -> LinearArguments:
    own = stored.input_format if stored.kind == format else None
    has_scale = stored.input_scale is not None
    chosen = choose_input_format(input_format, format, own, has_scale, device, stored.place)
    if not _fits(stored.weights.shape[1], format):
        raise ValueError(
            f"{stored.place} has rows of {stored.weights.shape[1]}, but {format} needs a multiple of "
            f"{cut_multiple(format)}. Choose an FP8 format, which takes any."
        )
    weight = convert(stored.place, stored.weights, format, device, rows, columns)
    input_scale = stored.input_scale if chosen in STORED_SCALE_FORMATS else None
    return LinearArguments(
        weight,
        None if stored.bias is None else copy_to(stored.bias[rows], device),
        chosen,
        None if input_scale is None else copy_to(input_scale, device),
    )


def build_linear(
    stored: StoredModule, format: str, input_format: str | None, device: torch.device, *part: slice
) -> Linear:
    arguments = linear_arguments(stored, format, input_format, device, *part)
    try:
        return arguments.build()
    except ValueError as error:
        raise ValueError(f"Cannot load {stored.place}: {error}") from error
