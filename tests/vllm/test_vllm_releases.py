"""A release of vLLM that we have not seen is served if it has what we rely on. These tests feign one."""

import sys
from abc import abstractmethod
from importlib import metadata

import pytest
import torch

from moesaic.integrations import vllm as plugin
from vllm_engines import assert_generates_like, methods_of_ours, running


@pytest.fixture
def newer(monkeypatch):
    version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: "0.99.0" if name == "vllm" else version(name))


def test_a_newer_release_is_served(checkpoint, summaries, newer):
    model = checkpoint("qwen3_moe", "modelopt:nvfp4")
    with running(model) as llm:
        assert len(methods_of_ours(llm)) == 6
        assert_generates_like(llm, model)
    assert "untested with vLLM 0.99.0" in summaries[0]


def lose_an_import(patch):
    patch.delattr("vllm.model_executor.layers.linear.LinearBase")
    patch.delitem(sys.modules, "moesaic.integrations.vllm._hooks")
    patch.delattr(plugin, "_hooks")


def lose_a_method(patch):
    patch.delattr("vllm.model_executor.layers.fused_moe.RoutedExperts._get_quant_method")


def add_an_argument(patch):
    patch.setattr(
        "vllm.model_executor.layers.linear.LinearMethodBase.apply", lambda self, layer, x, bias, gain: x
    )


def add_an_abstract_method(patch):
    name = "vllm.model_executor.layers.fused_moe.FusedMoEMethodBase.shuffle"
    patch.setattr(name, abstractmethod(lambda self: None), raising=False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lose_an_import, "cannot import name 'LinearBase'"),
        (lose_a_method, "no attribute '_get_quant_method'"),
        (add_an_argument, "LinearMethodBase.apply takes (self layer x bias gain)"),
        (add_an_abstract_method, "FusedMoEMethodBase asks for shuffle"),
    ],
)
def test_a_changed_interface_is_named_and_left_alone(monkeypatch, summaries, newer, change, message):
    monkeypatch.setattr("moesaic.integrations.vllm._hooks.install", pytest.fail)
    change(monkeypatch)
    monkeypatch.setenv("MOESAIC_VLLM", "1")
    plugin.register()
    (warning,) = summaries
    assert message in warning
    assert "vLLM's own kernels serve every layer" in warning

    for variable, value in [("MOESAIC_VLLM_EXCHANGE", "1"), ("MOESAIC_VLLM", "strict")]:
        with monkeypatch.context() as patch:
            patch.setenv(variable, value)
            with pytest.raises(RuntimeError, match=r"vLLM 0\.99\.0 lacks .* Install vLLM 0\.35 or 0\.36"):
                plugin.register()


def test_a_layer_that_has_lost_a_field_goes_to_vllm(checkpoint, summaries, monkeypatch):
    model = checkpoint("qwen3_moe", "bf16")
    monkeypatch.setattr("moesaic.integrations.vllm._experts._activation", lambda layer: layer.swiglu_gamma)
    with running(model, "1") as llm:
        assert len(methods_of_ours(llm)) == 4
        assert_generates_like(llm, model)
    assert "2 experts: this release of vLLM lacks what we rely on" in summaries[0]
    assert "swiglu_gamma" in summaries[0]


def test_a_tensor_that_we_would_ignore_is_refused(checkpoint, monkeypatch):
    from vllm.model_executor.layers.quantization.modelopt import ModelOptNvFp4FusedMoE

    create_weights = ModelOptNvFp4FusedMoE.create_weights

    def with_zero_points(self, layer, **arguments):
        create_weights(self, layer, **arguments)
        layer.w2_zero_point = torch.nn.Parameter(torch.zeros(4), requires_grad=False)

    monkeypatch.setattr(ModelOptNvFp4FusedMoE, "create_weights", with_zero_points)
    model = checkpoint("qwen3_moe", "modelopt:nvfp4")
    with pytest.raises(RuntimeError, match="w2_zero_point, which moesaic would ignore"), running(model, "1"):
        pass
