"""Has transformers' `generate` decode one sequence by replaying CUDA graphs, where the model allows.

The prompt is read as ever, into a cache that grows. The steps after it run on a static copy of that cache,
and give it their keys and values at the end.
"""

import copy
import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.generation.utils import GenerateDecoderOnlyOutput

from moesaic._offloading.capture import capture

# Later releases call it so, and warn of the old name.
CACHE = "cache" if hasattr(GenerateDecoderOnlyOutput, "cache") else "past_key_values"

_MAX_STEPS = 1024  # For one graph, since each step's attention reads all of the static cache.

# cuDNN's attention makes a plan for each new length, which takes 40 ms. A graph has only one length.
_FOR_GROWING_CACHE = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def has_only_full_attention(cache: Any) -> bool:
    """A sliding window or a recurrence forgets its earlier states, and keeps count of them on the host."""
    return type(cache) is transformers.DynamicCache and all(
        type(layer) is transformers.DynamicLayer for layer in cache.layers
    )


class Replay:
    """Stands in for the model's `forward` during one call of `generate`, whose prompt has no padding."""

    def __init__(self, model: Any, max_tokens: int) -> None:
        self._model, self._forward = model, model.forward
        self._num_steps = min(max_tokens, _MAX_STEPS)
        self._is_possible = _may_capture(model)
        self._output: Any = None  # The prompt's.
        self._steps: _Steps | None = None
        self.has_replayed = False

    def __enter__(self) -> "Replay":
        # generate reads the signature.
        self._model.forward = functools.wraps(self._forward)(functools.partial(self._call))
        return self

    def __exit__(self, *_: Any) -> None:
        del self._model.forward
        self._end_steps()

    def _call(self, **inputs: Any) -> Any:
        if self._steps is not None and self._steps.is_full():
            self._end_steps()
        if self._steps is not None:
            self._output.logits, self.has_replayed = self._steps.replay(inputs), True
            return copy.copy(self._output)
        if self._output is not None and self._is_possible and has_only_full_attention(inputs.get(CACHE)):
            try:
                self._steps = _Steps(self._forward, self._model.config, inputs, self._num_steps)
            except Exception:  # It waits for the GPU, or takes no static cache, or has no room for one.
                self._is_possible = False
            else:
                self._output.logits = self._steps.first_logits
                return copy.copy(self._output)
        with sdpa_kernel(_FOR_GROWING_CACHE):
            self._output = self._forward(**inputs)
        return self._output

    def _end_steps(self) -> None:
        if self._steps is not None:
            self._steps.extend_cache()
        self._steps = None


class _Steps:
    """The first runs at once, without a graph. It shows that the model never waits for the GPU."""

    def __init__(self, forward: Any, config: Any, inputs: dict[str, Any], num_steps: int) -> None:
        self._cache: Any = inputs[CACHE]
        self._length = self._first = self._cache.get_seq_length()
        self._capacity = self._first + num_steps
        self._static: Any = transformers.StaticCache(config=config, max_cache_len=self._capacity)
        for idx, layer in enumerate(self._cache.layers):
            self._static.update(layer.keys, layer.values, idx)
        inputs = inputs | {CACHE: self._static, "attention_mask": None}
        self._tensors = {key: each.clone() for key, each in inputs.items() if isinstance(each, torch.Tensor)}
        self._step = functools.partial(_logits, forward, inputs | self._tensors)
        self._replay: Callable[[], torch.Tensor] | None = None
        with _refusing_to_wait():
            self.first_logits = self._step()
        self._length += 1

    def is_full(self) -> bool:
        return bool(self._length == self._capacity)

    def replay(self, inputs: dict[str, Any]) -> torch.Tensor:
        for key, tensor in self._tensors.items():
            tensor.copy_(inputs[key])
        self._replay = self._replay or capture(self._step)
        logits = self._replay()
        self._length += 1
        return logits

    def extend_cache(self) -> None:
        new = slice(self._first, self._length)
        for layer, static in zip(self._cache.layers, self._static.layers, strict=True):
            layer.update(static.keys[:, :, new], static.values[:, :, new])


def _may_capture(model: Any) -> bool:
    return bool(model.device.type == "cuda" and model._can_compile_fullgraph)


def _logits(forward: Any, inputs: dict[str, Any]) -> torch.Tensor:
    logits: torch.Tensor = forward(**inputs).logits
    return logits


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Raises RuntimeError at whatever would spoil a capture, and spoils nothing."""
    earlier = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(earlier)
