"""Reasons to leave a layer to vLLM that a checkpoint and a GPU alone decide. They need no vLLM."""

from collections.abc import Iterable

from moesaic._quantized import cut_multiple
from moesaic.integrations.vllm._schemes import EXPERT_SOURCES

# Models read the weights of other linear layers themselves: routers, convolutions, DeepSeek's kv_b_proj.
PROJECTIONS = {
    *("qkv_proj", "q_proj", "k_proj", "v_proj", "o_proj"),
    *("fused_qkv_a_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa"),
    *("in_proj", "in_proj_qkvz", "out_proj"),
    *("gate_up_proj", "gate_proj", "up_proj", "down_proj"),
}

# Most of vllm.models is fused by hand around particular kernels. These reach a layer through its method only.
_PLAIN_MODELS = ("vllm.model_executor.models.", "vllm.models.nemotron_h.", "vllm.models.qwen3_5.")
_MODELS = {
    "linear": _PLAIN_MODELS,
    "experts": (*_PLAIN_MODELS, "vllm.models.deepseek_v32.", "vllm.models.deepseek_v4."),
}
# Those among them that read or rewrite their layers' weights, by a word in the module's name.
_OTHER_MODELS = ("transformers", "k2_horizon", "dflash", "dspark")


def model_objection(kind: str, architecture: str, modules: Iterable[str]) -> str | None:
    """`modules` are those that define the model's class and its bases."""
    if all(
        module.startswith(("torch.", *_MODELS[kind])) and not any(word in module for word in _OTHER_MODELS)
        for module in modules
    ):
        return None
    return f"the code of {architecture} may use vLLM's kernels or their weights directly"


def layout_objection(source_name: str, has_bias: bool, is_interleaved: bool) -> str | None:
    source = EXPERT_SOURCES[source_name]
    if (has_bias and not source.has_biases) or (is_interleaved and not source.interleaves):
        return f"we do not read biased or interleaved experts from {source_name}"
    return None


def cut_objection(format: str, intermediate: int) -> str | None:
    if intermediate % (multiple := cut_multiple(format)):
        return f"a rank's intermediate size is {intermediate}, but {format} needs a multiple of {multiple}"
    return None


def why_gpu_is_slower(generation: int) -> str | None:
    """`generation` is the major compute capability."""
    return "vLLM's kernels use this GPU's tcgen05 instructions, and ours do not" if generation == 10 else None


def why_linear_is_slower(format: str, has_better_kernel: bool) -> str | None:
    """On a GPU. The figures behind it are in docs/performance.md."""
    if format.startswith("fp8"):
        return "vLLM's FP8 linear kernels are faster in all but the smallest batches"
    return "vLLM has a better kernel for this 16-bit layer" if has_better_kernel else None
