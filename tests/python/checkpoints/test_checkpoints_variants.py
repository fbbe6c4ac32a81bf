"""What producers write besides the usual loads, and what cannot is refused for its true cause."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import moesaic as ms
from moesaic._reference import relative_l2
from support.paths import DATA
from support.tiny_models import (
    HIDDEN,
    assert_same_logits,
    edit_json,
    edit_tensors,
    family,
    input_ids,
    save,
    skip_if_it_cannot_run,
)

FOLDER = DATA / "checkpoints"
LOADERS = [ms.from_pretrained, lambda folder: ms.load_moe(folder, layer=0)]
INT3 = {"weights": {"type": "int", "num_bits": 3, "strategy": "group", "group_size": 32}}


@pytest.fixture
def copy_of(tmp_path):
    return lambda name: shutil.copytree(FOLDER / name, tmp_path / name)


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def outputs(folder):
    x = load_file(folder / "expected.safetensors")["x"]
    return ms.load_moe(folder, layer=0)(x).tolist(), ms.from_pretrained(folder)(input_ids()).logits.tolist()


def rename(folder, change):
    def edit(tensors):
        tensors.update({change(key): tensors.pop(key) for key in list(tensors)})

    edit_tensors(folder, edit)


def tokens():
    return torch.randn(9, HIDDEN, generator=torch.Generator().manual_seed(1)).bfloat16()


@pytest.mark.parametrize(("known", "released"), [("deepseek_v3", "kimi_k2"), ("deepseek_v4", "deepseek_ref")])
def test_a_known_architecture_loads_under_its_releases_name(known, released, tmp_path):
    folder = save(original := family(known), tmp_path)
    expected = ms.load_moe(folder, layer=1)(tokens())
    edit_json(folder / "config.json", model_type=released)
    assert torch.equal(ms.load_moe(folder, layer=1)(tokens()), expected)
    skip_if_it_cannot_run(known)
    assert_same_logits(ms.from_pretrained(folder), original)


@pytest.mark.parametrize("algorithm", ["FP8_BLOCK_SCALES", "W4A8_AWQ"])
def test_modelopts_entry_for_a_draft_layer_stops_nothing(algorithm, copy_of):
    settings = settings_of(folder := copy_of("modelopt_mixed"))
    settings["quantized_layers"]["mtp.layers.0.mlp.experts"] = {"quant_algo": algorithm}
    edit_json(folder / "config.json", quantization_config=settings)
    assert outputs(folder) == outputs(FOLDER / "modelopt_mixed")


def test_a_group_of_three_bits_is_refused_only_for_the_modules_that_it_covers(copy_of):
    settings = settings_of(folder := copy_of("ct_nvfp4"))
    settings["config_groups"]["other"] = INT3 | {"targets": ["re:visual.*"]}
    edit_json(folder / "config.json", quantization_config=settings)
    assert outputs(folder) == outputs(FOLDER / "ct_nvfp4")

    settings["config_groups"]["other"]["targets"] = ["re:.*o_proj"]
    edit_json(folder / "config.json", quantization_config=settings)
    key = "model.layers.0.self_attn.o_proj.weight_packed"
    edit_tensors(folder, lambda tensors: tensors.update({key: tensors[key].view(torch.int32)}))
    assert ms.load_moe(folder, layer=0).experts.format == "nvfp4"
    with pytest.raises(ValueError, match=r"o_proj: .*other\.weights\.num_bits is 3 .*4 or 8"):
        ms.from_pretrained(folder)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("modelopt_mxfp4", {"quant_algo": "W4A16_MXFP4"}),
        ("modelopt_fp8_block", {"quant_algo": "FP8_BLOCK_SCALES"}),
        ("ct_mxfp8", {"quant_method": "mxfp8", "weight_block_size": [1, 32]}),
    ],
    ids=["W4A16_MXFP4", "FP8_BLOCK_SCALES", "MiniMax's MXFP8"],
)
def test_other_names_of_a_scheme(name, settings, copy_of):
    edit_json((folder := copy_of(name)) / "config.json", quantization_config=settings)
    if "quant_method" in settings:
        rename(folder, lambda key: key.replace("weight_scale", "weight_scale_inv"))
    assert outputs(folder) == outputs(FOLDER / name)


def test_rotations_that_are_folded_into_the_weights_need_nothing(copy_of):
    rotations = [{"targets": ["Linear"], "location": place} for place in ("weight_input", "weight_output")]
    settings = settings_of(folder := copy_of("ct_nvfp4"))
    settings["transform_config"] = {"config_groups": {"R1": {"type": "hadamard", "apply": rotations}}}
    edit_json(folder / "config.json", quantization_config=settings)
    assert outputs(folder) == outputs(FOLDER / "ct_nvfp4")


def test_stacked_codes_that_were_saved_as_floats_are_not_taken_for_weights(copy_of):
    def edit(tensors):
        tensors.update({key: tensors[key].bfloat16() for key in tensors if key.endswith("_proj")})

    edit_tensors(folder := copy_of("ct_stacked_mxfp8"), edit)
    for load in LOADERS:
        with pytest.raises(ValueError, match="without llm-compressor's repack_moe"):
            load(folder)


@pytest.mark.parametrize("name", ["qwen3_moe", "minimax_m2"])
def test_layers_may_be_pruned_to_different_numbers_of_experts(name, tmp_path, moesaic):
    original = family(name)
    smaller = family(name, **{"num_experts" if name == "qwen3_moe" else "num_local_experts": 4})
    original.model.layers[1].mlp = smaller.model.layers[1].mlp
    pruning = {"method": "prune", "num_experts": [6, 4]}
    settings = {"quant_method": "compressed-tensors", "config_groups": {}, "moe_sparsity_config": pruning}
    edit_json((folder := save(original, tmp_path / "pruned")) / "config.json", quantization_config=settings)

    assert_same_logits(ms.from_pretrained(folder), original)
    blocks = [ms.load_moe(each, layer=1) for each in (folder, save(smaller, tmp_path / "smaller"))]
    assert torch.equal(*(block(tokens()) for block in blocks))
    ms.from_pretrained(folder, "mxfp4").save_pretrained(tmp_path / "saved")
    assert ms.load_moe(tmp_path / "saved", layer=1).experts.num_experts == 4
    assert moesaic("inspect", folder).status == 0
    assert "layer 1: 4 experts" in moesaic("run", folder, "--layer", 1, "--device", "cpu").out

    pruning["method"] = "novice"
    edit_json(folder / "config.json", quantization_config=settings)
    with pytest.raises(ValueError, match=r"moe_sparsity_config\.method is 'novice'"):
        ms.from_pretrained(folder)


@pytest.mark.parametrize("repeats", [1, 3])
def test_qwen3_5_tied_at_the_top_of_its_config_and_with_repeated_names(repeats, tmp_path):
    folder = save(original := family("qwen3_5_moe_text", tie_word_embeddings=True), tmp_path)
    expected = ms.load_moe(folder, layer=1)(tokens())
    text = json.loads((folder / "config.json").read_text()) | {"tie_word_embeddings": False}
    config = {"model_type": "qwen3_5_moe", "tie_word_embeddings": True, "text_config": text}
    (folder / "config.json").write_text(json.dumps(config))
    prefix = "model." + "language_model." * repeats
    rename(folder, lambda key: prefix + key.removeprefix("model.").removeprefix("language_model."))
    assert relative_l2(ms.load_moe(folder, layer=1)(tokens()), expected) == 0
    assert_same_logits(ms.from_pretrained(folder), original)


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_a_config_that_asks_for_draft_layers_still_generates(file, tmp_path):
    folder = save(family("minimax_m2"), tmp_path)
    expected = ms.from_pretrained(folder).generate(input_ids()[:1], max_new_tokens=2)
    edit_json(folder / file, use_mtp=True)
    if file == "config.json":
        (folder / "generation_config.json").unlink()
    assert torch.equal(ms.from_pretrained(folder).generate(input_ids()[:1], max_new_tokens=2), expected)


@pytest.mark.parametrize("load", LOADERS)
def test_gguf_is_refused_by_name(load, tmp_path):
    (path := tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    for name in (path, tmp_path):
        with pytest.raises(OSError, match="does not read GGUF"):
            load(name)


def test_the_remedy_for_an_unknown_router_works_on_a_quantised_checkpoint(copy_of):
    settings = {"model_type": "mellum", "mlp_layer_types": ["sparse"], "layer_types": ["full_attention"]}
    edit_json((folder := copy_of("fp8")) / "config.json", **settings, num_experts=2, rope_parameters=None)
    with pytest.raises(ValueError, match=r"model_type is 'mellum'.*moesaic\.from_pretrained"):
        ms.load_moe(folder, layer=0)
    model, values = ms.from_pretrained(folder), load_file(folder / "expected.safetensors")
    assert model.model.layers[0].mlp.experts.format == "fp8_block"
    assert relative_l2(model.model.layers[0].mlp(values["x"]), values["y"]) < 6e-3
