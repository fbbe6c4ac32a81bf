"""`experts_implementation="moesaic"`: transformers keeps its 16-bit experts, and we run a packed copy."""

import inspect
import warnings
from typing import Any, NamedTuple

import torch
from torch.compiler import is_compiling

from moesaic._calls.plan import supports
from moesaic._modules.moe import MoE
from moesaic._settings.config import PLAIN_FORMATS
from moesaic._weights.watch import Watch
from moesaic.integrations.transformers._experts import activation_of, halves, sizes_of, why_not_ours

_COPY = "_moesaic_copy"  # In the module's own dictionary, so no child of it, and no part of its state.


class _Copy(NamedTuple):
    moe: MoE | None  # None where the module's own code runs.
    watches: dict[str, Watch]  # By parameter.
    sources: list[tuple[Any, ...]]  # What told the weights from any others, when they were packed.


def experts_forward(
    experts: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    if experts.training and torch.is_grad_enabled():
        raise RuntimeError(
            'experts_implementation="moesaic" computes no gradients, but the model is in training mode. '
            'Call model.eval(), or model.set_experts_implementation("grouped_mm") to train.'
        )
    if hasattr(experts, "parametrizations"):
        moe = None
        _warn(experts, "Its weights are made anew for each call, as by an adapter. Merge that into them.")
    else:  # A trace cannot see writes, so it takes the copy as the last eager call left it.
        copy = getattr(experts, _COPY, None) if is_compiling() else None
        moe = (copy or _fresh_copy(experts, top_k_index.shape[-1])).moe
    if moe is None:
        own_forward = inspect.unwrap(type(experts).forward)
        y: torch.Tensor = own_forward(experts, hidden_states, top_k_index, top_k_weights)
    else:
        y = moe(hidden_states.to(experts.down_proj.dtype), top_k_index, top_k_weights)
    return y.to(hidden_states.dtype)


def _fresh_copy(experts: Any, top_k: int) -> _Copy:
    if is_compiling():
        outside_trace: _Copy = torch.compiler.disable(_fresh_copy)(experts, top_k)
        return outside_trace
    copy: _Copy | None = vars(experts).get(_COPY)
    if copy is None or copy.sources != _sources(experts, copy.watches):
        moe = _pack(experts, top_k, copy and copy.moe)
        watches = {name: _watch(weight) for name, weight in experts.named_parameters() if moe is not None}
        copy = vars(experts)[_COPY] = _Copy(moe, watches, _sources(experts, watches))
    return copy


def _sources(experts: Any, watches: dict[str, Watch]) -> list[tuple[Any, ...]]:
    """PEFT merges an adapter through `.data`, which no version counts, so the memory itself is watched."""
    return [
        (weight.untyped_storage()._cdata, weight.storage_offset(), watches[name].stamp(weight))
        if name in watches
        else (weight.dtype, weight.device)
        for name, weight in experts.named_parameters()
    ]


def _watch(weight: torch.Tensor) -> Watch:
    if not weight.untyped_storage().resizable():  # A mapped file, in which writes cannot be seen.
        with torch.inference_mode(weight.is_inference()):
            weight.data = weight.data.clone()
    (watch := Watch()).mark(weight)
    return watch


def _warn(experts: Any, reason: str | None) -> None:
    if not is_compiling():
        warnings.warn(f"{type(experts).__name__} runs its own code, not moesaic's. {reason}", stacklevel=1)


def _pack(experts: Any, top_k: int, earlier: MoE | None) -> MoE | None:
    if reason := _why_not(experts, top_k):
        _warn(experts, reason)
        return None
    weights = _weights(experts)
    if earlier is not None and _can_hold(earlier, weights["up"]):
        earlier.load_weights(**weights)  # In place, for the graphs that hold it.
        return earlier
    try:
        return MoE(**weights, activation=activation_of(experts))
    except torch.OutOfMemoryError as error:
        raise torch.OutOfMemoryError(
            'experts_implementation="moesaic" holds the experts twice, and memory ran out. '
            "Load the model with moesaic.from_pretrained, which holds them once."
        ) from error


def _can_hold(moe: MoE, up: torch.Tensor) -> bool:
    held = moe.num_experts, moe.intermediate, moe.hidden, moe.format, moe.packed.device
    return held == (*up.shape, PLAIN_FORMATS[up.dtype], up.device)


def _why_not(experts: Any, top_k: int) -> str | None:
    down = experts.down_proj
    if down.dtype not in PLAIN_FORMATS:
        return f"Its weights are {down.dtype}. Load the model with dtype=torch.bfloat16."
    if type(down.data) is not torch.Tensor or down.device.type not in ("cpu", "cuda"):
        return "Its weights are not plain tensors on a CPU or a CUDA GPU."
    if reason := why_not_ours(experts):
        return reason
    num_experts, hidden, intermediate = sizes_of(experts)
    sizes = {"hidden": hidden, "intermediate": intermediate, "num_experts": num_experts, "top_k": top_k}
    types = {"format": PLAIN_FORMATS[down.dtype], "dtype": down.dtype}
    return supports(**sizes, **types, activation=activation_of(experts), num_tokens=1, gpu=down.device)[1]


def _weights(experts: Any) -> dict[str, Any]:
    """Views, under the names that `MoE` gives them."""
    first = "gate_up_proj" if experts.has_gate else "up_proj"
    up, down = getattr(experts, first), experts.down_proj
    weights = {"up": up.mT, "down": down.mT} if experts.is_transposed else {"up": up, "down": down}
    if experts.has_bias:
        weights |= {"up_bias": getattr(experts, f"{first}_bias"), "down_bias": experts.down_proj_bias}
    if experts.has_gate:
        for suffix in ("", "_bias") if experts.has_bias else ("",):
            weights[f"gate{suffix}"], weights[f"up{suffix}"] = halves(experts, weights[f"up{suffix}"])
    return weights
