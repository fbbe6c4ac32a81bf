"""What is fixed when a layer is built. The library checks the values."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from moesaic._settings.activation import Activation, activation_fields
from moesaic._settings.arguments import as_name

PLAIN_FORMATS = {torch.bfloat16: "bf16", torch.float16: "fp16"}


class MoeConfig(NamedTuple):
    format: str
    input_format: str | None
    hidden: int
    intermediate: int
    num_experts: int
    activation: Activation
    has_expert_input_scales: bool = False
    has_gate_bias: bool = False
    has_up_bias: bool = False
    has_down_bias: bool = False
    has_small_groups: bool = False


class LinearConfig(NamedTuple):
    format: str
    input_format: str | None
    in_features: int
    out_features: int
    num_parts: int = 1
    has_bias: bool = False
    has_small_groups: bool = False


Config = MoeConfig | LinearConfig
Hints = dict[str, int | bool | str]  # The members of the library's PlanHints that are set.


class Recipe(NamedTuple):
    """All that decides how a layer runs on a device, bar its weights."""

    config: Config
    engine: str | None = None
    max_sms: int | None = None
    deterministic: bool = True
    hints: Sequence[Hints] = ()
    batch_invariant: bool = False

    def to_text(self) -> str:
        return json.dumps({**self._asdict(), "config": self.config._asdict()}, default=dataclasses.asdict)

    @classmethod
    def from_text(cls, text: str) -> "Recipe":
        fields = json.loads(text)
        config = fields.pop("config")
        if "activation" not in config:
            return cls(LinearConfig(**config), **fields)
        return cls(MoeConfig(**{**config, "activation": Activation(**config["activation"])}), **fields)


def as_input_format(input_format: Any) -> str | None:
    return None if input_format is None else as_name("input_format", input_format)


def token_dtypes(config: Config) -> list[torch.dtype]:
    """Plain weights take tokens of their own type, and quantised ones either."""
    return [dtype for dtype, name in PLAIN_FORMATS.items() if name == config.format] or list(PLAIN_FORMATS)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def config_fields(config: Config, dtype: torch.dtype) -> dict[str, Any]:
    """How the library takes one, for tokens of one type."""
    fields = {**config._asdict(), "input_format": str(config.input_format), "dtype": dtype_name(dtype)}
    if isinstance(config, MoeConfig):
        fields["activation"] = activation_fields(config.activation)
    return fields


def describe_config(config: Config) -> str:
    """Leaves out what is at its default."""
    defaults = {"input_format": None, **config._field_defaults}
    return ", ".join(
        f"{name}={value}"
        for name, value in config._asdict().items()
        if name not in defaults or value != defaults[name]
    )
