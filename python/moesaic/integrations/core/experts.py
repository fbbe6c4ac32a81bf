"""An engine's expert layer as ours: whether it can be, and how it is packed and reloaded."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from moesaic._calls.plan import supports
from moesaic._modules.moe import MoE
from moesaic._settings.activation import Activation
from moesaic._settings.config import MoeConfig
from moesaic._weights.quantized import STORED_SCALE_FORMATS
from moesaic.integrations.core.conventions import Convention
from moesaic.integrations.core.engine import Engine
from moesaic.integrations.core.objections import cut_objection, why_experts_are_slower
from moesaic.integrations.core.parameters import SourceParameters
from moesaic.integrations.core.summary import Service


class ExpertsShape(NamedTuple):
    """Of this rank's experts."""

    hidden: int
    intermediate: int
    num_experts: int
    top_k: int
    activation: Activation
    is_interleaved: bool = False  # Whether gate's and up's rows alternate.
    bias_name: str | None = None  # After w13_ and w2_.

    @property
    def halves(self) -> dict[str, slice]:
        """The rows of w13."""
        size = self.intermediate
        if self.activation.kind == "relu2":
            return {"up": slice(0, size)}
        if self.is_interleaved:
            return {"gate": slice(0, 2 * size, 2), "up": slice(1, 2 * size, 2)}
        return {"gate": slice(0, size), "up": slice(size, 2 * size)}


def experts_objection(engine: Engine, convention: Convention, shape: ExpertsShape) -> str | None:
    slower = why_experts_are_slower(engine.settings.engine, engine.generation, convention.format)
    if reason := engine.slower(slower) or convention.cut_objection([shape.intermediate], shape.hidden):
        return reason
    if reason := convention.cut_objection([shape.hidden], shape.intermediate) or cut_objection(
        convention.format, shape.intermediate
    ):
        return f"{reason}. Try expert parallelism"
    return supports(
        format=convention.format,
        input_format=engine.input_format(convention.format, convention.input_format),
        hidden=shape.hidden,
        intermediate=shape.intermediate,
        num_experts=shape.num_experts,
        top_k=shape.top_k,
        activation=shape.activation,
        num_tokens=engine.max_tokens,
        dtype=engine.dtype,
        gpu=engine.gpu,
    )[1]


class PackedExperts:
    def __init__(self, engine: Engine, convention: Convention) -> None:
        self.service = Service(
            convention.format, engine.input_format(convention.format, convention.input_format)
        )
        self.parameters = SourceParameters(engine, convention)
        self.module: MoE | None = None
        self._engine, self._convention = engine, convention

    def creating(self, layer: Any, shape: ExpertsShape) -> AbstractContextManager[None]:
        has_bias = shape.bias_name is not None
        config = MoeConfig(
            self.service.format,
            self.service.input_format,
            shape.hidden,
            shape.intermediate,
            shape.num_experts,
            shape.activation,
            has_gate_bias=has_bias and "gate" in shape.halves,
            has_up_bias=has_bias,
            has_down_bias=has_bias,
        )
        return self.parameters.creating(layer, config)

    def pack(
        self,
        layer: Any,
        name: str,
        shape: ExpertsShape,
        *,
        expert_map: torch.Tensor | None = None,
        trades_with_ranks: bool = False,
    ) -> MoE:
        """The first call builds the module, and later ones rewrite it in place.

        With one input scale for all experts, a token is rounded once. But ranks may differ in it, if only
        after a reload, so it will not do where they trade experts or rounded tokens.
        """
        with self.parameters.packing(layer, name):
            weights = self._weights(layer, shape, merges_input_scales=not trades_with_ranks)
            if self.module is None:
                self.module = MoE(
                    **weights,
                    activation=shape.activation,
                    input_format=self.service.input_format,
                    expert_map=expert_map,
                    batch_invariant=self._engine.is_batch_invariant,
                )
            else:
                self.module.load_weights(**weights)
        return self.module

    def _weights(self, layer: Any, shape: ExpertsShape, merges_input_scales: bool) -> dict[str, Any]:
        convention, switch = self._convention, self._engine.settings.switch
        weights: dict[str, Any] = {"down": convention.matrices(layer, "w2_")}
        for idx, (name, rows) in enumerate(shape.halves.items()):
            weights[name] = convention.matrices(layer, "w13_", rows, part=slice(idx, idx + 1))
        if shape.bias_name:  # The loaders zero down's on all ranks that share an expert but one.
            first, second = (getattr(layer, prefix + shape.bias_name).data for prefix in ("w13_", "w2_"))
            weights |= {f"{name}_bias": first[:, rows] for name, rows in shape.halves.items()}
            weights["down_bias"] = second
        if self.service.input_format in STORED_SCALE_FORMATS:
            first, second = (
                convention.input_scales(layer, switch, prefix).view(shape.num_experts, -1).amax(1)
                for prefix in ("w13_", "w2_")
            )
            weights["input_scales"] = first.max() if merges_input_scales else first, second
        return weights
