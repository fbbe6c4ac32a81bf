"""What the user asks for. It comes from the environment, which reaches all of vLLM's processes."""

import os
from dataclasses import dataclass

from moesaic._quantized import INTEGER_FORMATS, QUANTIZED_FORMATS

_INPUT_RULES = ("auto", "checkpoint", "none")
_FLOAT_FORMATS = tuple(format for format in QUANTIZED_FORMATS if format not in INTEGER_FORMATS)

# The first choice of each is its default.
CHOICES = {
    "MOESAIC_VLLM": ("0", "1", "strict"),
    "MOESAIC_VLLM_LAYERS": ("all", "experts", "linear"),
    "MOESAIC_VLLM_INPUT_FORMAT": (*_INPUT_RULES, *_FLOAT_FORMATS, "fp8_block_ue8m0"),
    "MOESAIC_VLLM_DENSE_FORMAT": ("none", *QUANTIZED_FORMATS),
    "MOESAIC_VLLM_EVEN_IF_SLOWER": ("0", "1"),
    "MOESAIC_VLLM_EXCHANGE": ("0", "1"),
}


@dataclass(frozen=True)
class Settings:
    is_strict: bool = False
    layers: str = "all"
    input_format: str = "auto"
    dense_format: str | None = None
    even_if_slower: bool = False
    uses_exchange: bool = False

    @classmethod
    def from_environment(cls) -> "Settings | None":
        """None if the plugin is off."""
        if (switch := choice("MOESAIC_VLLM")) == "0":
            return None
        dense_format = choice("MOESAIC_VLLM_DENSE_FORMAT")
        return cls(
            is_strict=switch == "strict",
            layers=choice("MOESAIC_VLLM_LAYERS"),
            input_format=choice("MOESAIC_VLLM_INPUT_FORMAT"),
            dense_format=None if dense_format == "none" else dense_format,
            even_if_slower=choice("MOESAIC_VLLM_EVEN_IF_SLOWER") == "1",
            uses_exchange=choice("MOESAIC_VLLM_EXCHANGE") == "1",
        )

    @property
    def names_input_format(self) -> bool:
        return self.input_format not in _INPUT_RULES

    @property
    def may_be_ignored(self) -> bool:
        """Whether the user still gets what was asked for if vLLM serves every layer."""
        return not (self.is_strict or self.dense_format or self.names_input_format or self.uses_exchange)


def choice(variable: str) -> str:
    choices = CHOICES[variable]
    value = os.environ.get(variable) or choices[0]
    if value not in choices:
        raise ValueError(f"{variable} is {value!r}, but must be one of {', '.join(choices)}.")
    return value
