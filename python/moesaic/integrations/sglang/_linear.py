"""Our linear layer, as the method of one of SGLang's."""

from typing import Any

import torch
from sglang.srt.layers import linear, parameter
from sglang.srt.layers.quantization.base_config import LinearMethodBase

from moesaic.integrations.core import objections
from moesaic.integrations.core.conventions import Convention
from moesaic.integrations.core.creation import create_linear
from moesaic.integrations.core.linear import LinearShape, PackedLinear, linear_objection
from moesaic.integrations.sglang._engine import SglangEngine
from moesaic.integrations.sglang._updates import Updates

_LAYER_CLASSES = (
    "ColumnParallelLinear",
    "MergedColumnParallelLinear",
    "QKVParallelLinear",
    "RowParallelLinear",
)


def is_projection(layer: Any, name: str) -> bool:
    return type(layer).__name__ in _LAYER_CLASSES and objections.is_projection(name)


def objection(engine: SglangEngine, layer: Any, convention: Convention) -> str | None:
    if convention.is_plain and not engine.settings.dense_format:
        return "SGLang has its own kernels for 16-bit linear layers"
    return linear_objection(engine, convention, _shape(layer))


class MoesaicLinearMethod(LinearMethodBase):
    def __init__(self, engine: SglangEngine, layer: Any, name: str, convention: Convention) -> None:
        self.quant_config = layer.quant_config  # The loaders ask it for the size of a block.
        self.packed = PackedLinear(engine, convention, _shape(layer))
        self.service = self.packed.service
        self._name, self._convention = name, convention
        self._updates = Updates(name, self.packed.parameters)

    def create_weights(self, layer: Any, *_: Any, **__: Any) -> None:
        loader = self._updates.watching(layer, layer.weight_loader_v2)
        with self.packed.creating(layer):
            create_linear(layer, self._convention, _shape(layer), loader, parameter)

    def restore_weights_before_loading(self, layer: Any) -> None:
        self._updates.open(layer)

    def process_weights_after_loading(self, layer: Any) -> None:
        self._updates.close(layer, lambda: self.packed.pack(layer, self._name))

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return self.packed.apply(x, bias)


def _shape(layer: Any) -> LinearShape:
    """Of a layer that has got no further than its base class."""
    _, num_ranks = linear.get_group_rank_size(layer.tp_group)
    if isinstance(layer, linear.RowParallelLinear):
        return LinearShape([layer.output_size], layer.input_size // num_ranks)
    sizes = getattr(layer, "output_sizes", [layer.output_size])
    return LinearShape([size // num_ranks for size in sizes], layer.input_size)
