"""What joins an expert's two GEMMs."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

from moesaic._settings.arguments import as_name, as_real

# The parameters that each kind has besides `limit`, with their defaults.
_DEFAULTS: dict[str, dict[str, float]] = {
    "swiglu": {"alpha": 1.0, "beta": 0.0},
    "swiglu_oai": {"alpha": 1.702, "beta": 1.0},
    "swiglu_step": {"alpha": 1.0, "beta": 0.0},
    "geglu": {"beta": 0.0},
    "geglu_tanh": {"beta": 0.0},
    "relu2": {},
}
_GPT_OSS_LIMIT = 7.0


@dataclass(frozen=True)
class Activation:
    """With g and u the results of gate and up, g' = min(g, limit) and u' = clamp(u, -limit, limit):

        swiglu, swiglu_oai    g' sigmoid(alpha g') (u' + beta)
        swiglu_step           min(g sigmoid(alpha g), limit) (u' + beta)
        geglu, geglu_tanh     gelu(g') (u' + beta)
        relu2                 max(u', 0)^2, with no gate

    A `limit` of None is no clamp. `alpha` is 1 and `beta` 0 by default, but 1.702 and 1 in swiglu_oai. A
    parameter that is not in a kind's formula is refused.
    """

    kind: str
    _: KW_ONLY
    limit: float | None = None
    alpha: float | None = None
    beta: float | None = None

    def __post_init__(self) -> None:
        if as_name("activation", self.kind) not in _DEFAULTS:
            raise ValueError(
                f"activation is {self.kind!r}, which is not supported. Use one of {', '.join(_DEFAULTS)}."
            )
        parameters = {"limit": None, **_DEFAULTS[self.kind]}
        for name in ("limit", "alpha", "beta"):
            if (value := getattr(self, name)) is None:
                object.__setattr__(self, name, parameters.get(name))
            elif name in parameters:
                object.__setattr__(self, name, as_real(name, value))
            else:
                raise ValueError(f"{name} is {value!r}, but {self.kind} has none. Leave it out.")


def as_activation(activation: Any) -> Activation:
    """The name "swiglu_oai" stands for gpt-oss's activation, clamp and all."""
    if isinstance(activation, Activation):
        return activation
    return Activation(activation, limit=_GPT_OSS_LIMIT if activation == "swiglu_oai" else None)


def activation_fields(activation: Activation) -> tuple[str, float, float, float]:
    """How the library takes one."""
    return (
        activation.kind,
        math.inf if activation.limit is None else activation.limit,
        1.0 if activation.alpha is None else activation.alpha,
        activation.beta or 0.0,
    )
