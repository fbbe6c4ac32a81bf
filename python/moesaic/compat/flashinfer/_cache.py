"""Converted weights, kept for as long as the memory that they came from, and no older than its contents.

They are found by storage and view. Not by the tensor object, since callers make views afresh for each call,
and not by address, since torch hands a freed one out again.
"""

import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import torch

from moesaic._settings.arguments import check_tensors
from moesaic._weights.watch import Stamp, Watch

_SUSPECT_MISSES = 16  # So many conversions in a row are no reload of a model.


class Converted(Protocol):
    def __init__(self, options: Any, *sources: torch.Tensor) -> None: ...

    def reload(self, *sources: torch.Tensor) -> None:
        """In place, for the graphs that have captured it."""


_ConvertedT = TypeVar("_ConvertedT", bound=Converted)
_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Memory:
    """A storage that weights have come from. What was converted from it is freed with it."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.watch = Watch()
        self.storage = weakref.ref(storage, functools.partial(self._forget, id(storage)))

    def _forget(self, storage_id: int, _: object) -> None:
        # It may run in any thread, between any two statements, so it takes no lock.
        _memories.pop(storage_id, None)
        for key in list(_entries):
            if any(view.memory is self for view in key.views):
                _entries.pop(key, None)


class _View(NamedTuple):
    memory: _Memory
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def tensor(self) -> torch.Tensor | None:
        """None once the memory is gone, or has been resized away."""
        storage = self.memory.storage()
        last = self.offset + sum(
            (size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)
        )
        if storage is None or storage.nbytes() <= last * self.dtype.itemsize:
            return None
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, self.offset, self.shape, self.strides)


class _Key(NamedTuple):
    kind: type[Converted]
    options: Hashable
    views: tuple[_View, ...]


@dataclass
class _Entry:
    converted: Converted
    stamps: list[Stamp]
    num_misses: int = 0  # Calls that have had to convert, since the last that did not.


_memories: dict[int, _Memory] = {}  # By the id of the storage, of which torch keeps a single object.
_entries: dict[_Key, _Entry] = {}
_lock = threading.RLock()


def converted(kind: type[_ConvertedT], options: Hashable, *sources: torch.Tensor) -> _ConvertedT:
    """What kind(options, *sources) would give now."""
    with _lock:
        key = _Key(kind, options, tuple(map(_view_of, sources)))
        entry = _entries.get(key)
        if entry is not None and entry.stamps == _stamps(key, sources):
            entry.num_misses = 0
        else:
            entry = _convert(key, sources)
            entry.num_misses += 1
            if entry.num_misses == _SUSPECT_MISSES:
                warnings.warn(
                    f"These weights were converted again in each of {_SUSPECT_MISSES} calls, which is slow. "
                    "Between calls they are written to, or asked for data_ptr(), which counts as a write.",
                    stacklevel=1,
                )
        return cast(_ConvertedT, entry.converted)


def refresh_weights(*tensors: torch.Tensor) -> None:
    """Converts weights again, in place, from what their tensors hold now. It waits for the GPU.

    Call it between rewriting weights and replaying a CUDA graph, or after writing to them behind torch's
    back. Other calls notice a write by themselves.

    Args:
        tensors: Only weights that share memory with one of these are converted. With none, all are.
    """
    check_tensors(**{f"tensors[{idx}]": tensor for idx, tensor in enumerate(tensors)})
    with _lock:
        chosen = {_memories.get(id(tensor.untyped_storage())) for tensor in tensors}
        for key in list(_entries):
            if not tensors or any(view.memory in chosen for view in key.views):
                sources = [source for view in key.views if (source := view.tensor()) is not None]
                if len(sources) == len(key.views):
                    _convert(key, sources)


def refuse_under_capture(device: torch.device, reason: str) -> None:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"{reason}, which a CUDA graph cannot capture. Make the call once before capturing."
        )


def outside_compiler(function: _Function) -> _Function:
    """torch.compile breaks its graph here, since what it traces has no storage to be found by."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        # Disabling up front would import the compiler, which takes seconds.
        chosen = torch.compiler.disable(function) if torch.compiler.is_compiling() else function
        return chosen(*arguments, **keywords)

    return cast(_Function, call)


def _view_of(tensor: torch.Tensor) -> _View:
    storage = tensor.untyped_storage()
    if (memory := _memories.get(id(storage))) is None:
        memory = _memories[id(storage)] = _Memory(storage)
    return _View(memory, tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride())


def _stamps(key: _Key, sources: Sequence[torch.Tensor]) -> list[Stamp]:
    return [view.memory.watch.stamp(source) for view, source in zip(key.views, sources, strict=True)]


def _convert(key: _Key, sources: Sequence[torch.Tensor]) -> _Entry:
    """If the weights are refused, the entry keeps its old stamps, so the next call is refused as well."""
    refuse_under_capture(
        sources[0].device, "These weights are new, or may have been written to, and have to be converted"
    )
    stamps, entry = _stamps(key, sources), _entries.get(key)
    watched = [(view.memory.watch, source) for view, source in zip(key.views, sources, strict=True)]
    if entry is None and any(watch.is_blind(source) for watch, source in watched):
        warnings.warn(
            "These weights are inference tensors in memory that torch did not allocate, so no write to them "
            "can be seen. Pass clones, or call refresh_weights() after each write.",
            stacklevel=1,
        )
    try:
        # What is made in inference mode could not have its scales written outside it.
        with torch.inference_mode(False), torch.no_grad():
            if entry is None:
                entry = _Entry(key.kind(key.options, *sources), stamps)
            else:
                entry.converted.reload(*sources)
    finally:
        for watch, source in watched:
            watch.mark(source)
    entry.stamps = stamps
    _entries[key] = entry
    return entry
