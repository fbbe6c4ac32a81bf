"""`moesaic plan`."""

from itertools import groupby
from typing import Annotated, Any, NamedTuple

import typer
from rich.console import Console

from moesaic import __version__
from moesaic._calls.plan import Plan, spec_of
from moesaic._native import DeviceSpec, why_no_gpu
from moesaic.bench.display import bytes_text
from moesaic.bench.formats import NO_INPUT_FORMAT, Formats
from moesaic.bench.report import case_json, plan_json
from moesaic.bench.shapes import Shape
from moesaic.bench.workload import plan_shape
from moesaic.cli.options import (
    EngineOption,
    FormatsOption,
    InputFormatOption,
    JsonOption,
    ShapesOption,
    TokensOption,
    parse_layers,
)
from moesaic.cli.output import check_writable, publish

JSON_VERSION = 1  # Rises when a field is removed or changes its meaning.
_GPU_HELP = (
    "A card's name, such as a100, rtx-4090, h100 or dgx-spark, which need not be present; or this machine's "
    "cpu, cuda or cuda:N. Default: this machine's GPU."
)
_HEADINGS = ("shape", "tokens", "engine", "tile", "stages", "shared", "blocks", "workspace")


class _Cell(NamedTuple):
    shape: Shape
    formats: Formats
    num_tokens: int
    plan: Plan


def plan(
    gpu: Annotated[str | None, typer.Option("--gpu", "--device", metavar="GPU", help=_GPU_HELP)] = None,
    shape: ShapesOption = None,
    tokens: TokensOption = None,
    format: FormatsOption = None,
    input_format: InputFormatOption = NO_INPUT_FORMAT,
    engine: EngineOption = None,
    json_path: JsonOption = None,
) -> None:
    """Print how layers would run on a GPU, which need not be present.

    The shapes and batch sizes are by default those of bench.
    """
    check_writable(json_path)
    if gpu is None and (reason := why_no_gpu()):
        raise ValueError(f"There is no GPU to plan for. Name one, as in --gpu rtx-pro-6000. {reason}")
    gpu = "cuda" if gpu is None else gpu
    try:
        device = spec_of(gpu)
    except RuntimeError as error:
        raise ValueError(f"--gpu is {gpu}, which cannot be used: {error}") from error
    device_type = "cuda" if device.architecture else "cpu"
    cells = [
        _Cell(layer.shape, layer.formats, size, plan_shape(layer.shape, layer.formats, size, gpu, engine))
        for layer in parse_layers(shape, tokens, format, input_format, device_type)
        for size in layer.batch_sizes
    ]

    def to_json() -> dict[str, Any]:
        return {
            "version": JSON_VERSION,
            "device": {"type": device_type, **device._asdict()},
            "versions": {"moesaic": __version__},
            "cells": [
                case_json(cell.shape, cell.formats, cell.num_tokens) | {"plan": plan_json(cell.plan)}
                for cell in cells
            ],
        }

    publish(json_path, to_json, lambda console: _print_plans(console, device, cells))


def _print_plans(console: Console, device: DeviceSpec, cells: list[_Cell]) -> None:
    """Padded here, since a table of rich's would cut figures short in a narrow terminal."""
    console.print(str(device), style="bold")
    console.print("A tile is weight rows x tokens x K. Shared memory is in bytes.")
    for (kind, formats), group in groupby(cells, lambda cell: (cell.shape.kind, cell.formats)):
        console.print(f"\n{kind.capitalize()} in {formats}", style="bold")
        rows = [_HEADINGS, *map(_row, group)]
        name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        for name, *figures in rows:
            console.print(name.ljust(name_width), *map(str.rjust, figures, widths), sep="  ")


def _row(cell: _Cell) -> tuple[str, ...]:
    plan = cell.plan
    launch = ["x".join(map(str, plan.tile)), str(plan.stages), f"{plan.shared_bytes:,}", str(plan.num_blocks)]
    if plan.engine == "torch":
        launch = ["-"] * len(launch)
    return cell.shape.name, str(cell.num_tokens), plan.engine, *launch, bytes_text(plan.workspace_bytes)
