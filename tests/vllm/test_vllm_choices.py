"""Which layers the plugin takes, what it leaves to vLLM, and what it says."""

import re
import subprocess
import sys

import pytest

import moesaic as ms
from moesaic._calls.graphs import _is_safe
from moesaic.integrations import vllm as plugin
from vllm_engines import assert_generates_like, expert_layers, methods_of_ours, model_of, running


def test_the_entry_point_is_idle_without_the_switch():
    program = """
import sys
from importlib import metadata
(entry,) = metadata.entry_points(group="vllm.general_plugins", name="moesaic")
entry.load()()
sys.exit("vllm" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_switched_off_it_serves_nothing(checkpoint, summaries):
    model = checkpoint("qwen3_moe", "bf16")
    with running(model, "0") as llm:
        assert not methods_of_ours(llm)
        assert_generates_like(llm, model)
    assert not summaries


def test_the_summary_in_the_manual_is_the_real_one(checkpoint, summaries, pytestconfig):
    with running(checkpoint("deepseek_v3", "modelopt:nvfp4"), "1") as llm:
        assert len(methods_of_ours(llm)) == 11
    (summary,) = summaries
    assert summary in (pytestconfig.rootpath / "docs" / "vllm.md").read_text()


@pytest.mark.parametrize(("layers", "num_ours"), [("experts", 2), ("linear", 4)])
def test_one_kind_of_layer_can_be_chosen(checkpoint, summaries, layers, num_ours):
    model = checkpoint("qwen3_moe", "bf16")
    with running(model, settings={"layers": layers}) as llm:
        assert len(methods_of_ours(llm)) == num_ours
        assert_generates_like(llm, model)
    assert f"MOESAIC_VLLM_LAYERS is {layers}" in summaries[0]


@pytest.mark.parametrize(("layers", "is_served"), [("linear", True), ("experts", False)])
def test_our_kernels_overlap_in_the_graphs_of_a_model_that_we_serve(checkpoint, layers, is_served):
    ms.allow_overlap_in_graphs(False)
    with running(checkpoint("qwen3", "bf16"), settings={"layers": layers}):
        assert _is_safe(capturing_stream=1) == is_served


DECLINED = [
    ({"dtype": "float32"}, "the model runs in torch.float32"),
    ({"hf_overrides": {"num_experts_per_tok": 33}}, "top_k is 33"),
]


@pytest.mark.parametrize(("options", "reason"), DECLINED)
def test_what_we_cannot_serve_goes_to_vllm_unless_strict(checkpoint, summaries, options, reason):
    top_k = options.get("hf_overrides", {})
    model = checkpoint("qwen3_moe", "bf16", num_experts=34, moe_intermediate_size=32, **top_k)
    with running(model, "1", **options) as llm:
        assert not {layer.quant_method for layer in expert_layers(model_of(llm))} & {*methods_of_ours(llm)}
        assert_generates_like(llm, model)
    assert re.search(f"vLLM: .*2 experts.*: {reason}", summaries[0])

    message = f"moesaic does not serve model.layers.0.mlp.experts: {reason}.*MOESAIC_VLLM=1"
    with pytest.raises(RuntimeError, match=message), running(model, "strict", **options):
        pass


@pytest.mark.usefixtures("cpu_only")
def test_for_a_quantised_linear_layer_that_we_decline_vllm_seeks_a_kernel(checkpoint, monkeypatch):
    """Its first method was made without one. vLLM's wheel has none for a CPU, and must say so."""
    monkeypatch.setattr("moesaic.integrations.core.objections.PROJECTIONS", {"qkv_proj"})
    model = checkpoint("qwen3_moe", "compressed:nvfp4")
    with pytest.raises(ValueError, match="Failed to find a kernel"), running(model, "1"):
        pass


def test_a_named_input_format_goes_to_the_layers_that_can_take_it(checkpoint, summaries):
    with running(checkpoint("gpt_oss", "gpt_oss"), settings={"input_format": "mxfp8"}):
        pass
    assert "2 experts: mxfp4 weights, mxfp8 inputs" in summaries[0]
    assert "2 o_proj: bf16 weights, 16-bit inputs" in summaries[0]


@pytest.mark.parametrize(
    ("name", "value"), [("input_format", "nvfp4"), ("dense_format", "mxfp8"), ("exchange", "1")]
)
def test_a_setting_without_effect_is_refused(checkpoint, name, value):
    model = checkpoint("qwen3_moe", "fp8:fp8_block")
    message = f"MOESAIC_VLLM_{name.upper()} is {value}, but no layer"
    with pytest.raises(ValueError, match=message), running(model, "1", {name: value}):
        pass


@pytest.mark.parametrize("variable", ["MOESAIC_VLLM", "MOESAIC_VLLM_LAYERS", "MOESAIC_VLLM_DENSE_FORMAT"])
def test_an_unknown_value_is_refused(monkeypatch, variable):
    monkeypatch.setenv("MOESAIC_VLLM", "1")
    monkeypatch.setenv(variable, "yes")
    with pytest.raises(ValueError, match=f"{variable} is 'yes', but must be one of"):
        plugin.register()


def test_settings_are_part_of_the_compile_caches_key(monkeypatch):
    import vllm.envs

    monkeypatch.setenv("MOESAIC_VLLM", "1")
    plugin.register()
    before = vllm.envs.compile_factors()
    monkeypatch.setenv("MOESAIC_VLLM_DENSE_FORMAT", "nvfp4")
    assert vllm.envs.compile_factors() != before
