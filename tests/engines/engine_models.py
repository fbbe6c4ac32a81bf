"""Tiny checkpoints in each convention, and transformers' answer for the values that they hold."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

import moesaic as ms
from engine_answers import VOCABULARY

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 128,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
_QWEN = {"num_key_value_heads": 4, "head_dim": 64, "num_experts": 4, "moe_intermediate_size": 256}
_FAMILIES = {
    "qwen3": {"num_key_value_heads": 4, "head_dim": 64, "intermediate_size": 256},  # It has no experts.
    "qwen3_moe": _QWEN,
    "mixtral": {"num_key_value_heads": 4, "head_dim": 64, "num_local_experts": 4, "intermediate_size": 256},
    "qwen3_5_moe_text": _QWEN
    | {
        "layer_types": ["linear_attention", "full_attention"],
        "shared_expert_intermediate_size": 256,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
        "mtp_num_hidden_layers": 1,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e4,
            "partial_rotary_factor": 0.25,
            "mrope_section": [3, 3, 2],
            "mrope_interleaved": True,
        },
    },
    "gpt_oss": {
        "num_key_value_heads": 2,
        "head_dim": 64,
        "num_local_experts": 4,
        "intermediate_size": 160,  # Five blocks, so two ranks get three and two.
        "sliding_window": 8,
        "max_position_embeddings": 131072,
    },
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "intermediate_size": 256,
        "moe_intermediate_size": 256,
        "first_k_dense_replace": 1,
        "n_routed_experts": 8,
        "n_group": 2,
        "topk_group": 1,
        "q_lora_rank": 128,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
    },
    "glm4_moe": {
        "num_key_value_heads": 4,
        "head_dim": 64,
        "intermediate_size": 256,
        "moe_intermediate_size": 256,
        "n_routed_experts": 8,
        "routed_scaling_factor": 2.5,
    },
    "nemotron_h": {  # Its experts have no gate.
        "layers_block_type": ["attention", "moe"],
        "num_key_value_heads": 4,
        "head_dim": 64,
        "n_routed_experts": 4,
        "moe_intermediate_size": 176,
        "moe_shared_expert_intermediate_size": 128,
    },
}
_PROJECTION = re.compile(r"(?<!kv_b)(_proj|_proj_with_mqa|in_proj_qkv|in_proj_z)\.weight$")
_EMBEDDING = re.compile(r"(embed_tokens|embeddings?)\.weight$")
_ROUTER = re.compile(r"\.(gate|router)\.")
_IGNORED = (
    *("lm_head", "mlp.gate", "mixer.gate", "shared_expert_gate"),
    *("in_proj_a", "in_proj_b", "conv1d", "mtp.fc"),
    "kv_b_proj",  # That is left to vLLM, which has no quantised kernels for most CPUs.
)
INTEGER_CONVENTIONS = (
    *("awq:int4", "gptq:int4", "gptq:int8", "auto_round:int4"),
    *("compressed:int4", "compressed_zeros:int4", "compressed_channel:int8"),
)
_INPUT_AMAX = 64.0  # What calibration is taken to have found.


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    reference: torch.nn.Module  # In FP32, with the weights that the checkpoint's decode to.
    decoded: dict[str, torch.Tensor]
    matrices: dict[str, ms.QuantizedTensor]  # These two are by the module's name.
    input_scales: dict[str, torch.Tensor]

    def log_probabilities(self, tokens):
        """Of each token but the first."""
        with torch.no_grad():
            return self.reference(torch.tensor([tokens[:-1]])).logits[0].float().log_softmax(-1)

    def copy(self, folder, edit):
        """`edit` changes the stored tensors and the config in place. The reference stays as it is."""
        tensors = load_file(self.folder / "model.safetensors")
        config = json.loads((self.folder / "config.json").read_text())
        edit(tensors, config)
        _save(folder, tensors, config)
        return replace(self, folder=folder)

    def in_bf16(self, folder):
        """Which vLLM's own kernels can run on any CPU."""
        config = json.loads((self.folder / "config.json").read_text())
        del config["quantization_config"]
        _save(folder, {key: value.bfloat16() for key, value in self.decoded.items()}, config)
        return replace(self, folder=folder)


def write(folder, family, convention, *, seed=0, **changes):
    """A convention is "bf16", "gpt_oss", or a producer and a format: "modelopt:nvfp4"."""
    config = transformers.AutoConfig.for_model(family, **_COMMON | _FAMILIES[family] | changes)
    torch.manual_seed(seed)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    fields = json.loads((folder / "config.json").read_text()) | {"dtype": "bfloat16"}
    values = {key: _random(key, old) for key, old in load_file(folder / "model.safetensors").items()}
    if family == "qwen3_5_moe_text":
        values |= _draft_layer(values)
    if family != "qwen3":
        _route_without_ties(values)

    producer, _, format = convention.partition(":")
    stored, decoded, matrices, input_scales = {}, {}, {}, {}
    for key, value in values.items():
        if producer == "gpt_oss" and key.endswith(("experts.gate_up_proj", "experts.down_proj")):
            q = ms.quantize(value.mT, "mxfp4")
            stored |= {f"{key}_blocks": q.data.unflatten(-1, (-1, 16)), f"{key}_scales": q.scales}
            decoded[key] = q.dequantize().mT
        elif format and _PROJECTION.search(key) and (producer not in _ONLY_EXPERTS or ".experts." in key):
            module = key.removesuffix(".weight")
            if format.startswith("int"):
                q = matrices[module] = _integers(value, format, producer)
            else:
                q = matrices[module] = ms.quantize(value, format, scale=_global_scale(value, format))
            scale = input_scales[module] = _input_scale(module, format)
            stored |= {f"{module}.{name}": tensor for name, tensor in _TENSORS[producer](q, scale).items()}
            decoded[key] = q.dequantize()
        else:
            stored[key], decoded[key] = value, value.float()

    _save(folder, {key: value for key, value in decoded.items() if not key.startswith("mtp.")}, fields)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if producer != "bf16":
        fields["quantization_config"] = _quantization_config(producer, format, values)
    _save(folder, stored, fields)
    return Checkpoint(folder, reference, decoded, matrices, input_scales)


def _save(folder, tensors, config):
    folder.mkdir(exist_ok=True)
    (folder / "model.safetensors").unlink(missing_ok=True)  # Whatever maps the old file keeps its values.
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def _random(key, old):
    """Every layer counts for much of the answer, and fused matrices have scales far apart."""
    if "norm" in key or key.endswith(("A_log", "dt_bias")):
        return old.bfloat16()
    if _EMBEDDING.search(key):
        return torch.randn(old.shape).bfloat16()
    if old.dim() == 1 or key.endswith("bias"):
        return (torch.randn(old.shape) * 0.3).bfloat16()
    fan_in = old.shape[1] if key.endswith("_proj") else old.shape[-1]
    gains = {"gate_up_proj": 3.0, "up_proj": 2.0, "q_proj": 0.5, "q_b_proj": 0.5, "in_proj_z": 2.0}
    gain = next((gain for name, gain in gains.items() if name in key), 1.0)
    return (torch.randn(old.shape) * gain / fan_in**0.5).bfloat16()


def _route_without_ties(values):
    """Rounding would tip a near tie either way, and with it the logits.

    So the first channels of a token's embedding rank the experts, routers read only those, and no layer
    writes to them.
    """
    num_experts = len(next(value for key, value in values.items() if _ROUTER.search(key)))
    for key, value in values.items():
        if _ROUTER.search(key):
            value.zero_()
            if key.endswith("weight"):
                value[torch.randperm(num_experts), torch.arange(num_experts)] = 1.5 * num_experts
        elif _EMBEDDING.search(key) and "norm" not in key:
            value[:, :num_experts] = torch.rand(len(value), num_experts).argsort() * -2 / num_experts
        elif key.endswith(("down_proj", "down_proj_bias")):  # gpt-oss's, whose outputs are the last axis.
            value[..., :num_experts] = 0
        elif re.search(r"\.((o|out|down)_proj|w2)\.", key):
            value[:num_experts] = 0
        elif key == "mtp.fc.weight":
            value[:num_experts] = torch.eye(num_experts, value.shape[1])


def _integers(weight, format, producer):
    """In groups of 64. Moving the zero points changes the weights, and the reference follows."""
    q = ms.quantize(weight, format, group_size=-1 if producer == "compressed_channel" else 64)
    middle, scales = 8 if format == "int4" else 128, q.scales.bfloat16().half()
    zeros = middle + torch.randint(-1, 2, scales.shape) * (producer in ("awq", "compressed_zeros"))
    return ms.QuantizedTensor(format, q.data, scales, zeros=zeros.to(torch.uint8))


def _codes(q):
    return q.data if q.format == "int8" else torch.stack([q.data & 15, q.data >> 4], -1).flatten(-2)


def _words(q, codes, order=range(8)):
    """Packs them along the last axis."""
    if q.format == "int4":
        codes = codes.unflatten(-1, (-1, 8))[..., list(order)].flatten(-2)
        codes = codes[..., ::2] | codes[..., 1::2] << 4
    return codes.flatten().clone().view(torch.int32).view(len(codes), -1)


def _awq_tensors(q, _):
    order = 0, 2, 4, 6, 1, 3, 5, 7
    return {
        "qweight": _words(q, _codes(q).T, order),
        "scales": q.scales.T,
        "qzeros": _words(q, q.zeros.T, order),
    }


def _gptq_tensors(q, _):
    tensors = {"qweight": _words(q, _codes(q)).T, "scales": q.scales.T, "qzeros": _words(q, q.zeros.T - 1)}
    return tensors | {"g_idx": torch.arange(q.shape[1], dtype=torch.int32) // 64}


def _packed_tensors(q, _):
    tensors = {
        "weight_packed": _words(q, _codes(q)),
        "weight_scale": q.scales,
        "weight_shape": torch.tensor(q.shape),
    }
    return tensors | ({"weight_zero_point": _words(q, q.zeros.T).T} if len(q.zeros.unique()) > 1 else {})


def _global_scale(weight, format):
    """A power of two, so that BF16 holds the decoded weights exactly."""
    return (weight.float().abs().max() / (448 * 6)).log2().ceil().exp2() if format == "nvfp4" else None


def _draft_layer(values):
    """transformers has no MTP module. This one has the shapes of the last layer."""
    norm = next(value for key, value in values.items() if key.endswith("input_layernorm.weight"))
    shapes = {f"layers.0.{k.partition('layers.1.')[2]}": v for k, v in values.items() if "layers.1." in k}
    shapes |= {f"{name}.weight": norm for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    shapes["fc.weight"] = torch.empty(len(norm), 2 * len(norm))
    return {f"mtp.{key}": _random(key, value).clone() for key, value in shapes.items()}


def _input_scale(module, format):
    """Only the experts' down projections have inputs of their own."""
    has_own_scale = ".experts." in module and module.endswith("down_proj")
    return _INPUT_AMAX * (1 + torch.rand(()) * has_own_scale) / (448 * 6 if format == "nvfp4" else 448)


def _modelopt_tensors(q, input_scale):
    tensors = {"weight": q.data, "weight_scale": q.scales}
    if q.format == "nvfp4":
        tensors["weight_scale_2"] = q.global_scale
    if q.format == "fp8_channel":
        tensors["weight_scale"] = q.scales.flatten()
    if q.format == "fp8_block":
        tensors["weight_scale"] = q.scales[:, None, :, None]
    if q.format in ("nvfp4", "fp8_tensor"):
        tensors["input_scale"] = input_scale
    return tensors


def _compressed_tensors(q, input_scale):
    if q.format.startswith("int"):
        return _packed_tensors(q, input_scale)
    tensors = {"weight_packed" if q.format.endswith("fp4") else "weight": q.data, "weight_scale": q.scales}
    if q.format == "nvfp4":
        tensors["weight_global_scale"] = 1 / q.global_scale.reshape(1)
        tensors["input_global_scale"] = 1 / input_scale.reshape(1)
    if q.format == "fp8_tensor":
        tensors |= {"weight_scale": q.scales.reshape(1), "input_scale": input_scale.reshape(1)}
    return tensors


def _fp8_tensors(q, _):
    return {"weight": q.data, "weight_scale_inv" if q.format == "fp8_block" else "weight_scale": q.scales}


_TENSORS = {
    "modelopt": _modelopt_tensors,
    "modelopt_experts": _modelopt_tensors,
    "compressed": _compressed_tensors,
    "compressed_zeros": _packed_tensors,
    "compressed_channel": _packed_tensors,
    "awq": _awq_tensors,
    "gptq": _gptq_tensors,
    "auto_round": lambda q, _: {key: each for key, each in _gptq_tensors(q, _).items() if key != "g_idx"},
    "fp8": _fp8_tensors,
    "fp8_experts": _fp8_tensors,  # With MXFP4, as DeepSeek-V4 holds its experts.
}
_ONLY_EXPERTS = ("modelopt_experts", "fp8_experts")


def _quantization_config(producer, format, values):
    modules = sorted({key.rpartition(".")[0] for key in values})
    if producer in _ONLY_EXPERTS:
        ignored = [name for name in modules if ".experts." not in name]
    else:
        ignored = [name for name in modules if name.endswith(_IGNORED)]
    if producer == "gpt_oss":
        return {"quant_method": "mxfp4"}
    if producer.startswith("modelopt"):
        algorithm = {
            "nvfp4": "NVFP4",
            "mxfp8": "MXFP8",
            "fp8_tensor": "FP8",
            "fp8_channel": "FP8_PER_CHANNEL_PER_TOKEN",
            "fp8_block": "FP8_PB_WO",
        }[format]
        return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ignored}
    if format.startswith("int"):
        return _integer_config(producer, int(format[3:]), ignored)
    if producer == "compressed":
        return {"quant_method": "compressed-tensors", "ignore": ignored, **_compressed_group(format)}
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "modules_to_not_convert": ignored}
    extras = {"mxfp4": {"expert_dtype": "mxfp4"}, "fp8_block": {"weight_block_size": [128, 128]}}
    return config | extras.get(format, {})


def _integer_config(producer, bits, ignored):
    if producer.startswith("compressed"):
        weights = {"type": "int", "num_bits": bits, "symmetric": producer != "compressed_zeros"}
        is_by_row = producer == "compressed_channel"
        weights |= {"strategy": "channel"} if is_by_row else {"strategy": "group", "group_size": 64}
        groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
        return {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "config_groups": groups,
            "ignore": ignored,
        }
    return {"quant_method": producer.replace("_", "-"), "bits": bits, "group_size": 64} | {
        "awq": {"zero_point": True, "version": "gemm", "modules_to_not_convert": ignored},
        "gptq": {"sym": True, "desc_act": False},
        "auto_round": {
            **{"sym": True, "packing_format": "auto_round:auto_gptq", "data_type": "int"},
            "extra_config": {name: {"bits": 16} for name in ignored},
        },
    }[producer]


def _compressed_group(format):
    from compressed_tensors.quantization import preset_name_to_scheme

    preset, layout = {
        "nvfp4": ("NVFP4", "nvfp4-pack-quantized"),
        "mxfp4": ("MXFP4", "mxfp4-pack-quantized"),
        "mxfp8": ("MXFP8", "mxfp8-quantized"),
        "fp8_block": ("FP8_BLOCK", "float-quantized"),
        "fp8_channel": ("FP8_DYNAMIC", "float-quantized"),
        "fp8_tensor": ("FP8", "float-quantized"),
    }[format]
    group = preset_name_to_scheme(preset, ["Linear"]).model_dump(mode="json")
    return {"format": layout, "config_groups": {"group_0": group}}
