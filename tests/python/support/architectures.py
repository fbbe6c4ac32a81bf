"""A tiny model of each architecture that the installed transformers has, found by looking."""

import dataclasses
import re
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import model_type_to_module_name

from support.tiny_models import HIDDEN, NUM_EXPERTS, TOP_K

_SMALL = {
    r"(.*_)?vocab_size(_base|_per_layer_input)?": 32,
    r"hidden_size|d_model": HIDDEN,
    r".*(intermediate|ffn_hidden|_hidden)_size(_mlp|_per_layer_input)?|share_expert_dim": 32,
    r"num_hidden_layers|num_layers|n_layers": 2,
    r"(swa_)?num_(attention|key_value)_heads|n_heads|index_n(um)?_heads|linear_num_.*heads": 2,
    r"(swa_|global_|index_|v_|linear_|linear_key_|linear_value_)?head_dim|.*_lora_rank|hc_lowrank": 32,
    r"qk_(rope|nope)_head_dim|rotary_dim|mamba_d_state|ssm_state_size|(mamba_)?chunk_size": 16,
    r"(moe_)?num_(local_)?experts|n_routed_experts": NUM_EXPERTS,
    r"num_experts_per_tok|moe_topk|moe_k|top_k_experts|zero_expert_num|o_groups": TOP_K,
    r"n_groups?|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"mlp_only_layers": [0],
    r"mamba_n(um)?_heads": 4,
    r"(bos|eos)_token_id": None,
    r"pad_token_id": 0,
    r"initializer_range": HIDDEN**-0.5,
}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
# What the rules above cannot know: which layers there are, and how sizes depend on each other.
_OWN = {
    **dict.fromkeys(("kimi_linear", "qwen3_5_moe_text", "qwen3_next"), _HYBRID),
    "bailing_hybrid": {"layer_group_size": 2},
    "beam": {"mlp_layer_types": ["dense", "sparse"]},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"ffn_hidden_size": 32}},
    "dots1": {"n_shared_experts": 1},
    "gemma4_text": {"enable_moe_block": True},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"num_key_value_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 16},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "qwen4_exp_text": _HYBRID
    | {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32}
    | {"indexer_budget": 16, "indexer_compress_ratio": 2},
    "qwen4_moe_text": _HYBRID,
    "zaya": {"num_experts_per_tok": 1},
}


def model_types(mapping=modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
    """Those with experts, by their source, since importing every model takes long."""
    folder, found = Path(transformers.__file__).parent / "models", []
    for name in mapping:
        sources = (folder / model_type_to_module_name(name)).glob("modeling_*.py")
        if any(re.search(r"^class \w+Experts\(", path.read_text(), re.M) for path in sources):
            found.append(name)
    return [name for name in found if f"{name}_text" not in found]


def small_settings(config_type):
    names = [field.name for field in dataclasses.fields(config_type)]
    settings = {name: value for rule, value in _SMALL.items() for name in names if re.fullmatch(rule, name)}
    if "qk_rope_head_dim" in settings:
        settings.pop("head_dim", None)
    return settings | _OWN.get(config_type.model_type, {})


def tiny(model_type):
    config_type = transformers.CONFIG_MAPPING[model_type]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        config_type(**small_settings(config_type)), experts_implementation="eager"
    )
    return enliven(model)


@torch.no_grad()
def enliven(model):
    """What starts as zeros would hide its loss."""
    for key, tensor in model.state_dict().items():
        if key.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), NUM_EXPERTS).topk(TOP_K).indices)
        elif tensor.is_floating_point() and not tensor.any():
            tensor.normal_(std=0.1)
        tensor.copy_(tensor.bfloat16() if tensor.is_floating_point() else tensor)
    return model.eval()
