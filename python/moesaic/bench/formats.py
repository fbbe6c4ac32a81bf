"""The formats that a layer is measured in."""

from typing import NamedTuple

import torch

from moesaic._native import lib
from moesaic._settings.config import PLAIN_FORMATS
from moesaic._weights.experts import token_dtype
from moesaic._weights.quantized import QUANTIZED_FORMATS, STORED_SCALE_FORMATS

DEFAULT_FORMAT = "nvfp4"
NO_INPUT_FORMAT = "none"
WEIGHT_FORMATS = (*QUANTIZED_FORMATS, *PLAIN_FORMATS.values())
INPUT_FORMATS = (None, *(str(name) for name, _ in lib.input_formats()))


class Formats(NamedTuple):
    weights: str
    inputs: str | None = None

    @classmethod
    def parse(cls, text: str, default_inputs: str = NO_INPUT_FORMAT) -> "Formats":
        """From WEIGHTS or WEIGHTS:INPUTS. The library checks the names."""
        weights, colon, inputs = text.partition(":")
        inputs = inputs if colon else default_inputs
        return cls(weights, None if inputs == NO_INPUT_FORMAT else inputs)

    def __str__(self) -> str:
        return self.weights if self.inputs is None else f"{self.weights} with {self.inputs} inputs"

    @property
    def option(self) -> str:
        """As `parse` takes it."""
        return self.weights if self.inputs is None else f"{self.weights}:{self.inputs}"

    @property
    def dtype(self) -> torch.dtype:
        """Of the tokens and the output."""
        return token_dtype(self.weights)

    @property
    def plain(self) -> "Formats":
        """Of 16-bit weights that take the same tokens."""
        return Formats(PLAIN_FORMATS[self.dtype])

    @property
    def has_stored_scales(self) -> bool:
        return self.inputs in STORED_SCALE_FORMATS

    @property
    def weight_bytes(self) -> float:
        """Roughly, for one weight and its share of the scales."""
        if self.weights.endswith("4"):
            return 1 / 2 + 1 / 16
        return 1 + 1 / 32 if "8" in self.weights else 2

    def operand_dtype(self, device: torch.device) -> torch.dtype:
        """What the layer multiplies in."""
        if device.type == "cpu":
            return torch.float32
        is_fp8 = self.inputs is not None and self.inputs.startswith("fp8")
        return torch.float8_e4m3fn if is_fp8 else self.dtype
