"""The parameters into which an engine loads a layer's checkpoint tensors, until we have packed them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from moesaic._calls.layer import Layer
from moesaic._settings.config import Config
from moesaic.integrations.core.conventions import Convention
from moesaic.integrations.core.engine import Engine

_ALIGNMENT = 256  # Bytes, as CUDA aligns an allocation.


class SourceParameters:
    def __init__(self, engine: Engine, convention: Convention) -> None:
        self.names: list[str] = []
        self._settings, self._convention = engine.settings, convention
        self._are_dummies = engine.has_dummy_weights

    @contextlib.contextmanager
    def creating(self, layer: Any, config: Config) -> Iterator[None]:
        """`config` is that of the layer which they will be packed into."""
        others = set(layer._parameters)
        yield
        created = layer.named_parameters(recurse=False)
        self.adopt(layer, [name for name, parameter in created if name not in others and parameter.numel()])
        parameters = [getattr(layer, name) for name in self.names]
        # In sleep mode vLLM loads inside a pool, which gives nothing back to the GPU until the end. What a
        # layer releases must then be of the right size for the next to be packed into.
        block = Layer(config, parameters[0].device).new_packed()
        for parameter, place in zip(parameters, lay_out(parameters, block), strict=True):
            if place is not None:
                parameter.data = place.copy_(parameter.data)

    def adopt(self, layer: Any, names: list[str]) -> None:
        """Takes charge of parameters that nothing has been loaded into yet."""
        self.names = names
        if unknown := [name for name in names if not self._convention.knows(name)]:
            raise RuntimeError(
                f"This release of {self._settings.engine} loads {self._convention.format} weights with "
                f"{', '.join(unknown)}, which moesaic would ignore. Unset {self._settings.switch}."
            )
        # The engines do not notice what a quantised checkpoint lacks, but we refuse NaN. Experts' scales for
        # blocks are left alone, since some of those are padding.
        for scales in self._scales(layer):
            if scales.dtype == torch.float32 and scales.dim() <= 2:
                scales.fill_(torch.nan)

    @contextlib.contextmanager
    def packing(self, layer: Any, layer_name: str) -> Iterator[None]:
        if self._are_dummies:  # Their scales are negative or NaN. Those of a later reload are real.
            self._are_dummies = False
            for scales in self._scales(layer):
                scales.fill_(120 if scales.dtype == torch.uint8 else 2**-7)
        try:
            yield
        except ValueError as error:
            raise ValueError(f"moesaic cannot load {layer_name}: {error}") from error

    def _scales(self, layer: Any) -> list[torch.Tensor]:
        return [getattr(layer, name).data for name in self.names if "scale" in name]


def lay_out(tensors: list[torch.Tensor], block: torch.Tensor) -> list[torch.Tensor | None]:
    """For each, a view of the block's bytes with its shape and type, or None. The largest get one first."""
    free, places = block.view(-1), dict[int, torch.Tensor]()
    for idx, tensor in sorted(enumerate(tensors), key=lambda each: each[1].nbytes, reverse=True):
        if (size := tensor.nbytes) <= len(free):
            places[idx] = free[:size].view(tensor.dtype).view(tensor.shape)
            free = free[size + -size % _ALIGNMENT :]
    return list(map(places.get, range(len(tensors))))
