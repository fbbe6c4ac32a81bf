"""What drawing needs of the JSON that `moesaic bench` saves."""

from typing import Any

from voluptuous import ALLOW_EXTRA, All, In, Length, Maybe, Optional, Schema, truth

from moesaic._files.schema import FLAG, TEXT, number, validated
from moesaic.bench.serving.engines import LABELS
from moesaic.bench.shapes import BLOCKS, EXPERTS, LINEARS

_FIGURE = number(1e-6, 1e12)  # A time, a rate or a batch size that an axis can show.
_KINDS = (EXPERTS, LINEARS, BLOCKS)
_OTHER_TIME = {Optional("us"): _FIGURE, Optional("recorded"): FLAG}

_MEASURED_CELL = Schema(
    {
        Optional("kind"): In(_KINDS, msg=f"one of {', '.join(_KINDS)}"),
        "shape": {"name": TEXT, Optional("shared_format"): Maybe(TEXT)},
        "format": TEXT,
        Optional("input_format"): Maybe(TEXT),
        "tokens": _FIGURE,
        "us": _FIGURE,
        "floor": {"us": _FIGURE},
        "peers": {Optional(str): _OTHER_TIME},
        Optional("block"): {"routed": _OTHER_TIME, "parts": _OTHER_TIME},
    },
    required=True,
    extra=ALLOW_EXTRA,
)


def _cell(cell: Any) -> Any:
    return cell if isinstance(cell, dict) and "skipped" in cell else _MEASURED_CELL(cell)


def _some(item: Any) -> All:
    return All([item], Length(min=1, msg="a list that is not empty"))


def _have_equal_cases(models: list[dict[str, Any]]) -> bool:
    return len({len(model["cases"]) for model in models}) == 1


_LAYERS = {"device": {"name": TEXT}, "cells": [_cell]}
_CASE = {"label": TEXT, "stock": _some(_FIGURE), "moesaic": _some(_FIGURE)}
_MODEL = {"name": TEXT, "is_seeded": FLAG, "agrees": FLAG, "cases": _some(_CASE)}
_MODELS = {
    "device": {"name": TEXT},
    "engine": In(list(LABELS), msg=f"one of {', '.join(LABELS)}"),
    "models": All(_some(_MODEL), All(truth(_have_equal_cases), msg="models with the same cases")),
}


def checked(document: dict[str, Any], source: str) -> dict[str, Any]:
    """A report of layers, or of whole models."""
    if "models" not in document:
        return dict(validated(_LAYERS, document, source))
    engine = validated(_MODELS, document, source)["engine"]
    return dict(validated({**_MODELS, "versions": {engine: TEXT}}, document, source))
