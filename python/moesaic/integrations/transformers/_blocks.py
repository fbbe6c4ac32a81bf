"""Runs transformers' expert blocks as `MoEBlock` does, in one call of the library.

A block keeps its class, its children and their tensors, and each call reads them where they are. So names,
state dicts and moves are as they were, and its own code can take over whenever a part must be called.
"""

import warnings
import weakref
from functools import partial
from typing import Any

import torch
from torch.nn.modules import module as torch_modules

from moesaic._modules.block import has_hooks
from moesaic._modules.block_call import BlockCall, BlockState
from moesaic._modules.linear import Linear
from moesaic._modules.moe import MoE
from moesaic._modules.packed import make_batch_invariant
from moesaic._modules.router import logits_of
from moesaic._modules.shared_experts import SharedExperts
from moesaic._settings.config import PLAIN_FORMATS
from moesaic.checkpoints.config import Routing
from moesaic.checkpoints.layer import as_shared_experts
from moesaic.integrations.transformers._block_probe import (
    SHARED_GATE,
    Anatomy,
    choose,
    is_mlp,
    probe_block,
    selection_bias,
)
from moesaic.integrations.transformers._config import Config
from moesaic.integrations.transformers._replacement import Replacement


def fuse_blocks(model: Any, replacement: Replacement, config: Config) -> None:
    """Those that the probe knows. The model has our layers, and is in evaluation mode."""
    if config.batch_invariant:
        make_batch_invariant(model)
    routing, apart = replacement.routing, []
    for name in [name for name, module in model.named_modules() if isinstance(module, MoE)]:
        block = model.get_submodule(name := name.rpartition(".")[0])
        if routing is not None and (anatomy := probe_block(block, routing, replacement.dtype)):
            if config.fuse_shared_experts and anatomy.shared is not None:
                _hold_shared_experts(block, anatomy.shared, f"{name}.{anatomy.shared}", replacement)
            _fuse(block, anatomy, routing)
        if not any(isinstance(child, SharedExperts) for child in block.children()):
            apart.append(name)
    if config.fuse_shared_experts and apart:
        warnings.warn(
            f"fuse_shared_experts changes nothing in {len(apart)} blocks, such as {apart[0]}. They have no "
            "shared experts, or none that moesaic can run with the routed ones.",
            stacklevel=1,
        )


def _hold_shared_experts(block: Any, child: str, name: str, replacement: Replacement) -> None:
    """They are read again, since a Linear keeps only its packed bytes."""
    mlp, experts = getattr(block, child), block.experts
    roles = ("up", "down") if experts.activation.kind == "relu2" else ("gate", "up", "down")
    layers = {role: getattr(mlp, f"{role}_proj", None) for role in roles}
    if not all(isinstance(layer, Linear) for layer in layers.values()):
        return
    if not {f"{name}.{role}_proj" for role in roles} <= replacement.linear_shapes().keys():
        return
    if not is_mlp(mlp, layers, experts.activation, replacement.dtype):
        return
    device = mlp.up_proj.packed.device  # The routed experts may be offloaded.
    parts = {role: replacement.linear_arguments(f"{name}.{role}_proj", device) for role in roles}
    shared = as_shared_experts(parts, experts.activation, None)  # The gate stays the block's.
    replacement.checkpoint.release()
    if isinstance(shared, SharedExperts):
        if experts.batch_invariant:
            make_batch_invariant(shared)
        shared._cut_like(experts)
        setattr(block, child, shared.eval())


def _fuse(block: Any, anatomy: Anatomy, routing: Routing) -> None:
    router, batch_invariant = getattr(block, anatomy.router), block.experts.batch_invariant
    if anatomy.is_router_usual:  # So that watching the router changes no choice.
        router.forward = partial(_route, routing, batch_invariant, router, router.forward)
    if anatomy.has_gate and batch_invariant:
        gate = getattr(block, SHARED_GATE)
        gate.forward = partial(_gate, gate)
    # accelerate's hook, which brings the block its inputs, calls the first.
    slot = "_old_forward" if hasattr(block, "_hf_hook") else "forward"
    parts = {
        name: (type(child), _own_forward(child))
        for name, child in block.named_children()
        if name != anatomy.shared or isinstance(child, SharedExperts)
    }
    setattr(block, slot, partial(_forward, Fusion(block, anatomy, routing, parts)))


class Fusion:
    """Its reference to the block is weak, since a cycle would keep the weights' memory after `del model`."""

    def __init__(
        self, block: Any, anatomy: Anatomy, routing: Routing, parts: dict[str, tuple[type, Any]]
    ) -> None:
        self.block, self.anatomy, self.routing = weakref.ref(block), anatomy, routing
        self._parts = parts  # The type and any own `forward` of each child that the library stands in for.

    def __reduce__(self) -> tuple[Any, ...]:
        return Fusion, (self.block(), self.anatomy, self.routing, self._parts)

    def may_skip(self, children: dict[str, Any], name: str | None) -> bool:
        """Not if an adapter or a patch has taken its place, or a hook waits for its call."""
        if name is None or name not in self._parts:
            return False
        child, (own_type, own_forward) = children[name], self._parts[name]
        if torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks or has_hooks(child):
            return False
        return type(child) is own_type and _own_forward(child) is own_forward


def _own_forward(module: Any) -> Any:
    """Of a partial, its function: torch.compile cannot compare two partials."""
    forward = module.__dict__.get("forward")
    return forward.func if isinstance(forward, partial) else forward


def _forward(fusion: Fusion, /, *args: Any, **kwargs: Any) -> Any:
    block: Any = fusion.block()
    anatomy, routing, children = fusion.anatomy, fusion.routing, block._modules
    router, experts = children[anatomy.router], children["experts"]
    x = args[0] if args else None
    if x is None or not fusion.may_skip(children, anatomy.router) or not fusion.may_skip(children, "experts"):
        return type(block).forward(block, *args, **kwargs)
    packed, weight = experts._parameters["packed"], router.weight
    if block.training or x.dtype not in PLAIN_FORMATS or not x.device == packed.device == weight.device:
        return type(block).forward(block, *args, **kwargs)

    shared, gate = children.get(anatomy.shared), children[SHARED_GATE] if anatomy.has_gate else None
    is_inside = fusion.may_skip(children, anatomy.shared) and (
        gate is None or fusion.may_skip(children, SHARED_GATE)
    )
    state = BlockState(
        packed,
        experts._buffers["expert_map"],
        shared._parameters["packed"] if is_inside else None,
        gate.weight if is_inside and gate is not None else None,
        routing.top_k,
        routing.renormalize,
        routing.scoring,
        selection_bias(block, router),
        routing.num_groups,
        routing.top_groups,
        routing.scale,
        weight,
        getattr(router, "bias", None),
    )
    weights = (
        x.new_empty(*x.shape[:-1], routing.top_k, dtype=torch.float32) if anatomy.returns_weights else None
    )
    y = BlockCall(experts._layer, shared._layer if is_inside else None, state).launch(x, topk_weights=weights)
    if shared is not None and not is_inside:
        rows = x if gate is None else x.reshape(-1, x.shape[-1])  # As the models' own code has them.
        y = y + (shared(rows) if gate is None else (gate(rows).sigmoid() * shared(rows)).view(y.shape))
    return y if weights is None else (y, weights.view(-1, routing.top_k))


def _route(
    routing: Routing,
    batch_invariant: bool,
    router: Any,
    own_forward: Any,
    hidden_states: torch.Tensor,
    *bias: torch.Tensor,
) -> Any:
    if hidden_states.dtype not in PLAIN_FORMATS:
        return own_forward(hidden_states, *bias)
    return choose(
        routing, router, bias[0] if bias else selection_bias(None, router), hidden_states, batch_invariant
    )


def _gate(gate: Any, x: torch.Tensor) -> torch.Tensor:
    return logits_of(x, gate.weight.detach(), None, True).to(x.dtype)
