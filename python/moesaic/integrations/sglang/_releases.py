"""What the plugin relies on in SGLang, none of which is a public interface."""

from moesaic.integrations.core.releases import changed_signature, new_abstract_method

ENGINE = "SGLang"
TESTED_RELEASES = ("1.0",)

# The parameters of what we wrap or override.
_SIGNATURES = {
    "model_loader.loader:_initialize_model": "model_config load_config quant_config",
    "layers.linear:LinearBase.__init__": (
        "self input_size output_size skip_bias_add params_dtype quant_config prefix"
    ),
    "layers.moe.fused_moe_triton.layer:FusedMoE.__init__": "self num_experts hidden_size ...",
    "layers.moe.fused_moe_triton.layer:FusedMoE.weight_loader": (
        "self param loaded_weight weight_name shard_id expert_id"
    ),
    "layers.quantization.base_config:QuantizeMethodBase.restore_weights_before_loading": "self layer",
    "layers.quantization.base_config:LinearMethodBase.apply": "self layer x bias",
    "layers.quantization.base_config:FusedMoEMethodBase.apply": "self layer dispatch_output",
}


def what_has_changed() -> str | None:
    """None if the installed SGLang has it all."""
    from moesaic.integrations.sglang import _experts, _hooks, _linear  # noqa: F401

    subclasses = _experts.MoesaicExpertsMethod, _linear.MoesaicLinearMethod
    return changed_signature("sglang.srt", _SIGNATURES) or new_abstract_method(subclasses)
