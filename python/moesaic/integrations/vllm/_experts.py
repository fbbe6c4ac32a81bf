"""Our expert layer, as the method of one of vLLM's."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.oracle.fp8 import pad_tp_shard_to_weight_blocks

from moesaic._activation import Activation, as_activation
from moesaic._config import MoeConfig
from moesaic._experts import STORED_SCALE_FORMATS
from moesaic._moe import MoE
from moesaic._plan import supports
from moesaic._quantized import cut_multiple
from moesaic.integrations.vllm._engine import Engine
from moesaic.integrations.vllm._kernel import new_kernel
from moesaic.integrations.vllm._objections import cut_objection, layout_objection
from moesaic.integrations.vllm._parameters import SourceParameters
from moesaic.integrations.vllm._schemes import FP8_BLOCK, Scheme, experts_scheme
from moesaic.integrations.vllm._summary import Formats

_LAYER_CLASSES = ("RoutedExperts", "GptOssRoutedExperts")


def can_implement(engine: Engine, layer: Any, source: Any) -> tuple[bool, str | None]:
    """Whether a layer that `source` would load can be ours. If not, the reason."""
    config, source_name = layer.moe_config, type(source).__name__
    if (scheme := experts_scheme(source, layer, engine.model_config.hf_config)) is None:
        return False, f"we lack the format that {source_name} loads here"
    if type(layer).__name__ not in _LAYER_CLASSES or type(config) is not FusedMoEConfig:
        return False, f"the model has its own kind of expert layer, {type(layer).__name__}"
    if layer.expert_map_manager.num_fused_shared_experts:
        return False, "shared experts are fused with the routed ones"
    if (activation := _activation(layer)) is None:
        return False, f"we lack the activation {layer.activation.value} with this model's constants"
    if (reason := layout_objection(source_name, config.has_bias, _is_interleaved(layer))) is not None:
        return False, reason
    if (reason := _parallel_objection(engine, layer)) is not None:
        return False, reason

    intermediate = _intermediate(config, source)
    if (reason := cut_objection(scheme.format, intermediate)) is not None:
        return False, f"{reason}. Try --enable-expert-parallel"
    return supports(
        format=scheme.format,
        input_format=engine.input_format(scheme),
        hidden=config.hidden_dim,
        intermediate=intermediate,
        num_experts=config.num_local_experts,
        top_k=config.experts_per_token,
        activation=activation,
        num_tokens=config.max_num_tokens,
        dtype=config.in_dtype,
        gpu=engine.gpu,
    )


def new_method(engine: Engine, layer: Any, new_source: Callable[[], Any]) -> "ExpertsMethod":
    """For a layer that `can_implement` accepts."""
    source = new_source()
    scheme = experts_scheme(source, layer, engine.model_config.hf_config)
    assert scheme is not None
    if _can_cut_on_blocks(layer.moe_config, source):
        pad_tp_shard_to_weight_blocks(layer.moe_config, [FP8_BLOCK, FP8_BLOCK])
        source = new_source()  # The first has chosen finer blocks, to suit the even cut.
    return _named_like(type(source).__name__)(engine, source, scheme)


class ExpertsMethod(FusedMoEMethodBase):
    def __init__(self, engine: Engine, source: Any, scheme: Scheme) -> None:
        super().__init__(source.moe)
        uses_exchange = engine.settings.uses_exchange and self.moe.moe_parallel_config.use_all2all_kernels
        self.formats = Formats(scheme.format, engine.input_format(scheme), uses_exchange=uses_exchange)
        self.weight_dtype = getattr(source, "weight_dtype", "")  # gpt-oss's loader asks.
        self._engine, self._source, self._scheme = engine, source, scheme
        self._parameters = SourceParameters(scheme, engine.has_dummy_weights)
        self._experts: MoE | None = None

    @property
    def supports_eplb(self) -> bool:
        return True

    def uses_weight_scale_2_pattern(self) -> bool:
        return bool(self._source.uses_weight_scale_2_pattern())

    def maybe_roundup_sizes(self, hidden_size: int, *_: Any, **__: Any) -> tuple[int, int]:
        return hidden_size, _intermediate(self.moe, self._source)

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        """To vLLM the layer is unquantised: tokens come and go in 16 bits."""
        return FusedMoEQuantConfig.make()

    def create_weights(self, layer: Any, **arguments: Any) -> None:
        with self._parameters.creating(layer, self._config(layer)):
            self._source.create_weights(layer=layer, **arguments)
            if self.moe.has_bias:  # The source's are in 16 bits, whatever the checkpoint holds.
                for bias in (layer.w13_bias, layer.w2_bias):
                    bias.data = bias.data.float()
        # A reload counts what it has written, and would end early where gate and up write the same place.
        if (scales := getattr(layer, "w13_input_scale", None)) is not None and scales.dim() == 1:
            scales.weight_loader_numel = self.moe.w13_num_shards * len(scales)

    def process_weights_after_loading(self, layer: Any) -> None:
        """Also ends each reload, for which vLLM has put the checkpoint's tensors back on the layer."""
        with self._parameters.packing(layer, layer.layer_name):
            if self._experts is None:
                self._experts = self._build(layer)
            else:
                self._experts.load_weights(**self._weights(layer))
        # The load balancer moves the rows of the layer's own parameters.
        layer.register_parameter("moesaic_packed", self._experts.packed)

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
        if self.formats.uses_exchange:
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

    def _config(self, layer: Any) -> MoeConfig:
        if (activation := _activation(layer)) is None:
            raise ValueError("The model has changed its activation to one that we lack.")
        moe = self.moe
        return MoeConfig(
            self.formats.format,
            self.formats.input_format,
            moe.hidden_dim,
            moe.intermediate_size_per_partition,
            moe.num_local_experts,
            activation,
            has_gate_bias=moe.has_bias and moe.is_act_and_mul,
            has_up_bias=moe.has_bias,
            has_down_bias=moe.has_bias,
        )

    def _build(self, layer: Any) -> MoE:
        experts = MoE(
            **self._weights(layer),
            activation=self._config(layer).activation,
            input_format=self.formats.input_format,
            expert_map=layer.expert_map,
        )
        self.moe_quant_config = self.get_fused_moe_quant_config(layer)
        self.moe_kernel = new_kernel(
            self._engine, experts, self.moe, self.moe_quant_config, self.formats.uses_exchange
        )
        return experts

    def _weights(self, layer: Any) -> dict[str, Any]:
        scheme, size = self._scheme, self.moe.intermediate_size_per_partition
        if not self.moe.is_act_and_mul:
            halves = {"up": slice(0, size)}
        elif _is_interleaved(layer):
            halves = {"gate": slice(0, 2 * size, 2), "up": slice(1, 2 * size, 2)}
        else:
            halves = {"gate": slice(0, size), "up": slice(size, 2 * size)}

        weights: dict[str, Any] = {"down": scheme.matrices(layer, "w2_")}
        for idx, (name, rows) in enumerate(halves.items()):
            weights[name] = scheme.matrices(layer, "w13_", rows, part=slice(idx, idx + 1))
        if self.moe.has_bias:  # The loader has zeroed down's on all ranks that share an expert but one.
            weights |= {f"{name}_bias": layer.w13_bias.data[:, rows] for name, rows in halves.items()}
            weights["down_bias"] = layer.w2_bias.data
        if self.formats.input_format in STORED_SCALE_FORMATS:
            first = scheme.input_scales(layer, "w13_").view(self.moe.num_local_experts, -1).amax(1)
            # With one scale for all, a token is rounded once. But ranks may differ in it, if only after a
            # reload, so it will not do where they trade experts or rounded tokens.
            if not (self.moe.moe_parallel_config.enable_eplb or self.formats.uses_exchange):
                first = first.max()
            weights["input_scales"] = first, scheme.input_scales(layer, "w2_")
        return weights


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
            return as_activation("swiglu_oai")
        case "swigluoai_uninterleave" if None not in (limit, alpha, beta):
            return Activation("swiglu_oai", limit=limit, alpha=alpha, beta=beta)
        case "swiglustep" if has_usual_constants:
            return Activation("swiglu_step", limit=7.0 if limit is None else limit)
        case "gelu" | "gelu_tanh" | "relu2_no_mul" as name if has_usual_constants and limit is None:
            return Activation({"gelu": "geglu", "gelu_tanh": "geglu_tanh", "relu2_no_mul": "relu2"}[name])
    return None


def _parallel_objection(engine: Engine, layer: Any) -> str | None:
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
        return size + -size % cut_multiple("mxfp4")
    return size + -size % FP8_BLOCK if _can_cut_on_blocks(config, source) else size
