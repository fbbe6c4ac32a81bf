"""For each family, a checkpoint that transformers wrote gives what transformers computes."""

import copy
import json
from typing import NamedTuple

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import moesaic as ms
from moesaic._reference import relative_l2
from support import tiny_models
from support.cases import MAX_ERROR
from support.tiny_models import FAMILIES, HIDDEN, assert_same_logits, expert_block, family, input_ids, save


class Saved(NamedTuple):
    model: torch.nn.Module
    folder: object


@pytest.fixture(scope="module", params=FAMILIES)
def saved(request, tmp_path_factory):
    model = family(request.param)
    return Saved(model, save(model, tmp_path_factory.mktemp("model"), sharded=True))


def tokens():
    return torch.randn(*input_ids().shape, HIDDEN, generator=torch.Generator().manual_seed(1)).bfloat16()


@torch.no_grad()
def own_output(model):
    """In FP32, but for the router, whose 16-bit logits are part of the model."""
    block = copy.deepcopy(expert_block(model)).float()
    router = block.gate if hasattr(block, "gate") else block.router
    router.bfloat16().register_forward_pre_hook(lambda _, args: (args[0].bfloat16(), *args[1:]))
    y = block(tokens().float(), *([input_ids()] if model.config.model_type == "deepseek_v4" else []))
    return y[0] if isinstance(y, tuple) else y


def test_a_block_is_the_models_own(saved, device):
    block = ms.load_moe(saved.folder, layer=1, device=device)
    y = block(tokens().to(device), input_ids().to(device))
    assert relative_l2(y.cpu(), own_output(saved.model)) < MAX_ERROR


def test_the_ranks_parts_add_up_with_shared_experts_and_biases(saved):
    splits = [{"tp": (tp, 2), "ep": (ep, 2)} for tp in range(2) for ep in range(2)]
    parts = [ms.load_moe(saved.folder, layer=1, **split)(tokens(), input_ids()) for split in splits]
    assert relative_l2(sum(part.double() for part in parts), own_output(saved.model)) < MAX_ERROR


def test_transformers_own_layout_is_read_too(saved, tmp_path):
    saved.model.save_pretrained(tmp_path, save_original_format=False)
    blocks = [ms.load_moe(folder, layer=1, format="mxfp4") for folder in (tmp_path, saved.folder)]
    assert torch.equal(*(block(tokens(), input_ids()) for block in blocks))


def test_a_whole_model_gives_its_own_logits(saved, device):
    model = ms.from_pretrained(saved.folder, device=device)
    assert type(model) is type(saved.model)
    assert isinstance(expert_block(model).experts, ms.MoE)
    assert isinstance(model.lm_head, ms.Linear)
    assert_same_logits(model, saved.model)


def test_a_whole_model_generates_with_every_layer_quantised(saved):
    model = ms.from_pretrained(saved.folder, "mxfp8", dense_format="fp8_channel")
    assert (expert_block(model).experts.format, model.lm_head.format) == ("mxfp8", "fp8_channel")
    # E4M3 keeps four bits, so each of some ten products in a row errs by 3%.
    assert_same_logits(model, saved.model, limit=0.2)
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    result = model.generate(input_ids(), do_sample=False, **options)
    assert result.sequences.shape[1] == input_ids().shape[1] + 2
    assert all(logits.isfinite().all() for logits in result.logits)


def test_the_switch_gives_the_models_own_logits(saved, device):
    model = transformers.AutoModelForCausalLM.from_pretrained(saved.folder, experts_implementation="moesaic")
    assert_same_logits(model.to(device), saved.model)
    assert isinstance(expert_block(model).experts._moesaic_copy.moe, ms.MoE)


def test_inspect_counts_every_byte(saved, moesaic):
    layers = json.loads(moesaic("inspect", saved.folder, "--gpu", "h100", "--json", "-").out)["layers"]
    stored = [tensor for path in saved.folder.glob("*.safetensors") for tensor in load_file(path).values()]
    assert sum(layer["stored_bytes"] for layer in layers) == sum(tensor.nbytes for tensor in stored)

    kinds = {layer["kind"]: layer for layer in layers}
    assert "other matrices" not in kinds
    assert {"routers", "attention and Mamba", "output head", "embeddings"} < kinds.keys()
    experts = sum(tensor.nbytes for key, tensor in saved.model.named_parameters() if ".experts." in key)
    assert (kinds["routed experts"]["stored_bytes"], kinds["routed experts"]["is_ours"]) == (experts, True)
    assert (
        kinds["routed experts"]["bytes_per_token"] == experts * tiny_models.TOP_K // tiny_models.NUM_EXPERTS
    )


def test_qwen3_5_is_read_from_inside_its_vision_model(tmp_path):
    text = family("qwen3_5_moe_text")
    vision = {
        "depth": 1,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_heads": 2,
        "out_hidden_size": HIDDEN,
    }
    config = transformers.Qwen3_5MoeConfig(text_config=text.config.to_dict(), vision_config=vision)
    whole = transformers.Qwen3_5MoeForConditionalGeneration(config).bfloat16()
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head = text.lm_head
    folder = save(whole, tmp_path)
    assert relative_l2(ms.load_moe(folder, layer=1)(tokens()), own_output(text)) < MAX_ERROR
    assert_same_logits(ms.from_pretrained(folder), text)


def test_openais_own_layout_of_gpt_oss(tmp_path):
    model, tensors = family("gpt_oss", swiglu_limit=7.0), {}
    block = expert_block(model)
    for name, stacked in (("mlp1", "gate_up_proj"), ("mlp2", "down_proj")):
        q = ms.quantize(getattr(block.experts, stacked).mT, "mxfp4")
        getattr(block.experts, stacked).data = q.dequantize().mT
        tensors[f"{name}_weight.blocks"] = q.data.unflatten(-1, (-1, 16))
        tensors[f"{name}_weight.scales"] = q.scales
        tensors[f"{name}_bias"] = getattr(block.experts, f"{stacked}_bias")
    tensors |= block.router.state_dict(prefix="gate.")
    save_file({f"block.1.mlp.{key}": value for key, value in tensors.items()}, tmp_path / "model.safetensors")
    config = {key: getattr(model.config, key) for key in ("hidden_size", "intermediate_size", "swiglu_limit")}
    config |= {"num_hidden_layers": 2, "num_experts": tiny_models.NUM_EXPERTS, "experts_per_token": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))

    loaded = ms.load_moe(tmp_path, layer=1)
    assert (loaded.experts.format, loaded.experts.activation.limit) == ("mxfp4", 7)
    assert relative_l2(loaded(tokens()), own_output(model)) < MAX_ERROR
    tiny_models.edit_json(tmp_path / "config.json", swiglu_limit=1.5)
    assert relative_l2(ms.load_moe(tmp_path, layer=1)(tokens()), own_output(model)) > 0.1
