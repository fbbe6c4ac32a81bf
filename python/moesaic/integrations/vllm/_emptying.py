"""What is left of a layer's source parameters once we have packed them."""

from collections.abc import Callable, Iterable
from typing import Any

import torch


def empty_parameters(layer: Any, names: Iterable[str], layer_name: str) -> None:
    """vLLM takes an empty parameter for absent, and models ask them for their type and device."""
    for name in names:
        empty: Any = torch.nn.Parameter(getattr(layer, name).data.new_empty(0), requires_grad=False)
        empty.weight_loader = _refusing_loader(f"{name} of {layer_name}", getattr(layer, "expert_map", None))
        layer.register_parameter(name, empty)


def _refusing_loader(name: str, expert_map: torch.Tensor | None) -> Callable[..., bool]:
    def load(
        param: Any,
        loaded_weight: Any,
        weight_name: Any = None,
        shard_id: Any = None,
        expert_id: int | None = None,
        **_: Any,
    ) -> bool:
        # A reload packs a layer as soon as this rank's experts are in, and goes on to offer the others.
        if expert_map is not None and expert_id is not None and expert_map[expert_id] < 0:
            return False
        raise RuntimeError(
            f"moesaic has packed and released {name}, so it cannot be written. "
            "Change weights with vLLM's reload_weights."
        )

    return load
