"""An engine's linear layer as ours: whether it can be, and how it is packed and reloaded."""

import itertools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from moesaic._calls.plan import supports
from moesaic._modules.linear import Linear
from moesaic._settings.config import LinearConfig
from moesaic._weights.matrices import Matrices
from moesaic._weights.quantized import STORED_SCALE_FORMATS, quantize
from moesaic.integrations.core.conventions import FP8_BLOCK, Convention
from moesaic.integrations.core.engine import Engine
from moesaic.integrations.core.objections import why_linear_is_slower
from moesaic.integrations.core.parameters import SourceParameters
from moesaic.integrations.core.summary import Service


class LinearShape(NamedTuple):
    """Of this rank's weights."""

    part_sizes: Sequence[int]  # The rows of each matrix that is fused into it.
    in_features: int
    has_bias: bool = False

    @property
    def out_features(self) -> int:
        return sum(self.part_sizes)


def linear_service(engine: Engine, convention: Convention) -> Service:
    if convention.is_plain and (dense_format := engine.settings.dense_format):
        return Service(dense_format, engine.input_format(dense_format, None), is_converted=True)
    return Service(convention.format, engine.input_format(convention.format, convention.input_format))


def shape_objection(engine: Engine, convention: Convention, shape: LinearShape) -> str | None:
    service = linear_service(engine, convention)
    if convention.format == "fp8_block" and any(size % FP8_BLOCK for size in shape.part_sizes[:-1]):
        return f"its parts have {shape.part_sizes} rows, which splits blocks of {FP8_BLOCK}"
    return (
        convention.cut_objection(shape.part_sizes, shape.in_features)
        or supports(
            format=service.format,
            input_format=service.input_format,
            in_features=shape.in_features,
            out_features=shape.out_features,
            num_tokens=engine.max_tokens,
            dtype=engine.dtype,
            gpu=engine.gpu,
        )[1]
    )


def linear_objection(engine: Engine, convention: Convention, shape: LinearShape) -> str | None:
    slower = why_linear_is_slower(
        engine.settings.engine,
        engine.generation,
        convention.format,
        has_bias=shape.has_bias,
        prefers_latency=engine.prefers_latency,
    )
    is_compared = not linear_service(engine, convention).is_converted
    return engine.slower(slower if is_compared else None) or shape_objection(engine, convention, shape)


class PackedLinear:
    """For weights that are quantised, in the checkpoint or on loading."""

    def __init__(self, engine: Engine, convention: Convention, shape: LinearShape) -> None:
        self.service = linear_service(engine, convention)
        self.parameters = SourceParameters(engine, convention)
        self.module: Linear | None = None
        self._engine, self.convention, self._shape = engine, convention, shape

    def creating(self, layer: Any) -> AbstractContextManager[None]:
        (format, input_format, *_), shape = self.service, self._shape
        num_parts = len(shape.part_sizes) if format in STORED_SCALE_FORMATS else 1  # Each keeps its scale.
        config = LinearConfig(format, input_format, shape.in_features, shape.out_features, num_parts)
        return self.parameters.creating(layer, config)

    def pack(self, layer: Any, name: str) -> Linear:
        """The first call builds the module, and later ones rewrite it in place."""
        with self.parameters.packing(layer, name):
            parts = self.parts(layer, stay_apart=self.service.format in STORED_SCALE_FORMATS)
            scale = self.input_scale(layer)
            if self.module is None:
                self.module = Linear(
                    parts,
                    input_format=self.service.input_format,
                    input_scale=scale,
                    batch_invariant=self._engine.is_batch_invariant,
                )
            else:
                self.module.load_weights(parts, input_scale=scale)
        return self.module

    def apply(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        assert self.module is not None
        y: torch.Tensor = self.module(x)
        return y if bias is None else y + bias  # Each call says whether there is one, so none is packed.

    def parts(self, layer: Any, *, stay_apart: bool) -> list[Matrices]:
        if stay_apart and len(sizes := self._shape.part_sizes) > 1:
            bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
            parts = [
                self.convention.matrices(layer, rows=slice(*rows), part=slice(idx, idx + 1))
                for idx, rows in enumerate(bounds)
            ]
        else:
            parts = [self.convention.matrices(layer)]
        if self.service.is_converted:
            return [quantize(w, self.service.format) for w in parts if isinstance(w, torch.Tensor)]
        return parts

    def input_scale(self, layer: Any) -> torch.Tensor | None:
        """The parts read the same tokens, so their scales are equal but for accidents of calibration."""
        if self.service.input_format not in STORED_SCALE_FORMATS:
            return None
        return self.convention.input_scales(layer, self._engine.settings.switch).max()
