"""transformers' routers, kept exact and made quick.

A router stays the module that it was, so its weights keep their names and its logits can still be recorded.
"""

import functools
import inspect
from collections.abc import Container, Iterator
from typing import Any

import torch

from moesaic._calls.route import route
from moesaic._modules.precision import apply_keeping_fp32, without_autocast
from moesaic.checkpoints.config import Routing

ROUTERS = ("gate", "router")
_SELECTION_BIASES = ("e_score_correction_bias", "expert_bias", "balancing_biases")
_RECURRENCE = (".A_log", ".dt_bias", ".D")  # Of Mamba and its kin.
_NUM_PROBES = 8


def routing_state(block: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The tensors that choose a token's experts, by their names in the block."""
    state = block.state_dict(keep_vars=True)
    return {key: state[key] for key in state if key.partition(".")[0] in (*ROUTERS, *_SELECTION_BIASES)}


def fp32_keys(
    model: Any, experts_names: list[str], stored_in_fp32: Container[object], has_fp32_logits: bool
) -> Iterator[str]:
    """Of the model's state, what transformers would narrow and we do not."""
    yield from (key for key in model.state_dict() if key in stored_in_fp32 and key.endswith(_RECURRENCE))
    for name in experts_names:
        prefix = name.rpartition(".")[0]
        state = {f"{prefix}.{key}": each for key, each in routing_state(model.get_submodule(prefix)).items()}
        biases = [key for key in state if key.endswith(_SELECTION_BIASES)]
        matrices = [key for key in state if state[key].dim() == 2 and key not in biases]
        if has_fp32_logits or any(key in stored_in_fp32 for key in matrices):
            yield from (key for key, tensor in state.items() if tensor.is_floating_point())
        yield from (key for key in biases if key in stored_in_fp32)


def keep_fp32(model: torch.nn.Module) -> None:
    """Has conversions such as `model.bfloat16()` pass over the FP32 tensors."""
    for module in model.modules():
        if any(each.dtype == torch.float32 for each in (*module.parameters(False), *module.buffers(False))):
            vars(module)["_apply"] = functools.partial(apply_keeping_fp32, module)


def adapt_router(block: torch.nn.Module, routing: Routing | None, is_widened: bool) -> None:
    """With `routing`, it chooses by `route` if it can, which is one launch where its own are five or more.

    A router `is_widened` if transformers would have had it in 16 bits, and we have it in FP32.
    """
    router: Any = next((module for name, module in block.named_children() if name in ROUTERS), None)
    if router is not None:
        forward = type(router).forward
        if routing is not None and _matches(router, routing):
            forward = functools.partial(_fused, routing)
        dtype = next((weight.dtype for weight in router.parameters() if weight.dim() == 2), None)
        router.forward = functools.partial(_exact, forward, router, dtype == torch.float32)
        if is_widened and routing is None:
            router.forward = functools.partial(_narrowed, router.forward)


def _narrowed(forward: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Once the experts are chosen, a model that we do not know gets the type that it expects."""
    results = forward(x, *args, **kwargs)
    if not isinstance(results, tuple):
        return results
    return tuple(
        each.to(x.dtype) if getattr(each, "dtype", None) == torch.float32 else each for each in results
    )


def _exact(forward: Any, router: Any, is_fp32: bool, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    with without_autocast(x.device):
        return forward(router, x.float() if is_fp32 else x, *args, **kwargs)


def _matches(router: Any, routing: Routing) -> bool:
    """What routers take and return changes between releases, so one that ours does not match is kept."""
    if not hasattr(router, "weight") or len(inspect.signature(router.forward).parameters) != 1:
        return False
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(_NUM_PROBES, router.weight.shape[1], generator=generator, device="cpu").to(router.weight)
    with torch.no_grad():
        return _agree(_fused(routing, router, x), router.forward(x))


def _fused(routing: Routing, router: Any, hidden_states: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return _forward(router, routing, router.weight.dtype, hidden_states)


def _forward(
    router: Any, routing: Routing, dtype: torch.dtype, hidden_states: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Pickled models name this function, so it keeps its name and its parameters."""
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
