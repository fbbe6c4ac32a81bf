"""From the hub, a model is read at one commit, and only what is needed is downloaded."""

import json
import pickle
import shutil

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

import moesaic as ms
from support.local_hub import NAME, serve
from support.paths import DATA
from support.tiny_models import HIDDEN, edit_json, expert_block, granite, qwen3, save

INDEX = "model.safetensors.index.json"
NVFP4 = DATA / "checkpoints/modelopt_nvfp4"
LOADERS = [
    pytest.param(lambda name, **options: ms.load_moe(name, layer=0, **options).experts, id="load_moe"),
    pytest.param(
        lambda name, **options: expert_block(ms.from_pretrained(name, **options), 0).experts,
        id="from_pretrained",
    ),
]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serve(monkeypatch, tmp_path / "cache") as hub:
        yield hub


@pytest.fixture
def go_offline(monkeypatch):
    return lambda: monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.fixture
def folder(hub, tmp_path):
    hub.commit(folder := save(qwen3(), tmp_path / "model", sharded=True))
    return folder


def test_saving_reads_the_commit_that_was_loaded_and_no_token_is_kept(hub, folder, tmp_path):
    model = ms.from_pretrained(NAME, "mxfp4", token="not-a-real-token")
    hub.commit(NVFP4)
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(
        ms.load_moe(tmp_path / "saved", layer=1).experts.packed, expert_block(model).experts.packed
    )
    assert b"not-a-real-token" not in pickle.dumps(model)


def test_only_the_layers_shards_are_downloaded(hub, folder):
    block, x = ms.load_moe(NAME, layer=1), torch.ones(5, HIDDEN).bfloat16()
    shards = json.loads((folder / INDEX).read_text())["weight_map"]
    needed = {shard for key, shard in shards.items() if key.startswith("model.layers.1.mlp.")}
    assert needed < set(shards.values())
    assert sorted(hub.downloads) == sorted({"config.json", INDEX, *needed})
    assert torch.equal(block(x), ms.load_moe(folder, layer=1)(x))


@pytest.mark.parametrize("format", [None, "nvfp4"])
def test_only_the_shards_of_a_ranks_experts_are_downloaded(hub, folder, format):
    """transformers keeps a layer's experts together, so this gives each tensor a file of its own."""
    shards = {}
    for path in sorted(folder.glob("*.safetensors")):
        for key, tensor in load_file(path).items():
            shards[key] = f"{key}.safetensors"
            save_file({key: tensor}, folder / shards[key], metadata={"key": key})
    edit_json(folder / INDEX, weight_map=shards)

    ms.load_moe(NAME, layer=1, format=format, ep=(1, 3))
    ours = tuple(f"model.layers.1.mlp.{name}." for name in ("gate", "experts.2", "experts.3"))
    needed = {shard for key, shard in shards.items() if key.startswith(ours)}
    assert sorted(hub.downloads) == sorted({"config.json", INDEX, *needed})


@pytest.mark.parametrize("arguments", [{"layer": 99}, {"format": "int3"}, {"ep": (0, 99)}, {"tp": (0, 99)}])
def test_a_refusal_comes_before_any_weights(hub, folder, arguments):
    with pytest.raises(ValueError, match=r"99|int3"):
        ms.load_moe(NAME, **{"layer": 1} | arguments)
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]


def test_an_unknown_name_may_be_a_mistyped_folder(hub):
    with pytest.raises(FileNotFoundError, match=r"models/typo is not a folder.*hub"):
        ms.load_moe("models/typo", layer=0)


def test_a_folder_comes_before_a_model_of_the_same_name(hub, folder, tmp_path, monkeypatch):
    save(granite(), tmp_path / NAME)
    monkeypatch.chdir(tmp_path)
    ms.load_moe(NAME, layer=0)
    assert hub.downloads == []


def test_inspect_downloads_no_weights(hub, moesaic):
    hub.commit(NVFP4, "other")
    hub_layers, own_layers = (
        json.loads(moesaic("inspect", *model, "--gpu", "rtx-5090", "--json", "-").out)["layers"]
        for model in ([NAME, "--revision", "other"], [NVFP4])
    )
    assert hub_layers == own_layers
    assert hub.downloads == ["config.json"]


@pytest.mark.parametrize("load", LOADERS)
class TestEachLoader:
    def test_a_revision_is_a_branch_or_a_commit(self, hub, folder, load):
        commit = hub.commit(NVFP4, "quantised")
        formats = [load(NAME, revision=revision).format for revision in (None, "quantised", commit)]
        assert formats == ["bf16", "nvfp4", "nvfp4"]
        with pytest.raises(FileNotFoundError, match="no revision 'typo'"):
            load(NAME, revision="typo")
        with pytest.raises(ValueError, match=r"revision is 'quantised', but .* is a folder"):
            load(folder, revision="quantised")

    def test_a_branch_that_moves_while_it_loads_mixes_nothing(self, hub, folder, load):
        hub.after_download = lambda: hub.commit(NVFP4)
        assert torch.equal(load(NAME).packed, load(folder).packed)

    def test_a_cache_that_is_pinned_to_a_commit_is_found_offline(self, hub, folder, load, go_offline):
        """It does not know which of the other files the hub has."""
        for path in folder.iterdir():
            huggingface_hub.hf_hub_download(NAME, path.name, revision=hub.refs["main"])
        go_offline()
        assert torch.equal(load(NAME, revision=hub.refs["main"]).packed, load(folder).packed)

    def test_offline_does_not_mean_not_quantised(self, hub, load, go_offline, tmp_path):
        hub.commit(folder := shutil.copytree(NVFP4, tmp_path / "model"))
        edit_json(folder / "config.json", quantization_config=None)
        for name in ("config.json", "model.safetensors"):
            huggingface_hub.hf_hub_download(NAME, name)
        go_offline()
        for options in ({}, {"format": "nvfp4", "input_format": "nvfp4"}):
            with pytest.raises(
                FileNotFoundError, match=r"hf_quant_config\.json could not be had from the hub"
            ):
                load(NAME, **options)

    def test_one_file_comes_before_an_older_index(self, hub, folder, load):
        shutil.copytree(NVFP4, folder, dirs_exist_ok=True)
        assert torch.equal(load(NAME).packed, load(NVFP4).packed)

    def test_an_adapter_is_refused(self, hub, folder, load):
        (folder / "adapter_config.json").write_text("{}")
        with pytest.raises(ValueError, match="PEFT adapter"):
            load(NAME)
