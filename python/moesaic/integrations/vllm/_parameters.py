"""The parameters that a source makes on a layer, from their creation until we have packed them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from moesaic._config import Config
from moesaic._layer import Layer
from moesaic._module import frozen
from moesaic.integrations.vllm._schemes import Scheme

_ALIGNMENT = 256  # Bytes, as CUDA aligns an allocation.


class SourceParameters:
    def __init__(self, scheme: Scheme, are_dummies: bool) -> None:
        self._scheme, self._are_dummies = scheme, are_dummies
        self._names: list[str] = []

    @contextlib.contextmanager
    def creating(self, layer: Any, config: Config) -> Iterator[None]:
        """`config` is that of the layer which they will be packed into."""
        others = set(layer._parameters)
        yield
        self._names = [name for name, _ in layer.named_parameters(recurse=False) if name not in others]
        if unknown := [name for name in self._names if not self._scheme.knows(name)]:
            raise RuntimeError(
                f"This release of vLLM loads {self._scheme.format} weights with {', '.join(unknown)}, "
                "which moesaic would ignore. Unset MOESAIC_VLLM."
            )
        _move_into_packed_block([getattr(layer, name) for name in self._names], config)
        # vLLM does not notice what a quantised checkpoint lacks, but we refuse NaN. Experts' scales for
        # blocks are left alone, since some of those are padding.
        for scales in self._scales(layer):
            if scales.dtype == torch.float32 and scales.dim() <= 2:
                scales.fill_(torch.nan)

    @contextlib.contextmanager
    def packing(self, layer: Any, layer_name: str) -> Iterator[None]:
        """Leaves empty parameters, which vLLM takes for absent, since models ask them for type and device."""
        if self._are_dummies:  # Their scales are negative or NaN. Those of a later reload are real.
            self._are_dummies = False
            for scales in self._scales(layer):
                scales.fill_(120 if scales.dtype == torch.uint8 else 2**-7)
        try:
            yield
        except ValueError as error:
            raise ValueError(f"moesaic cannot load {layer_name}: {error}") from error
        for name in self._names:
            empty: Any = frozen(getattr(layer, name).data.new_empty(0))
            empty.weight_loader = _refusing_loader(
                f"{name} of {layer_name}", getattr(layer, "expert_map", None)
            )
            layer.register_parameter(name, empty)

    def _scales(self, layer: Any) -> list[torch.Tensor]:
        return [getattr(layer, name).data for name in self._names if "scale" in name]


def _move_into_packed_block(parameters: list[torch.Tensor], config: Config) -> None:
    """Has them share one allocation of the packed tensor's size, all that fit.

    In sleep mode vLLM loads inside a pool, which gives nothing back to the GPU until the end. What a layer
    releases must then be of the right size for the next to be packed into, or the model is held twice.
    """
    free = Layer(config, parameters[0].device).new_packed().view(-1)
    for parameter in sorted(parameters, key=lambda parameter: parameter.nbytes, reverse=True):
        if (size := parameter.nbytes) <= len(free):
            parameter.data = free[:size].view(parameter.dtype).view(parameter.shape).copy_(parameter.data)
            free = free[size + -size % _ALIGNMENT :]


def _refusing_loader(name: str, expert_map: torch.Tensor | None) -> Callable[..., bool]:
    def load(
        param: Any,
        loaded_weight: Any,
        weight_name: Any = None,
        shard_id: Any = None,
        expert_id: int | None = None,
        **_: Any,
    ) -> bool:
        # A reload packs a layer as soon as this rank's experts are in, and goes on to offer the others.
        if expert_map is not None and expert_id is not None and expert_map[expert_id] < 0:
            return False
        raise RuntimeError(
            f"moesaic has packed and released {name}, so it cannot be written. "
            "Change weights with vLLM's reload_weights."
        )

    return load
