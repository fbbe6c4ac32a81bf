"""What the schemas of saved files share. A refusal names the key, its value and the file."""

from collections.abc import Sequence
from typing import Any

from voluptuous import ALLOW_EXTRA, All, Coerce, Invalid, Lower, Range, Schema, Strip, truth

from moesaic._files.json import refusal


def integer(least: int) -> All:
    message = "a positive integer" if least else "an integer of 0 or more"
    return All(truth(lambda value: type(value) is int), Range(least, 2**31 - 1), msg=f"{message}, under 2^31")


def number(above: float, below: float) -> All:
    is_number = truth(lambda value: type(value) in (int, float) and above < value < below)
    return All(is_number, Coerce(float), msg=f"a number between {above:g} and {below:g}")


TEXT = All(str, truth(bool), msg="a name")
NAME = All(TEXT, Strip, Lower, msg="a name")  # In lower case, however it was saved.
FLAG = All(bool, msg="true or false")

# The library's own messages, as ends of "... must be".
_LIMITS = {
    "required key not provided": "given",
    "expected a dictionary": "an object",
    "expected a list": "a list",
}


def validated(schema: dict[Any, Any], document: dict[str, Any], source: str) -> Any:
    """Keys are required unless marked, and a later release may add keys."""
    try:
        return Schema(schema, required=True, extra=ALLOW_EXTRA)(document)
    except Invalid as error:
        keys = [getattr(key, "schema", key) for key in error.path]
        place = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys).removeprefix(".")
        raise refusal(place, _found(document, keys), source, _LIMITS.get(error.msg, error.msg)) from None


def _found(value: Any, keys: Sequence[Any]) -> Any:
    for key in keys:
        value = value.get(key, ...) if isinstance(value, dict) else value[key]
    return value
