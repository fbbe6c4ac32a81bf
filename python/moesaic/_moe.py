"""The expert layer, as a torch module."""

from collections.abc import Callable
from typing import Any

import torch

from moesaic._arguments import as_integer, as_name, check_tensors, refuse_if_given, refuse_input_rounding
from moesaic._layer import Layer, layout_fingerprint
from moesaic._native import lib, resolve_device
from moesaic._plan import Config, Plan
from moesaic._quantized import QuantizedTensor

InputScales = tuple[torch.Tensor, torch.Tensor]


class MoE(torch.nn.Module):
    """A layer of gated experts, for inference. On a GPU, a call is one kernel launch.

    Args:
        gate, up: [E, I, H].
        down: [E, H, I].
        activation: "swiglu".
        device: Where the layer lives. The default is where the weights are.
        engine: "mma" or "wgmma", on a GPU. The default is the best for each batch.
        max_sms: The most SMs of a GPU that a call may occupy.

    The biases, `input_format`, `input_scales`, `expert_map` and `deterministic=False` are refused.

    Attributes:
        packed: The only copy of the weights, uint8 [E, bytes]. Row e holds all of expert e.
    """

    def __init__(
        self,
        *,
        up: QuantizedTensor,
        down: QuantizedTensor,
        gate: QuantizedTensor | None = None,
        activation: str = "swiglu",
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
    ) -> None:
        super().__init__()
        refuse_input_rounding(input_format=input_format)
        refuse_if_given(
            "Map the ids before the call, with -1 for an expert held elsewhere.", expert_map=expert_map
        )
        if not deterministic:
            raise ValueError(
                f"deterministic is {deterministic}, but this release always sums in order. Leave it True."
            )
        _check_quantized(up=up, down=down)
        if device is None and up.device != down.device:
            raise ValueError(f"up is on {up.device}, but down is on {down.device}. Choose one with device=.")

        num_experts, intermediate, hidden = up.shape
        self._config = Config(up.format, hidden, intermediate, num_experts, as_name("activation", activation))
        self._engine = None if engine is None else as_name("engine", engine)
        self._max_sms = None if max_sms is None else as_integer("max_sms", max_sms)
        self._layer = self._bind(up.device if device is None else device)
        packed = torch.empty(self._layer.packed_shape, dtype=torch.uint8, device=self._layer.device)
        self.packed = torch.nn.Parameter(packed, requires_grad=False)
        self.load_weights(
            up=up,
            down=down,
            gate=gate,
            gate_bias=gate_bias,
            up_bias=up_bias,
            down_bias=down_bias,
            input_scales=input_scales,
        )

    @property
    def hidden(self) -> int:
        return self._config.hidden

    @property
    def intermediate(self) -> int:
        return self._config.intermediate

    @property
    def num_experts(self) -> int:
        return self._config.num_experts

    def forward(
        self,
        x: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        *,
        out: torch.Tensor | None = None,
        workspace: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """For each token, the weighted sum of its experts' outputs. Runs on torch's current stream.

        Args:
            x: bfloat16 [..., H].
            topk_ids: int32 or int64 [..., k]. An id that names no expert adds nothing.
            topk_weights: float32, bfloat16 or float16 [..., k].
            out: Like `x`, and may be `x` itself.
            workspace: At least `workspace_bytes` contiguous bytes, lent for this call and holding anything.
        """
        try:
            result = torch.empty_like(x, memory_format=torch.contiguous_format) if out is None else out
            rows = x, topk_ids, topk_weights, result
            if x.ndim != 2 or topk_ids.ndim != 2:
                rows = _as_rows(*rows)
            self._layer.run(self.packed, *rows, workspace)
        except Exception:
            # What is no tensor is named only now, since looking for it would slow every call.
            optional = {
                name: value for name, value in (("out", out), ("workspace", workspace)) if value is not None
            }
            check_tensors(x=x, topk_ids=topk_ids, topk_weights=topk_weights, **optional)
            raise
        return result

    def load_weights(
        self,
        *,
        up: QuantizedTensor,
        down: QuantizedTensor,
        gate: QuantizedTensor | None = None,
        gate_bias: torch.Tensor | None = None,
        up_bias: torch.Tensor | None = None,
        down_bias: torch.Tensor | None = None,
        input_scales: InputScales | None = None,
    ) -> None:
        """Replaces the weights in place, so captured graphs see the new ones. A refusal changes nothing."""
        refuse_if_given(
            "Use a model whose experts have no biases.",
            gate_bias=gate_bias,
            up_bias=up_bias,
            down_bias=down_bias,
        )
        refuse_input_rounding(input_scales=input_scales)
        if gate is None:
            raise ValueError(
                f"gate is None, but {self._config.activation} needs one. Pass it, in the shape of up."
            )
        _check_quantized(gate=gate, up=up, down=down)
        self._layer.pack(gate, up, down, self.packed)

    def plan(self, num_tokens: int, top_k: int) -> Plan:
        """How a batch of this size runs."""
        return self._layer.plan(as_integer("num_tokens", num_tokens), as_integer("top_k", top_k))

    def workspace_bytes(self, num_tokens: int, top_k: int) -> int:
        """Enough for any routing of this many tokens or fewer."""
        return self.plan(num_tokens, top_k).workspace_bytes

    def extra_repr(self) -> str:
        config = self._config
        return (
            f"{config.format}, hidden={config.hidden}, intermediate={config.intermediate}, "
            f"num_experts={config.num_experts}, activation={config.activation}"
        )

    # Moving and copying. The packed bytes are the same on every device, but are no stored format: wherever
    # they are saved, a stamp goes with them, and they are loaded only under an equal one.

    def _bind(self, device: torch.device | str | int) -> Layer:
        return Layer(self._config, resolve_device(device), self._engine, self._max_sms)

    def _stamp(self) -> str:
        return f"moesaic {lib.version()}, layout {layout_fingerprint():08x}: {self.extra_repr()}"

    def _check_stamp(self, stamp: str) -> None:
        if stamp != self._stamp():
            raise ValueError(
                f"The saved weights were packed for '{stamp}', but this layer is '{self._stamp()}'. "
                "Build the layer from the model's checkpoint instead."
            )

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "MoE":
        target = fn(self.packed.new_empty(0))  # Tried on nothing first, so that a refusal changes nothing.
        if target.dtype != torch.uint8:
            raise TypeError(
                f"The packed weights cannot become {target.dtype}. Use .to() or .cuda(), which keep them."
            )
        layer = self._layer if target.device == self._layer.device else self._bind(target.device)
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._layer = layer
        return self

    def get_extra_state(self) -> torch.Tensor:
        return torch.tensor(list(self._stamp().encode()), dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: torch.Tensor) -> None:
        self._check_stamp(bytes(state.tolist()).decode(errors="replace"))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if f"{prefix}packed" in state_dict:  # torch would look at the stamp only after copying.
            if (stamp := state_dict.get(f"{prefix}_extra_state")) is None:
                raise ValueError(
                    f"The state has {prefix}packed without {prefix}_extra_state. Save and load both."
                )
            self.set_extra_state(stamp)
        super()._load_from_state_dict(state_dict, prefix, *args)
        if self.packed.device != self._layer.device:  # assign=True
            self._layer = self._bind(self.packed.device)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_layer": self._stamp()}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._check_stamp(state["_layer"])
        self._layer = self._bind(self.packed.device)


def _check_quantized(**weights: Any) -> None:
    for name, matrices in weights.items():
        if not isinstance(matrices, QuantizedTensor):
            raise TypeError(
                f"{name} is of type {type(matrices).__name__}, but must be a QuantizedTensor. "
                f"Pass moesaic.quantize({name}, 'nvfp4')."
            )
        if len(matrices.shape) != 3:
            raise ValueError(
                f"{name} has shape {list(matrices.shape)}, but must be [E, N, K]. Stack the experts."
            )


def _as_rows(
    x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor, out: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """Merges the leading axes. An input whose strides do not allow that is copied."""
    if x.dim() == 0:
        raise ValueError("x has shape [], but must be [..., hidden].")
    if out.shape != x.shape:
        raise ValueError(f"out has shape {list(out.shape)}, but must be {list(x.shape)}, like x.")
    num_tokens = x.shape[:-1].numel()

    def merged(name: str, routing: torch.Tensor) -> torch.Tensor:
        if routing.dim() == 0 or routing.shape[:-1] not in (x.shape[:-1], (num_tokens,)):
            raise ValueError(
                f"{name} has shape {list(routing.shape)}, but must have a row for each token of x, "
                f"whose shape is {list(x.shape)}."
            )
        return routing.reshape(num_tokens, routing.shape[-1])

    try:
        out_rows = out.view(num_tokens, x.shape[-1])
    except RuntimeError:
        raise ValueError(
            f"out has shape {list(out.shape)} and strides {list(out.stride())}, but its tokens must be "
            "evenly spaced. Give it memory of its own."
        ) from None
    return (
        x.reshape(out_rows.shape),
        merged("topk_ids", topk_ids),
        merged("topk_weights", topk_weights),
        out_rows,
    )
