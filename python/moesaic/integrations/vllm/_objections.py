"""Reasons to leave a layer to vLLM that a checkpoint alone decides. They need no vLLM."""

from collections.abc import Iterable

from moesaic.integrations.vllm._sources import EXPERT_SOURCES

# vllm.models is fused by hand around particular kernels. These reach a layer through its method only.
_PLAIN_MODELS = ("vllm.model_executor.models.", "vllm.models.nemotron_h.", "vllm.models.qwen3_5.")
# And these their experts. Of the rest, Ergo reaches into the kernel, Flint and Zaya read the weights, and
# Inkling, Muse Spark and Nemotron 4 have expert layers of their own.
_WITH_PLAIN_EXPERTS = (
    *(
        "beam",
        "deepseek_v32",
        "deepseek_v4",
        "deepseek_v41",
        "dots3_note",
        "glm5next",
        "hy_v4",
        "hy_v4_flash",
    ),
    *("kimi_k3", "minicpm5_moe", "minimax_m3", "mistral", "qwen4_exp", "step5"),
)
_MODELS = {
    "linear": _PLAIN_MODELS,
    "experts": (*_PLAIN_MODELS, *(f"vllm.models.{name}." for name in _WITH_PLAIN_EXPERTS)),
}
# Those among them that read or rewrite their layers' weights, by a word in the module's name.
_OTHER_MODELS = ("transformers", "k2_horizon", "zaya", "dflash", "dspark")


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
