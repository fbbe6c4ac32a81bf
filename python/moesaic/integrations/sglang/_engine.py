"""What SGLang's options, and its code for a model, decide for all of that model's layers."""

from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.layers.moe.utils import (
    get_moe_a2a_backend,
    get_moe_runner_backend,
    is_moe_runner_backend_explicit,
)
from sglang.srt.model_loader.utils import get_model_architecture
from sglang.srt.runtime_context import get_device, get_exec, get_lora, get_model, get_parallel, get_schedule
from sglang.srt.utils import is_hip

from moesaic.integrations.core.engine import Engine

# These fill the parameters from a checkpoint. The others restore tensors in the layout of SGLang's kernels.
_LOAD_FORMATS = ("auto", "safetensors", "fastsafetensors", "pt", "mistral", "runai_streamer", "dummy")

# The modules of sglang.srt.models that reach a layer through its method only. Most of the others are fused
# by hand around particular kernels.
_PLAIN_MODELS = (
    *("gpt_oss", "granite", "granitemoe", "llama", "mistral", "mixtral", "olmoe"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
)
_MODELS = {
    "linear": _PLAIN_MODELS,
    "experts": (
        *_PLAIN_MODELS,
        *("deepseek_v2", "deepseek_nextn", "glm4_moe", "glm4_moe_nextn", "kimi_k25", "minimax_m2"),
        *("qwen3_5", "qwen3_5_mtp", "qwen3_5_text", "qwen3_next", "qwen3_next_mtp", "qwen3_vl_moe"),
    ),
}


@dataclass(frozen=True)
class SglangEngine(Engine):
    model_config: Any  # That of the draft model, while that is loaded.
    load_format: str

    @property
    def platform(self) -> str:
        return "rocm" if is_hip() else str(get_device().device)

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.model_config.dtype
        return dtype

    @property
    def max_tokens(self) -> int:
        return int(get_schedule().max_prefill_tokens)

    @property
    def has_dummy_weights(self) -> bool:
        return self.load_format == "dummy"

    @property
    def is_draft(self) -> bool:
        return bool(self.model_config.is_draft_model)

    @property
    def is_batch_invariant(self) -> bool:
        return bool(get_exec().deterministic.enable_deterministic_inference)

    def own_objection(self, kind: str) -> str | None:
        model_class, architecture = get_model_architecture(self.model_config)
        offload = get_exec().offload
        objections = {
            f"--load-format {self.load_format} does not load a plain checkpoint": (
                self.load_format not in _LOAD_FORMATS
            ),
            "the weight cache is on": get_model().weight_cache_mode != "off",
            "LoRA is on": get_lora().enable_lora,
            "weights are offloaded": offload.cpu_offload_gb > 0 or offload.offload_group_size > 0,
            **(_experts_objections() if kind == "experts" else _linear_objections()),
            f"the code of {architecture} may use SGLang's kernels or their weights directly": (
                model_class.__module__.removeprefix("sglang.srt.models.") not in _MODELS[kind]
            ),
        }
        return next((reason for reason, holds in objections.items() if holds), None)


def _experts_objections() -> dict[str, bool]:
    moe, runner, all_to_all = get_exec().moe, get_moe_runner_backend(), get_moe_a2a_backend()
    # SGLang also names a runner by itself. Only TensorRT-LLM's change how the weights are loaded.
    is_asked = not runner.is_auto() and is_moe_runner_backend_explicit(runner)
    return {
        f"--moe-runner-backend is {runner.value}": is_asked or "trtllm" in runner.value,
        f"--moe-a2a-backend is {all_to_all.value}, but must be none": not all_to_all.is_none(),
        "--enable-eplb moves the tensors that we release": moe.enable_eplb,
        "elastic expert parallelism is on": moe.elastic_ep_backend is not None,
        "experts are offloaded": bool(moe.enable_paged_experts or moe.kt_weight_path),
        "--dwdp-size moves the tensors that we release": get_parallel().dwdp_size > 1,
    }


def _linear_objections() -> dict[str, bool]:
    kernel = get_exec().kernel
    fp4, fp8 = kernel.fp4_gemm_runner_backend, kernel.fp8_gemm_runner_backend
    return {
        f"--fp4-gemm-backend is {fp4}": fp4 != "auto",
        f"--fp8-gemm-backend is {fp8}": fp8 != "auto",
        "--enable-layernorm-sp multiplies by the weights itself": get_parallel().enable_layernorm_sp,
    }
