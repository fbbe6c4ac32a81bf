"""What MoE and Linear share as torch modules: packed weights, and how they are moved, copied and saved.

The packed bytes are the same on every device. Wherever they are saved, a stamp goes with them.
"""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch

from moesaic._calls.layer import Layer
from moesaic._modules.saved import as_current, read_stamp, stamp_of
from moesaic._native import DeviceSpec, device_spec, resolve_device
from moesaic._settings.arguments import as_flag, as_integer, as_name, check_tensors
from moesaic._settings.config import Hints, LinearConfig, MoeConfig, describe_config
from moesaic._weights.matrices import Matrices
from moesaic._weights.quantized import QuantizedTensor

ConfigT = TypeVar("ConfigT", MoeConfig, LinearConfig)
Device = torch.device | str | int


class PackedModule(torch.nn.Module, Generic[ConfigT]):
    _deterministic, _batch_invariant = True, False  # For a layer that was pickled without them.
    _tuning: tuple[DeviceSpec, Sequence[Hints]] | None = None  # They hold on such a device alone.

    def __init__(
        self,
        config: ConfigT,
        device: Device,
        engine: str | None,
        max_sms: int | None,
        deterministic: bool = True,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__()
        self._config: ConfigT = config
        self._engine = None if engine is None else as_name("engine", engine)
        self._max_sms = None if max_sms is None else as_integer("max_sms", max_sms)
        self._deterministic = as_flag("deterministic", deterministic)
        self._batch_invariant = as_flag("batch_invariant", batch_invariant)
        options = self._engine, self._max_sms, self._deterministic, (), self._batch_invariant
        self._layer = Layer(config, resolve_device(device), *options)
        self.packed = frozen(self._layer.new_packed())

    @property
    def format(self) -> str:
        return self._config.format

    @property
    def input_format(self) -> str | None:
        return self._config.input_format

    @property
    def batch_invariant(self) -> bool:
        return self._batch_invariant

    def extra_repr(self) -> str:
        return describe_config(self._config)

    def _bind(self, device: Device) -> Layer:
        """For a layer that may have moved. Options that are for another kind of device lie idle."""
        device = resolve_device(device)
        hints = self._tuning[1] if self._tuning and self._tuning[0] == device_spec(device) else ()
        on_cpu = device.type == "cpu"
        engine = self._engine if on_cpu == (self._engine == "cpu") else None
        max_sms = None if on_cpu else self._max_sms
        return Layer(self._config, device, engine, max_sms, self._deterministic, hints, self._batch_invariant)

    def _follow(self, hints: Sequence[Hints]) -> None:
        self._tuning = device_spec(self._layer.device), hints
        self._layer = self._bind(self._layer.device)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        for parameter in self.parameters():
            target = fn(parameter.new_empty(0))  # Tried on nothing first, so that a refusal changes nothing.
            if target.dtype != parameter.dtype:
                raise TypeError(
                    f"The layer's {self.format} weights cannot become {target.dtype}. "
                    "Move it with .to(device), or build another from converted weights."
                )
        layer = self._layer if target.device == self._layer.device else self._bind(target.device)
        # All are moved before any is replaced, so that running out of memory changes nothing either.
        moved = {tensor: fn(tensor) for tensor in (*self.parameters(False), *self.buffers(False))}
        super()._apply(lambda tensor: moved[tensor] if tensor in moved else fn(tensor), recurse)  # type: ignore[no-untyped-call]
        self._layer = layer
        return self

    def get_extra_state(self) -> torch.Tensor:
        return torch.tensor(list(stamp_of(self._config).encode()), dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: torch.Tensor) -> None:
        read_stamp(_text(state), self._config)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if (key := f"{prefix}packed") in state_dict:  # torch would look at the stamp only after copying.
            if (stamp := state_dict.get(f"{prefix}_extra_state")) is None:
                raise ValueError(f"The state has {key} without {prefix}_extra_state. Save and load both.")
            state_dict = state_dict | {key: as_current(state_dict[key], _text(stamp), self._config)}
        super()._load_from_state_dict(state_dict, prefix, *args)
        if self.packed.device != self._layer.device:  # assign=True
            self._layer = self._bind(self.packed.device)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_layer": stamp_of(self._config)}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.packed.data = as_current(self.packed.data, state["_layer"], self._config)
        self._layer = self._bind(self.packed.device)


def make_batch_invariant(model: torch.nn.Module) -> None:
    """For a loader: as if each of the model's layers had been built so."""
    for module in model.modules():
        if isinstance(module, PackedModule):
            module._batch_invariant = True
            module._layer = module._bind(module._layer.device)


def _text(stamp: torch.Tensor) -> str:
    return bytes(stamp.tolist()).decode(errors="replace")


def frozen(tensor: torch.Tensor) -> torch.nn.Parameter:
    return torch.nn.Parameter(tensor, requires_grad=False)


def choose_device(device: Device | None, weights: Sequence[Matrices]) -> Device:
    """The default is where the weights are."""
    if device is not None:
        return device
    if len(devices := {str(matrices.device) for matrices in weights}) > 1:
        raise ValueError(f"The weights are on {' and '.join(sorted(devices))}. Choose one with device=.")
    return weights[0].device


def blame_arguments(x: Any, out: Any, workspace: Any, **others: Any) -> None:
    """Names what is no tensor, once a call has failed. Looking for it beforehand would slow every call."""
    if not isinstance(x, QuantizedTensor):
        check_tensors(x=x)
    optional = {"out": out, "workspace": workspace}
    check_tensors(**others, **{name: value for name, value in optional.items() if value is not None})
