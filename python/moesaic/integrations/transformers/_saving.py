"""`save_pretrained` of a model with our layers.

A layer keeps only its packed bytes. So its codes are made again, from the checkpoint that it was loaded from,
and what is to be written is first loaded and held to the model, bit for bit.
"""

import copy
import logging
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from moesaic._modules.shared_experts import SharedExperts
from moesaic.checkpoints.dense import Conversion
from moesaic.checkpoints.draft import Draft, check_unused
from moesaic.checkpoints.files import Checkpoint
from moesaic.checkpoints.modules import StoredModule
from moesaic.integrations.transformers._config import Config
from moesaic.integrations.transformers._loading import fill
from moesaic.integrations.transformers._replacement import Replacement
from moesaic.integrations.transformers._rewriting import CPU, Rewriter, is_same, skeleton_like

_logger = logging.getLogger(__name__)

_PICKLE = "torch.save(model, file) keeps the model as it is, for moesaic alone."


class Saver:
    """A model's `save_pretrained`.

    Its reference to the model is weak, since a cycle would keep the weights' memory after `del model`. In
    `from_pretrained(name).save_pretrained(folder)` the model is gone before the call, so there a shallow copy
    of it serves.
    """

    def __init__(
        self, model: Any, shallow_copy: Any, open_source: Callable[[], Checkpoint], dtype: torch.dtype
    ) -> None:
        self._model, self._shallow_copy = weakref.ref(model), shallow_copy
        self._open_source, self._dtype = open_source, dtype

    @classmethod
    def of(cls, model: Any, open_source: Callable[[], Checkpoint], dtype: torch.dtype) -> "Saver":
        return cls(model, copy.copy(model), open_source, dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        model = self._model() or self._shallow_copy
        return Saver, (model, self._shallow_copy, self._open_source, self._dtype)

    def __call__(self, save_directory: str | os.PathLike[str], *, max_shard_size: int | str = "5GB") -> None:
        """Writes a standard checkpoint that loads to the same bits, or else raises and writes nothing."""
        model, folder = self._model() or self._shallow_copy, Path(save_directory)
        check_unused(folder)
        if any(isinstance(module, SharedExperts) for module in model.modules()):
            raise ValueError(
                f"Cannot save {folder}: its shared experts are fused. Load the model without "
                f"fuse_shared_experts, and give that when you load what you saved. {_PICKLE}"
            )
        try:
            rewriter = Rewriter(model, self._open_source(), self._dtype, folder)
            draft = rewriter.draft()
            _check_loads_alike(model, draft, self._dtype)
        except FileNotFoundError as error:
            raise FileNotFoundError(
                f"Saving reads the checkpoint that the model was loaded from, so put that back. {error}"
            ) from error
        except ValueError as error:
            raise ValueError(f"Cannot save {folder}: {error} {_PICKLE}") from error
        draft.write(max_shard_size)
        for caveat in sorted(rewriter.caveats):
            _logger.warning("%s is saved. %s", folder, caveat)


def _check_loads_alike(model: Any, draft: Draft, dtype: torch.dtype) -> None:
    skeleton, keeps_towers = skeleton_like(model, draft, dtype)
    comparison = _Comparison(skeleton, draft, Conversion(), dtype, CPU, keeps_towers=keeps_towers)
    comparison.unmatched = dict(model.state_dict())
    comparison.input_formats = {
        name: getattr(each, "input_format", None) for name, each in model.named_modules()
    }
    comparison.match(fill(skeleton, comparison, Config(), {}).state_dict())
    if comparison.unmatched:
        raise _differs(min(comparison.unmatched))


class _Comparison(Replacement):
    """Holds each layer to the model's as it is built, and drops it."""

    unmatched: dict[str, torch.Tensor]  # Of the model's state.
    input_formats: dict[str, str | None]  # They are the model's, since "auto" depends on the device.

    def match(self, state: dict[str, torch.Tensor]) -> None:
        for key, tensor in state.items():
            if key not in self.unmatched or not is_same(tensor, self.unmatched.pop(key)):
                raise _differs(key)

    def _moe(
        self, name: str, input_format: str | None, device: torch.device, advance: Callable[[], None]
    ) -> torch.nn.Module:
        return self._dropped_if_alike(name, super()._moe(name, self.input_formats.get(name), device, advance))

    def _linear(self, name: str, module: Any, device: torch.device) -> torch.nn.Module:
        return self._dropped_if_alike(name, super()._linear(name, module, device))

    def _linear_formats(self, name: str, stored: StoredModule) -> tuple[str, str | None]:
        return super()._linear_formats(name, stored)[0], self.input_formats.get(name)

    def _dropped_if_alike(self, name: str, layer: torch.nn.Module) -> torch.nn.Module:
        self.match(layer.state_dict(prefix=f"{name}."))
        return torch.nn.Identity()


def _differs(key: str) -> ValueError:
    return ValueError(
        f"{key} would not load as the model has it. Either the model has changed since it was loaded, or the "
        "checkpoint has. Make the change in the 16-bit model, and load that."
    )
