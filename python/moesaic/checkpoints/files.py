"""A checkpoint's files, in a folder or on the hub. Each is fetched when it is first needed."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache, partial
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError, safe_open

from moesaic._files.json import Fields, read_json
from moesaic._settings.arguments import as_name

if TYPE_CHECKING:
    from moesaic.checkpoints.hub import Repository

CONFIG_FILE = "config.json"
INDEX_FILE = "model.safetensors.index.json"
_WEIGHTS_FILE = "model.safetensors"
_ADAPTER_FILE = "adapter_config.json"
_REPEATS = re.compile(r"(language_model\.){2,}")  # Some releases of transformers add one with each saving.
_NOT_GGUF = "moesaic does not read GGUF. Load the safetensors model that it was made from, with a format."
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Checkpoint:
    def __init__(
        self, folder_or_hub_id: str | os.PathLike[str], revision: str | None = None, **hub_options: Any
    ) -> None:
        """`hub_options` are those of `hf_hub_download`."""
        if not isinstance(folder_or_hub_id, str | os.PathLike):
            raise TypeError(f"folder_or_hub_id is {folder_or_hub_id!r}, but must be a string or a path.")
        self.name = os.fspath(folder_or_hub_id)
        self._source = _find_source(folder_or_hub_id, revision, hub_options)
        self._open_shards: dict[str, Any] = {}
        if self.has_file(_ADAPTER_FILE):
            raise ValueError(
                f"{self.name} has a PEFT adapter, in {_ADAPTER_FILE}, which packed layers cannot apply. "
                "Load it with peft, call merge_and_unload(), and save the result in a folder of its own."
            )
        self.config = self.read_fields(CONFIG_FILE)

    def opener(self) -> Callable[[], "Checkpoint"]:
        """Opens the same files again, also from another working directory. It holds none of them open."""
        if isinstance(self._source, Path):
            return partial(Checkpoint, self._source.absolute())
        return partial(Checkpoint, self.name, **self._source.pinned())

    def has_file(self, file_name: str) -> bool:
        return self._find(file_name) is not None

    def check_reached(self, file_name: str) -> None:
        """Refuses to take a file for absent if the hub could not be asked."""
        if not isinstance(self._source, Path) and file_name in self._source.unreached:
            self._require(file_name)

    def read_fields(self, file_name: str) -> Fields:
        return Fields(read_json(self._require(file_name)), f"{file_name} of {self.name}")

    @cached_property
    def shard_names(self) -> dict[str, str]:
        """The file of each tensor."""
        names = self._index
        if names is None:
            with self._reading("the names of the tensors", self._listing):
                names = dict.fromkeys(self._shard(self._listing).keys(), self._listing)
        self._stored_keys = {_REPEATS.sub(r"\1", key): key for key in names}
        return {key: names[stored] for key, stored in self._stored_keys.items()}

    def first_present(self, keys: Sequence[str]) -> str | None:
        if "shard_names" not in vars(self) and self._index is None:
            with self._reading(f"the tensor {keys[0]}", self._listing):  # So that damage names the key too.
                self._shard(self._listing)
        return next((key for key in keys if key in self.shard_names), None)

    def tensor(self, key: str) -> torch.Tensor:
        """Maps the tensor from its file, so that only the parts that are used are read."""
        if self.first_present([key]) is None:
            raise self.missing(key)
        with self._reading(f"the tensor {key}", self.shard_names[key]):
            tensor: torch.Tensor = self._shard(self.shard_names[key]).get_tensor(self._stored_keys[key])
        return tensor

    def release(self) -> None:
        """Lets the system take back the pages that were read, once their tensors are gone too."""
        self._open_shards.clear()

    def place(self, key: str) -> str:
        """What messages call a tensor."""
        return f"{key} in {self.shard_names[key]} of {self.name}"

    def missing(self, key: str) -> ValueError:
        return ValueError(f"{self._listing} of {self.name} lists no tensor {key}. Use a whole checkpoint.")

    @contextmanager
    def _reading(self, what: str, shard_name: str) -> Iterator[None]:
        try:
            yield
        except SafetensorError as error:
            raise ValueError(
                f"Cannot read {what} from {shard_name} of {self.name}: {error}. "
                "Fetch the whole checkpoint again."
            ) from error

    def _shard(self, shard_name: str) -> Any:
        if shard_name not in self._open_shards:
            self._open_shards[shard_name] = self._open(shard_name)
        return self._open_shards[shard_name]

    def _open(self, shard_name: str) -> Any:
        return safe_open(self._require(shard_name), framework="pt")

    @cached_property
    def _listing(self) -> str:
        """The one file of weights, or the index of several. transformers chooses likewise."""
        if name := self.config.optional("transformers_weights", ""):
            if not _stays_inside(name):
                raise self.config.refusal("transformers_weights", "a file inside the checkpoint's folder")
            return name
        if not self.has_file(INDEX_FILE):
            return _WEIGHTS_FILE
        # Saving a model as one file leaves the index of its earlier shards behind.
        has_file = self.has_file if isinstance(self._source, Path) else self._source.has
        return _WEIGHTS_FILE if has_file(_WEIGHTS_FILE) else INDEX_FILE

    @cached_property
    def _index(self) -> dict[str, str] | None:
        """The file of each tensor, or None if the checkpoint is not sharded."""
        if not self._listing.endswith(".json"):
            return None
        path = self._require(self._listing)
        names = read_json(path).get("weight_map")
        if not isinstance(names, dict):
            raise ValueError(f"{path} has no weight_map from tensors to files. Fetch it again.")
        for key, name in names.items():
            if not isinstance(name, str) or not _stays_inside(name):
                raise ValueError(f"{path} puts {key} in {name!r}, but shards must be inside its folder.")
        return names

    def _find(self, file_name: str) -> Path | None:
        if not isinstance(self._source, Path):
            return self._source.download(file_name)
        path = self._source / file_name
        if path.is_symlink() and not path.exists():
            raise FileNotFoundError(f"{path} links to {path.readlink()}, which is missing. Fetch it again.")
        return path if path.is_file() else None

    def _require(self, file_name: str) -> Path:
        if path := self._find(file_name):
            return path
        if not isinstance(self._source, Path):
            remedy = _NOT_GGUF if "gguf" in self.name.lower() else "Check the name and the connection."
            raise FileNotFoundError(
                f"{self.name} is not a folder, and its {file_name} could not be had from the hub. {remedy}"
            )
        if gguf := next(self._source.glob("*.gguf"), None):
            raise FileNotFoundError(f"{self.name} has {gguf.name}, and no {file_name}. {_NOT_GGUF}")
        raise FileNotFoundError(
            f"{self.name} has no {file_name}. A checkpoint needs {CONFIG_FILE} and its safetensors files. "
            "Pickled weights are never read."
        )


class Shards(Checkpoint):
    """The files of one folder that another loader has chosen, with the config that it made."""

    def __init__(self, paths: Sequence[Path], config: dict[str, Any]) -> None:
        self._source = paths[0].parent
        self.name, self._open_shards = str(self._source), {}
        self.config = Fields(config, f"{CONFIG_FILE} of {self.name}")
        self._listing = "The set of safetensors files"
        self._index = {key: path.name for path in paths for key in self._shard(path.name).keys()}  # noqa: SIM118


@lru_cache(maxsize=1024)  # An index names each shard a thousand times.
def _stays_inside(name: str) -> bool:
    """By the name alone, under either separator. A link may lead out, as all in the hub's cache do."""
    path = PureWindowsPath(name)
    return bool(path.parts) and name.isprintable() and not path.anchor and ".." not in path.parts


def _find_source(
    folder_or_hub_id: str | os.PathLike[str], revision: str | None, hub_options: dict[str, Any]
) -> "Path | Repository":
    """A folder comes before a model of the same name."""
    name = os.fspath(folder_or_hub_id)
    path, revision = Path(name).expanduser(), None if revision is None else as_name("revision", revision)
    if name and path.is_dir():
        if revision not in (None, "main"):
            raise ValueError(
                f"revision is {revision!r}, but {name} is a folder, which has none. Leave it out."
            )
        return path
    if path.is_file():
        is_gguf = path.suffix.lower() == ".gguf"
        remedy = _NOT_GGUF if is_gguf else f"Give the folder that holds {CONFIG_FILE}."
        raise NotADirectoryError(f"{name} is a file. {remedy}")
    if isinstance(folder_or_hub_id, str) and _HUB_NAME.fullmatch(folder_or_hub_id):
        from moesaic.checkpoints.hub import Repository  # Slow to import, and a folder does not need it.

        return Repository(name, revision, CONFIG_FILE, hub_options)
    raise FileNotFoundError(
        f"There is no folder {name!r}. Give a checkpoint's folder, or a hub name of the form owner/model."
    )
