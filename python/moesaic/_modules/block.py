"""A model's whole expert block, as a torch module."""

from typing import Any

import torch

from moesaic._modules.block_call import BlockCall, BlockPlan, BlockState
from moesaic._modules.linear import Linear
from moesaic._modules.linear_mlp import LinearMlp, apply_in_own_type
from moesaic._modules.moe import MoE
from moesaic._modules.packed import PackedModule
from moesaic._modules.router import Router, check_tokens
from moesaic._modules.shared_experts import SharedExperts
from moesaic._parallel.layer import ExpertParallelMoE
from moesaic._settings.arguments import as_integer, check_tensors
from moesaic._weights.experts import token_dtype


class MoEBlock(torch.nn.Module):
    """A router, its routed experts and any shared ones. Up to 16 tokens on a GPU, a call is one launch.

    What cannot share that launch takes further ones, and `plan` says why. A part with hooks is always called
    as a module, so that they run.

    Args:
        router: For all the experts. With an `expert_map`, a call gives this rank's part of the output.
        experts: The block is batch-invariant if they are. The shared experts must then be too.
        shared: Every token takes these.
        latent: The pair of layers before and after routed experts that work at a width of their own.
    """

    to_latent: Linear | None
    from_latent: Linear | None

    def __init__(
        self,
        router: Router,
        experts: MoE | ExpertParallelMoE,
        shared: SharedExperts | LinearMlp | None = None,
        latent: tuple[Linear, Linear] | None = None,
    ) -> None:
        super().__init__()
        _check_type("router", router, Router)
        _check_type("experts", experts, MoE, ExpertParallelMoE)
        _check_type("shared", shared, SharedExperts, LinearMlp, type(None))
        self.router, self.experts, self.shared = router, experts, shared
        self.to_latent, self.from_latent = latent or (None, None)
        local = experts if isinstance(experts, MoE) else experts.experts
        self._check_parts(local)
        router.batch_invariant |= local.batch_invariant
        if self._why_in_parts() is None:
            # Refuses parts that do not fit together, before any is changed.
            self._call(self._shared_apart()).plan(1)
            if isinstance(shared, SharedExperts) and isinstance(experts, MoE):
                shared._cut_like(experts)

    def forward(
        self,
        x: torch.Tensor,
        input_ids: torch.Tensor | None = None,
        *,
        out: torch.Tensor | None = None,
        workspace: torch.Tensor | None = None,
        topk_ids: torch.Tensor | None = None,
        topk_weights: torch.Tensor | None = None,
        is_padding: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Runs on torch's current stream.

        Args:
            x: bfloat16 or float16 [..., H].
            input_ids: [...], for a router that looks experts up by token.
            out: Like `x`, and may be `x` itself.
            workspace: At least `workspace_bytes` contiguous bytes, lent for this call and holding anything.
            topk_ids, topk_weights: Contiguous int32 and float32 [..., top_k], to get the router's choices.
            is_padding: bool [...]. These tokens take no routed expert, and their output means nothing.
        """
        if self._why_in_parts() is not None:
            return self._run_in_parts(x, input_ids, is_padding, topk_ids, topk_weights, out, workspace)
        self._check_inputs(x, is_padding)
        call = self._call(apart := self._shared_apart())
        if apart is None:
            return call.launch(x, is_padding, topk_ids, topk_weights, out, workspace)
        shared_output = _shared_output(apart, x)  # First, since `out` may be `x`.
        return call.launch(x, is_padding, topk_ids, topk_weights, out, workspace).add_(shared_output)

    def plan(self, num_tokens: int) -> BlockPlan:
        """How a batch of this size runs."""
        num_tokens = as_integer("num_tokens", num_tokens)
        if (reason := self._why_in_parts()) is not None:
            layer = self.experts
            if isinstance(layer, MoE):
                experts = layer.plan(num_tokens, self.router.top_k)
                workspace_bytes = layer.workspace_bytes(num_tokens, self.router.top_k)
            else:
                experts, workspace_bytes = layer.plan(num_tokens), layer.workspace_bytes()
            return BlockPlan(experts, None, f"Each part runs apart, because {reason}.", workspace_bytes)
        plan = self._call(apart := self._shared_apart()).plan(num_tokens)
        if apart is None:
            return plan
        reason = (
            "they are separate linear layers" if isinstance(self.shared, LinearMlp) else "they have hooks"
        )
        why_apart = f"{plan.why_apart} The shared experts run apart, because {reason}."
        return BlockPlan(plan.experts, None, why_apart.lstrip(), plan.workspace_bytes)

    def workspace_bytes(self, num_tokens: int) -> int:
        """Enough for this many tokens or fewer."""
        return self.plan(num_tokens).workspace_bytes

    def _check_parts(self, local: MoE) -> None:
        """What the library would not see, if they run apart."""
        experts, (num_ids, hidden) = self.experts, self.router.weight.shape
        expert_map = experts.expert_map if isinstance(experts, MoE) else None
        expected = [
            experts.num_experts if expert_map is None else len(expert_map),
            local.hidden if self.to_latent is None else self.to_latent.in_features,
        ]
        if [num_ids, hidden] != expected:
            raise ValueError(
                f"The router's weight has shape {[num_ids, hidden]}, but must be {expected}: a row for each "
                "of the layer's experts, or for each id of the expert_map."
            )
        layers = [part for part in self.modules() if isinstance(part, PackedModule)]
        if any(layer.batch_invariant != local.batch_invariant for layer in layers):
            raise ValueError(
                "batch_invariant is set for only some of the block's layers. Set it for all, or for none."
            )

    def _check_inputs(self, x: torch.Tensor, is_padding: torch.Tensor | None) -> None:
        weight = self.router.weight
        check_tokens(x, weight.shape[1], weight.dtype, weight.device)
        if is_padding is not None:
            check_tensors(is_padding=is_padding)
            if is_padding.dtype != torch.bool or is_padding.shape != x.shape[:-1]:
                raise ValueError(
                    f"is_padding is {is_padding.dtype} {list(is_padding.shape)}, "
                    f"but must be torch.bool {list(x.shape[:-1])}."
                )

    def _why_in_parts(self) -> str | None:
        router, experts = self._modules["router"], self._modules["experts"]
        if self.to_latent is not None:
            return "the routed experts work at a width of their own"
        if not isinstance(experts, MoE):
            return "the experts exchange tokens with other ranks"
        if type(router) is not Router:
            return "the router chooses in a way of its own"
        return "the router or the experts have hooks" if has_hooks(router) or has_hooks(experts) else None

    def _shared_apart(self) -> torch.nn.Module | None:
        shared = self.shared
        return None if isinstance(shared, SharedExperts) and not has_hooks(shared) else shared

    def _call(self, shared_apart: torch.nn.Module | None) -> BlockCall:
        # Straight from the modules' tables, which is microseconds quicker than through their attributes.
        modules: Any = self._modules
        router, experts = modules["router"], modules["experts"]
        shared = modules.get("shared") if shared_apart is None else None
        tensors = router._buffers
        state = BlockState(
            experts._parameters["packed"],
            experts._buffers["expert_map"],
            None if shared is None else shared._parameters["packed"],
            None if shared is None else shared._buffers["weigher"],
            router.top_k,
            router.renormalize,
            router.scoring,
            tensors["selection_bias"],
            router.num_groups,
            router.top_groups,
            router.scale,
            tensors["weight"],
            tensors["bias"],
        )
        return BlockCall(experts._layer, None if shared is None else shared._layer, state)

    def _run_in_parts(
        self,
        x: torch.Tensor,
        input_ids: torch.Tensor | None,
        is_padding: torch.Tensor | None,
        topk_ids: torch.Tensor | None,
        topk_weights: torch.Tensor | None,
        out: torch.Tensor | None,
        workspace: torch.Tensor | None,
    ) -> torch.Tensor:
        try:
            self._check_inputs(x, is_padding)
            ids, weights = self.router(x, input_ids)
            _hand_over("topk_ids", ids, topk_ids)
            _hand_over("topk_weights", weights, topk_weights)
        except (TypeError, ValueError):
            if isinstance(self.experts, ExpertParallelMoE):  # The other ranks wait for this one.
                self.experts._take_part(getattr(x, "dtype", None))
            raise
        if is_padding is not None:
            ids = ids.masked_fill(is_padding[..., None], -1)
        if self.to_latent is None or self.from_latent is None:
            y: torch.Tensor = self.experts(x, ids, weights, workspace=workspace)
        else:
            local = self.experts if isinstance(self.experts, MoE) else self.experts.experts
            narrow = apply_in_own_type(self.to_latent, x).to(token_dtype(local.format))
            y = self.experts(narrow, ids, weights, workspace=workspace)
            y = apply_in_own_type(self.from_latent, y)
        y = (y if self.shared is None else y.add_(_shared_output(self.shared, x))).to(x.dtype)
        _hand_over("out", y, out)
        return y if out is None else out

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if isinstance(self.shared, SharedExperts) and f"{prefix}shared.up.packed" in state_dict:
            self.shared = LinearMlp.in_place_of(self.shared)
        super()._load_from_state_dict(state_dict, prefix, *args)


def _shared_output(shared: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
    y: torch.Tensor = apply_in_own_type(shared, x) if isinstance(shared, SharedExperts) else shared(x)
    return y


def has_hooks(module: Any) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def _check_type(name: str, part: Any, *types: type) -> None:
    if not isinstance(part, types):
        raise TypeError(f"{name} is a {type(part).__name__}, but must be a moesaic.{types[0].__name__}.")


def _hand_over(name: str, result: torch.Tensor, to: torch.Tensor | None) -> None:
    if to is None:
        return
    check_tensors(**{name: to})
    if (to.dtype, to.shape, to.device) != (result.dtype, result.shape, result.device):
        raise ValueError(
            f"{name} is {to.dtype} {list(to.shape)} on {to.device}, "
            f"but must be {result.dtype} {list(result.shape)} on {result.device}."
        )
    to.detach().copy_(result)
