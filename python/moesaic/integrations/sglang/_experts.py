"""Our expert layer, as the method of one of SGLang's."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.layers.linear import RowParallelLinear
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.runtime_context import get_parallel

from moesaic import Activation
from moesaic.integrations.core.conventions import MX_BLOCK, Convention
from moesaic.integrations.core.creation import create_experts
from moesaic.integrations.core.experts import ExpertsShape, PackedExperts, experts_objection
from moesaic.integrations.sglang._configs import convention_of
from moesaic.integrations.sglang._engine import SglangEngine
from moesaic.integrations.sglang._updates import Updates


def objection(
    engine: SglangEngine, layer: Any, options: SimpleNamespace, convention: Convention
) -> str | None:
    """`options` are the arguments with which the layer is about to be made."""
    if type(layer).__name__ != "FusedMoE" or options.quant_method is not None:
        return "the model has its own kind of expert layer"
    if options.no_combine or options.no_combine_rows:
        return "the model adds up its experts' outputs itself"
    if options.apply_router_weight_on_input:
        return "the model weighs an expert's input"
    if options.num_fused_shared_experts and _shared_convention(engine, options) != convention:
        return "SGLang fuses in shared experts of another format. Set --disable-shared-experts-fusion"
    if _activation(options) is None:
        return f"we lack the activation {options.activation} with this model's constants"
    shape = _shape(options, convention)
    if (options.with_bias or shape.is_interleaved) and convention.producer not in (None, "mxfp4"):
        return f"we do not read biased or interleaved experts from {convention.producer} checkpoints"
    return experts_objection(engine, convention, shape)


class MoesaicExpertsMethod(FusedMoEMethodBase):
    """It has no runner, so SGLang gives it each token's top-k, with this rank's ids."""

    def __init__(self, engine: SglangEngine, options: SimpleNamespace, convention: Convention) -> None:
        self.packed = PackedExperts(engine, convention)
        self.service = self.packed.service
        self._name, self._convention, self._shape = options.prefix, convention, _shape(options, convention)
        self._updates = Updates(self._name, self.packed.parameters, come_whole=convention.producer == "mxfp4")
        # On a CPU, SGLang's models apply this factor themselves.
        self._scale = (options.routed_scaling_factor or 1.0) if engine.platform == "cuda" else 1.0

    def create_weights(
        self, layer: Any, num_experts: int, weight_loader: Callable[..., Any], **_: Any
    ) -> None:
        self._shape = self._shape._replace(num_experts=num_experts)
        loader = self._updates.watching(layer, _keeping_input_scales_apart(weight_loader))
        with self.packed.creating(layer, self._shape):
            create_experts(layer, self._convention, self._shape, loader)

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        self.moe_runner_config = moe_runner_config

    def restore_weights_before_loading(self, layer: Any) -> None:
        self._updates.open(layer)

    def process_weights_after_loading(self, layer: Any) -> None:
        self._updates.close(layer, lambda: self.packed.pack(layer, self._name, self._shape))

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        assert self.packed.module is not None
        x, routing = dispatch_output.hidden_states, dispatch_output.topk_output
        weights = routing.topk_weights if self._scale == 1 else routing.topk_weights * self._scale
        return StandardCombineInput(hidden_states=self.packed.module(x, routing.topk_ids, weights))


def _shared_convention(engine: SglangEngine, options: SimpleNamespace) -> Convention | None:
    """Its loader would copy their tensors into the routed experts' as they are."""
    module = "shared_expert" if "qwen" in engine.model_config.hf_config.model_type else "shared_experts"
    name = f"{options.prefix.removesuffix('experts')}{module}.down_proj"
    return convention_of(engine, options.quant_config, RowParallelLinear.__new__(RowParallelLinear), name)


def _keeping_input_scales_apart(loader: Callable[..., Any]) -> Callable[..., Any]:
    """By that name, the loader would write up's over gate's."""

    def load(
        param: torch.Tensor, loaded_weight: torch.Tensor, weight_name: str, *args: Any, **kwargs: Any
    ) -> Any:
        return loader(param, loaded_weight, weight_name.replace("input_scale", "scale"), *args, **kwargs)

    return load


def _shape(options: SimpleNamespace, convention: Convention) -> ExpertsShape:
    activation, parallel = _activation(options), get_parallel()
    assert activation is not None
    intermediate = options.intermediate_size // parallel.moe_tp_size
    if convention.producer == "mxfp4":  # Its loader deals out whole blocks, and the last ranks are padded.
        intermediate += -intermediate % MX_BLOCK
    return ExpertsShape(
        options.hidden_size,
        intermediate,
        options.num_experts // parallel.moe_ep_size,
        options.top_k,
        activation,
        is_interleaved=activation.kind == "swiglu_oai" and options.gate_up_interleaved,
        bias_name="weight_bias" if options.with_bias else None,
    )


def _activation(options: SimpleNamespace) -> Activation | None:
    """As SGLang's Triton kernels read these options."""
    alpha, limit = options.gemm1_alpha, options.gemm1_clamp_limit
    match options.activation, options.is_gated:
        case "silu", True if alpha is not None:
            is_ours = limit is not None and options.gemm1_beta in (None, 1.0)
            return Activation("swiglu_oai", alpha=alpha, limit=limit) if is_ours else None
        case "silu", True if limit is not None:
            return Activation("swiglu_step", limit=limit)
        case "silu", True:
            return Activation("swiglu", limit=options.swiglu_limit)
    return None
