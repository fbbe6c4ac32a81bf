"""Finds the linear layers that a model reaches into, where ours can only be called."""

import inspect
from contextlib import suppress
from typing import Any

import torch
import transformers


class _Zeros(torch.nn.Module):
    """Stands in for a module whose weights are not loaded yet, and notes whether the model asks for them."""

    def __init__(self, module: torch.nn.Module, device: torch.device) -> None:
        super().__init__()
        self._stands_for = module, device  # In a tuple, so that it is no child.
        self.is_read = False

    def forward(self, x: torch.Tensor, *routing: torch.Tensor) -> torch.Tensor:
        return x.new_zeros(*x.shape[:-1], getattr(self._stands_for[0], "out_features", x.shape[-1]))

    def __getattr__(self, name: str) -> Any:
        module, device = self._stands_for
        value = getattr(module, name)
        self.is_read |= name in ("weight", "bias")
        return torch.zeros_like(value, device=device) if isinstance(value, torch.Tensor) else value


def find_read(model: Any, devices: dict[str, torch.device]) -> set[str]:
    """Of these modules, those whose tensors are read in a prefill or in a step of decoding."""
    originals = {name: model.get_submodule(name) for name in devices}
    stand_ins = {name: _Zeros(module, devices[name]) for name, module in originals.items()}
    ids = torch.zeros(1, 2, dtype=torch.long, device=model.device)
    _put(model, stand_ins)
    try:
        with torch.no_grad():
            model(input_ids=ids, use_cache=False)
            with suppress(Exception):  # Some models run only without a cache.
                output = model(input_ids=ids, use_cache=True, return_dict=True)
                model(input_ids=ids[:, :1], **_cache(model, output))
    finally:
        _put(model, originals)
    return {name for name, stand_in in stand_ins.items() if stand_in.is_read}


def _cache(model: Any, output: Any) -> dict[str, Any]:
    """Under the name that this release of transformers gives it."""
    caches = [value for value in output.values() if isinstance(value, transformers.Cache)]
    parameters = inspect.signature(model.forward).parameters
    names = [name for name in ("cache", "cache_params", "past_key_values") if name in parameters]
    return dict(zip(names, caches[:1], strict=False))


def _put(model: Any, modules: dict[str, Any]) -> None:
    for name, module in modules.items():
        model.set_submodule(name, module)
