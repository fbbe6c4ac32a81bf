"""What one of transformers' expert blocks computes, from a call on a few seeded tokens.

Each part's output is replaced by seeded values, so the block's arithmetic shows whatever the parts' formats
and weights are.
"""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from moesaic._calls.route import route
from moesaic._modules.router import logits_of
from moesaic._settings.activation import Activation
from moesaic._weights.experts import activate
from moesaic.checkpoints.config import Routing
from moesaic.integrations.transformers._routing import ROUTERS

SELECTION_BIAS, SHARED_GATE = "e_score_correction_bias", "shared_expert_gate"
_SHARED = ("shared_expert", "shared_experts")
_NUM_TOKENS = 8
_TOLERANCE = 2**-5  # A few roundings to BF16.


class Anatomy(NamedTuple):
    """Of a block that adds its routed experts to its shared ones, which a sigmoid may weigh."""

    router: str  # The names of its children.
    shared: str | None
    has_gate: bool
    is_router_usual: bool  # It returns the logits, the weights and the ids.
    returns_weights: bool  # After its output.


def selection_bias(block: Any, router: Any) -> torch.Tensor | None:
    return getattr(router, SELECTION_BIAS, getattr(block, SELECTION_BIAS, None))


def choose(
    routing: Routing, router: Any, bias: torch.Tensor | None, x: torch.Tensor, batch_invariant: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The FP32 logits, the weights and the ids, as a block of ours has them."""
    rows = x.reshape(-1, x.shape[-1])
    logits = logits_of(rows, router.weight.detach(), getattr(router, "bias", None), batch_invariant)
    ids, weights = route(logits, selection_bias=bias, **routing._asdict())
    return logits, weights, ids


@torch.no_grad()
def probe_block(block: Any, routing: Routing, dtype: torch.dtype) -> Anatomy | None:
    """None if it computes anything else."""
    children = dict(block.named_children())
    router_name = next((name for name in ROUTERS if name in children), "")
    shared_name = next((name for name in _SHARED if name in children), None)
    if not _has_only_known_parts(block, router_name, shared_name):
        return None
    router = children[router_name]
    # Logits of about 1, which the model's own 16 bits hold closely enough.
    x = _seeded(0, router.weight.new_empty(1, _NUM_TOKENS, router.weight.shape[1]), dtype)
    x = x / router.weight.float().norm(dim=1).max().clamp(min=1).to(dtype)
    replaced = {name: children[name] for name in ("experts", shared_name, SHARED_GATE) if name in children}
    with _tapped(replaced, {router_name: router}) as calls:
        result = block(x.clone())
    if calls.keys() != {router_name, *replaced} or not all(_takes(call, x) for call in calls.values()):
        return None
    if len(calls["experts"].arguments) != 3:
        return None

    bias = selection_bias(block, router)
    _, ids, weights = calls["experts"].arguments
    expected = calls["experts"].output.view(x.shape).float()
    if shared_name is not None:
        gates = calls[SHARED_GATE].output.view(1, -1, 1).float().sigmoid() if SHARED_GATE in calls else 1
        expected = expected + gates * calls[shared_name].output.view(x.shape)
    y, *rest = result if isinstance(result, tuple) else (result,)
    returns_weights = isinstance(result, tuple)
    if returns_weights and not (len(rest) == 1 and rest[0] is weights):
        return None
    if not _is_near(y, expected) or not _chooses_alike(choose(routing, router, bias, x, False), weights, ids):
        return None

    (_, *extras), chosen = calls[router_name]
    is_usual = (
        len(chosen) == 3
        and chosen[1] is weights
        and chosen[2] is ids
        and all(each is bias for each in extras)
    )
    return Anatomy(router_name, shared_name, SHARED_GATE in calls, is_usual, returns_weights)


@torch.no_grad()
def is_mlp(mlp: Any, layers: Mapping[str, Any], activation: Activation, dtype: torch.dtype) -> bool:
    """Whether it is just these layers, by role, around this activation. The values reach beyond any clamp."""
    up = layers["up"]
    x = _seeded(0, up.packed.new_empty(_NUM_TOKENS, up.in_features), dtype)
    with _tapped(layers, {}, deviation=16) as calls:
        y = mlp(x.clone())
    if calls.keys() != layers.keys():
        return False
    down = calls.pop("down")
    gate = calls["gate"].output.float() if "gate" in calls else None
    expected = activate(activation, gate, calls["up"].output.float())
    takes_x = all(_takes(call, x) for call in calls.values())
    return takes_x and _is_near(down.arguments[0], expected) and torch.equal(y, down.output)


def _has_only_known_parts(block: Any, router_name: str, shared_name: str | None) -> bool:
    known = {f"{router_name}.{key}" for key in ("weight", "bias", SELECTION_BIAS)} | {SELECTION_BIAS}
    if shared_name is not None:
        known.add(f"{SHARED_GATE}.weight")
    keys = {key for key in block.state_dict() if key.partition(".")[0] not in ("experts", shared_name)}
    _, _, *arguments = inspect.signature(type(block).forward).parameters
    return f"{router_name}.weight" in keys and keys <= known and set(arguments) <= {"input_ids"}


def _chooses_alike(ours: tuple[torch.Tensor, ...], weights: torch.Tensor, ids: torch.Tensor) -> bool:
    """Experts are told by their logits, since ties may break either way."""
    logits, our_weights, our_ids = ours
    if ids.shape != our_ids.shape:
        return False
    our_logits, our_order = logits.gather(1, our_ids.long()).sort()
    their_logits, order = logits.gather(1, ids.long()).sort()
    pairs = weights.gather(1, order).float(), our_weights.gather(1, our_order)
    return _is_near(their_logits, our_logits) and torch.allclose(*pairs, rtol=2 * _TOLERANCE, atol=1e-4)


class _Call(NamedTuple):
    arguments: tuple[Any, ...]
    output: Any


@contextmanager
def _tapped(
    replaced: Mapping[Any, Any], watched: Mapping[str, Any], deviation: float = 1
) -> Iterator[dict[str, _Call]]:
    calls: dict[str, _Call] = {}

    def tap(name: str, module: Any, arguments: tuple[Any, ...], output: Any) -> Any:
        if name in watched:
            calls[name] = _Call(arguments, output)
            return output
        calls[name] = _Call(arguments, deviation * _seeded(1 + len(calls), output, output.dtype))
        return calls[name].output.clone()  # The block may work in place.

    with ExitStack() as hooks:
        for name, module in {**replaced, **watched}.items():
            hooks.enter_context(module.register_forward_hook(partial(tap, name)))
        yield calls


def _seeded(seed: int, like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(like.shape, generator=generator, dtype=torch.float32, device="cpu").to(
        like.device, dtype
    )


def _takes(call: _Call, x: torch.Tensor) -> bool:
    return bool(call.arguments) and torch.equal(call.arguments[0].flatten(), x.flatten())


def _is_near(found: torch.Tensor, expected: torch.Tensor) -> bool:
    return found.shape == expected.shape and torch.allclose(found.float(), expected, _TOLERANCE, _TOLERANCE)
