"""Our whole expert block, in place of the runner that joins vLLM's router, routed experts and shared ones.

It is made from a model that has been built and not yet loaded, since only then are all its parts known.
"""

from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from moesaic import MoEBlock, Router
from moesaic.integrations.core import conventions
from moesaic.integrations.core.loading import Loading
from moesaic.integrations.core.summary import Service
from moesaic.integrations.vllm import _shared
from moesaic.integrations.vllm._engine import VllmEngine
from moesaic.integrations.vllm._experts import ExpertsMethod

# These blocks call their router themselves, and do nothing with its logits but hand them to the runner.
_OUTER_ROUTERS = {
    "gpt_oss.MLPBlock": "router",
    "granitemoe.GraniteMoeMoE": "gate",
    "mixtral.MixtralMoE": "gate",
}
_GATE_CLASSES = ("GateLinear", "ReplicatedLinear")


def take_blocks(loading: Loading, model: torch.nn.Module) -> None:
    for parent in list(model.modules()):
        for runner in parent.children():
            if type(runner) is not MoERunner or not isinstance(runner._quant_method, ExpertsMethod):
                continue
            if (gate := _gate_of(parent, runner)) is None:
                continue
            if (reason := loading.objection(_objection, loading.engine, parent, runner, gate)) is None:
                _take(loading, runner, gate)
            else:
                loading.summary.decline(gate, gate.prefix, reason, is_wanted=False)


class MoesaicRunner(MoERunner):
    """vLLM still calls it through an operator of its own, and adds up the ranks' outputs."""

    new_block: Callable[[], MoEBlock]
    check_reload: Callable[[], None]

    def process_weights_after_loading(self) -> None:
        """Ends the first load and each reload, after all of the parts' own."""
        self.check_reload()
        if "block" not in vars(self):
            self.__dict__["block"] = self.new_block()  # No submodule, since vLLM would try to reload that.

    def _forward_impl(self, hidden_states: torch.Tensor, *_: Any, **__: Any) -> Any:
        num_tokens, router = hidden_states.shape[0], self.router
        is_padding = get_moe_padding_mask(num_tokens)
        if router.capture_fn is None:
            return self.block(hidden_states, is_padding=is_padding)
        ids = hidden_states.new_empty(num_tokens, router.top_k, dtype=torch.int32)
        y = self.block(hidden_states, is_padding=is_padding, topk_ids=ids)
        router.capture_fn(ids)
        return y


class _KeptAsLoaded(UnquantizedLinearMethod):
    """For a layer whose weights the block reads where they are."""

    def process_weights_after_loading(self, layer: Any) -> None:
        pass


def _take(loading: Loading, runner: Any, gate: Any) -> None:
    summary, method = loading.summary, runner._quant_method
    settings = _router_settings(runner.router)
    assert settings is not None
    settings["scale"] *= runner.routed_scaling_factor
    shared, kept = None, [gate]
    if runner.shared_experts is not None:
        mlp = runner.shared_experts._layer
        shared = _shared.take(loading, mlp)
        kept += filter(None, [_shared.weigher_of(mlp)])
    for layer in kept:
        layer.quant_method = _KeptAsLoaded()
        format = (conventions.plain(layer.weight.dtype) or conventions.Convention(None, "fp32")).format
        summary.accept(layer, layer.prefix, Service(format, None, is_in_block=True))
    summary.accept(runner.routed_experts, runner.layer_name, method.service._replace(is_in_block=True))

    def new_block() -> MoEBlock:
        router = Router(gate.weight, bias=gate.bias, **settings)
        return MoEBlock(router, method.packed.module, None if shared is None else shared.module)

    def check_reload() -> None:
        if shared is not None and shared.is_half_loaded:
            raise ValueError(
                f"The reload has only one of the two layers of the shared experts of {runner.layer_name}, "
                "but moesaic packs them together. Reload both, or set MOESAIC_VLLM_KEEP_ROUTER=1."
            )

    if runner.gate is None:  # The runner ignores what it is given for logits.
        gate.forward = lambda x: (x, None) if gate.return_bias else x
    runner.__class__, runner.new_block, runner.check_reload = MoesaicRunner, new_block, check_reload
    runner._shared_experts, runner.routed_scaling_factor = None, 1.0
    runner._forward_entry = runner._select_forward()


def _gate_of(parent: torch.nn.Module, runner: Any) -> Any:
    name = f"{type(parent).__module__.removeprefix('vllm.model_executor.models.')}.{type(parent).__name__}"
    gate = getattr(parent, _OUTER_ROUTERS[name]) if name in _OUTER_ROUTERS else runner.gate
    return gate if type(gate).__name__ in _GATE_CLASSES else None


def _objection(engine: VllmEngine, parent: torch.nn.Module, runner: Any, gate: Any) -> str | None:
    config, experts = runner.moe_config, runner.routed_experts
    parallel, shared = config.moe_parallel_config, runner.shared_experts
    objections = {
        "MOESAIC_VLLM_KEEP_ROUTER is 1": engine.settings.keeps_router,
        "the router is quantised": type(gate.quant_method) is not UnquantizedLinearMethod,
        "we lack this way of routing": (
            _router_settings(runner.router) is None
            or gate.output_size != config.num_experts
            or gate.skip_bias_add
            or runner.shared_expert_gate is not None
            or experts.apply_router_weight_on_input
        ),
        "tokens go to other ranks after routing": (
            parallel.dp_size > 1 or parallel.use_all2all_kernels or config.is_sequence_parallel
        ),
        "--enable-eplb changes the router's choices": parallel.enable_eplb,
        "the routed experts work at a width of their own": (
            runner.routed_input_transform is not None or runner.routed_output_transform is not None
        ),
        "the model scales its shared experts apart in float16": (
            shared is not None and runner.routed_scaling_factor != 1 and engine.dtype == torch.float16
        ),
    }
    if reason := next((reason for reason, holds in objections.items() if holds), None):
        return reason
    return engine.own_objection("linear") or (shared and _shared.objection(engine, parent, shared._layer))


def _router_settings(router: Any) -> dict[str, Any] | None:
    """The arguments of a `Router` that chooses as this one does, but for its own weights."""
    kind = type(router).__name__
    if kind not in ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter", "CPURouter"):
        return None
    if any(
        getattr(router, name, None) is not None
        for name in ("custom_routing_function", "_hash_indices_table", "bias_vl")
    ):
        return None
    bias, scale = (
        getattr(router, "e_score_correction_bias", None),
        getattr(router, "routed_scaling_factor", 1.0),
    )
    settings = {"top_k": router.top_k, "renormalize": router.renormalize, "scoring": router.scoring_func}
    settings |= {"selection_bias": bias, "scale": scale}
    if not (kind == "GroupedTopKRouter" or getattr(router, "use_grouped_topk", False)):
        ignores_both = kind == "CPURouter" and router.scoring_func == "softmax"
        return settings | {"selection_bias": None, "scale": 1.0} if ignores_both else settings
    num_groups, num_experts = router.num_expert_group, router.global_num_experts
    if num_groups == 1:
        return settings
    # Without a bias, a group counts as its best expert, and we count its two best.
    is_ours = bias is not None and num_experts > num_groups and num_experts % num_groups == 0
    return settings | {"num_groups": num_groups, "top_groups": router.topk_group} if is_ours else None
