"""The MLP that every token takes, as a torch module."""

from typing import Any

import torch

from moesaic._calls.layer import Layer
from moesaic._modules.moe import ExpertsModule, MoE
from moesaic._modules.packed import choose_device, frozen
from moesaic._modules.precision import Conversion, keeping_fp32
from moesaic._modules.router import as_buffer, check_tokens, logits_of
from moesaic._native import lib
from moesaic._settings.activation import Activation
from moesaic._settings.config import MoeConfig, config_fields, token_dtypes
from moesaic._weights.experts import stack_experts
from moesaic._weights.matrices import InputScales, Matrices, MoeWeights, as_matrices


class SharedExperts(ExpertsModule):
    """A block's shared experts. `MoEBlock` cuts them to its routed experts' size, to run in their launch.

    Args:
        gate, up: [I, H], for any I. relu2 has no gate.
        down: [H, I], in the same format.
        weigher: Floating-point [1, H]. The sigmoid of its product with a token weighs the output. It is
            kept as a buffer, and not copied.
        The others: Those of `MoE`, with no axis of experts.
    """

    weigher: torch.Tensor | None

    def __init__(
        self,
        *,
        up: Matrices,
        down: Matrices,
        gate: Matrices | None = None,
        activation: str | Activation = "swiglu",
        weigher: torch.Tensor | None = None,
        gate_bias: torch.Tensor | None = None,
        up_bias: torch.Tensor | None = None,
        down_bias: torch.Tensor | None = None,
        input_format: str | None = None,
        input_scales: InputScales | None = None,
        device: torch.device | str | int | None = None,
        batch_invariant: bool = False,
    ) -> None:
        weights = _as_one_expert(up, down, gate, gate_bias, up_bias, down_bias, input_scales)
        self._whole = weights.config(activation, input_format)
        super().__init__(
            self._whole, choose_device(device, [up, down]), None, None, batch_invariant=batch_invariant
        )
        if (weigher := as_buffer("weigher", weigher)) is not None:
            weigher = weigher.to(self._layer.device)
            if weigher.shape != (1, self.hidden):
                raise ValueError(f"weigher has shape {list(weigher.shape)}, but must be [1, {self.hidden}].")
        self.register_buffer("weigher", weigher)
        self._layer.pack(weights, self.packed)

    @property
    def intermediate(self) -> int:
        return self._whole.intermediate

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """For tokens [..., H]. A block does not call this, since it needs fewer launches."""
        check_tokens(x, self.hidden, self._layer.dtype, self._layer.device)
        shape = (*x.shape[:-1], self._config.num_experts)
        ids = torch.arange(shape[-1], dtype=torch.int32, device=x.device).expand(shape)
        if self.weigher is None:
            weights = x.new_ones(1).expand(shape)
        else:  # In FP64, torch's sigmoid rounds alike wherever in a batch a token is.
            logits = logits_of(x, self.weigher, None, self.batch_invariant)
            weights = logits.double().sigmoid().float().expand(shape)
        return self._run(None, x, ids, weights, None, None)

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
        """As for `MoE`. The weigher is rewritten by `weigher.copy_()`."""
        weights = _as_one_expert(up, down, gate, gate_bias, up_bias, down_bias, input_scales)
        if self._config == self._whole:
            self._layer.pack(weights, self.packed)
            return
        whole = Layer(self._whole, self._layer.device)
        whole.pack(weights, packed := whole.new_packed())
        with torch.inference_mode():  # In which any tensor may be written, however it was made.
            self.packed.copy_(self._cut(packed, self._config))

    def _cut_like(self, experts: MoE) -> None:
        """Only once, and only where the parts could run among those experts."""
        is_alike = (self.format, self.input_format, self.activation) == (
            experts.format,
            experts.input_format,
            experts.activation,
        )
        if not is_alike or self._config != self._whole or self.intermediate == experts.intermediate:
            return
        if num_parts := lib.count_expert_cuts(_fields(self._whole), experts.intermediate):
            config = self._whole._replace(intermediate=experts.intermediate, num_experts=num_parts)
            self.packed = frozen(self._cut(self.packed, config).to(self._layer.device))
            self._config = config
            self._layer = self._bind(self._layer.device)

    def _cut(self, packed: torch.Tensor, config: MoeConfig) -> torch.Tensor:
        parts = Layer(config, torch.device("cpu")).new_packed()
        lib.cut_packed(_fields(self._whole), packed.detach().cpu(), _fields(config), parts)
        return parts

    def _apply(self, fn: Conversion, recurse: bool = True) -> Any:
        return super()._apply(keeping_fp32(fn), recurse)


def _fields(config: MoeConfig) -> dict[str, Any]:
    return config_fields(config, token_dtypes(config)[0])


def _as_one_expert(
    up: Matrices,
    down: Matrices,
    gate: Matrices | None,
    gate_bias: torch.Tensor | None,
    up_bias: torch.Tensor | None,
    down_bias: torch.Tensor | None,
    input_scales: InputScales | None,
) -> MoeWeights:
    matrices = {"up": up, "down": down} | ({} if gate is None else {"gate": gate})
    biases = {"gate_bias": gate_bias, "up_bias": up_bias, "down_bias": down_bias}
    stacks: dict[str, Any] = {
        name: stack_experts([as_matrices(name, each, "[N, K]")]) for name, each in matrices.items()
    }
    stacks |= {name: row[None] for name, bias in biases.items() if (row := as_buffer(name, bias)) is not None}
    return MoeWeights(**stacks, input_scales=input_scales)
