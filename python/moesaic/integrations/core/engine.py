"""The engine that a model is being loaded for, and what that decides for all of its layers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch

from moesaic._calls.plan import supports
from moesaic._native import why_no_gpu
from moesaic._settings.config import PLAIN_FORMATS
from moesaic._weights.quantized import STORED_SCALE_FORMATS
from moesaic.checkpoints.inputs import has_tensor_cores
from moesaic.integrations.core.objections import generation_of, why_gpu_is_slower
from moesaic.integrations.core.settings import Settings


@dataclass(frozen=True)
class Engine(ABC):
    settings: Settings

    @property
    @abstractmethod
    def platform(self) -> str:
        """Such as "cuda", "cpu" or "rocm"."""

    @property
    @abstractmethod
    def dtype(self) -> torch.dtype:
        """Of the model's tokens."""

    @property
    @abstractmethod
    def max_tokens(self) -> int: ...

    @property
    @abstractmethod
    def has_dummy_weights(self) -> bool: ...

    @property
    @abstractmethod
    def is_draft(self) -> bool: ...

    @property
    @abstractmethod
    def is_batch_invariant(self) -> bool: ...

    @abstractmethod
    def own_objection(self, kind: str) -> str | None:
        """For the sake of the engine's options, or of its code for this model."""

    @property
    def prefers_latency(self) -> bool:
        """Whether the user has said that small batches matter more than large ones."""
        return False

    @property
    def device(self) -> torch.device:
        return torch.device(self.platform)

    @property
    def gpu(self) -> torch.device | str:
        """What layers are planned for."""
        return self.device

    @property
    def generation(self) -> int:
        return generation_of(self.gpu)

    def objection(self, kind: str) -> str | None:
        """Why no layer of this kind, "experts" or "linear", can be ours."""
        if self.platform not in ("cuda", "cpu"):
            return f"the platform is {self.platform}, but must be CUDA or the CPU"
        if self.platform == "cuda" and (reason := why_no_gpu()):
            return reason
        if self.dtype not in PLAIN_FORMATS:
            return f"the model runs in {self.dtype}, but tokens must be bfloat16 or float16"
        return self.slower(why_gpu_is_slower(self.settings.engine, self.generation)) or self.own_objection(
            kind
        )

    def slower(self, reason: str | None) -> str | None:
        """An objection that the user can overrule."""
        if reason is None or self.settings.even_if_slower:
            return None
        return f"{reason}. {self.settings.switch}_EVEN_IF_SLOWER=1 overrules this"

    def input_format(self, format: str, own: str | None) -> str | None:
        """`own` is the checkpoint's. A format that the user names goes to the layers that can take it."""
        wanted = self.settings.input_format
        if wanted == "none":
            return None
        if wanted == "checkpoint":
            return own
        if self.settings.names_input_format and _can_take(format, own, wanted):
            return wanted
        return own if has_tensor_cores(format, own, self.gpu) else None


def _can_take(format: str, own: str | None, input_format: str) -> bool:
    if input_format in STORED_SCALE_FORMATS and input_format != own:
        return False  # Nothing has calibrated its scales.
    shape = {"in_features": 128, "out_features": 128, "num_tokens": 1}
    return supports(format=format, input_format=input_format, gpu="cpu", **shape)[0]
