"""What the plugin relies on in vLLM, none of which is a public interface.

Names and signatures are checked here, before anything is hooked. The fields of configs and layers are checked
as each layer is decided (_hooks.py), and a layer's tensors as they are made (core/parameters.py).
"""

from moesaic.integrations.core.releases import changed_signature, new_abstract_method

ENGINE = "vLLM"
TESTED_RELEASES = ("0.35", "0.36")

# The parameters of what we wrap, override or call.
_SIGNATURES = {
    "model_loader:BaseModelLoader.load_model": "self vllm_config model_config ...",
    "model_loader:BaseModelLoader.create_model": "self vllm_config model_config ...",
    "layers.fused_moe.runner.moe_runner:MoERunner.process_weights_after_loading": "self",
    "layers.fused_moe.runner.moe_runner:MoERunner._select_forward": "self",
    "layers.fused_moe.runner.moe_runner:MoERunner._forward_impl": (
        "self hidden_states router_logits shared_experts_input input_ids"
    ),
    "model_loader.reload.direct:record_checkpoint_layout": "model",
    "layers.linear:LinearMethodBase.apply": "self layer x bias",
    "layers.linear:LinearMethodBase.process_weights_after_loading": "self layer",
    "layers.fused_moe:RoutedExperts._get_quant_method": "self ...",
    "layers.fused_moe:FusedMoEMethodBase.maybe_roundup_sizes": "self hidden_size ...",
    "layers.fused_moe:FusedMoEMethodBase.apply": (
        "self layer x topk_weights topk_ids shared_experts shared_experts_input"
    ),
    "layers.fused_moe.modular_kernel:FusedMoEKernel.apply": (
        "self hidden_states w1 w2 topk_weights topk_ids activation global_num_experts expert_map "
        "apply_router_weight_on_input shared_experts shared_experts_input ..."
    ),
    "layers.fused_moe.modular_kernel:FusedMoEExpertsModular.moe_problem_size": "self a1 w1 w2 topk_ids",
    "layers.fused_moe.modular_kernel:FusedMoEExpertsModular.workspace_shapes": "self M N K ...",
    "layers.fused_moe.modular_kernel:FusedMoEExpertsModular.apply": (
        "self output hidden_states w1 w2 topk_weights topk_ids ..."
    ),
}


def what_has_changed() -> str | None:
    """None if the installed vLLM has it all."""
    from moesaic.integrations.vllm import _experts, _hooks, _kernel, _linear, _sources  # noqa: F401

    _sources.modelopt_linear_conventions()
    subclasses = _experts.ExpertsMethod, _kernel.MoesaicExperts, _linear.MoesaicLinearMethod
    return changed_signature("vllm.model_executor", _SIGNATURES) or new_abstract_method(subclasses)
