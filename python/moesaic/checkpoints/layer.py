"""Reads what surrounds a layer's routed experts: the router, shared experts and latent projections."""

from collections.abc import Sequence
from functools import cached_property

import torch

from moesaic._modules.linear import Linear
from moesaic._modules.linear_mlp import LinearMlp
from moesaic._modules.router import Router
from moesaic._modules.shared_experts import SharedExperts
from moesaic._settings.activation import Activation
from moesaic._weights.matrices import Matrices, format_of
from moesaic.checkpoints.block import HashRouter
from moesaic.checkpoints.config import ModelConfig
from moesaic.checkpoints.convert import as_finite, copy_to
from moesaic.checkpoints.dense import (
    LinearArguments,
    beside_experts,
    build_linear,
    linear_arguments,
    linear_format,
)
from moesaic.checkpoints.experts import ExpertsReader, cuts, oriented
from moesaic.checkpoints.families import MLP_NAMES, TEXT_PREFIXES
from moesaic.checkpoints.files import Checkpoint
from moesaic.checkpoints.modules import StoredModule, check_shape, find_key, read_floats, read_module
from moesaic.checkpoints.share import WHOLE, Split, shared_channels


class LayerReader(ExpertsReader):
    config: ModelConfig

    def __init__(
        self,
        checkpoint: Checkpoint,
        config: ModelConfig,
        layer: int,
        device: torch.device,
        *,
        tp: Split = WHOLE,
        ep: Split = WHOLE,
    ) -> None:
        own = [prefix.format(layer=layer) for prefix in config.family.prefixes]
        self._prefixes = own + [
            text + prefix.removeprefix("model.") for text in TEXT_PREFIXES for prefix in own
        ]
        self._layer = layer
        layouts = [layout.under(prefix) for prefix in self._prefixes for layout in config.family.layouts]
        super().__init__(checkpoint, config.of_layer(layer), layouts, device, tp=tp, ep=ep)

    @cached_property
    def _prefix(self) -> str:
        """Of all the layer's keys."""
        routers = self.config.family.routers
        found = (p for p in self._prefixes for router in routers if find_key(self._checkpoint, p + router))
        return next(found, self._prefixes[0])

    @property
    def layer(self) -> int:
        return self._layer

    def router(self, dtype: torch.dtype) -> Router:
        """It is whole on every rank."""
        config, family = self.config, self.config.family
        stored = self._module(family.routers, [config.num_experts, config.hidden], family.has_biases)
        dtype = (
            _exact_dtype(stored, dtype) if family.has_fp32_logits or stored.kind == torch.float32 else dtype
        )
        weight = self._copy(stored.place, stored.weights, dtype)
        if self._layer in config.hash_layers:
            return HashRouter(weight, self._hash_table(), scale=config.routing.scale)

        bias = selection_bias = None
        if family.has_biases and stored.bias is not None:
            bias = self._copy(f"The bias of {stored.place}", stored.bias, dtype)
        if keys := [self._prefix + name for name in family.selection_biases]:
            key = self._checkpoint.first_present(keys) or keys[0]
            values = read_floats(self._checkpoint, key, [config.num_experts])
            selection_bias = self._copy(self._checkpoint.place(key), values, torch.float32)
        return Router(weight, bias=bias, selection_bias=selection_bias, **config.routing._asdict())

    def shared(
        self, dense_format: str | None, input_format: str | None, dtype: torch.dtype
    ) -> SharedExperts | LinearMlp | None:
        """This rank's channels of the shared experts, which are dealt among all ranks, if it gets any."""
        config = self.config
        if not (stored := self.stored_shared()):
            return None
        formats = {role: linear_format(module, dense_format, dtype) for role, module in stored.items()}
        channels = shared_channels(config.shared_intermediate, formats.values(), tp=self._tp, ep=self._ep)
        if channels is None:
            return None
        stored["down"] = stored["down"] if channels.start == 0 else stored["down"]._replace(bias=None)
        weigher = self.weigher(dtype)
        parts = {
            role: linear_arguments(
                module,
                formats[role],
                beside_experts(module, input_format),
                self._device,
                *cuts(role, channels),
            )
            for role, module in stored.items()
        }
        try:
            return as_shared_experts(parts, config.activation, weigher)
        except ValueError as error:
            raise ValueError(f"Cannot load {stored['up'].place} and its neighbours: {error}") from error

    def stored_shared(self) -> dict[str, StoredModule]:
        """The shared experts' matrices by role, if there are any."""
        config = self.config
        return {
            role: self._module(
                [f"{config.family.shared}.{name}" for name in MLP_NAMES[role]],
                oriented(role, config.shared_intermediate, config.hidden),
            )
            for role in (self._roles if config.shared_intermediate else ())
        }

    def weigher(self, dtype: torch.dtype) -> torch.Tensor | None:
        """The shared experts' gate."""
        if (name := self.config.family.shared_gate) is None:
            return None
        gate = self._module([name], [1, self.config.hidden])
        return self._copy(gate.place, gate.weights, _exact_dtype(gate, dtype))

    def latent(
        self, dense_format: str | None, input_format: str | None, dtype: torch.dtype
    ) -> tuple[Linear, Linear] | None:
        """Both are whole on every rank. The second is linear, so the ranks' parts still add up."""
        if (latent := self.config.latent) is None:
            return None
        first = self._module(["fc1_latent_proj"], [latent, self.config.hidden])
        second = self._module(["fc2_latent_proj"], [self.config.hidden, latent])
        second = second if self._tp.rank == self._ep.rank == 0 else second._replace(bias=None)
        to_latent, from_latent = (
            self._linear(stored, linear_format(stored, dense_format, dtype), input_format)
            for stored in (first, second)
        )
        return to_latent, from_latent

    def _linear(self, stored: StoredModule, format: str, input_format: str | None, *part: slice) -> Linear:
        return build_linear(stored, format, beside_experts(stored, input_format), self._device, *part)

    def _module(self, names: Sequence[str], shape: Sequence[int], needs_bias: bool = False) -> StoredModule:
        """Under whichever of its names the checkpoint has."""
        modules = [self._prefix + name for name in names]
        module = next((module for module in modules if find_key(self._checkpoint, module)), modules[0])
        return read_module(self._checkpoint, self.config.scheme, module, shape, needs_bias=needs_bias)

    def _copy(self, place: str, stored: Matrices, dtype: torch.dtype) -> torch.Tensor:
        values = stored if isinstance(stored, torch.Tensor) else stored.dequantize()
        return as_finite(place, values, self._device, dtype)

    def _hash_table(self) -> torch.Tensor:
        key, config = f"{self._prefix}gate.tid2eid", self.config
        table, place = self._checkpoint.tensor(key).long(), self._checkpoint.place(key)
        check_shape(place, table.shape, [*table.shape[:1], config.top_k])
        if ((table < 0) | (table >= config.num_experts)).any():
            raise ValueError(f"{place} names experts outside 0 to {config.num_experts - 1}. Fetch it again.")
        return copy_to(table, self._device).int()


def _exact_dtype(stored: StoredModule, dtype: torch.dtype) -> torch.dtype:
    """The tokens' type if that holds its weights, since the product is then the fastest."""
    return dtype if stored.kind == dtype else torch.float32


def as_shared_experts(
    parts: dict[str, LinearArguments], activation: Activation, weigher: torch.Tensor | None
) -> SharedExperts | LinearMlp:
    """One expert has one format, and rounds its input once for both gate and up."""
    gate, up, down = parts.get("gate"), parts["up"], parts["down"]
    formats = {(format_of(part.weight), part.input_format) for part in parts.values()}
    if len(formats) > 1 or (gate is not None and gate.input_scale != up.input_scale):
        return LinearMlp(
            None if gate is None else gate.build(), up.build(), down.build(), activation, weigher
        )
    return SharedExperts(
        gate=None if gate is None else gate.weight,
        up=up.weight,
        down=down.weight,
        activation=activation,
        weigher=weigher,
        gate_bias=None if gate is None else gate.bias,
        up_bias=up.bias,
        down_bias=down.bias,
        input_format=up.input_format,
        input_scales=None
        if up.input_scale is None or down.input_scale is None
        else (up.input_scale, down.input_scale),
    )
