"""Tiny models, built and saved by transformers itself."""

import copy
import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

HIDDEN, INTERMEDIATE, NUM_EXPERTS, TOP_K, NUM_LAYERS = 64, 96, 6, 2, 4
IS_OLDER = tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 27)

_COMMON = {
    "vocab_size": 32,
    "hidden_size": HIDDEN,
    "num_hidden_layers": NUM_LAYERS,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": TOP_K,
    "initializer_range": HIDDEN**-0.5,  # Activations near 1, where SiLU tells gate from up.
}


def granite(intermediate=INTERMEDIATE, **settings):
    config = transformers.GraniteMoeConfig(
        **_COMMON, intermediate_size=intermediate, num_local_experts=NUM_EXPERTS, **settings
    )
    return _build(config)


def qwen3(intermediate=INTERMEDIATE, **settings):
    config = transformers.Qwen3MoeConfig(
        **_COMMON,
        intermediate_size=32,
        moe_intermediate_size=intermediate,
        num_experts=NUM_EXPERTS,
        **settings,
    )
    return _build(config)


_NUMBERED = {"intermediate_size": INTERMEDIATE, "num_local_experts": NUM_EXPERTS}
_ROUTED = {"moe_intermediate_size": INTERMEDIATE, "n_routed_experts": NUM_EXPERTS, "intermediate_size": 32}
_GROUPED = _ROUTED | {"n_group": 3, "topk_group": 2, "routed_scaling_factor": 1.75}
_NEMOTRON = _GROUPED | {
    "layers_block_type": ["attention", "moe"],
    "moe_shared_expert_intermediate_size": 64,
    "head_dim": 32,
}
_V4 = _ROUTED | {"q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 16, "head_dim": 32, "swiglu_limit": 1.0}
_V4 |= {"num_key_value_heads": 1, "layer_types": ["sliding_attention"] * 2}
_QWEN3_5 = {
    "moe_intermediate_size": INTERMEDIATE,
    "num_experts": NUM_EXPERTS,
    "shared_expert_intermediate_size": 64,
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    **{f"linear_{kind}_head_dim": 16 for kind in ("key", "value")},
    **{f"linear_num_{kind}_heads": 2 for kind in ("key", "value")},
}
_V3 = _GROUPED | {"first_k_dense_replace": 1, "n_shared_experts": 2, "q_lora_rank": 32, "kv_lora_rank": 32}
_V3 |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
_INDEXED = _V3 | {"index_n_heads": 2, "index_head_dim": 32}

# Each has experts in its second layer. Values reach the clamps.
FAMILIES = {
    "granitemoe": _NUMBERED,
    "qwen3_moe": {"moe_intermediate_size": INTERMEDIATE, "num_experts": NUM_EXPERTS, "norm_topk_prob": True},
    "qwen3_5_moe_text": _QWEN3_5,
    "qwen3_next": _QWEN3_5 | {"norm_topk_prob": False},
    "olmoe": {"intermediate_size": INTERMEDIATE, "num_experts": NUM_EXPERTS},
    "deepseek_v3": _V3,
    "deepseek_v32": _INDEXED,
    "glm_moe_dsa": _INDEXED | {"first_k_dense_replace": 0, "mlp_layer_types": ["dense", "sparse"]},
    "glm4_moe": _GROUPED | {"norm_topk_prob": False, "attention_bias": True},
    "deepseek_v4": _V4 | {"mlp_layer_types": ["hash_moe", "moe"]},
    "deepseek_v4 by hash": _V4 | {"mlp_layer_types": ["moe", "hash_moe"]},
    "mixtral": _NUMBERED,
    "minimax_m2": _NUMBERED | {"head_dim": 32},
    "nemotron_h": _NEMOTRON,
    "nemotron_h with Mamba and a latent": _NEMOTRON
    | {"layers_block_type": ["mamba", "moe", "attention"], "moe_latent_size": 32}
    | {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 2, "chunk_size": 8},
    "gpt_oss": _NUMBERED | {"head_dim": 32},
}


def family(name, **settings):
    model_type = name.split()[0]
    tokens = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    settings = _COMMON | tokens | {"num_hidden_layers": 2} | FAMILIES.get(name, {}) | settings
    model = _build(transformers.AutoConfig.for_model(model_type, **settings))
    for key, tensor in model.state_dict().items():  # These start as zeros, which would hide their loss.
        if key.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), NUM_EXPERTS).topk(TOP_K).indices)
        elif key.endswith("bias") or (key.endswith(("gate.weight", "router.weight")) and not tensor.any()):
            tensor.normal_(std=0.2)
        elif model_type == "gpt_oss" and key.endswith("_proj"):  # Older releases always clamp at 7.
            tensor *= 4 if "gate_up" in key else 1 / 16
    return model


def expert_block(model, layer=1):
    layer = model.model.layers[layer]
    return next(getattr(layer, name) for name in ("block_sparse_moe", "mlp", "mixer") if hasattr(layer, name))


def save(model, folder: Path, *, dtype=torch.bfloat16, sharded=False) -> Path:
    model.to(dtype).save_pretrained(folder, max_shard_size="40KB" if sharded else "1GB")
    assert (folder / "model.safetensors.index.json").exists() == sharded
    return folder


def edit_json(path: Path, **changes) -> None:
    """A value of None removes its key."""
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in values.items() if value is not None}))


def edit_tensors(folder: Path, edit) -> None:
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


def _build(config):
    torch.manual_seed(0)
    # Values that every dtype of checkpoint holds alike.
    return transformers.AutoModelForCausalLM.from_config(config).bfloat16().half().bfloat16().eval()


def skip_if_it_cannot_run(model_type):
    if model_type == "deepseek_v4" and IS_OLDER:
        pytest.skip("Older transformers gives DeepSeek-V4's 16-bit linear layers FP32 tokens.")


def input_ids():
    return torch.randint(_COMMON["vocab_size"], (2, 12), generator=torch.Generator().manual_seed(2))


def typical_error(logits, expected):
    """The median over tokens of the relative L2 error: for a few, a rounding tips the choice of an expert."""
    errors = (logits.cpu().float() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.isfinite().all()
    return errors.median().item()


@torch.no_grad()
def assert_same_logits(model, original, limit=None):
    """Against the original in FP32. By default, within half as much again as its own BF16 layers are."""
    skip_if_it_cannot_run(original.config.model_type)
    expected = copy.deepcopy(original).float()(input_ids()).logits
    limit = limit or 1.5 * typical_error(original(input_ids()).logits, expected)
    error = typical_error(model(input_ids().to(model.device)).logits, expected)
    assert error < limit, f"{error} is over {limit}"
