"""The library's layer: a configuration bound to a device. It owns no tensors."""

import functools
from typing import Any

import torch

from moesaic._calls.memory import prefer_huge_pages
from moesaic._calls.plan import Plan, from_fields, is_left_to_torch
from moesaic._calls.workspace import fresh_scratch, kept_scratch
from moesaic._native import destroy_with, device_index, lib
from moesaic._settings.arguments import MAX_TOKENS, MAX_TOP_K
from moesaic._settings.config import Config, MoeConfig, Recipe, config_fields, dtype_name, token_dtypes
from moesaic._weights.matrices import LinearWeights, MoeWeights
from moesaic._weights.quantized import QuantizedTensor, as_fields

Tokens = torch.Tensor | QuantizedTensor

_moe_run, _linear_run = lib.moe_run, lib.linear_run


class Layer:
    def __init__(
        self, config: Config, device: torch.device, *options: Any, keeps_workspace: bool = True
    ) -> None:
        """The options are the rest of a Recipe."""
        recipe = Recipe(config, *options)
        # One for each type of token. They take the same packed weights.
        handles: dict[torch.dtype, int] = {}
        for dtype in token_dtypes(config):
            handles[dtype] = lib.layer_create(config_fields(config, dtype), device_index(device), *recipe[1:])
            destroy_with(self, lib.layer_destroy, handles[dtype])
        self.recipe, self.recipe_text = recipe, recipe.to_text()
        self.device, self.handles = device, handles
        self.dtype = next(iter(handles))  # Of the output, when nothing else decides it.
        self.out_features = config.hidden if isinstance(config, MoeConfig) else config.out_features
        self._num_experts = config.num_experts if isinstance(config, MoeConfig) else 1
        self.scratch = kept_scratch(device) if keeps_workspace else fresh_scratch(device)

        # Every call asks, and a look-up here is quicker than planning.
        @functools.lru_cache(maxsize=1024)
        def workspace_bytes(num_tokens: int, top_k: int) -> int:
            plans = (from_fields(lib.layer_plan(handle, num_tokens, top_k)) for handle in handles.values())
            return max(plan.workspace_bytes for plan in plans)

        self.workspace_bytes = workspace_bytes
        self.block_bytes: dict[object, int] = {}  # The same for whole blocks around this layer.

    def plan(self, num_tokens: int, top_k: int) -> Plan:
        return from_fields(lib.layer_plan(self.handles[self.dtype], num_tokens, top_k))

    def new_packed(self) -> torch.Tensor:
        row_bytes = lib.layer_packed_bytes(self.handles[self.dtype])
        packed = torch.empty(self._num_experts, row_bytes, dtype=torch.uint8, device=self.device)
        return prefer_huge_pages(packed)

    def pack(self, weights: MoeWeights | LinearWeights, packed: torch.Tensor) -> None:
        lib.layer_pack(self.handles[self.dtype], weights.fields(self.device), packed)

    def run_moe(
        self,
        packed: torch.Tensor | None,
        expert_map: torch.Tensor | None,
        x: Tokens,
        ids: torch.Tensor,
        weights: torch.Tensor,
        out: torch.Tensor | None,
        workspace: torch.Tensor | None,
    ) -> torch.Tensor:
        if out is None and ids.ndim > 1 and ids.shape[-1] > MAX_TOP_K:
            self.plan(0, ids.shape[-1])  # Refuses it, before the output takes memory.
        handle, rows, out_rows, result = self.prepare_call(x, out)
        if out_rows is not result or ids.ndim != 2:
            ids = routing_as_rows("topk_ids", ids, x.shape)
            weights = routing_as_rows("topk_weights", weights, x.shape)
        if workspace is None:
            workspace = self.scratch(self.workspace_bytes(*ids.shape))
        if ids.is_neg() or weights.is_neg():
            ids, weights = ids.resolve_neg(), weights.resolve_neg()
        _moe_run(handle, packed, rows, ids, weights, expert_map, out_rows, workspace)
        return result

    def run_linear(
        self,
        packed: torch.Tensor | None,
        weight: torch.Tensor | None,
        torch_bias: torch.Tensor | None,
        x: Tokens,
        out: torch.Tensor | None,
        workspace: torch.Tensor | None,
    ) -> torch.Tensor:
        handle, rows, out_rows, result = self.prepare_call(x, out)
        num_tokens = out_rows.shape[0]
        if weight is not None and self.uses_torch(num_tokens):
            lib.linear_check(handle, rows, weight, out_rows)
            _multiply_in_torch(rows, weight, torch_bias, out_rows)
            return result
        if workspace is None:
            workspace = self.scratch(self.workspace_bytes(num_tokens, 1))
        _linear_run(handle, packed, rows, weight, out_rows, workspace)
        return result

    def uses_torch(self, num_tokens: int) -> bool:
        """Whether a linear layer leaves such a batch to torch's product."""
        recipe, on_cpu = self.recipe, self.device.type == "cpu"
        is_free = recipe.engine is None and recipe.max_sms is None and not recipe.batch_invariant
        return is_free and is_left_to_torch(recipe.config.format, num_tokens, on_cpu=on_cpu)

    def prepare_call(
        self, x: Tokens, out: torch.Tensor | None
    ) -> tuple[int, Any, torch.Tensor, torch.Tensor]:
        """The handle to call, `x` and the output as the library takes them, and the output as users do."""
        out_features = self.out_features
        if out is not None and out.is_neg():
            raise ValueError("out is a negated view of its memory, but must be a plain tensor. Leave it out.")
        if isinstance(x, QuantizedTensor):
            if len(x.shape) != 2:
                raise ValueError(
                    f"x has shape {list(x.shape)}, but quantised tokens must be [tokens, hidden]."
                )
            if out is None:
                num_tokens = x.shape[0]
                self._check_tokens(num_tokens)
                out = torch.empty(num_tokens, out_features, dtype=self.dtype, device=self.device)
            return self.handle("out", out.dtype), as_fields(x), out, out

        handle = self.handle("x", x.dtype)
        if x.is_neg():  # DLPack would describe the memory, and drop the sign.
            x = x.resolve_neg()
        if x.ndim == 2:
            if out is None:
                num_tokens = x.shape[0]
                self._check_tokens(num_tokens)
                out = x.new_empty(num_tokens, out_features)
            return handle, x, out, out
        if x.ndim == 0:
            raise ValueError("x has shape [], but must be [..., hidden].")
        self._check_tokens(x.shape[:-1].numel())
        if out is None:
            out = x.new_empty(*x.shape[:-1], out_features)
        return handle, *_as_rows(x, out, out_features), out

    def _check_tokens(self, num_tokens: int) -> None:
        """Has the library refuse too many, before their output takes memory."""
        if num_tokens > MAX_TOKENS:
            self.plan(num_tokens, 1)

    def handle(self, name: str, dtype: torch.dtype) -> int:
        if (handle := self.handles.get(dtype)) is None:
            allowed = " or ".join(map(dtype_name, self.handles))
            raise ValueError(f"{name} has dtype {dtype_name(dtype)}, but must be {allowed}. Convert it.")
        return handle


def _as_rows(x: torch.Tensor, out: torch.Tensor, out_features: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Merges the leading axes. An `x` whose strides do not allow that is copied."""
    *leading_axes, in_features = x.shape
    if out.shape != (*leading_axes, out_features):
        raise ValueError(
            f"out has shape {list(out.shape)}, but must be {[*leading_axes, out_features]}: "
            "a row for each token of x."
        )
    num_tokens = out.numel() // out_features
    try:
        out_rows = out.view(num_tokens, out_features)
    except RuntimeError:
        raise ValueError(
            f"out has shape {list(out.shape)} and strides {list(out.stride())}, but its tokens must be "
            "evenly spaced. Give it memory of its own."
        ) from None
    return x.reshape(num_tokens, in_features), out_rows


def routing_as_rows(name: str, routing: torch.Tensor, x_shape: torch.Size) -> torch.Tensor:
    """Merges the leading axes, by a copy if the strides need one."""
    num_tokens = x_shape[:-1].numel()
    if routing.dim() == 0 or routing.shape[:-1] not in (x_shape[:-1], (num_tokens,)):
        raise ValueError(
            f"{name} has shape {list(routing.shape)}, but must have a row for each token of x, "
            f"whose shape is {list(x_shape)}."
        )
    return routing.reshape(num_tokens, routing.shape[-1])


def _multiply_in_torch(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor
) -> None:
    """With `out=`, autocast leaves the types alone, and autograd refuses whatever needs a gradient."""
    if x.requires_grad or out.requires_grad:
        x, out = x.detach(), out.detach()
    if weight.shape[1] != x.shape[1]:
        weight = weight[:, : x.shape[1]]
    if bias is None:
        torch.mm(x, weight.t(), out=out)
    else:
        torch.addmm(bias, x, weight.t(), out=out)
