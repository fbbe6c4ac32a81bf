"""What MoE and Linear share as torch modules: packed weights, and how they are moved, copied and saved.

The packed bytes are the same on every device, but are no stored format. Wherever they are saved, a stamp
goes with them, and they are loaded only under an equal one.
"""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch

from moesaic._arguments import as_flag, as_integer, as_name, check_tensors
from moesaic._config import Hints, LinearConfig, MoeConfig, describe_config
from moesaic._fingerprint import layout_fingerprint
from moesaic._layer import Layer
from moesaic._native import DeviceSpec, device_spec, lib, resolve_device
from moesaic._quantized import QuantizedTensor
from moesaic._weights import Matrices

ConfigT = TypeVar("ConfigT", MoeConfig, LinearConfig)
Device = torch.device | str | int


class PackedModule(torch.nn.Module, Generic[ConfigT]):
    _deterministic = True  # For a layer that was pickled without it.
    _tuning: tuple[DeviceSpec, Sequence[Hints]] | None = None  # They hold on such a device alone.

    def __init__(
        self,
        config: ConfigT,
        device: Device,
        engine: str | None,
        max_sms: int | None,
        deterministic: bool = True,
    ) -> None:
        super().__init__()
        self._config: ConfigT = config
        self._engine = None if engine is None else as_name("engine", engine)
        self._max_sms = None if max_sms is None else as_integer("max_sms", max_sms)
        self._deterministic = as_flag("deterministic", deterministic)
        self._layer = self._bind(device)
        self.packed = frozen(self._layer.new_packed())

    @property
    def format(self) -> str:
        return self._config.format

    @property
    def input_format(self) -> str | None:
        return self._config.input_format

    def extra_repr(self) -> str:
        return describe_config(self._config)

    def _bind(self, device: Device) -> Layer:
        device = resolve_device(device)
        hints = self._tuning[1] if self._tuning and self._tuning[0] == device_spec(device) else ()
        return Layer(self._config, device, self._engine, self._max_sms, self._deterministic, hints)

    def _follow(self, hints: Sequence[Hints]) -> None:
        self._tuning = device_spec(self._layer.device), hints
        self._layer = self._bind(self._layer.device)

    def _stamp(self) -> str:
        fingerprint = layout_fingerprint(self.format, self.input_format)
        return f"moesaic {lib.version()}, layout {fingerprint:08x}: {self.extra_repr()}"

    def _check_stamp(self, stamp: str) -> None:
        if stamp != self._stamp():
            raise ValueError(
                f"The saved weights were packed for '{stamp}', but this layer is '{self._stamp()}'. "
                "Build the layer from the model's checkpoint instead."
            )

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
