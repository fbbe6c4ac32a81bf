"""An engine's two linear layers of a shared expert, packed as one of our modules."""

from typing import Any

import torch

from moesaic._modules.shared_experts import SharedExperts
from moesaic.integrations.core.engine import Engine
from moesaic.integrations.core.linear import PackedLinear


class PackedSharedExperts:
    """The engine finishes loading the two layers in either order, so the first waits for the second."""

    def __init__(self, engine: Engine, gate_up: PackedLinear, down: PackedLinear, weigher: Any) -> None:
        """`weigher` is the linear layer whose sigmoid weighs the output, or None."""
        self.module: SharedExperts | None = None
        self._engine, self._gate_up, self._down, self._weigher = engine, gate_up, down, weigher
        self._waiting: dict[PackedLinear, tuple[list[Any], torch.Tensor | None]] = {}

    @property
    def is_half_loaded(self) -> bool:
        return bool(self._waiting)

    def take(self, half: PackedLinear, layer: Any, name: str) -> None:
        """The first pair builds the module, and later ones rewrite it in place."""
        with half.parameters.packing(layer, name):
            self._waiting[half] = half.parts(layer, stay_apart=True), half.input_scale(layer)
            if len(self._waiting) < 2:
                return
            ((gate, up), first), ((down,), second) = map(self._waiting.pop, (self._gate_up, self._down))
            scales = None if first is None or second is None else (first, second)
            if self.module is not None:
                self.module.load_weights(gate=gate, up=up, down=down, input_scales=scales)
                return
            self.module = SharedExperts(
                gate=gate,
                up=up,
                down=down,
                weigher=None if self._weigher is None else self._weigher.weight.data,
                input_format=half.service.input_format,
                input_scales=scales,
                batch_invariant=self._engine.is_batch_invariant,
            )
