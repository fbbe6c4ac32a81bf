"""From a router's logits to each token's experts and their weights."""

from numbers import Real

import torch
from torch.compiler import is_compiling

from moesaic._calls.ops import operator
from moesaic._native import lib
from moesaic._settings.arguments import MAX_EXPERTS, MAX_TOKENS, MAX_TOP_K, as_integer, as_name, check_tensors

_MAX_AXES = 4  # Of a view in the library.

operator(
    "route",
    "Tensor logits, int top_k, bool renormalize, str scoring, Tensor? selection_bias, int num_groups, "
    "int top_groups, float scale, Tensor(a!) ids, Tensor(b!) weights",
)(lambda *arguments: lib.route_tokens(*arguments))


def route(
    logits: torch.Tensor,
    top_k: int,
    *,
    renormalize: bool,
    scoring: str = "softmax",
    selection_bias: torch.Tensor | None = None,
    num_groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns int32 ids and float32 weights, each [..., top_k]. On a GPU it is one kernel launch.

    Whatever the logits, a token's ids are distinct and in range, best first, with ties to the lower id.

    Args:
        logits: float32, bfloat16 or float16 [..., E], with any strides. E is at most 1024.
        top_k: From 1 to 32.
        renormalize: Whether the chosen scores are divided by their sum.
        scoring: "softmax" over all experts, "sigmoid" or "sqrtsoftplus".
        selection_bias: [E], added to the scores for choosing. It never enters the weights.
        num_groups, top_groups: Experts are chosen from the best `top_groups` of `num_groups` consecutive
            runs. A run counts as the sum of its two best.
        scale: Multiplies the weights last.
    """
    check_tensors(logits=logits)
    if selection_bias is not None:
        check_tensors(selection_bias=selection_bias)
        selection_bias = selection_bias.detach().resolve_neg()
    if not isinstance(renormalize, bool):
        raise TypeError(f"renormalize is {renormalize!r}, but must be True or False.")
    if isinstance(scale, bool) or not isinstance(scale, Real):
        raise TypeError(f"scale is {scale!r}, but must be a number.")
    top_k = as_integer("top_k", top_k)

    num_experts = logits.shape[-1] if logits.ndim > 0 else 0
    if not is_compiling() and (num_tokens := logits.shape[:-1].numel()) > MAX_TOKENS:
        raise ValueError(
            f"logits has {num_tokens} tokens, but may have at most {MAX_TOKENS}. Split the batch."
        )

    rows = logits.detach().resolve_neg()
    if rows.ndim > _MAX_AXES:
        rows = rows.flatten(0, -_MAX_AXES)
    # Sizes that the library is about to refuse must not take memory, or fail here first.
    is_within_limits = 0 < top_k <= MAX_TOP_K and top_k <= num_experts <= MAX_EXPERTS
    shape = (*rows.shape[:-1], top_k if is_within_limits else 0)
    ids, weights = rows.new_empty(shape, dtype=torch.int32), rows.new_empty(shape, dtype=torch.float32)
    run = torch.ops.moesaic.route if is_compiling() else lib.route_tokens
    run(
        rows,
        top_k,
        renormalize,
        as_name("scoring", scoring),
        selection_bias,
        as_integer("num_groups", num_groups),
        as_integer("top_groups", top_groups),
        float(scale),
        ids,
        weights,
    )
    if logits.ndim > _MAX_AXES:
        return ids.view(*logits.shape[:-1], top_k), weights.view(*logits.shape[:-1], top_k)
    return ids, weights
