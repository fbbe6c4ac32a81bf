"""A checkpoint's files, in a folder or on the hub. Each is fetched when it is first needed."""

import json
import os
import re
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

CONFIG_FILE = "config.json"
_INDEX_FILE = "model.safetensors.index.json"
_WEIGHTS_FILE = "model.safetensors"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Checkpoint:
    def __init__(self, folder_or_hub_id: str | os.PathLike[str]) -> None:
        if not isinstance(folder_or_hub_id, str | os.PathLike):
            raise TypeError(f"folder_or_hub_id is {folder_or_hub_id!r}, but must be a string or a path.")
        self.name = os.fspath(folder_or_hub_id)
        self._folder = _local_folder(folder_or_hub_id)
        self._open_shards: dict[str, Any] = {}
        self.config = _read_json(self._require(CONFIG_FILE))

    def has_file(self, file_name: str) -> bool:
        return self._find(file_name) is not None

    def tensor(self, key: str) -> torch.Tensor:
        """Maps the tensor from its file, so that only the parts that are used are read."""
        shard_name = _WEIGHTS_FILE if self._shard_names is None else self._shard_names.get(key)
        if shard_name is None:
            raise ValueError(f"{_INDEX_FILE} of {self.name} lists no tensor {key}. Use a whole checkpoint.")
        try:
            tensor: torch.Tensor = self._shard(shard_name).get_tensor(key)
        except SafetensorError as error:
            raise ValueError(
                f"Cannot read the tensor {key} from {shard_name} of {self.name}: {error}. "
                "Fetch the whole checkpoint again."
            ) from error
        return tensor

    def _shard(self, shard_name: str) -> Any:
        if shard_name not in self._open_shards:
            self._open_shards[shard_name] = safe_open(self._require(shard_name), framework="pt")
        return self._open_shards[shard_name]

    @cached_property
    def _shard_names(self) -> dict[str, str] | None:
        """The file of each tensor, or None if the checkpoint is not sharded."""
        path = self._find(_INDEX_FILE)
        if path is None:
            return None
        names = _read_json(path).get("weight_map")
        if not isinstance(names, dict):
            raise ValueError(f"{path} has no weight_map from tensors to files. Fetch it again.")
        for key, name in names.items():
            if not isinstance(name, str) or name.startswith("/") or ".." in PurePosixPath(name).parts:
                raise ValueError(f"{path} puts {key} in {name!r}, but shards must be inside its folder.")
        return names

    def _find(self, file_name: str) -> Path | None:
        if self._folder is None:
            return _download(self.name, file_name)
        path = self._folder / file_name
        return path if path.is_file() else None

    def _require(self, file_name: str) -> Path:
        if path := self._find(file_name):
            return path
        if self._folder is None:
            raise FileNotFoundError(
                f"{self.name} is not a folder, and its {file_name} could not be had from the hub. "
                "Check the name and the connection."
            )
        raise FileNotFoundError(
            f"{self.name} has no {file_name}. A checkpoint needs {CONFIG_FILE} and its safetensors files."
        )


def _local_folder(folder_or_hub_id: str | os.PathLike[str]) -> Path | None:
    """None stands for the hub. A folder of the same name comes first."""
    name = os.fspath(folder_or_hub_id)
    path = Path(name).expanduser()
    if name and path.is_dir():
        return path
    if path.is_file():
        raise NotADirectoryError(f"{name} is a file. Give the folder that holds {CONFIG_FILE}.")
    if isinstance(folder_or_hub_id, str) and _HUB_NAME.fullmatch(folder_or_hub_id):
        return None
    raise FileNotFoundError(
        f"There is no folder {name!r}. Give a checkpoint's folder, or a hub name of the form owner/model."
    )


def _download(hub_id: str, file_name: str) -> Path | None:
    import huggingface_hub  # Slow to import, and a folder does not need it.
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

    try:
        return Path(huggingface_hub.hf_hub_download(hub_id, file_name))
    except EntryNotFoundError:
        return None
    except HfHubHTTPError as error:
        raise FileNotFoundError(
            f"{hub_id} is not a folder, and the hub refused its {file_name} "
            f"(HTTP {error.response.status_code}). Check the name; a gated model needs `hf auth login`."
        ) from error


def _read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())  # Given bytes, this finds the encoding and skips its mark.
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}. Mend it, or fetch it again.") from error
    if not isinstance(value, dict):
        raise ValueError(f"{path} holds a {type(value).__name__}, but must hold a JSON object.")
    return value
