"""`moesaic inspect`."""

import json
import re
import shutil
import sys

import pytest

import moesaic as ms
from moesaic.integrations.vllm._sources import EXPERT_SOURCES
from support.paths import DATA
from support.tiny_models import edit_json, family, save

MIXED = DATA / "checkpoints/modelopt_mixed"


def layers(moesaic, model):
    outcome = moesaic("inspect", model, "--gpu", "rtx-5090", "--json", "-")
    assert outcome.status == 0, outcome.err
    return {layer.pop("kind"): layer for layer in json.loads(outcome.out)["layers"]}


def test_inspect_gives_each_kinds_format_and_bytes(moesaic):
    found = layers(moesaic, MIXED)
    expert_bytes = 3 * (64 * 32 // 2 + 64 * 32 // 16 + 4 + 4)  # Codes, scales, global and input scale.
    assert found["routed experts"] == {
        "format": "nvfp4",
        "input_format": "nvfp4",
        "is_ours": True,
        "refusal": None,
        "stored_bytes": 4 * expert_bytes,
        "bytes_per_token": 2 * expert_bytes,
    }
    assert found["attention and Mamba"]["format"] == "fp8_tensor"
    assert found["embeddings"]["bytes_per_token"] == 64 * 4

    outcome = moesaic("inspect", MIXED, "--gpu", "h100")
    assert outcome.status == 0
    assert re.search(r"^routed experts +nvfp4 +16-bit +moesaic +13\.9 kB +7\.0 kB +\d+%$", outcome.out, re.M)


def test_inspect_counts_a_tied_head_once_and_reads_it_whole(moesaic, tmp_path):
    found = layers(moesaic, save(family("llama", intermediate_size=96, tie_word_embeddings=True), tmp_path))
    assert (found["output head"]["stored_bytes"], found["output head"]["bytes_per_token"]) == (0, 32 * 64 * 2)
    assert found["dense MLPs"]["bytes_per_token"] == 2 * 3 * 96 * 64 * 2


@pytest.mark.parametrize("name", ["qwen3_moe", "mellum", "llama"])
@pytest.mark.parametrize("formats", [{}, {"format": "nvfp4"}, {"format": "mxfp8", "dense_format": "mxfp4"}])
def test_inspect_gives_the_memory_that_loading_takes(name, formats, moesaic, tmp_path, device):
    """The matrices are large enough to need little padding. Only transformers knows Mellum's experts."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 128, "vocab_size": 256}
    sizes |= {"moe_intermediate_size": 256, "num_experts": 4} if name != "llama" else {}
    folder = save(family(name, **sizes, num_hidden_layers=1, tie_word_embeddings=True), tmp_path)
    flags = [word for key, value in formats.items() for word in (f"--{key.replace('_', '-')}", value)]
    memory = json.loads(moesaic("inspect", folder, *flags, "--gpu", device, "--json", "-").out)["memory"]
    tensors = {each.data_ptr(): each.nbytes for each in ms.from_pretrained(folder, **formats).parameters()}
    assert memory["loaded_bytes"] == pytest.approx(sum(tensors.values()), rel=0.03)
    assert memory["loaded_bytes"] < memory["peak_bytes"] < memory["capacity_bytes"]
    assert memory["fits"] is True


@pytest.mark.parametrize(
    ("name", "gpu", "experts", "projections"),
    [
        ("modelopt_nvfp4", "h100", None, None),
        ("modelopt_nvfp4", "b200", "tcgen05", "tcgen05"),
        ("modelopt_nvfp4", "a100", None, None),
        ("modelopt_mixed", "h100", None, "FP8 linear kernels are faster"),
        ("modelopt_mixed", "cpu", None, None),
        ("modelopt_fp8_channel", "cpu", "does not read fp8_channel weights", None),
        ("gpt_oss", "h100", None, "16-bit linear kernels also add the bias"),
        ("ct_gpt_oss", "cpu", "biased or interleaved experts", None),
    ],
)
def test_inspect_says_what_the_vllm_plugin_would_take(moesaic, monkeypatch, name, gpu, experts, projections):
    monkeypatch.setitem(sys.modules, "vllm", None)
    outcome = moesaic("inspect", MIXED.with_name(name), "--gpu", gpu, "--json", "-")
    found = json.loads(outcome.out)["plugins"]["vllm"]
    assert (outcome.status, [each["kind"] for each in found]) == (0, ["experts", "linear"])
    for each, reason in zip(found, (experts, projections), strict=True):
        assert each["objection"] is None if reason is None else reason in each["objection"]


def test_what_inspect_says_of_vllm_follows_the_plugins_table_and_the_architecture(
    moesaic, monkeypatch, tmp_path
):
    def text(folder):
        return " ".join(moesaic("inspect", folder, "--gpu", "h100").out.split())

    assert "would take the nvfp4 experts. It would leave the fp8_tensor projections to vLLM" in text(MIXED)
    edit_json(shutil.copytree(MIXED, tmp_path / "model") / "config.json", architectures=["FlintForCausalLM"])
    assert re.search("would take no layer. .* the code of FlintForCausalLM", text(tmp_path / "model"))
    monkeypatch.delitem(EXPERT_SOURCES, "ModelOptNvFp4FusedMoE")
    assert "would take no layer" in text(MIXED)


@pytest.mark.parametrize(("gpu", "is_taken"), [("h100", True), ("a100", False)])
def test_inspect_says_on_which_gpus_the_plugin_takes_16_bit_layers(moesaic, tmp_path, gpu, is_taken):
    outcome = moesaic("inspect", save(family("qwen3_moe"), tmp_path), "--gpu", gpu, "--json", "-")
    assert [each["objection"] is None for each in json.loads(outcome.out)["plugins"]["vllm"]] == [
        is_taken
    ] * 2


def test_inspect_says_whether_a_format_makes_the_model_fit(moesaic, monkeypatch, tmp_path):
    folder = save(family("qwen3_moe"), tmp_path)
    monkeypatch.setitem(sys.modules["moesaic.cli.inspect"]._GIGABYTES, "h100", 500e-6)
    assert "do not fit in 500.0 kB" in moesaic("inspect", folder, "--gpu", "H100").out
    assert "They fit in 500.0 kB" in moesaic("inspect", folder, "--gpu", "h100", "--format", "nvfp4").out
    assert "int3" in moesaic("inspect", folder, "--format", "int3").err
