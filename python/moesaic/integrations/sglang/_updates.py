"""A layer's source parameters between one load and the next.

SGLang opens all layers at once for an update, so memory of their own would hold the model twice. They lie
over the packed weights instead, which the first write therefore spoils. Models keep tables of their
parameters, so each stays the same object throughout.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from moesaic.integrations.core.parameters import SourceParameters, lay_out


class Updates:
    def __init__(self, layer_name: str, parameters: SourceParameters, *, come_whole: bool = False) -> None:
        """If the parameters `come_whole`, one write fills each, but for its padding."""
        self._layer_name, self._parameters, self._come_whole = layer_name, parameters, come_whole
        self._packed: torch.Tensor | None = None
        self._shapes: list[torch.Tensor] = []  # On the meta device.
        self._is_open, self._is_spoiled = True, False
        # How many values each parameter has been offered: in the first load, and since the layer was opened.
        self._in_first_load: Counter[str] = Counter()
        self._offered: Counter[str] = Counter()

    def watching(self, layer: Any, loader: Callable[..., Any]) -> Callable[..., Any]:
        def load(param: torch.Tensor, loaded_weight: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            name = next(name for name in self._parameters.names if getattr(layer, name) is param)
            if not self._is_open:
                raise RuntimeError(
                    f"moesaic has packed and released {name} of {self._layer_name}, so it cannot be written. "
                    "Use update_weights_from_disk, or call begin_weight_update first."
                )
            if self._packed is not None and not self._offered:
                self._is_spoiled = True
                for parameter in self._of(layer):
                    parameter.data.zero_()
            self._offered[name] += loaded_weight.numel()
            return loader(param, loaded_weight, *args, **kwargs)

        return load

    def open(self, layer: Any) -> None:
        if self._packed is None:
            return
        places = lay_out(self._shapes, self._packed.data)
        for parameter, shape, place in zip(self._of(layer), self._shapes, places, strict=True):
            parameter.data = torch.empty_like(shape, device=self._packed.device) if place is None else place
        self._is_open, self._offered = True, Counter()

    def close(self, layer: Any, pack: Callable[[], Any]) -> None:
        """`pack` returns the module. A layer that was offered nothing stays as it was."""
        if self._packed is None:
            self._shapes = [torch.empty_like(parameter.data, device="meta") for parameter in self._of(layer)]
            self._packed, self._in_first_load = pack().packed, self._offered
        elif self._is_spoiled:
            self._check_complete(layer)
            for parameter in self._of(layer):
                parameter.data = parameter.data.clone()
            pack()
        for parameter in self._of(layer):
            parameter.data = parameter.data.new_empty(0)
        self._is_open = self._is_spoiled = False

    def _check_complete(self, layer: Any) -> None:
        for name in self._parameters.names:
            is_optional = "input" in name  # Packing refuses an input scale of zero.
            needed = self._in_first_load[name] or (1 if self._come_whole else getattr(layer, name).numel())
            if self._offered[name] < needed and not is_optional:
                raise ValueError(
                    f"The update holds {self._offered[name]} of the {needed} values of {name} in "
                    f"{self._layer_name}, but moesaic packs a layer whole. Send all of its tensors, or none."
                )

    def _of(self, layer: Any) -> list[torch.Tensor]:
        return [getattr(layer, name) for name in self._parameters.names]
