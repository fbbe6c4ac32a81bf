"""Writes tests/data/checkpoints: tiny models, quantised and saved by the tools that people use for that.

    pip install llmcompressor nvidia-modelopt auto-round accelerate "transformers<5.22"
    python tools/make_checkpoints.py [NAME ...]

Beside each checkpoint goes expected.safetensors, with what its producer computes for it in FP32.
"""

import copy
import json
import re
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

import moesaic as ms

FOLDER = Path(__file__).parents[1] / "tests/data/checkpoints"
KEPT_FILES = ("config.json", "hf_quant_config.json", "model.safetensors", "expected.safetensors")
VOCABULARY, NUM_TOKENS = 32, 12


def tiny_model(family="qwen3_moe", hidden=64, intermediate=32, num_experts=4):
    sizes = {"intermediate_size": intermediate, "num_local_experts": num_experts}
    if family == "qwen3_moe":
        sizes = {"moe_intermediate_size": intermediate, "num_experts": num_experts, "norm_topk_prob": True}
    if family == "deepseek_v4":
        sizes = {"moe_intermediate_size": intermediate, "n_routed_experts": num_experts, "swiglu_limit": 1.0}
        sizes |= {"q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 16, "mlp_layer_types": ["moe"]}
        sizes |= {"layer_types": ["sliding_attention"]}
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=VOCABULARY,
        hidden_size=hidden,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=hidden // 2,
        num_experts_per_tok=2,
        initializer_range=hidden**-0.5,
        **sizes,
    )
    config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    model.requires_grad_(False)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(std=0.3)
        elif ".experts." in name:  # So that a scale taken from the wrong expert shows.
            parameter *= torch.linspace(0.6, 1.5, num_experts)[:, None, None]
    return model.bfloat16().float()


def model_of_blocks():
    """Each expert's matrix has two scale blocks of 128 x 128."""
    return tiny_model(hidden=128, intermediate=256, num_experts=2)


def model_of_groups():
    """Down's rows have two groups of 128, and the others' have one."""
    return tiny_model(hidden=128, intermediate=256, num_experts=2)


def inputs(model):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(1, NUM_TOKENS, model.config.hidden_size, generator=generator).bfloat16()
    return torch.randint(VOCABULARY, (1, NUM_TOKENS), generator=generator), x


def block_output(model):
    y = model.model.layers[0].mlp(inputs(model)[1].float())
    return y[0] if isinstance(y, tuple) else y


def calibrate(model):
    """On every token, so that each expert is reached."""
    model(torch.arange(VOCABULARY)[None])
    block_output(model)


def outputs(model):
    input_ids, x = inputs(model)
    return {"input_ids": input_ids, "logits": model(input_ids).logits, "x": x, "y": block_output(model)}


class LinearExperts(torch.nn.ModuleList):
    """Experts as linear layers, which are all that compressed-tensors quantises."""

    def __init__(self, config, fused):
        mlp_type = transformers.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeMLP
        super().__init__(mlp_type(config, config.moe_intermediate_size) for _ in fused.down_proj)
        for mlp, gate_up, down in zip(self, fused.gate_up_proj, fused.down_proj, strict=True):
            mlp.gate_proj.weight.data, mlp.up_proj.weight.data = (half.clone() for half in gate_up.chunk(2))
            mlp.down_proj.weight.data = down.clone()

    def forward(self, x, ids, weights):
        return sum(mlp(x) * (weights * (ids == idx)).sum(-1, keepdim=True) for idx, mlp in enumerate(self))


def as_linears(model):
    block = model.model.layers[0].mlp
    block.experts = LinearExperts(model.config, block.experts)


def by_llm_compressor(model):
    from llmcompressor.modeling.moe.linearize import linearize_moe

    linearize_moe(model)


def compressed_tensors(
    folder, groups, build=tiny_model, linearize=as_linears, is_stacked=False, scale_dtype=torch.float32
):
    """`groups` gives the targets of each preset. Scales are of the largest values, by its own formulas."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as ct
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    def set_scales(module, name, values, arguments):
        global_scale = None
        if arguments.strategy == "tensor_group":
            global_scale = generate_gparam(values.min(), values.max())
            getattr(module, f"{name}_global_scale").copy_(global_scale)
        if not arguments.dynamic:
            scales = getattr(module, f"{name}_scale")
            rows, columns = scales.shape if scales.dim() == 2 else (1, 1)
            blocks = values.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
            found, zeros = calculate_qparams(
                blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, global_scale
            )
            scales.copy_(found.to(scale_dtype).view(scales.shape))
            if not arguments.symmetric:
                getattr(module, f"{name}_zero_point").copy_(zeros.view(scales.shape))

    model, seen = build(), {}
    linearize(model)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda m, args: seen.setdefault(m, []).append(args[0]))
    calibrate(model)
    ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    schemes = {m: m.quantization_scheme for m in seen if hasattr(m, "quantization_scheme")}
    for module, scheme in schemes.items():
        set_scales(module, "weight", module.weight, scheme.weights)
        if scheme.input_activations:
            tokens = torch.cat([x.flatten(0, -2) for x in seen[module]])
            set_scales(module, "input", tokens, scheme.input_activations)

    rounded = block_output(model)
    for module, scheme in schemes.items():
        module.quantization_scheme = scheme.model_copy(update={"input_activations": None})
    expected = outputs(model) | {"y_rounded": rounded}
    for module, scheme in schemes.items():
        module.quantization_scheme = scheme

    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    if is_stacked:
        from llmcompressor.modeling import repack_moe

        repack_moe(model)
    state = {
        key: tensor.bfloat16() if tensor.dtype == torch.float32 and key.endswith(".weight") else tensor
        for key, tensor in model.state_dict().items()
    }
    state |= {
        key: each.to(scale_dtype)
        for key, each in state.items()
        if key.endswith(".weight_scale") and each.dtype == torch.float32
    }
    model.config.dtype = torch.bfloat16
    model.config.save_pretrained(folder)
    save_file(state, folder / "model.safetensors")
    compressor.update_config(folder)
    return expected


def integers(folder, preset, targets=("Linear",), **weights):
    """A preset, with other settings for its weights. Scales are of the saved model's type."""
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme = preset_name_to_scheme(preset, list(targets))
    scheme.weights = scheme.weights.model_copy(update=weights)
    return compressed_tensors(folder, {"group_0": scheme}, build=model_of_groups, scale_dtype=torch.bfloat16)


def auto_round(folder, **options):
    """Rounded to nearest, with no tuning."""
    from auto_round import AutoRound
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    with tempfile.TemporaryDirectory() as scratch:
        source, saved = Path(scratch, "source"), Path(scratch, "saved")
        (model := model_of_groups()).half().save_pretrained(source)
        AutoRound(str(source), model_free=True, **options).quantize_and_save(str(saved))
        shutil.copy(next(saved.rglob("config.json")), folder)
        stored = {
            key: tensor for path in saved.rglob("*.safetensors") for key, tensor in load_file(path).items()
        }
        save_file(stored, folder / "model.safetensors")
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]

    as_linears(model.float())
    for name, module in model.named_modules():
        if f"{name}.qweight" in stored:
            own = settings | settings.get("extra_config", {}).get(name, {})
            layer = QuantLinear(
                own["bits"], own["group_size"], module.in_features, module.out_features, False
            )
            layer.load_state_dict({key: stored[f"{name}.{key}"] for key in layer.state_dict()})
            module.weight.copy_(layer(torch.eye(module.in_features)).T)
    return outputs(model)


def by_auto_rounds_packers(folder, settings):
    """With zero points. Its layers pack and decode the weights, and the config is `settings`."""
    from auto_round.data_type.int import quant_tensor_asym
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    as_linears(model := model_of_groups())
    bits, group_size = settings["bits"], settings["group_size"]
    state = {key: tensor.half() for key, tensor in model.state_dict().items()}
    for name, module in model.named_modules():
        if not name.endswith("_proj"):
            continue
        scales, zeros = (
            each.view(module.out_features, -1)
            for each in quant_tensor_asym(module.weight, bits, group_size)[1:]
        )
        if settings["quant_method"] == "awq":
            layer = WQLinear_GEMM.from_linear(module, bits, group_size, scales=scales.T, zeros=zeros.T)
        else:
            version = qlinear_torch if settings["checkpoint_format"] == "gptq_v2" else qlinear_torch_zp
            layer = version.QuantLinear(bits, group_size, module.in_features, module.out_features, False)
            layer.device = "cpu"  # Its exporter sets this.
            layer.pack(module, scales, zeros)
            state[f"{name}.g_idx"] = torch.arange(module.in_features, dtype=torch.int32) // layer.group_size
        del state[f"{name}.weight"]
        state |= {key: tensor.contiguous() for key, tensor in layer.state_dict(prefix=f"{name}.").items()}
        module.weight.copy_(layer.eval()(torch.eye(module.in_features)[None])[0].T)
    save_file(state, folder / "model.safetensors")
    model.config.update({"quantization_config": settings, "dtype": torch.float16})
    model.config.save_pretrained(folder)
    return outputs(model)


def modelopt(folder, recipe, build=tiny_model, attention_recipe=None):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    config = copy.deepcopy(getattr(mtq, recipe))
    if attention_recipe:
        for entry in getattr(mtq, attention_recipe)["quant_cfg"]:
            if entry["quantizer_name"] in ("*weight_quantizer", "*input_quantizer"):
                config["quant_cfg"].append(entry | {"quantizer_name": "*self_attn" + entry["quantizer_name"]})
    model = mtq.quantize(build(), config, calibrate)
    # ModelOpt simulates only FP8 on a CPU. Its exporter rounds some weights otherwise than its simulation.
    simulated = {"y_rounded": block_output(model)} if recipe.startswith("FP8") else {}
    export_hf_checkpoint(model, export_dir=folder)
    return outputs(decoded_by_modelopt(folder, build())) | simulated


def decoded_by_modelopt(folder, original):
    from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, MXFP8QTensor, NVFP4QTensor

    def decode(data, scales, global_scale):
        shape = (*data.shape[:-1], 2 * data.shape[-1])
        if global_scale is not None:
            return NVFP4QTensor(shape, torch.float32, data.contiguous()).dequantize(
                scale=scales, double_scale=global_scale, block_sizes={-1: 16}
            )
        if data.dtype == torch.uint8:
            return MXFP4QTensor(shape, torch.float32, data).dequantize(scale=scales, block_sizes={-1: 32})
        if scales.dtype == torch.uint8:
            return MXFP8QTensor(data.shape, torch.float32, data).dequantize(scale=scales)
        fp8 = FP8QTensor(data.shape, torch.float32, data)
        if scales.dim() == 4:
            return fp8.dequantize(scale=scales[:, 0, :, 0], block_sizes={-1: 128, -2: 128})
        return fp8.dequantize(scale=scales.reshape(-1, *[1] * (data.dim() - 1)))

    stored = load_file(folder / "model.safetensors")
    state = {key: tensor for key, tensor in stored.items() if "_scale" not in key}
    for key, data in state.items():
        if (scales := stored.get(f"{key}_scale")) is not None:
            state[key] = decode(data, scales, stored.get(f"{key}_scale_2"))
        elif (scales := stored.get(f"{key}_weight_scale")) is not None:  # gpt-oss's, which are transposed.
            scales = scales.mT if scales.dim() == 3 else scales
            state[key] = decode(data.mT, scales, stored.get(f"{key}_weight_scale_2")).mT.contiguous()
    return type(original).from_pretrained(
        None, config=original.config, state_dict=state, experts_implementation="eager"
    )


def released(folder, build, settings, store):
    """The conventions of DeepSeek and OpenAI, which no tool writes on a CPU. transformers reads them."""
    model = build()
    model.bfloat16().save_pretrained(folder)
    tensors = {}
    for key, tensor in load_file(folder / "model.safetensors").items():
        tensors |= store(key, tensor) or {key: tensor}
    save_file(tensors, folder / "stored.safetensors")
    (folder / "stored.safetensors").replace(folder / "model.safetensors")
    model.config.update(settings)
    model.config.save_pretrained(folder)
    is_fp8 = settings["quantization_config"]["quant_method"] == "fp8"
    reader = transformers.FineGrainedFP8Config if is_fp8 else transformers.Mxfp4Config
    options = {"quantization_config": reader(dequantize=True), "experts_implementation": "eager"}
    return outputs(type(model).from_pretrained(folder, dtype=torch.float32, **options).float())


def store_fp8(key, tensor):
    if key.endswith("_proj.weight"):
        q = ms.quantize(tensor, "fp8_block")
        return {key: q.data, f"{key}_scale_inv": q.scales}
    return None


def store_deepseek_v4(key, tensor):
    if not (match := re.fullmatch(r"(.*\.(w[123]|wq_[ab]|wo_[ab]))\.weight", key)):
        return None
    is_routed = ".experts." in key
    q = ms.quantize(tensor, "mxfp4" if is_routed else "fp8_block_ue8m0")
    data = q.data.view(torch.int8) if is_routed else q.data
    return {key: data, f"{match[1]}.scale": q.scales.view(torch.float8_e8m0fnu)}


def store_gpt_oss(key, tensor):
    if key.endswith(("gate_up_proj", "down_proj")):
        q = ms.quantize(tensor.mT, "mxfp4")
        return {f"{key}_blocks": q.data.unflatten(-1, (-1, 16)), f"{key}_scales": q.scales}
    return None


FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "sym": False, "desc_act": False}
GPT_OSS = partial(tiny_model, "gpt_oss")
llm_compressor = partial(compressed_tensors, linearize=by_llm_compressor)
stacked = partial(llm_compressor, is_stacked=True)

RECIPES = {
    "ct_nvfp4": partial(compressed_tensors, groups={"NVFP4": ["Linear"]}),
    "ct_mxfp4": partial(compressed_tensors, groups={"MXFP4A16": ["Linear"]}),
    "ct_mxfp8": partial(compressed_tensors, groups={"MXFP8": ["Linear"]}),
    "ct_fp8_tensor": partial(compressed_tensors, groups={"FP8": ["Linear"]}),
    "ct_fp8_channel": partial(compressed_tensors, groups={"FP8_DYNAMIC": ["Linear"]}),
    "ct_fp8_block": partial(compressed_tensors, groups={"FP8_BLOCK": ["Linear"]}, build=model_of_blocks),
    "ct_mixed": partial(
        compressed_tensors, groups={"NVFP4A16": ["re:.*experts.*"], "NVFP4": ["re:.*self_attn.*_proj"]}
    ),
    "ct_gpt_oss": partial(llm_compressor, groups={"NVFP4": ["re:.*experts.*"]}, build=GPT_OSS),
    "ct_stacked_nvfp4": partial(stacked, groups={"NVFP4": ["Linear"]}),
    "ct_stacked_mxfp8": partial(stacked, groups={"MXFP8": ["Linear"]}),
    "ct_stacked_gpt_oss": partial(stacked, groups={"NVFP4": ["re:.*experts.*"]}, build=GPT_OSS),
    "ct_w4a16": partial(integers, preset="W4A16", targets=["re:.*experts.*"], group_size=32),  # As Kimi-K2.
    "ct_w4a16_asym": partial(integers, preset="W4A16_ASYM"),
    "ct_w4afp8": partial(integers, preset="W4AFP8"),
    "ct_w8a16": partial(integers, preset="W8A16", symmetric=False),
    "ct_w8a8": partial(integers, preset="W8A8"),
    "auto_round": partial(
        auto_round,
        scheme="W4A16",
        layer_config={"model.layers.0.self_attn.q_proj": {"bits": 8, "group_size": 32}},
    ),
    "awq": partial(
        by_auto_rounds_packers,
        settings={"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "GEMM"},
    ),
    "gptq": partial(
        by_auto_rounds_packers, settings=GPTQ | {"bits": 4, "group_size": 128, "checkpoint_format": "gptq"}
    ),
    "gptq_v2": partial(
        by_auto_rounds_packers, settings=GPTQ | {"bits": 8, "group_size": -1, "checkpoint_format": "gptq_v2"}
    ),
    "modelopt_nvfp4": partial(modelopt, recipe="NVFP4_DEFAULT_CFG"),
    "modelopt_w4a16": partial(modelopt, recipe="W4A16_NVFP4_CFG", build=partial(tiny_model, "mixtral")),
    "modelopt_fp8_tensor": partial(modelopt, recipe="FP8_DEFAULT_CFG"),
    "modelopt_fp8_channel": partial(modelopt, recipe="FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    "modelopt_fp8_block": partial(modelopt, recipe="FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", build=model_of_blocks),
    "modelopt_mxfp8": partial(modelopt, recipe="MXFP8_DEFAULT_CFG"),
    "modelopt_mxfp4": partial(modelopt, recipe="MXFP4_DEFAULT_CFG"),
    "modelopt_w4a8_mxfp4": partial(modelopt, recipe="W4A8_MXFP4_FP8_CFG"),
    "modelopt_gpt_oss_fp8": partial(modelopt, recipe="FP8_PER_CHANNEL_PER_TOKEN_CFG", build=GPT_OSS),
    "modelopt_mixed": partial(modelopt, recipe="NVFP4_DEFAULT_CFG", attention_recipe="FP8_DEFAULT_CFG"),
    "modelopt_gpt_oss": partial(modelopt, recipe="NVFP4_MLP_ONLY_CFG", build=GPT_OSS),
    "fp8": partial(released, build=model_of_blocks, settings={"quantization_config": FP8}, store=store_fp8),
    "deepseek_v4": partial(
        released,
        build=partial(tiny_model, "deepseek_v4"),
        settings={"quantization_config": FP8 | {"scale_fmt": "ue8m0"}, "expert_dtype": "fp4"},
        store=store_deepseek_v4,
    ),
    "gpt_oss": partial(
        released,
        build=GPT_OSS,
        settings={"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}},
        store=store_gpt_oss,
    ),
}


@torch.no_grad()
def write(name):
    folder = FOLDER / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    expected = RECIPES[name](folder)
    save_file({key: value.contiguous() for key, value in expected.items()}, folder / "expected.safetensors")
    for path in folder.iterdir():
        if path.name not in KEPT_FILES:
            path.unlink()


if __name__ == "__main__":
    for name in sys.argv[1:] or RECIPES:
        write(name)
