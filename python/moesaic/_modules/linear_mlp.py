"""Shared experts as separate linear layers: where their formats differ, or the first release saved them."""

import warnings

import torch

from moesaic._modules.linear import Linear
from moesaic._modules.precision import KeepsFp32
from moesaic._modules.router import logits_of
from moesaic._modules.shared_experts import SharedExperts
from moesaic._settings.activation import Activation
from moesaic._weights.experts import activate, encode, token_dtype
from moesaic._weights.quantized import STORED_SCALE_FORMATS


class LinearMlp(KeepsFp32):
    weigher: torch.Tensor | None  # [1, H]. The sigmoid of its product weighs the output.

    def __init__(
        self,
        gate: Linear | None,
        up: Linear,
        down: Linear,
        activation: Activation,
        weigher: torch.Tensor | None,
    ) -> None:
        super().__init__()
        self.gate, self.up, self.down, self.activation = gate, up, down, activation
        self.register_buffer("weigher", weigher)

    @classmethod
    def in_place_of(cls, shared: SharedExperts) -> "LinearMlp":
        """With room for the same weights, which a state dict is about to bring."""
        warnings.warn(
            "This state holds its shared experts as separate linear layers, so the block now runs them that "
            "way, in more launches. Capture any CUDA graph of it again. load_moe gives a block that runs "
            "them together.",
            stacklevel=2,
        )
        whole = shared._whole

        def empty(in_features: int, out_features: int, has_bias: bool) -> Linear:
            zeros = torch.zeros((), dtype=torch.bfloat16, device=shared.packed.device)
            return Linear(
                encode(zeros.expand(out_features, in_features), whole.format),
                bias=zeros.expand(out_features) if has_bias else None,
                input_format=whole.input_format,
                input_scale=1.0 if whole.input_format in STORED_SCALE_FORMATS else None,
                batch_invariant=shared.batch_invariant,
            )

        gate = (
            None
            if whole.activation.kind == "relu2"
            else empty(whole.hidden, whole.intermediate, whole.has_gate_bias)
        )
        up = empty(whole.hidden, whole.intermediate, whole.has_up_bias)
        down = empty(whole.intermediate, whole.hidden, whole.has_down_bias)
        return cls(
            gate, up, down, whole.activation, None if shared.weigher is None else shared.weigher.float()
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # torch may round an element by its place in the batch. In FP64, the next rounding hides that.
        wide = torch.float64 if self.up.batch_invariant else torch.float32
        gate = None if self.gate is None else apply_in_own_type(self.gate, x).to(wide)
        y = apply_in_own_type(
            self.down, activate(self.activation, gate, apply_in_own_type(self.up, x).to(wide))
        )
        if self.weigher is None:
            return y
        return y * logits_of(x, self.weigher, None, self.up.batch_invariant).to(wide).sigmoid().float()


def apply_in_own_type(layer: Linear | SharedExperts, x: torch.Tensor) -> torch.Tensor:
    """That of FP16 tokens could not hold every intermediate."""
    y: torch.Tensor = layer(x.to(token_dtype(layer.format)))
    return y
