"""What a tuning file holds, besides its kind and its version."""

from typing import Any

from voluptuous import All, Extra, In, Optional, Or

from moesaic._files.schema import FLAG, NAME, TEXT, integer, number, validated
from moesaic._native import GPU_ENGINES

_HINTS: dict[Any, Any] = {
    Optional("engine"): All(NAME, In(GPU_ENGINES), msg=f"one of {', '.join(GPU_ENGINES)}"),
    Optional("deals_tasks"): FLAG,
    Optional("rounds_in_tiles"): FLAG,
    Optional("stages"): integer(1),
    Optional("tile_tokens"): integer(1),
    Optional("tile_rows"): integer(1),
    Optional("k_parts"): integer(1),
}
# A hint that is not known could not take effect.
_NO_OTHER = {Extra: In((), msg=f"left out: the hints are {', '.join(map(str, _HINTS))}")}

_ENTRY = {
    "device": {"name": TEXT, "architecture": integer(0), "num_sms": integer(0), "shared_bytes": integer(0)},
    "problem": {"kind": NAME, "format": NAME, Optional("input_format"): Or(NAME, ""), "sizes": NAME},
    "top_k": integer(1),
    "num_tokens": integer(1),
    Optional("hints", default=dict): _HINTS | _NO_OTHER,
    Optional("default_us", default=1.0): number(0, 2.0**127),
    Optional("tuned_us", default=1.0): number(0, 2.0**127),
}


def entries_of(document: dict[str, Any], source: str) -> list[dict[str, Any]]:
    """A null counts as missing."""
    return list(validated({"entries": [_ENTRY]}, _without_nulls(document), source)["entries"])


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value
