"""Reasons to leave a layer to an engine that a checkpoint and a GPU alone decide."""

import torch

from moesaic._calls.plan import name_or_index
from moesaic._native import DeviceSpec, lib
from moesaic._settings.config import PLAIN_FORMATS
from moesaic._weights.quantized import cut_multiple

# Models read the weights of other linear layers themselves: routers, convolutions, DeepSeek's kv_b_proj.
PROJECTIONS = {
    *("qkv_proj", "q_proj", "k_proj", "v_proj", "o_proj"),
    *("fused_qkv_a_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa"),
    *("in_proj", "in_proj_qkvz", "out_proj"),
    *("gate_up_proj", "gate_proj", "up_proj", "down_proj"),
}
NOT_A_PROJECTION = "not an attention or MLP projection, or the model reads its weights itself"
_ENCODERS = ("visual", "vision", "audio", "encoder", "projector")
_AMPERE, _HOPPER = 8, 9  # Generations. Ada is of Ampere's.


def is_projection(name: str) -> bool:
    """Whether it is one of the language model's, which does nothing with it but call it."""
    return name.rpartition(".")[2] in PROJECTIONS and not any(word in name for word in _ENCODERS)


def generation_of(gpu: str | torch.device) -> int:
    """The major compute capability. Of a CPU, 0."""
    return DeviceSpec(*lib.device_spec(name_or_index(gpu))).architecture // 10


def cut_objection(format: str, intermediate: int) -> str | None:
    if intermediate % (multiple := cut_multiple(format)):
        return f"a rank's intermediate size is {intermediate}, but {format} needs a multiple of {multiple}"
    return None


def why_gpu_is_slower(engine: str, generation: int) -> str | None:
    if generation == 10:
        return f"our tcgen05 kernels have never been timed on this GPU, beside {engine}'s or alone"
    return None


def why_experts_are_slower(engine: str, generation: int, format: str) -> str | None:
    if generation == _AMPERE and format in PLAIN_FORMATS.values():
        return f"on this GPU we expect no gain over {engine}'s kernels for 16-bit experts"
    return None


def why_linear_is_slower(
    engine: str, generation: int, format: str, *, has_bias: bool, prefers_latency: bool = False
) -> str | None:
    """Only Hopper has been measured, and the figures are in docs/performance.md."""
    if not generation:
        return None
    if format in PLAIN_FORMATS.values():
        if generation != _HOPPER:
            return f"on this GPU we expect no gain over {engine}'s 16-bit linear kernels"
        return f"{engine}'s 16-bit linear kernels also add the bias" if has_bias else None
    if format.startswith("fp8") and not (prefers_latency and (generation, format) == (_HOPPER, "fp8_block")):
        return f"{engine}'s FP8 linear kernels are faster in all but the smallest batches"
    return None
