"""A checkpoint's tensors without their values, so that none need be downloaded."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from moesaic.checkpoints.files import Checkpoint

_REQUESTS_AT_ONCE = 8
_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
}


class Outline(Checkpoint):
    """From the hub it fetches only the files' headers, and its tensors then have no memory of their own."""

    def open_all(self) -> None:
        """Several at a time, since a large model has hundreds of files."""
        a_key_of = {shard_name: key for key, shard_name in self.shard_names.items()}
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            list(pool.map(self.tensor, a_key_of.values()))

    def _open(self, shard_name: str) -> Any:
        if isinstance(self._source, Path):
            return super()._open(shard_name)
        return _HubHeader(f"{shard_name} of {self.name}", self._source.header(shard_name))


class _HubHeader:
    """Stands in for an open safetensors file."""

    def __init__(self, place: str, tensors: dict[str, Any]) -> None:
        self._place, self._tensors = place, tensors

    def keys(self) -> list[str]:
        return list(self._tensors)

    def get_tensor(self, key: str) -> torch.Tensor:
        if (info := self._tensors.get(key)) is None:
            raise ValueError(f"{self._place} has no tensor {key}, though the index says so.")
        if info.dtype not in _DTYPES:
            raise ValueError(
                f"{key} in {self._place} is {info.dtype}, but must be one of {', '.join(_DTYPES)}."
            )
        return torch.empty((), dtype=_DTYPES[info.dtype], device="cpu").expand(info.shape)
