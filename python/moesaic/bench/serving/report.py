"""The results for whole models, as JSON and as text."""

import math
import statistics
from importlib import metadata
from typing import Any, NamedTuple

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

import moesaic
from moesaic.bench.report import JSON_VERSION
from moesaic.bench.serving.engines import LABELS
from moesaic.bench.serving.measure import DIFFERENCE_LIMIT, Case, difference


class Side(NamedTuple):
    """What one engine gave."""

    rates: dict[Case, list[float]]  # Tokens a second, in each repeat.
    answers: list[list[float]]
    summary: list[str]
    device_name: str


def new_report(engine: str, options: dict[str, Any]) -> dict[str, Any]:
    return {
        "version": JSON_VERSION,
        "engine": engine,
        "options": options,
        "device": {},
        "versions": {
            "moesaic": moesaic.__version__,
            engine: metadata.version(engine),
            "torch": torch.__version__,
        },
        "models": [],
    }


def model_entry(name: str, is_seeded: bool, stock: Side, ours: Side) -> dict[str, Any]:
    apart = difference(ours.answers, stock.answers)
    return {
        "name": name,
        "is_seeded": is_seeded,
        "summary": ours.summary,
        "difference": apart if math.isfinite(apart) else None,
        "agrees": apart <= DIFFERENCE_LIMIT,
        "cases": [
            {"label": case.label, **case._asdict(), "stock": stock.rates[case], "moesaic": ours.rates[case]}
            for case in stock.rates
        ],
    }


def medians(case: dict[str, Any]) -> tuple[float, float]:
    """Stock's and ours."""
    return statistics.median(case["stock"]), statistics.median(case["moesaic"])


def engine_label(report: dict[str, Any]) -> str:
    return f"{LABELS[report['engine']]} {report['versions'][report['engine']]}"


def print_report(console: Console, report: dict[str, Any]) -> None:
    for model in report["models"]:
        weights = ", with seeded weights" * model["is_seeded"]
        console.print(f"\n{model['name']}{weights}, in {engine_label(report)} on {report['device']['name']}")
        table = Table("Tokens a second", box=box.SIMPLE_HEAD)
        for heading in ("Stock", "With moesaic", "Gain"):
            table.add_column(heading, justify="right")
        for case in model["cases"]:
            stock, ours = medians(case)
            table.add_row(Text(case["label"]), f"{stock:,.0f}", f"{ours:,.0f}", f"{ours / stock:.2f}x")
        console.print(table)
        console.print("\n  ".join(model["summary"]))
        apart = "no number" if model["difference"] is None else f"{model['difference']:.3f}"
        verdict = "agree" if model["agrees"] else "DISAGREE"
        console.print(f"The answers {verdict}: they differ by {apart}, and the limit is {DIFFERENCE_LIMIT}.")
