"""What one of transformers' modules of experts computes."""

from collections.abc import Iterator
from typing import Any

import torch

from moesaic._settings.activation import Activation
from moesaic._weights.experts import activate

_TOP_K_KEYS = (
    "num_experts_per_tok",
    "num_experts_per_token",
    "top_k_experts",
    "moe_topk",
    "moe_top_k",
    "moe_k",
)


def is_experts(module: torch.nn.Module) -> bool:
    """Whether it has transformers' common interface, whose attributes say how the weights are laid out."""
    return hasattr(module, "is_concatenated")


def why_not_ours(experts: Any) -> str | None:
    if getattr(experts, "has_post_expert_norm", False):
        return "It normalises each expert's output."
    if _find_activation(experts) is None:
        return "Its activation is none that moesaic has."
    return None


def activation_of(experts: Any) -> Activation:
    """Of experts that can be ours."""
    activation = _find_activation(experts)
    assert activation is not None
    return activation


def sizes_of(experts: Any) -> tuple[int, int, int]:
    """The number of experts, and the hidden and intermediate sizes."""
    num_experts, hidden, intermediate = (
        experts.down_proj.mT if experts.is_transposed else experts.down_proj
    ).shape
    return num_experts, hidden, intermediate


def top_k_of(experts: Any) -> int:
    """For planning alone. In a call, the router decides."""
    values = (getattr(experts.config, key, None) for key in _TOP_K_KEYS)
    return next((value for value in values if isinstance(value, int)), 1)


def halves(experts: Any, gate_up: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return gate_up.chunk(2, dim=1) if experts.is_concatenated else (gate_up[:, ::2], gate_up[:, 1::2])


def _find_activation(experts: Any) -> Activation | None:
    """A module's activation is code, so it is tried on values that reach beyond any clamp."""
    magnitudes = torch.logspace(-2, 4, 24, dtype=torch.float32, device="cpu")
    values = torch.cat([magnitudes, -magnitudes])
    probe = torch.cartesian_prod(values, values)
    gate, up = halves(experts, probe) if experts.has_gate else (None, probe)
    try:
        found = experts._apply_gate(probe.clone()) if experts.has_gate else experts.act_fn(probe.clone())
    except RuntimeError:  # It has parameters of its own.
        return None
    for activation in _candidates(experts):
        expected = activate(activation, gate, up)
        if found.shape == expected.shape and torch.allclose(found.float(), expected, rtol=1e-4, atol=1e-5):
            return activation
    return None


def _candidates(experts: Any) -> Iterator[Activation]:
    def setting(name: str) -> float | None:
        value = getattr(experts, name, getattr(experts, f"swiglu_{name}", None))
        return value if isinstance(value, int | float) else None

    if not experts.has_gate:
        yield Activation("relu2")
        return
    for kind in ("swiglu", "swiglu_step", "geglu", "geglu_tanh"):
        yield Activation(kind, limit=setting("limit"))
    yield Activation("swiglu_oai", limit=setting("limit"), alpha=setting("alpha"))
