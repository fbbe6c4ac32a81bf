"""Makes a layer's parameters for an engine's loaders, without a method of the engine's own.

Those methods refuse a format on a device for which they have no kernel. Both engines mark a parameter in the
same way with how it is cut between ranks.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from moesaic._modules.packed import frozen
from moesaic.integrations.core.conventions import Convention, Stored
from moesaic.integrations.core.experts import ExpertsShape
from moesaic.integrations.core.linear import LinearShape

Loader = Callable[..., Any]

_CLASSES = {
    "tensor": "PerTensorScaleParameter",
    "channel": "ChannelQuantScaleParameter",
    "block": "BlockQuantScaleParameter",
}


def create_linear(
    layer: Any, convention: Convention, shape: LinearShape, loader: Loader, classes: ModuleType
) -> None:
    """`classes` is the engine's module of parameters."""
    for name, stored in convention.tensors(
        shape.out_features, shape.in_features, len(shape.part_sizes)
    ).items():
        arguments: dict[str, Any] = {"data": _zeros(stored), "weight_loader": loader}
        output_dim = int(stored.is_transposed)
        if stored.unit != "tensor":
            arguments["output_dim"] = output_dim
        if stored.unit not in ("tensor", "channel"):
            arguments["input_dim"] = 1 - output_dim
        if stored.rows_per_entry > 1:
            arguments |= {"packed_dim": output_dim, "packed_factor": stored.rows_per_entry}
            kind = "PackedColumnParameter" if stored.unit == "channel" else "PackedvLLMParameter"
        else:
            kind = _CLASSES.get(stored.unit, "ModelWeightParameter")
        layer.register_parameter(name, getattr(classes, kind)(**arguments))
    _create_unused(layer, convention, "")


def create_experts(layer: Any, convention: Convention, shape: ExpertsShape, loader: Loader) -> None:
    num_halves, hidden, intermediate = len(shape.halves), shape.hidden, shape.intermediate
    for prefix, sizes in {
        "w13_": (num_halves * intermediate, hidden, num_halves),
        "w2_": (hidden, intermediate, 1),
    }.items():
        tensors = convention.tensors(*sizes)
        if shape.bias_name:
            tensors[shape.bias_name] = Stored(sizes[:1], torch.float32, "channel")
        for name, stored in tensors.items():
            parameter: Any = frozen(_zeros(stored, shape.num_experts))
            parameter.weight_loader, parameter.quant_method = loader, stored.unit
            parameter.is_transposed = stored.is_transposed
            layer.register_parameter(prefix + name, parameter)
        _create_unused(layer, convention, prefix)


def _create_unused(layer: Any, convention: Convention, prefix: str) -> None:
    """They are empty, and stay so."""

    def check_order(_: Any, g_idx: torch.Tensor, *__: Any, **___: Any) -> bool:
        if convention.integers and convention.integers.input_order(g_idx) is not None:
            raise ValueError(
                "g_idx reorders this checkpoint's inputs, but its config lacks desc_act. Set it there."
            )
        return True

    for name in convention.unused:
        parameter: Any = frozen(torch.empty(0))
        parameter.weight_loader = check_order if name.endswith("g_idx") else lambda *_, **__: True
        layer.register_parameter(prefix + name, parameter)


def _zeros(stored: Stored, *leading_axes: int) -> torch.Tensor:
    """The loaders do not write a rank's padding."""
    return torch.zeros(*leading_axes, *stored.shape, dtype=stored.dtype)
