"""`save_pretrained` writes a standard checkpoint that loads to the same bits, or else nothing."""

import copy
import gc
import json
import pickle
import shutil
import weakref

import pytest
import torch
import transformers
from safetensors.torch import load_file

import moesaic as ms
from moesaic._reference import relative_l2
from moesaic._weights.quantized import QUANTIZED_FORMATS
from support.paths import DATA
from support.tiny_models import edit_tensors, family, save

CHECKPOINTS = DATA / "checkpoints"
EXPERT = "model.layers.0.mlp.experts.1.down_proj"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    original = family("qwen3_moe", num_hidden_layers=1, tie_word_embeddings=True, attention_bias=True)
    return save(original, tmp_path_factory.mktemp("source"))


def bits(model):
    return {
        key: (each.dtype, each.cpu().view(torch.uint8).numpy().tobytes())
        for key, each in model.state_dict().items()
    }


def settings(folder):
    return json.loads((folder / "config.json").read_text())


def tensors(folder):
    return load_file(folder / "model.safetensors")


def assert_loads_alike(model, folder, **options):
    model.save_pretrained(folder)
    assert bits(ms.from_pretrained(folder, **options)) == bits(model)


@pytest.mark.parametrize("format", [*QUANTIZED_FORMATS, "fp16", None])
def test_each_format_loads_to_the_same_bits(source, tmp_path, format, device):
    assert_loads_alike(ms.from_pretrained(source, format, device=device), tmp_path, device=device)
    method = {"nvfp4": "modelopt", "fp16": None, None: None}.get(format, "compressed-tensors")
    assert settings(tmp_path).get("quantization_config", {}).get("quant_method") == method


@pytest.mark.parametrize(
    ("name", "format", "reader"),
    [("qwen3_moe", "mxfp4", None), ("qwen3_moe", "nvfp4", "vLLM"), ("granitemoe", "mxfp4", "transformers")],
)
def test_a_reader_that_would_get_wrong_answers_is_named(name, format, reader, tmp_path, caplog):
    model = ms.from_pretrained(save(family(name, num_hidden_layers=1), tmp_path / "source"), format)
    model.save_pretrained(tmp_path / "saved")
    said = [record.getMessage() for record in caplog.records if record.name.startswith("moesaic")]
    assert [reader in text for text in said] == ([True] if reader else [])


@pytest.mark.parametrize(
    "name",
    [
        *("ct_fp8_block", "ct_fp8_channel", "ct_fp8_tensor", "ct_mxfp4", "ct_mxfp8"),
        *("ct_w4a16_asym", "ct_w8a16"),
        *("modelopt_nvfp4", "modelopt_w4a16", "modelopt_mixed"),
    ],
)
def test_modules_are_written_as_their_conventions_producer_writes_them(name, tmp_path):
    """Quantising the head has all the others written anew. Scales may become FP32."""
    folder, dense_format = CHECKPOINTS / name, "nvfp4" if "modelopt" in name else "mxfp8"
    assert_loads_alike(ms.from_pretrained(folder, dense_format=dense_format), tmp_path)
    theirs, ours = tensors(folder), tensors(tmp_path)
    assert {key for key in ours if "lm_head" not in key} == theirs.keys() - {"lm_head.weight"}
    for key in theirs.keys() - {"lm_head.weight"}:
        assert ours[key].dtype in (theirs[key].dtype, torch.float32)
        assert torch.equal(ours[key].float(), theirs[key].float()), key

    their_config, our_config = (settings(each)["quantization_config"] for each in (folder, tmp_path))
    if "modelopt" in name:
        algorithm = their_config.get("quantized_layers", {}).get("model.layers.0.mlp.experts", their_config)
        layers = our_config.get("quantized_layers", {"experts": our_config})
        assert {layers[key]["quant_algo"] for key in layers if "experts" in key} == {algorithm["quant_algo"]}
        return
    their_group, our_group = (each["config_groups"]["group_0"] for each in (their_config, our_config))
    assert our_group["format"] == their_group["format"]
    for key in ("weights", "input_activations"):
        stated = {field: each for field, each in (their_group[key] or {}).items() if each is not None}
        stated.pop("observer", None)
        assert (our_group[key] or {}) == stated


@pytest.mark.parametrize("name", ["gpt_oss", "modelopt_mixed", "awq"])
def test_a_model_that_was_not_converted_keeps_its_convention(name, tmp_path):
    assert_loads_alike(ms.from_pretrained(CHECKPOINTS / name), tmp_path)
    assert tensors(tmp_path).keys() == tensors(CHECKPOINTS / name).keys()
    assert settings(tmp_path)["quantization_config"] == settings(CHECKPOINTS / name)["quantization_config"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("granitemoe", {"format": "nvfp4", "dense_format": "fp8_block"}),
        ("gpt_oss", {"format": "mxfp4", "input_format": "mxfp8"}),
        ("nemotron_h", {"format": "fp8_channel", "dense_format": "mxfp4"}),
        ("llama", {"format": "nvfp4"}),
    ],
)
def test_other_layouts_load_to_the_same_bits(name, options, tmp_path):
    folder = save(family(name, **{"intermediate_size": 96} if name == "llama" else {}), tmp_path / "source")
    model = ms.from_pretrained(folder, **options)
    assert_loads_alike(model, tmp_path / "saved", input_format=options.get("input_format", "auto"))


@pytest.mark.parametrize("name", ["ct_gpt_oss", "fp8"])
def test_transformers_reads_experts_that_were_expanded(name, tmp_path):
    model = ms.from_pretrained(CHECKPOINTS / name, "bf16")
    assert_loads_alike(model, tmp_path)
    if name == "ct_gpt_oss":  # Nothing else in it is quantised.
        theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
        expected = load_file(CHECKPOINTS / name / "expected.safetensors")
        assert relative_l2(theirs(expected["input_ids"]).logits, expected["logits"]) < 2e-2


def test_a_tied_head_that_was_quantised_is_untied(source, tmp_path):
    assert_loads_alike(ms.from_pretrained(source, "mxfp4", dense_format="mxfp4"), tmp_path)
    assert settings(tmp_path)["tie_word_embeddings"] is False
    groups = settings(tmp_path)["quantization_config"]["config_groups"]
    assert groups["group_1"]["targets"] == ["Linear", "lm_head"]


def test_a_model_that_transformers_loaded_is_saved_in_shards(source, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, quantization_config=ms.Config("nvfp4"))
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert bits(ms.from_pretrained(tmp_path)) == bits(model)


def test_changes_to_settings_and_to_16_bit_tensors_are_saved(source, tmp_path):
    model = ms.from_pretrained(source, "mxfp4", num_experts_per_tok=3)
    model.generation_config = transformers.GenerationConfig(max_new_tokens=7)
    model.model.norm.weight.mul_(3)
    model.model.layers[0].self_attn.q_proj.weight.neg_()
    assert_loads_alike(model, tmp_path)
    again = ms.from_pretrained(tmp_path)
    assert (again.config.num_experts_per_tok, again.generation_config.max_new_tokens) == (3, 7)


def test_copies_save_themselves_and_no_cycle_keeps_a_model(source, tmp_path, monkeypatch):
    monkeypatch.chdir(source.parent)
    model = ms.from_pretrained(source.name, "mxfp4")
    monkeypatch.chdir(tmp_path)
    for idx, other in enumerate((copy.deepcopy(model), pickle.loads(pickle.dumps(model)))):
        other.model.norm.weight.fill_(idx)
        assert_loads_alike(other, tmp_path / str(idx))
    gc.disable()
    try:
        experts, save_it = weakref.ref(other.model.layers[0].mlp.experts), other.save_pretrained
        del other
        save_it(tmp_path / "after")
        del save_it
        assert experts() is None
    finally:
        gc.enable()


def test_what_cannot_be_had_back_is_refused_by_name(source, tmp_path):
    folder, saved = shutil.copytree(source, tmp_path / "source"), tmp_path / "saved"
    model = ms.from_pretrained(folder, "mxfp4")

    edit_tensors(folder, lambda stored: stored[f"{EXPERT}.weight"].neg_())
    with pytest.raises(ValueError, match=r"model\.layers\.0\.mlp\.experts\.packed would not load"):
        model.save_pretrained(saved)
    shutil.rmtree(folder)
    with pytest.raises(FileNotFoundError, match="put that back"):
        model.save_pretrained(saved)
    shutil.copytree(source, folder)

    changed = copy.deepcopy(model)
    packed = changed.model.layers[0].mlp.experts.packed
    packed.copy_(packed.roll(1, 0))
    with pytest.raises(ValueError, match=r"experts\.packed would not load.*torch\.save"):
        changed.save_pretrained(saved)
    torch.save(changed, tmp_path / "model.pt")
    assert bits(torch.load(tmp_path / "model.pt", weights_only=False)) == bits(changed)

    changed = copy.deepcopy(model)
    changed.model.extra = torch.nn.Linear(2, 2)
    with pytest.raises(ValueError, match=r"model\.extra\.bias would not load"):
        changed.save_pretrained(saved)
    assert not saved.exists()
    assert_loads_alike(model, saved)


@pytest.mark.parametrize(
    ("format", "options", "words"),
    [
        ("nvfp4", {"dense_format": "fp8_channel"}, "no name for fp8_channel weights with 16-bit inputs"),
        (
            "fp8_block",
            {"input_format": "fp8_block_ue8m0"},
            "no name for fp8_block weights with fp8_block_ue8m0",
        ),
    ],
)
def test_what_no_convention_holds_is_refused_with_a_remedy_that_works(
    source, tmp_path, format, options, words
):
    model = ms.from_pretrained(source, format, **options)
    with pytest.raises(ValueError, match=f"{words}.*give it when you load what you saved"):
        model.save_pretrained(tmp_path / "saved")
    assert not list(tmp_path.iterdir())
    ms.from_pretrained(source, format).save_pretrained(tmp_path)
    assert bits(ms.from_pretrained(tmp_path, **options)) == bits(model)


def test_nothing_is_replaced_and_a_failure_leaves_no_file(source, tmp_path, monkeypatch):
    model = ms.from_pretrained(source, "mxfp4")
    with pytest.raises(FileExistsError, match="Name a new folder"):
        model.save_pretrained(source)
    with pytest.raises(NotADirectoryError):
        model.save_pretrained(source / "config.json")

    def fill_the_disk(*arguments, **options):
        raise OSError("No space left on device")

    monkeypatch.setattr("moesaic.checkpoints.draft.save_file", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
