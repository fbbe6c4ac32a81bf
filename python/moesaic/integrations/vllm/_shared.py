"""The MLP of one of vLLM's shared experts, as a part of our block."""

from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearMethodBase, UnquantizedLinearMethod

from moesaic.integrations.core.conventions import Convention
from moesaic.integrations.core.linear import PackedLinear, linear_service, shape_objection
from moesaic.integrations.core.loading import Loading
from moesaic.integrations.core.shared import PackedSharedExperts
from moesaic.integrations.vllm._emptying import empty_parameters
from moesaic.integrations.vllm._engine import VllmEngine
from moesaic.integrations.vllm._linear import MoesaicLinearMethod, shape_of
from moesaic.integrations.vllm._sources import linear_convention

# Each is gate_up_proj, its activation and down_proj, and Qwen's may then be weighed.
_MLP_CLASSES = ("DeepseekV2MLP", "Glm4MoeMLP", "Qwen2MoeMLP", "Qwen3MoeMLP")


def objection(engine: VllmEngine, parent: torch.nn.Module, mlp: Any) -> str | None:
    is_known = type(mlp).__name__ in _MLP_CLASSES and type(mlp.act_fn).__name__ == "SiluAndMul"
    if (
        not is_known or mlp not in parent.children()
    ):  # Or its weights would lose their names with the runner's.
        return f"the shared experts are the model's own kind, {type(mlp).__name__}"
    layers, weigher = (mlp.gate_up_proj, mlp.down_proj), weigher_of(mlp)
    if any(layer.bias is not None for layer in filter(None, (*layers, weigher))):
        return "the shared experts have biases"
    if weigher is not None and type(weigher.quant_method) is not UnquantizedLinearMethod:
        return "what weighs the shared experts is quantised"
    if mlp.down_proj.reduce_results and mlp.down_proj.tp_size > 1:
        return "the shared experts add up their ranks' outputs themselves"
    services = set()
    for layer in layers:
        convention = _convention(engine, layer)
        if convention is None or not all(map(convention.knows, _names(layer))):
            return "we lack the format of the shared experts"
        if reason := shape_objection(engine, convention, shape_of(layer)):
            return reason
        services.add(linear_service(engine, convention))
    return "the shared experts' layers differ in format" if len(services) > 1 else None


def take(loading: Loading, mlp: Any) -> PackedSharedExperts:
    """For an MLP to which there is no objection."""
    (engine, summary), layers = loading, (mlp.gate_up_proj, mlp.down_proj)
    gate_up, down = (_packed(engine, layer) for layer in layers)
    shared = PackedSharedExperts(engine, gate_up, down, weigher_of(mlp))
    for layer, half in zip(layers, (gate_up, down), strict=True):
        layer.quant_method = SharedHalfMethod(shared, half)
        summary.accept(layer, layer.prefix, half.service._replace(is_in_block=True))
    return shared


def weigher_of(mlp: Any) -> Any:
    return getattr(mlp, "expert_gate", None)


class SharedHalfMethod(LinearMethodBase):
    """It replaces the method that has made a layer's parameters."""

    def __init__(self, shared: PackedSharedExperts, half: PackedLinear) -> None:
        self._shared, self._half = shared, half

    def create_weights(self, *_: Any, **__: Any) -> None:
        raise NotImplementedError("The layer already has its parameters.")

    def process_weights_after_loading(self, layer: Any) -> None:
        self._shared.take(self._half, layer, layer.prefix)
        empty_parameters(layer, self._half.parameters.names, layer.prefix)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        raise RuntimeError(
            f"{layer.prefix} is packed into moesaic's expert block, so it cannot be called by itself. "
            "Set MOESAIC_VLLM_KEEP_ROUTER=1."
        )


def _convention(engine: VllmEngine, layer: Any) -> Convention | None:
    method = layer.quant_method
    if isinstance(method, MoesaicLinearMethod):
        return method.packed.convention
    source = UnquantizedLinearMethod() if type(method).__name__ == "MoesaicPlainLinearMethod" else method
    return linear_convention(source, layer, engine.model_config.hf_config)


def _packed(engine: VllmEngine, layer: Any) -> PackedLinear:
    if isinstance(layer.quant_method, MoesaicLinearMethod):
        return layer.quant_method.packed
    convention = _convention(engine, layer)
    assert convention is not None
    packed = PackedLinear(engine, convention, shape_of(layer))
    packed.parameters.adopt(layer, _names(layer))
    return packed


def _names(layer: Any) -> list[str]:
    return [name for name, parameter in layer.named_parameters(recurse=False) if parameter.numel()]
