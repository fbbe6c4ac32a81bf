"""Our linear layer, as the method of one of vLLM's."""

from typing import Any

import torch
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    UnquantizedLinearMethod,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection

from moesaic import Linear
from moesaic.integrations.core import objections
from moesaic.integrations.core.linear import LinearShape, PackedLinear, linear_objection
from moesaic.integrations.core.summary import Service
from moesaic.integrations.vllm._emptying import empty_parameters
from moesaic.integrations.vllm._engine import VllmEngine
from moesaic.integrations.vllm._sources import linear_convention, source_name

_LAYER_CLASSES = {
    *("ColumnParallelLinear", "MergedColumnParallelLinear", "QKVParallelLinear"),
    *("RowParallelLinear", "ReplicatedLinear"),
}


def is_projection(layer: Any, is_plain: bool) -> bool:
    class_name = type(layer).__name__
    # That one has a kernel of its own for BF16 weights.
    is_known = class_name in _LAYER_CLASSES or (
        class_name == "DeepSeekV2FusedQkvAProjLinear" and not is_plain
    )
    return is_known and objections.is_projection(layer.prefix)


def objection(engine: VllmEngine, layer: Any, source: Any) -> str | None:
    """To a layer that `source` would load."""
    if (convention := linear_convention(source, layer, engine.model_config.hf_config)) is None:
        return f"we lack the format that {source_name(source, layer)} loads here"
    if convention.is_plain and not engine.settings.dense_format:
        if engine.is_batch_invariant:
            return "under VLLM_BATCH_INVARIANT, vLLM has its own kernel for 16-bit layers"
        may_fuse = engine.generation and engine.config.parallel_config.tensor_parallel_size > 1
        if may_fuse and (reason := engine.slower("vLLM can fuse 16-bit products with the ranks' exchanges")):
            return reason
    return linear_objection(engine, convention, shape_of(layer))


def new_method(
    engine: VllmEngine, layer: Any, source: Any
) -> "MoesaicLinearMethod | MoesaicPlainLinearMethod":
    """For a layer to which there is no objection."""
    convention = linear_convention(source, layer, engine.model_config.hf_config)
    assert convention is not None
    if convention.is_plain and not engine.settings.dense_format:
        return MoesaicPlainLinearMethod(Service(convention.format, None))
    return MoesaicLinearMethod(source, PackedLinear(engine, convention, shape_of(layer)))


def shape_of(layer: Any) -> LinearShape:
    in_features = getattr(layer, "input_size_per_partition", layer.input_size)
    return LinearShape(layer.output_partition_sizes, in_features, layer.has_bias)


@register_weight_loader_v2_supported_method
class MoesaicLinearMethod(LinearMethodBase):
    """For weights that are quantised, in the checkpoint or on loading."""

    def __init__(self, source: Any, packed: PackedLinear) -> None:
        self.source, self.packed, self.service = source, packed, packed.service

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        with self.packed.creating(layer), skip_checkpoint_backend_selection():
            self.source.create_weights(layer, *args, **kwargs)
        layer.requires_unquantized_input = True  # Or a fused norm would round the tokens in vLLM's way.

    def process_weights_after_loading(self, layer: Any) -> None:
        """Also ends each reload, for which vLLM has put the checkpoint's tensors back on the layer."""
        linear = self.packed.pack(layer, layer.prefix)
        empty_parameters(layer, self.packed.parameters.names, layer.prefix)
        layer.register_parameter("moesaic_packed", linear.packed)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return self.packed.apply(x, bias)


@register_weight_loader_v2_supported_method
class MoesaicPlainLinearMethod(UnquantizedLinearMethod):
    """For 16-bit weights. They stay where they are, so whatever else reads them is still right."""

    def __init__(self, service: Service) -> None:
        super().__init__()
        self.service = service
        self._linear: Linear | None = None

    def process_weights_after_loading(self, layer: Any) -> None:
        if self._linear is not None:
            self._linear.load_weights(layer.weight.data)
            return
        self._linear = Linear(layer.weight.data)
        if self._linear.weight is not None and self._linear.weight.is_set_to(layer.weight.data):
            self._linear.weight = layer.weight  # The parameter itself, in case vLLM gives it other memory.
        else:
            self._linear = None  # Its rows are not aligned, and a copy would double its bytes.

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if self._linear is None or self._linear.weight is not layer.weight:
            return torch.nn.functional.linear(x, layer.weight, bias)
        y: torch.Tensor = self._linear(x)
        return y if bias is None else y + bias
