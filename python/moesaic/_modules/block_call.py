"""A call of a whole block, as the library takes it. Eager calls and torch.compile's both come here."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.compiler import is_compiling

from moesaic._calls.layer import Layer
from moesaic._calls.ops import WRITTEN, layer_for, operator, traced_output
from moesaic._calls.plan import Plan, from_fields
from moesaic._modules.packed import blame_arguments
from moesaic._modules.router import is_left_to_cublas, multiply_in_cublas
from moesaic._native import lib

_ALIGNMENT = 256
_MAX_KEPT_SIZES = 1024


@dataclass(frozen=True)
class BlockPlan:
    """The values may change with each release."""

    experts: Plan  # Of the routed experts' launch.
    num_launches: int | None  # On a CPU, steps. None where some of them are another module's.
    why_apart: str  # A sentence for each part that is not inside that launch.
    workspace_bytes: int  # Suffices for every smaller batch too.


class BlockState(NamedTuple):
    """All of a block but its layers' handles, in the library's order."""

    packed: torch.Tensor
    expert_map: torch.Tensor | None
    shared_packed: torch.Tensor | None
    weigher: torch.Tensor | None
    top_k: int
    renormalize: bool
    scoring: str
    selection_bias: torch.Tensor | None
    num_groups: int
    top_groups: int
    scale: float
    weight: torch.Tensor
    bias: torch.Tensor | None


class BlockCall(NamedTuple):
    experts: Layer
    shared: Layer | None
    state: BlockState

    def fields(self, handle: int) -> tuple[Any, ...]:
        shared_handle = None if self.shared is None else self.shared.handles[self.shared.dtype]
        return handle, *self.state[:2], shared_handle, *self.state[2:]

    def plan(self, num_tokens: int) -> BlockPlan:
        uses_cublas = self._uses_cublas(num_tokens)
        fields = self.fields(self.experts.handles[self.experts.dtype])
        plan_fields, num_launches, why_apart = lib.block_plan(fields, num_tokens, uses_cublas)
        plan = from_fields(plan_fields)
        workspace_bytes = plan.workspace_bytes + (self._logits_bytes(num_tokens) + _ALIGNMENT) * uses_cublas
        return BlockPlan(
            replace(plan, workspace_bytes=workspace_bytes),
            num_launches + uses_cublas,
            str(why_apart),
            workspace_bytes,
        )

    def launch(
        self,
        x: torch.Tensor,
        is_padding: torch.Tensor | None = None,
        topk_ids: torch.Tensor | None = None,
        topk_weights: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
        workspace: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if is_compiling():
            out = traced_output(x, out, x.shape[-1])
            recipes = self.experts.recipe_text, None if self.shared is None else self.shared.recipe_text
            torch.ops.moesaic.block(
                *recipes, *self.state, x.detach(), is_padding, topk_ids, topk_weights, out, workspace
            )
            return out
        try:
            return self.run(x, is_padding, topk_ids, topk_weights, out, workspace)
        except Exception:
            choices = {"topk_ids": topk_ids, "topk_weights": topk_weights}
            blame_arguments(
                x, out, workspace, **{name: each for name, each in choices.items() if each is not None}
            )
            raise

    def run(
        self,
        x: torch.Tensor,
        is_padding: torch.Tensor | None,
        topk_ids: torch.Tensor | None,
        topk_weights: torch.Tensor | None,
        out: torch.Tensor | None,
        workspace: torch.Tensor | None,
    ) -> torch.Tensor:
        handle, rows, out_rows, result = self.experts.prepare_call(x, out)
        num_tokens, logits = out_rows.shape[0], None
        if workspace is None:
            workspace = self.experts.scratch(self._workspace_bytes(num_tokens))
        if self._uses_cublas(num_tokens):
            logits, workspace = self._take_logits(workspace, num_tokens)
            multiply_in_cublas(rows.detach(), self.state.weight, self.state.bias, logits)
        if x.ndim != 2:
            leading_axes = x.shape[:-1]
            topk_ids, topk_weights = (
                _as_rows("topk_ids", topk_ids, leading_axes),
                _as_rows("topk_weights", topk_weights, leading_axes),
            )
        flags = None if is_padding is None else is_padding.reshape(-1).contiguous().view(torch.uint8)
        lib.block_run(self.fields(handle), rows, logits, flags, out_rows, topk_ids, topk_weights, workspace)
        return result

    def _uses_cublas(self, num_tokens: int) -> bool:
        return is_left_to_cublas(num_tokens, self.experts.device, self.experts.recipe.batch_invariant)

    def _logits_bytes(self, num_tokens: int) -> int:
        return num_tokens * self.state.weight.shape[0] * torch.float32.itemsize

    def _workspace_bytes(self, num_tokens: int) -> int:
        """Every call asks, and a look-up is quicker than planning."""
        sizes = self.experts.block_bytes
        key = num_tokens, self.state.top_k, self.shared and self.shared.recipe_text
        if (size := sizes.get(key)) is None:
            if len(sizes) >= _MAX_KEPT_SIZES:
                sizes.clear()
            size = sizes[key] = self.plan(num_tokens).workspace_bytes
        return size

    def _take_logits(self, workspace: torch.Tensor, num_tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Room for them, and the rest of the workspace."""
        needed = self._workspace_bytes(num_tokens)
        if (
            workspace.nbytes < needed
            or not workspace.is_contiguous()
            or workspace.device != self.experts.device
        ):
            raise ValueError(
                f"workspace has {workspace.nbytes} bytes on {workspace.device}, but {num_tokens} tokens "
                f"need {needed} contiguous ones on {self.experts.device}. Lend the workspace_bytes of the "
                "largest batch, or split the batch."
            )
        memory = workspace.detach().view(-1).view(torch.uint8)[-workspace.data_ptr() % _ALIGNMENT :]
        num_bytes = self._logits_bytes(num_tokens)
        return memory[:num_bytes].view(torch.float32).view(num_tokens, -1), memory[num_bytes:]


def _as_rows(name: str, choices: torch.Tensor | None, leading_axes: torch.Size) -> torch.Tensor | None:
    if choices is None:
        return None
    if choices.ndim == 0 or choices.shape[:-1] != leading_axes or not choices.is_contiguous():
        raise ValueError(
            f"{name} has shape {list(choices.shape)} and strides {list(choices.stride())}, but must be "
            f"contiguous, with top_k for each of x's {list(leading_axes)} tokens."
        )
    return choices.view(leading_axes.numel(), choices.shape[-1])


@operator(
    "block",
    "str recipe, str? shared_recipe, Tensor packed, Tensor? expert_map, Tensor? shared_packed, "
    "Tensor? weigher, int top_k, bool renormalize, str scoring, Tensor? selection_bias, int num_groups, "
    "int top_groups, float scale, Tensor weight, Tensor? bias, Tensor x, Tensor? is_padding, "
    f"Tensor(c!)? topk_ids, Tensor(d!)? topk_weights, {WRITTEN}",
)
def _block(recipe: str, shared_recipe: str | None, *arguments: Any) -> None:
    num_fields = len(BlockState._fields)
    state = BlockState(*arguments[:num_fields])
    shared = None if shared_recipe is None else layer_for(shared_recipe, state.packed.device)
    BlockCall(layer_for(recipe, state.packed.device), shared, state).run(*arguments[num_fields:])
