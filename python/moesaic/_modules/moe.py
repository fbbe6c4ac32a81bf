"""The expert layer, as a torch module."""

from typing import Any

import torch
from torch.compiler import is_compiling

from moesaic._calls.layer import Layer, Tokens
from moesaic._calls.ops import traced_output, traced_tokens
from moesaic._calls.plan import Plan
from moesaic._modules.packed import PackedModule, blame_arguments, choose_device, frozen
from moesaic._settings.activation import Activation
from moesaic._settings.arguments import as_integer, check_tensors
from moesaic._settings.config import MoeConfig
from moesaic._weights.matrices import InputScales, Matrices, MoeWeights


class ExpertsModule(PackedModule[MoeConfig]):
    """What routed and shared experts have in common."""

    @property
    def hidden(self) -> int:
        return self._config.hidden

    @property
    def activation(self) -> Activation:
        return self._config.activation

    def _run(
        self,
        expert_map: torch.Tensor | None,
        x: Tokens,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        out: torch.Tensor | None,
        workspace: torch.Tensor | None,
    ) -> torch.Tensor:
        # Straight from the module's table, which is a microsecond quicker than through its attributes.
        packed = self._parameters["packed"]
        if is_compiling():
            out = traced_output(x, out, self._config.hidden)
            torch.ops.moesaic.moe(
                self._layer.recipe_text,
                packed,
                expert_map,
                *traced_tokens(x),
                topk_ids,
                topk_weights.detach(),
                out,
                workspace,
            )
            return out
        try:
            return self._layer.run_moe(packed, expert_map, x, topk_ids, topk_weights, out, workspace)
        except Exception:
            blame_arguments(x, out, workspace, topk_ids=topk_ids, topk_weights=topk_weights)
            raise


class MoE(ExpertsModule):
    """A layer of experts, for inference. On a GPU, a call is one kernel launch.

    Args:
        gate, up: [E, I, H], each a QuantizedTensor or a plain bfloat16 or float16 tensor. relu2 has no gate.
        down: [E, H, I], in the same format.
        activation: A kind of `Activation`, by name, or an `Activation`.
        gate_bias, up_bias: Floating-point [E, I].
        down_bias: Floating-point [E, H]. It is inside the weighted sum.
        input_format: What the input of each GEMM is rounded to. None keeps 16 bits.
        input_scales: For nvfp4 and fp8_tensor inputs: the first GEMM's and the second's, each [] or [E].
        expert_map: For each id, its expert here, or -1 for one held elsewhere.
        deterministic: False lets large batches on a GPU add their experts in any order, where that is faster.
        device: Where the layer lives. The default is where the weights are.
        engine: "mma", "wgmma", "wgmma_wide", "block_scaled" or "tcgen05", on a GPU. The default suits each
            batch.
        max_sms: The most SMs of a GPU that a call may occupy.
        batch_invariant: Whether a token's bits are to depend on nothing else in its batch, nor on its size.

    Attributes:
        packed: The only copy of the weights, uint8 [E, bytes]. Row e holds all of expert e.
        expert_map: An int32 buffer that every call reads, so it may be rewritten in place. Or None.
    """

    expert_map: torch.Tensor | None

    def __init__(
        self,
        *,
        up: Matrices,
        down: Matrices,
        gate: Matrices | None = None,
        activation: str | Activation = "swiglu",
        gate_bias: torch.Tensor | None = None,
        up_bias: torch.Tensor | None = None,
        down_bias: torch.Tensor | None = None,
        input_format: str | None = None,
        input_scales: InputScales | None = None,
        expert_map: torch.Tensor | None = None,
        deterministic: bool = True,
        device: torch.device | str | int | None = None,
        engine: str | None = None,
        max_sms: int | None = None,
        batch_invariant: bool = False,
    ) -> None:
        weights = MoeWeights(
            up=up,
            down=down,
            gate=gate,
            gate_bias=gate_bias,
            up_bias=up_bias,
            down_bias=down_bias,
            input_scales=input_scales,
        )
        config = weights.config(activation, input_format)
        super().__init__(
            config, choose_device(device, [up, down]), engine, max_sms, deterministic, batch_invariant
        )
        self._set_expert_map(expert_map)
        self._layer.pack(weights, self.packed)

    def _grow(self, num_experts: int, expert_map: torch.Tensor | None) -> None:
        """For a loader that holds only some experts at a time, and gives each further run to `_write`."""
        if num_experts > self.num_experts:
            first = self.packed
            self._config = self._config._replace(num_experts=num_experts)
            self._layer = self._bind(self._layer.device)
            self.packed = frozen(self._layer.new_packed())
            self.packed[: len(first)] = first
        self._set_expert_map(expert_map)

    def _write(self, run: slice, **weights: Any) -> None:
        rows = self.packed[run]
        Layer(self._config._replace(num_experts=len(rows)), self._layer.device).pack(
            MoeWeights(**weights), rows
        )

    def _set_expert_map(self, expert_map: torch.Tensor | None) -> None:
        if expert_map is not None:
            _check_expert_map(expert_map, self.num_experts)
            expert_map = expert_map.to(self._layer.device, torch.int32).resolve_neg().contiguous()
        self.register_buffer("expert_map", expert_map)

    @property
    def intermediate(self) -> int:
        return self._config.intermediate

    @property
    def num_experts(self) -> int:
        return self._config.num_experts

    def forward(
        self,
        x: Tokens,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        *,
        out: torch.Tensor | None = None,
        workspace: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """For each token, the weighted sum of its experts' outputs. Runs on torch's current stream.

        Args:
            x: bfloat16 or float16 [..., H], or a QuantizedTensor [T, H] in the layer's `input_format`.
            topk_ids: int32 or int64 [..., k]. An id that names no expert adds nothing.
            topk_weights: float32, bfloat16 or float16 [..., k].
            out: Like `x`, and may be `x` itself. For quantised tokens: float16, or by default bfloat16.
            workspace: At least `workspace_bytes` contiguous bytes, lent for this call and holding anything.
        """
        return self._run(self._buffers["expert_map"], x, topk_ids, topk_weights, out, workspace)

    def load_weights(
        self,
        *,
        up: Matrices,
        down: Matrices,
        gate: Matrices | None = None,
        gate_bias: torch.Tensor | None = None,
        up_bias: torch.Tensor | None = None,
        down_bias: torch.Tensor | None = None,
        input_scales: InputScales | None = None,
    ) -> None:
        """Replaces the weights in place, so captured graphs see the new ones. A refusal changes nothing.

        The format, the shapes and which biases there are stay as they were built. So does one input scale
        for all experts in the first GEMM.
        """
        weights = MoeWeights(
            up=up,
            down=down,
            gate=gate,
            gate_bias=gate_bias,
            up_bias=up_bias,
            down_bias=down_bias,
            input_scales=input_scales,
        )
        self._layer.pack(weights, self.packed)

    def plan(self, num_tokens: int, top_k: int) -> Plan:
        """How a batch of this size runs."""
        return self._layer.plan(as_integer("num_tokens", num_tokens), as_integer("top_k", top_k))

    def workspace_bytes(self, num_tokens: int, top_k: int) -> int:
        """Enough for any routing of this many tokens or fewer, of any type."""
        return self._layer.workspace_bytes(as_integer("num_tokens", num_tokens), as_integer("top_k", top_k))


def _check_expert_map(expert_map: torch.Tensor, num_experts: int) -> None:
    check_tensors(expert_map=expert_map)
    if expert_map.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"expert_map has dtype {expert_map.dtype}, but must be int32 or int64. Convert it.")
    if expert_map.dim() != 1 or len(expert_map) == 0:
        raise ValueError(
            f"expert_map has shape {list(expert_map.shape)}, but must have an entry for each id."
        )
    for idx, expert_idx in enumerate(expert_map.tolist()):
        if not -1 <= expert_idx < num_experts:
            raise ValueError(
                f"expert_map[{idx}] is {expert_idx}, but must be from 0 to {num_experts - 1}, "
                "or -1 for an expert held elsewhere."
            )
