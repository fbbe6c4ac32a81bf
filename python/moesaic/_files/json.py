"""JSON files of settings, and typed access to them. A refusal names the key and the file."""

import json
import math
import reprlib
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
_MAX_NESTING = 32  # Real configs have about 6 levels, and what copies or prints one recurses.


class Fields:
    def __init__(self, values: dict[str, Any], source: str, path: str = "") -> None:
        self.values = values
        self.source = source
        self._path = path  # Of the objects around this one.

    def has(self, key: str) -> bool:
        """A null counts as missing, here and below."""
        return self.values.get(key) is not None

    def size(self, *keys: str, default: int | None = None, least: int = 1, most: int = 2**31 - 1) -> int:
        """Of the first key that there is."""
        key = next(filter(self.has, keys), keys[0])
        value = self.values[key] if self.has(key) else default
        if type(value) is not int or value < least:
            raise self.refusal(key, "a positive integer" if least else "an integer of 0 or more")
        if value > most:
            raise self.refusal(key, f"at most {most}")
        return value

    def positive(self, key: str, default: float) -> float:
        value = self.values[key] if self.has(key) else default
        if type(value) not in (int, float) or not 0 < value < math.ldexp(1, 127):
            raise self.refusal(key, "a positive number")
        return float(value)

    def optional(self, key: str, default: T) -> T:
        value: T = self.values[key] if self.has(key) else default
        if type(value) is not type(default):
            raise self.refusal(key, f"a {type(default).__name__}")
        return value

    def name(self, key: str, default: str = "") -> str:
        """In lower case, however it was saved."""
        return self.optional(key, default).strip().lower()

    def names(self, key: str) -> list[str]:
        values: list[Any] = self.optional(key, [])
        if not all(isinstance(value, str) for value in values):
            raise self.refusal(key, "a list of strings")
        return values

    def section(self, key: str) -> "Fields":
        return Fields(self.optional(key, {}), self.source, f"{self._path}{key}.")

    def sections(self, key: str) -> list["Fields"]:
        values = self.values.get(key)
        if not isinstance(values, list) or not all(isinstance(value, dict) for value in values):
            raise self.refusal(key, "a list of objects")
        return [Fields(value, self.source, f"{self._path}{key}[{idx}].") for idx, value in enumerate(values)]

    def refusal(self, key: str, limit: str) -> ValueError:
        return refusal(self._path + key, self.values.get(key, ...), self.source, limit)


_BRIEF = reprlib.Repr()
_BRIEF.maxstring, _BRIEF.maxlevel = 80, 2


def refusal(place: str, value: Any, source: str, limit: str) -> ValueError:
    """An ellipsis stands for a value that is missing."""
    found = "missing" if value is ... else _BRIEF.repr(value)
    return ValueError(f"{place} is {found} in {source}, but must be {limit}.")


def read_json(path: Path) -> dict[str, Any]:
    try:
        # Given bytes, this finds the encoding and skips its mark.
        value = json.loads(path.read_bytes(), object_hook=_decode_float)
        _check_nesting(value)
    except RecursionError:
        raise ValueError(f"{path} has JSON more than {_MAX_NESTING} levels deep. Fetch it again.") from None
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}. Mend it, or fetch it again.") from error
    if not isinstance(value, dict):
        raise ValueError(f"{path} holds a {type(value).__name__}, but must hold a JSON object.")
    return value


def _decode_float(values: dict[str, Any]) -> Any:
    """transformers saves what JSON has no number for as {"__float__": "Infinity"}."""
    name = values.get("__float__")
    return float(name) if len(values) == 1 and name in ("Infinity", "-Infinity", "NaN") else values


def _check_nesting(value: Any, depth: int = 0) -> None:
    if depth > _MAX_NESTING:
        raise RecursionError
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            _check_nesting(inner, depth + 1)
