"""What the plugin relies on in vLLM, none of which is a public interface.

Names and signatures are checked here, before anything is hooked. The fields of configs and layers are checked
as each layer is decided (_hooks.py), and a layer's tensors as they are made (_parameters.py).
"""

import inspect
from pkgutil import resolve_name

TESTED_RELEASES = ("0.35", "0.36")

# The parameters of what we wrap, override or call. After "...", more may follow.
_SIGNATURES = {
    "model_loader:BaseModelLoader.load_model": "self vllm_config model_config ...",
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
    try:
        from moesaic.integrations.vllm import _experts, _hooks, _kernel, _linear, _schemes  # noqa: F401

        _schemes.modelopt_linear_schemes()
        functions = {path: resolve_name(f"vllm.model_executor.{path}") for path in _SIGNATURES}
    except (ImportError, AttributeError) as error:
        return str(error)

    for path, function in functions.items():
        parameters = " ".join(inspect.signature(function).parameters)
        expected, more, _ = _SIGNATURES[path].partition(" ...")
        if not (parameters == expected or (more and parameters.startswith(f"{expected} "))):
            return f"{path.partition(':')[2]} takes ({parameters}), but must take ({_SIGNATURES[path]})"

    for ours in (_experts.ExpertsMethod, _kernel.MoesaicExperts, _linear.MoesaicLinearMethod):
        for name, member in inspect.getmembers(ours):
            if getattr(member, "__isabstractmethod__", False):
                return f"{ours.__mro__[1].__name__} asks for {name}, which is new to us"
    return None
