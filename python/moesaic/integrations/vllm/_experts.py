"""Our expert layer, as the method of one of vLLM's."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.oracle.fp8 import pad_tp_shard_to_weight_blocks

from moesaic import Activation
from moesaic.integrations.core.conventions import FP8_BLOCK, MX_BLOCK, Convention
from moesaic.integrations.core.experts import ExpertsShape, PackedExperts, experts_objection
from moesaic.integrations.vllm._emptying import empty_parameters
from moesaic.integrations.vllm._engine import VllmEngine
from moesaic.integrations.vllm._kernel import new_kernel
from moesaic.integrations.vllm._objections import layout_objection
from moesaic.integrations.vllm._sources import experts_convention

_LAYER_CLASSES = ("RoutedExperts", "GptOssRoutedExperts")


def objection(engine: VllmEngine, layer: Any, source: Any) -> str | None:
    """To a layer that `source` would load."""
    config, source_name = layer.moe_config, type(source).__name__
    if (convention := experts_convention(source, layer, engine.model_config.hf_config)) is None:
        return f"we lack the format that {source_name} loads here"
    if type(layer).__name__ not in _LAYER_CLASSES or type(config) is not FusedMoEConfig:
        return f"the model has its own kind of expert layer, {type(layer).__name__}"
    if layer.expert_map_manager.num_fused_shared_experts:
        return "shared experts are fused with the routed ones"
    if _activation(layer) is None:
        return f"we lack the activation {layer.activation.value} with this model's constants"
    return (
        layout_objection(source_name, config.has_bias, _is_interleaved(layer))
        or _parallel_objection(engine, layer)
        or experts_objection(engine, convention, shape_of(layer, _intermediate(config, source)))
    )


def new_method(engine: VllmEngine, layer: Any, new_source: Callable[[], Any]) -> "ExpertsMethod":
    """For a layer to which there is no objection."""
    source = new_source()
    convention = experts_convention(source, layer, engine.model_config.hf_config)
    assert convention is not None
    if _can_cut_on_blocks(layer.moe_config, source):
        pad_tp_shard_to_weight_blocks(layer.moe_config, [FP8_BLOCK, FP8_BLOCK])
        source = new_source()  # The first has chosen finer blocks, to suit the even cut.
    return _named_like(type(source).__name__)(engine, source, convention)


class ExpertsMethod(FusedMoEMethodBase):
    moe_kernel: Any

    def __init__(self, engine: VllmEngine, source: Any, convention: Convention) -> None:
        super().__init__(source.moe)
        self.packed = PackedExperts(engine, convention)
        uses_exchange = engine.settings.uses_exchange and self.moe.moe_parallel_config.use_all2all_kernels
        self.service = self.packed.service._replace(uses_exchange=uses_exchange)
        self.weight_dtype = getattr(source, "weight_dtype", "")  # gpt-oss's loader asks.
        self._engine, self.source = engine, source

    @property
    def supports_eplb(self) -> bool:
        return True

    def uses_weight_scale_2_pattern(self) -> bool:
        return bool(self.source.uses_weight_scale_2_pattern())

    def maybe_roundup_sizes(self, hidden_size: int, *_: Any, **__: Any) -> tuple[int, int]:
        return hidden_size, _intermediate(self.moe, self.source)

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        """To vLLM the layer is unquantised: tokens come and go in 16 bits."""
        return FusedMoEQuantConfig.make()

    def create_weights(self, layer: Any, **arguments: Any) -> None:
        with self.packed.creating(layer, shape_of(layer)):
            self.source.create_weights(layer=layer, **arguments)
            if self.moe.has_bias:  # The source's are in 16 bits, whatever the checkpoint holds.
                for bias in (layer.w13_bias, layer.w2_bias):
                    bias.data = bias.data.float()
        # A reload counts what it has written, and would end early where gate and up write the same place.
        if (scales := getattr(layer, "w13_input_scale", None)) is not None and scales.dim() == 1:
            scales.weight_loader_numel = self.moe.w13_num_shards * len(scales)

    def process_weights_after_loading(self, layer: Any) -> None:
        """Also ends each reload, for which vLLM has put the checkpoint's tensors back on the layer."""
        uses_exchange = self.service.uses_exchange
        experts = self.packed.pack(
            layer,
            layer.layer_name,
            shape_of(layer),
            expert_map=layer.expert_map,
            trades_with_ranks=self.moe.moe_parallel_config.enable_eplb or uses_exchange,
        )
        empty_parameters(layer, self.packed.parameters.names, layer.layer_name)
        # The load balancer moves the rows of the layer's own parameters.
        layer.register_parameter("moesaic_packed", experts.packed)
        if self.moe_kernel is None:
            self.moe_quant_config = self.get_fused_moe_quant_config(layer)
            self.moe_kernel = new_kernel(
                self._engine, experts, self.moe, self.moe_quant_config, uses_exchange
            )

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any,
        shared_experts_input: torch.Tensor | None,
    ) -> Any:
        # vLLM's kernel skips an empty batch, for which other ranks would wait.
        if self.service.uses_exchange:
            return self.moe_kernel.fused_experts.layer(x, topk_ids, topk_weights)
        return self.moe_kernel.apply(
            hidden_states=x,
            w1=layer.moesaic_packed,
            w2=layer.moesaic_packed,
            topk_weights=topk_weights,
            topk_ids=topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )


def shape_of(layer: Any, intermediate: int | None = None) -> ExpertsShape:
    if (activation := _activation(layer)) is None:
        raise ValueError("The model has changed its activation to one that we lack.")
    config = layer.moe_config
    return ExpertsShape(
        config.hidden_dim,
        intermediate or config.intermediate_size_per_partition,
        config.num_local_experts,
        config.experts_per_token,
        activation,
        _is_interleaved(layer),
        "bias" if config.has_bias else None,
    )


@functools.cache
def _named_like(source_name: str) -> type[ExpertsMethod]:
    """vLLM's loaders tell a checkpoint's convention from the name of the method's class."""
    return type(source_name, (ExpertsMethod,), {"__module__": __name__})


def _is_interleaved(layer: Any) -> bool:
    return bool(layer.activation.value == "swigluoai")


def _activation(layer: Any) -> Activation | None:
    """None also where vLLM's own kernels disagree on whether a constant counts."""
    limit, alpha, beta = layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta
    has_usual_constants = alpha in (None, 1.0) and beta in (None, 0.0)
    match layer.activation.value:
        case "silu" if has_usual_constants and (limit is None or limit > 0):
            return Activation("swiglu", limit=limit)
        case "swigluoai" if limit in (None, 7.0) and alpha in (None, 1.702) and beta in (None, 1.0):
            return Activation("swiglu_oai", limit=7.0)
        case "swigluoai_uninterleave" if None not in (limit, alpha, beta):
            return Activation("swiglu_oai", limit=limit, alpha=alpha, beta=beta)
        case "swiglustep" if has_usual_constants:
            return Activation("swiglu_step", limit=7.0 if limit is None else limit)
        case "gelu" | "gelu_tanh" | "relu2_no_mul" as name if has_usual_constants and limit is None:
            return Activation({"gelu": "geglu", "gelu_tanh": "geglu_tanh", "relu2_no_mul": "relu2"}[name])
    return None


def _parallel_objection(engine: VllmEngine, layer: Any) -> str | None:
    parallel = layer.moe_config.moe_parallel_config
    if parallel.pcp_size > 1:
        return "prefill context parallelism is on"
    if not parallel.use_all2all_kernels:
        return None
    if parallel.all2all_backend != "allgather_reducescatter":
        return f"--all2all-backend is {parallel.all2all_backend}, but must be allgather_reducescatter"
    if engine.settings.uses_exchange and layer.expert_placement_strategy != "linear":
        return "our exchange needs --expert-placement-strategy linear"
    if engine.settings.uses_exchange and layer.apply_router_weight_on_input:
        return "our exchange does not weigh an expert's input"
    return None


def _can_cut_on_blocks(config: Any, source: Any) -> bool:
    """Whether an even cut would split FP8 blocks, and vLLM's loader can deal out whole ones instead."""
    return bool(
        type(source).__name__ == "Fp8MoEMethod"
        and source.block_quant
        and config.intermediate_size_per_partition % FP8_BLOCK
        and config.intermediate_size % FP8_BLOCK == config.hidden_dim % FP8_BLOCK == 0
        and config.ep_size == 1
        and not config.has_bias
    )


def _intermediate(config: Any, source: Any) -> int:
    """A rank's size. Where the loader deals out whole scale blocks, the last ranks are padded with zeros."""
    size: int = config.intermediate_size_per_partition
    if type(source).__name__ == "GptOssMxfp4MoEMethod":
        return size + -size % MX_BLOCK
    return size + -size % FP8_BLOCK if _can_cut_on_blocks(config, source) else size
