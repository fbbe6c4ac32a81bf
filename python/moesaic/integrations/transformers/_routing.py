"""Has transformers' routers choose with `route`, which is one launch where theirs are five or more.

A router stays the module that it was, so its weights keep their names and its logits can still be recorded.
"""

import functools
import inspect
from typing import Any

import torch

from moesaic._route import route
from moesaic.checkpoints.config import ModelConfig, Routing

_NUM_PROBES = 8


def fuse_router(block: torch.nn.Module, config: ModelConfig) -> None:
    """What routers take and return changes between releases, so one that ours does not match is kept."""
    router: Any = getattr(block, "gate", getattr(block, "router", None))
    if router is None or len(inspect.signature(router.forward).parameters) != 1:
        return
    dtype = torch.float32 if config.family.has_fp32_logits else router.weight.dtype
    ours = functools.partial(_forward, router, config.routing, dtype)
    x = torch.randn(_NUM_PROBES, config.hidden, generator=torch.Generator().manual_seed(0), device="cpu")
    x = x.to(router.weight)
    with torch.no_grad():
        if _agree(ours(x), router.forward(x)):
            router.forward = ours


def _forward(
    router: Any, routing: Routing, dtype: torch.dtype, hidden_states: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    rows = hidden_states.reshape(-1, hidden_states.shape[-1])
    logits = torch.nn.functional.linear(
        rows.to(dtype), router.weight.to(dtype), getattr(router, "bias", None)
    )
    top_k, renormalize, scoring, num_groups, top_groups, scale = routing
    ids, weights = route(
        logits,
        top_k,
        renormalize=renormalize,
        scoring=scoring,
        selection_bias=getattr(router, "e_score_correction_bias", None),
        num_groups=num_groups,
        top_groups=top_groups,
        scale=scale,
    )
    return logits, weights, ids


def _agree(ours: tuple[torch.Tensor, ...], theirs: Any) -> bool:
    """Ids are not compared, since ties may break either way."""
    if [(part.shape, part.is_floating_point()) for part in theirs] != [
        (part.shape, part.is_floating_point()) for part in ours
    ]:
        return False
    our_weights, their_weights = (parts[1].float().sort().values for parts in (ours, theirs))
    return torch.allclose(our_weights, their_weights, rtol=2**-6, atol=1e-4)
