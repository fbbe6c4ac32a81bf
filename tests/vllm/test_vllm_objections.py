"""Each reason to leave a layer to vLLM, met with vLLM's real configs, also those that only a GPU has."""

import dataclasses
import functools
from pkgutil import resolve_name
from unittest import mock

import pytest
import torch

from moesaic.integrations.core.settings import Settings
from vllm_engines import engine_options, expert_layers, methods_of_ours, model_of, running

DEFAULTS = {"input_format": "auto", "even_if_slower": "0"}
TOO_SLOW = ". MOESAIC_VLLM_EVEN_IF_SLOWER=1 overrules this"


@pytest.fixture
def engine(checkpoint):
    """Ours, for a vLLM that has got as far as its config."""
    from vllm import EngineArgs
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.models import registry

    from moesaic.integrations.vllm._engine import VllmEngine

    with mock.patch.object(registry, "_run_in_subprocess", lambda function: function()):
        arguments = EngineArgs(str(checkpoint("qwen3_moe", "bf16").folder), **engine_options())
        config = arguments.create_engine_config()
    with set_current_vllm_config(config):
        yield VllmEngine(
            Settings("vLLM", even_if_slower=True), config, config.model_config, "DefaultModelLoader"
        )


@pytest.fixture
def pretend_gpu(monkeypatch):
    """Takes the name of a GPU to decide for. The layers still run on this machine."""
    return lambda name: monkeypatch.setattr("moesaic.integrations.core.engine.Engine.gpu", name)


@pytest.mark.parametrize(
    ("gpu", "family", "convention", "expected"),
    [
        ("h100", "qwen3_moe", "modelopt:nvfp4", "2 experts: nvfp4 weights, 16-bit inputs"),
        ("rtx-5090", "qwen3_moe", "modelopt:nvfp4", "2 experts: nvfp4 weights, nvfp4 inputs"),
        ("h100", "qwen3_moe", "modelopt_experts:nvfp4", "moesaic: 2 qkv_proj, 2 o_proj: bf16 weights"),
        ("rtx-5090", "qwen3_moe", "bf16", "vLLM: 2 qkv_proj, 2 o_proj: on this GPU we expect no gain"),
        ("dgx-spark", "deepseek_v3", "bf16", "1 gate_up_proj, 1 down_proj, 1 experts: bf16 weights"),
        ("a100", "qwen3_moe", "modelopt:nvfp4", "moesaic: 2 qkv_proj, 2 o_proj: nvfp4 weights"),
        ("a100", "gpt_oss", "gpt_oss", "2 experts: mxfp4 weights, 16-bit inputs"),
        ("h100", "gpt_oss", "gpt_oss", f"2 o_proj: vLLM's 16-bit linear kernels also add the bias{TOO_SLOW}"),
    ],
)
def test_the_choice_on_each_gpu(checkpoint, summaries, pretend_gpu, gpu, family, convention, expected):
    pretend_gpu(gpu)
    with running(checkpoint(family, convention), settings=DEFAULTS):
        assert expected in summaries[0]


@pytest.mark.parametrize(
    ("gpu", "convention", "reason"),
    [
        ("h100", "fp8:fp8_block", "vLLM's FP8 linear kernels are faster"),
        ("b200", "modelopt:nvfp4", "our tcgen05 kernels have never been timed"),
    ],
)
def test_where_we_are_slower_the_user_decides(checkpoint, pretend_gpu, gpu, convention, reason):
    pretend_gpu(gpu)
    model = checkpoint("qwen3_moe", convention)
    with (
        pytest.raises(RuntimeError, match=f"qkv_proj: {reason}.*{TOO_SLOW}"),
        running(model, settings=DEFAULTS),
    ):
        pass
    with running(model, settings=DEFAULTS | {"even_if_slower": "1"}) as llm:
        assert len(methods_of_ours(llm)) == 6


def test_16_bit_experts_stay_vllms_before_hopper(checkpoint, pretend_gpu):
    pretend_gpu("a100")
    reason = f"experts: on this GPU we expect no gain .*{TOO_SLOW}"
    with (
        pytest.raises(RuntimeError, match=reason),
        running(checkpoint("qwen3_moe", "bf16"), settings=DEFAULTS),
    ):
        pass


def test_block_fp8_linear_layers_are_ours_where_latency_matters_most(checkpoint, summaries, pretend_gpu):
    pretend_gpu("h100")
    with running(
        checkpoint("qwen3_moe", "fp8:fp8_block"), settings=DEFAULTS, performance_mode="interactivity"
    ):
        assert "moesaic: 2 qkv_proj, 2 o_proj: fp8_block weights, fp8_block inputs" in summaries[0]


def test_other_layers_get_another_entry_in_the_compile_cache(checkpoint, pretend_gpu):
    import vllm.envs

    keys = []
    for gpu in ("h100", "rtx-5090", "h100"):
        pretend_gpu(gpu)
        with running(checkpoint("qwen3_moe", "bf16"), settings=DEFAULTS):
            keys.append(vllm.envs.compile_factors())
    assert keys[0] == keys[2] != keys[1]


def test_16_bit_linear_layers_of_several_ranks_stay_vllms(checkpoint, monkeypatch, pretend_gpu):
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod

    from moesaic.integrations.vllm import _linear

    pretend_gpu("h100")
    with running(checkpoint("qwen3_moe", "bf16"), settings=DEFAULTS) as llm:
        engine = expert_layers(model_of(llm))[0].quant_method._engine
        layer = model_of(llm).model.layers[0].self_attn.o_proj
        assert _linear.objection(engine, layer, UnquantizedLinearMethod()) is None
        monkeypatch.setattr(engine.config.parallel_config, "tensor_parallel_size", 2)
        assert "can fuse 16-bit products" in _linear.objection(engine, layer, UnquantizedLinearMethod())


@pytest.mark.parametrize(
    ("kind", "reason"), [("ROCM", "must be CUDA or the CPU"), ("CUDA", "No code for it.")]
)
def test_a_device_that_we_cannot_use(engine, monkeypatch, kind, reason):
    from vllm.platforms import Platform, PlatformEnum

    platform = type("OtherPlatform", (Platform,), {"_enum": PlatformEnum[kind], "device_name": kind})
    monkeypatch.setattr("moesaic.integrations.vllm._engine.current_platform", platform())
    monkeypatch.setattr("moesaic.integrations.core.engine.why_no_gpu", lambda: "No code for it.")
    assert reason in engine.objection("experts")


@pytest.mark.parametrize(
    ("kind", "field", "value", "reason"),
    [
        ("experts", "kernel_config.moe_backend", "triton", "--moe-backend asks for triton"),
        ("linear", "kernel_config.linear_backend", "marlin", "--linear-backend asks for marlin"),
        ("experts", "offload_config.uva.cpu_offload_gb", 1.0, "offloaded"),
        ("linear", "offload_config.prefetch.offload_group_size", 2, "offloaded"),
        ("experts", "parallel_config.enable_elastic_ep", True, "elastic"),
        ("experts", "parallel_config.enable_fault_tolerance", True, "fault tolerance"),
        ("experts", "kernel_config.monokernel", True, "--monokernel"),
        ("linear", "lora_config", "LoRAConfig", "LoRA"),
        ("experts", "weight_transfer_config", "WeightTransferConfig", "VLLM_RELOAD_MODE=layerwise"),
    ],
)
def test_an_option_that_we_would_not_honour(engine, monkeypatch, kind, field, value, reason):
    assert engine.objection(kind) is None
    *path, name = field.split(".")
    if not path:
        value = resolve_name(f"vllm.config:{value}")()
    monkeypatch.setattr(functools.reduce(getattr, path, engine.config), name, value)
    assert reason in engine.objection(kind)


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("VLLM_RELOAD_MODE", "direct", "VLLM_RELOAD_MODE=layerwise"),
    ],
)
def test_a_mode_whose_promise_we_would_break(engine, monkeypatch, variable, value, reason):
    monkeypatch.setenv(variable, value)
    assert reason in engine.objection("experts")


def test_weights_can_be_transferred_layer_by_layer(engine, monkeypatch):
    monkeypatch.setattr(
        engine.config, "weight_transfer_config", resolve_name("vllm.config:WeightTransferConfig")()
    )
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")
    assert engine.objection("experts") is None


@pytest.mark.filterwarnings("ignore:cutlass:DeprecationWarning")  # From FlashInfer, which these import.
@pytest.mark.parametrize(
    ("model", "kinds"),
    [
        ("qwen3_5.nvidia.model:Qwen3_5MoeForConditionalGeneration", ["experts", "linear"]),
        ("qwen3_5.nvidia.mtp:Qwen3_5MoeMTP", ["experts", "linear"]),
        ("deepseek_v32.nvidia.model:DeepseekV32ForCausalLM", ["experts"]),
        ("deepseek_v4.nvidia.model:DeepseekV4ForCausalLM", ["experts"]),
        ("step5.nvidia.model:Step5ForCausalLM", ["experts"]),
        ("flint.model:FlintForCausalLM", []),
    ],
)
def test_models_that_vllm_has_for_gpus_alone(engine, monkeypatch, model, kinds):
    architecture = resolve_name(f"vllm.models.{model}"), model
    monkeypatch.setattr("moesaic.integrations.vllm._engine.get_model_architecture", lambda _: architecture)
    assert [kind for kind in ("experts", "linear") if not engine.objection(kind)] == kinds


def test_layers_that_we_lack(checkpoint):
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation

    from moesaic.integrations.vllm import _experts, _linear

    with running(checkpoint("qwen3_moe", "compressed:fp8_block")) as llm:
        experts, qkv = expert_layers(model_of(llm))[0], model_of(llm).model.layers[0].self_attn.qkv_proj

        def objection(layer, owner, **changes):
            check, method = (_experts if layer is experts else _linear).objection, layer.quant_method
            with mock.patch.multiple(owner, **changes):
                return check(experts.quant_method._engine, layer, method.source)

        config = experts.moe_config
        assert "lack the format" in objection(experts, experts.quant_method, source=object())
        assert "lack the activation" in objection(experts, experts, swiglu_alpha=2.0)
        assert objection(experts, experts, activation=MoEActivation.SWIGLUSTEP) is None
        assert "biased" in objection(experts, config, has_bias=True)
        assert "multiple of 128" in objection(experts, config, intermediate_size_per_partition=192)
        assert "lack the format" in objection(qkv, qkv.scheme.weight_quant, block_structure=[64, 64])
        assert "splits blocks" in objection(qkv, qkv, output_partition_sizes=[256, 64, 64])


def test_arrangements_of_several_gpus(checkpoint, monkeypatch):
    from moesaic.integrations.vllm import _experts, _kernel

    with running(checkpoint("qwen3_moe", "bf16")) as llm:
        layer = expert_layers(model_of(llm))[0]
        method, parallel = layer.quant_method, layer.moe_config.moe_parallel_config
        engine = dataclasses.replace(method._engine, settings=Settings("vLLM", uses_exchange=True))

        def objection(owner, name, value):
            with mock.patch.object(owner, name, value):
                return _experts.objection(engine, layer, method.source)

        assert "context parallelism" in objection(parallel, "pcp_size", 2)
        assert "fused" in objection(layer.expert_map_manager, "num_fused_shared_experts", 1)
        for name, value in {
            "dp_size": 2,
            "use_ep": True,
            "all2all_backend": "allgather_reducescatter",
        }.items():
            monkeypatch.setattr(parallel, name, value)
        assert objection(parallel, "pcp_size", 1) is None
        assert "must be allgather_reducescatter" in objection(
            parallel, "all2all_backend", "deepep_low_latency"
        )
        assert "strategy linear" in objection(layer, "expert_placement_strategy", "round_robin")
        assert "weigh an expert's input" in objection(layer, "apply_router_weight_on_input", True)

        monkeypatch.setattr(type(engine), "device", torch.device("cuda"))
        exchange = _kernel._exchange(engine, layer.moe_config)
        assert exchange._wanted_transport == "peer"
