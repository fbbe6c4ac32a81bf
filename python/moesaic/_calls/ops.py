"""Our calls as torch operators, which is how torch.compile sees them. Eager calls go round these.

An operator is told of its layer by a recipe, which means the same in any process, so compiled graphs can be
cached and exported. It checks its arguments when it runs, as an eager call does.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from moesaic._calls.layer import Layer, Tokens
from moesaic._settings.config import Recipe
from moesaic._weights.quantized import QuantizedTensor

_library = torch.library.Library("moesaic", "FRAGMENT")
_Function = TypeVar("_Function", bound=Callable[..., Any])

_TOKENS = "Tensor x, str? x_format, Tensor? x_scales, Tensor? x_global_scale"
ROUTING = "Tensor topk_ids, Tensor topk_weights"
WRITTEN = "Tensor(a!) out, Tensor(b!)? workspace"


def operator(name: str, arguments: str) -> Callable[[_Function], _Function]:
    """Makes torch.ops.moesaic.`name` of a function that writes to its arguments, and returns nothing."""

    def define(function: _Function) -> _Function:
        _library.define(f"{name}({arguments}) -> ()", tags=(torch.Tag.pt2_compliant_tag,))
        _library.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"moesaic::{name}", lambda *_: None, lib=_library)
        return function

    return define


def traced_tokens(x: Tokens) -> tuple[torch.Tensor, str | None, torch.Tensor | None, torch.Tensor | None]:
    """As the operators take them."""
    if isinstance(x, QuantizedTensor):
        return x.data, x.format, x.scales, x.global_scale
    return x.detach(), None, None, None


def traced_output(x: Tokens, out: torch.Tensor | None, out_features: int) -> torch.Tensor:
    if out is not None:
        return out
    if isinstance(x, QuantizedTensor):
        return x.data.new_empty(x.data.shape[0], out_features, dtype=torch.bfloat16)
    return x.new_empty(*x.shape[:-1], out_features)


@operator("moe", f"str recipe, Tensor packed, Tensor? expert_map, {_TOKENS}, {ROUTING}, {WRITTEN}")
def _moe(recipe: str, packed: torch.Tensor, expert_map: torch.Tensor | None, *arguments: Any) -> None:
    *tokens, topk_ids, topk_weights, out, workspace = arguments
    layer = layer_for(recipe, packed.device)
    layer.run_moe(packed, expert_map, _tokens(*tokens), topk_ids, topk_weights, out, workspace)


@operator("linear", f"str recipe, Tensor packed, Tensor? weight, Tensor? bias, {_TOKENS}, {WRITTEN}")
def _linear(
    recipe: str, packed: torch.Tensor, weight: torch.Tensor | None, bias: torch.Tensor | None, *arguments: Any
) -> None:
    *tokens, out, workspace = arguments
    layer_for(recipe, packed.device).run_linear(packed, weight, bias, _tokens(*tokens), out, workspace)


def _tokens(x: torch.Tensor, format: str | None, scales: Any, global_scale: torch.Tensor | None) -> Tokens:
    return x if format is None else QuantizedTensor(format, x, scales, global_scale)


@functools.lru_cache(maxsize=1024)
def layer_for(recipe: str, device: torch.device) -> Layer:
    config, *options = Recipe.from_text(recipe)
    # torch.compile's CUDA graphs refuse to find memory kept from their warm-up.
    return Layer(config, device, *options, keeps_workspace=False)
