"""A checkpoint in memory. It is read like any other, so it can be tried before it is written."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from moesaic._files.json import Fields
from moesaic.checkpoints.convert import copy_to
from moesaic.checkpoints.files import CONFIG_FILE, INDEX_FILE, Checkpoint

JsonFiles = dict[str, dict[str, Any]]  # By name.


class Draft(Checkpoint):
    def __init__(self, folder: Path, tensors: dict[str, torch.Tensor], json_files: JsonFiles) -> None:
        self._source = self._folder = folder
        self.name, self._open_shards = str(folder), {}
        self._tensors, self._json_files = tensors, json_files
        self._listing = "the draft"
        self._index = dict.fromkeys(tensors, self._listing)
        self.config = self.read_fields(CONFIG_FILE)

    def has_file(self, file_name: str) -> bool:
        return file_name in self._json_files

    def read_fields(self, file_name: str) -> Fields:
        return Fields(self._json_files[file_name], f"{file_name} of {self.name}")

    def tensor(self, key: str) -> torch.Tensor:
        if key not in self._tensors:
            raise self.missing(key)
        return self._tensors[key]

    def write(self, max_shard_size: int | str) -> None:
        """The files appear only once all are whole, and the config last."""
        from huggingface_hub import split_state_dict_into_shards_factory

        split = split_state_dict_into_shards_factory(
            self._tensors,
            get_storage_size=lambda tensor: tensor.nbytes,
            filename_pattern="model{suffix}.safetensors",
            max_shard_size=max_shard_size,
        )
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        json_files = self._json_files | ({INDEX_FILE: index} if split.is_sharded else {})
        self._folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".moesaic-", dir=self._folder) as staging:
            for name, values in json_files.items():
                # As transformers saves what JSON has no number for.
                values = json.loads(json.dumps(values), parse_constant=lambda text: {"__float__": text})
                Path(staging, name).write_text(json.dumps(values, indent=2) + "\n")
            for name, keys in split.filename_to_tensors.items():
                shard = {key: copy_to(self._tensors[key], torch.device("cpu")) for key in keys}
                save_file(shard, Path(staging, name), metadata={"format": "pt"})
            for path in sorted(Path(staging).iterdir(), key=lambda path: path.name == CONFIG_FILE):
                path.replace(self._folder / path.name)


def check_unused(folder: Path) -> None:
    """Files that were left from another checkpoint could be read as part of this one."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file. Name a folder.")
    patterns = "config.json", "hf_quant_config.json", "adapter_config.json", "*.safetensors*"
    if found := [path.name for pattern in patterns for path in folder.glob(pattern)]:
        raise FileExistsError(
            f"{folder} has {found[0]}, and a checkpoint is never replaced. Name a new folder."
        )
