"""Our experts as the middle of one of vLLM's modular kernels, between its dispatch and its combine."""

import weakref
from typing import Any

import torch
from vllm.distributed import get_ep_group
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.prepare_finalize.passthrough import PassThroughPrepareAndFinalize
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

from moesaic import Exchange, ExpertParallelMoE, MoE
from moesaic.integrations.core.engine import Engine

_EXCHANGE_TIMEOUT = 600.0  # Seconds. At start-up, one rank may compile for minutes longer than another.

# All layers of one shape share an exchange, the draft model's too.
_exchanges: weakref.WeakValueDictionary[tuple[Any, ...], Exchange] = weakref.WeakValueDictionary()


def new_kernel(engine: Engine, experts: MoE, config: Any, quant_config: Any, uses_exchange: bool) -> Any:
    if uses_exchange:
        layer = ExpertParallelMoE(experts, _exchange(engine, config))
        kernel = MoesaicExperts(layer, config, quant_config)
        return modular_kernel.FusedMoEKernel(PassThroughPrepareAndFinalize(), kernel)
    around = maybe_make_prepare_finalize(config, quant_config, allow_new_interface=True)
    return modular_kernel.FusedMoEKernel(around, MoesaicExperts(experts, config, quant_config))


def _exchange(engine: Engine, config: Any) -> Exchange:
    ranks = get_ep_group()
    group = ranks.cpu_group if engine.device.type == "cpu" else ranks.device_group
    key = group, config.hidden_dim, config.experts_per_token, config.max_num_tokens
    if (exchange := _exchanges.get(key)) is None:
        exchange = _exchanges[key] = Exchange(
            group,
            hidden=config.hidden_dim,
            top_k=config.experts_per_token,
            max_tokens=config.max_num_tokens,
            timeout=_EXCHANGE_TIMEOUT,
            # vLLM captures graphs, which the other transport cannot be in.
            transport=None if engine.device.type == "cpu" else "peer",
        )
    return exchange


def _decided_elsewhere(*_: Any) -> bool:
    raise NotImplementedError("vLLM does not choose this class: the plugin does.")


class MoesaicExperts(modular_kernel.FusedMoEExpertsModular):
    _supports_current_device = _supports_no_act_and_mul = staticmethod(_decided_elsewhere)
    _supports_quant_scheme = _supports_activation = staticmethod(_decided_elsewhere)
    _supports_parallel_config = staticmethod(_decided_elsewhere)

    def __init__(self, layer: MoE | ExpertParallelMoE, config: Any, quant_config: Any) -> None:
        super().__init__(config, quant_config)
        self.layer = layer

    @staticmethod
    def activation_format() -> Any:
        return modular_kernel.FusedMoEActivationFormat.Standard

    @property
    def expects_unquantized_inputs(self) -> bool:
        return True

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def moe_problem_size(
        self, x: torch.Tensor, packed: torch.Tensor, _: torch.Tensor, topk_ids: torch.Tensor
    ) -> tuple[int, ...]:
        intermediate = self.moe_config.intermediate_size_per_partition
        return packed.shape[0], x.shape[0], intermediate, x.shape[1], topk_ids.shape[1]

    def workspace_shapes(self, num_tokens: int, _: int, hidden: int, *__: Any) -> tuple[tuple[int, ...], ...]:
        """Only the output. The layer's own workspace shows in the run by which vLLM measures its memory."""
        return (0,), (0,), (num_tokens, hidden)

    def apply(
        self,
        *,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        if apply_router_weight_on_input:  # The dispatch has done so.
            topk_weights = torch.ones_like(topk_weights)
        self.layer(hidden_states, topk_ids, topk_weights, out=output)
