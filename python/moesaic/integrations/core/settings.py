"""What the user asks of a plugin. The environment holds it, and reaches all of an engine's processes."""

import os
from dataclasses import dataclass

from moesaic._weights.quantized import INTEGER_FORMATS, QUANTIZED_FORMATS

_INPUT_RULES = ("auto", "checkpoint", "none")
_FLOAT_FORMATS = tuple(format for format in QUANTIZED_FORMATS if format not in INTEGER_FORMATS)

# By what follows the plugin's switch in a variable's name. The first choice of each is its default.
CHOICES = {
    "": ("0", "1", "strict"),
    "_LAYERS": ("all", "experts", "linear"),
    "_INPUT_FORMAT": (*_INPUT_RULES, *_FLOAT_FORMATS, "fp8_block_ue8m0"),
    "_DENSE_FORMAT": ("none", *QUANTIZED_FORMATS),
    "_EVEN_IF_SLOWER": ("0", "1"),
    "_EXCHANGE": ("0", "1"),
    "_KEEP_ROUTER": ("0", "1"),
}


@dataclass(frozen=True)
class Settings:
    engine: str  # "vLLM" or "SGLang".
    is_strict: bool = False
    layers: str = "all"
    input_format: str = "auto"
    dense_format: str | None = None
    even_if_slower: bool = False
    uses_exchange: bool = False
    keeps_router: bool = False

    @classmethod
    def from_environment(cls, engine: str) -> "Settings | None":
        """None if the plugin is off."""
        if (state := choice(engine, "")) == "0":
            return None
        dense_format = choice(engine, "_DENSE_FORMAT")
        return cls(
            engine,
            is_strict=state == "strict",
            layers=choice(engine, "_LAYERS"),
            input_format=choice(engine, "_INPUT_FORMAT"),
            dense_format=None if dense_format == "none" else dense_format,
            even_if_slower=choice(engine, "_EVEN_IF_SLOWER") == "1",
            uses_exchange=choice(engine, "_EXCHANGE") == "1",
            keeps_router=choice(engine, "_KEEP_ROUTER") == "1",
        )

    @property
    def switch(self) -> str:
        return switch_of(self.engine)

    @property
    def names_input_format(self) -> bool:
        return self.input_format not in _INPUT_RULES

    @property
    def may_be_ignored(self) -> bool:
        """Whether the user still gets what was asked for if the engine serves every layer."""
        return not (self.is_strict or self.dense_format or self.names_input_format or self.uses_exchange)

    def wants(self, kind: str) -> bool:
        """`kind` is "experts" or "linear"."""
        return self.layers in ("all", kind)


def switch_of(engine: str) -> str:
    """The variable that turns an engine's plugin on."""
    return f"MOESAIC_{engine.upper()}"


def choice(engine: str, suffix: str) -> str:
    variable, choices = switch_of(engine) + suffix, CHOICES[suffix]
    value = os.environ.get(variable) or choices[0]
    if value not in choices:
        raise ValueError(f"{variable} is {value!r}, but must be one of {', '.join(choices)}.")
    return value
