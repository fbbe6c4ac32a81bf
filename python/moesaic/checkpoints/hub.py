"""A model's files on the hub. All are of one commit, even if its branch moves meanwhile."""

from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors


class Repository:
    def __init__(self, name: str, revision: str | None, first_file: str, options: dict[str, Any]) -> None:
        """The commit is the one that `first_file` comes from. `options` are those of `hf_hub_download`."""
        self.name, self._revision, self._options = name, revision, options
        self._api = huggingface_hub.HfApi(token=options.get("token"))
        # Files that the cache lacks, and that the hub could not be asked for.
        self.unreached: set[str] = set()
        self._paths: dict[str, Path | None] = {}
        if path := self.download(first_file):
            self._revision = path.parent.name

    def pinned(self) -> dict[str, Any]:
        """The options that find the same files again. A token is left out, since they may be pickled."""
        kept = {key: value for key, value in self._options.items() if key not in ("token", "force_download")}
        return {"revision": self._revision, **kept}

    def download(self, file_name: str) -> Path | None:
        """None if there is no such file, or if it is among the `unreached`."""
        if file_name not in self._paths:
            self._paths[file_name] = self._download(file_name)
        return self._paths[file_name]

    def has(self, file_name: str) -> bool:
        """Without downloading it. Offline, only what the cache holds counts."""
        folder = self._options.get("cache_dir")
        cached = huggingface_hub.try_to_load_from_cache(self.name, file_name, folder, self._revision)
        if cached is not None or self._options.get("local_files_only"):
            return isinstance(cached, str)
        try:
            return self._api.file_exists(self.name, file_name, revision=self._revision)
        except Exception:  # Offline. Each release of the client has its own library for HTTP.
            return False

    def header(self, file_name: str) -> dict[str, Any]:
        """The type and shape of each tensor of a safetensors file, without downloading it."""
        place = f"{file_name} of {self.name}"
        try:
            parse = self._api.parse_safetensors_file_metadata
            return parse(self.name, file_name, revision=self._revision).tensors
        except errors.SafetensorsParsingError as error:
            raise ValueError(f"Cannot read the header of {place}: {error}") from error
        except Exception as error:
            raise FileNotFoundError(
                f"The header of {place} could not be had from the hub ({error}). "
                "Check the connection, or download the model and give its folder."
            ) from error

    def _download(self, file_name: str) -> Path | None:
        try:
            return Path(
                self._api.hf_hub_download(self.name, file_name, revision=self._revision, **self._options)
            )
        except errors.LocalEntryNotFoundError:
            self.unreached.add(file_name)
        except errors.EntryNotFoundError:
            pass
        except errors.RevisionNotFoundError as error:
            raise FileNotFoundError(
                f"{self.name} has no revision {self._revision!r}. Name one of its branches, tags or commits."
            ) from error
        except errors.HfHubHTTPError as error:
            raise FileNotFoundError(
                f"{self.name} is not a folder, and the hub refused its {file_name} "
                f"(HTTP {error.response.status_code}). Check the name; a gated model needs `hf auth login`."
            ) from error
        return None
