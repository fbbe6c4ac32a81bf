"""The `moesaic` command."""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from moesaic import __version__, _native
from moesaic.bench import display
from moesaic.bench.formats import DEFAULT_FORMAT, NO_INPUT_FORMAT, Formats
from moesaic.bench.measure import measure, measure_shape
from moesaic.bench.report import Report
from moesaic.bench.results import Cell
from moesaic.bench.shapes import DEFAULT_RUN_SHAPE, EXPERTS, GRIDS, LINEARS, SHAPES, find_shape, find_shapes
from moesaic.bench.workload import check_supported, checkpoint_workload, random_workload

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
_STDOUT = "-"
_FORMAT_HELP = (
    "nvfp4, mxfp4, mxfp8, fp8_block, fp8_channel, fp8_tensor, bf16 or fp16. "
    "WEIGHTS:INPUTS, as in mxfp4:mxfp8, gives the input format too."
)
_SHAPE_HELP = f"{', '.join(SHAPES)}, or NxK for a linear layer."
_KINDS_WITH_PEERS = {"all": (EXPERTS, LINEARS), EXPERTS: (EXPERTS,), LINEARS: (LINEARS,), "none": ()}

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None)

DeviceOption = Annotated[
    str | None,
    typer.Option("--device", metavar="DEVICE", help="cpu, cuda or cuda:N. Default: a GPU, if one is usable."),
]
EngineOption = Annotated[
    str | None,
    typer.Option("--engine", metavar="ENGINE", help="On a GPU, wgmma or mma. Default: the planner's choice."),
]
InputFormatOption = Annotated[
    str,
    typer.Option(
        "--input-format",
        metavar="FORMAT",
        help="What each GEMM's input is rounded to, where --format does not say.",
    ),
]
JsonOption = Annotated[
    str | None,
    typer.Option("--json", metavar="FILE", help="Also write the results as JSON. With -, print only that."),
]


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print("moesaic", __version__)
        raise typer.Exit


@app.callback()
def moesaic(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Quantised expert and linear layers in one GPU launch."""


@app.command()
def run(
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="A checkpoint's folder, or its name on the hub.")
    ] = None,
    layer: Annotated[
        int | None, typer.Option(metavar="N", help="MODEL's layer. Default: the first that has experts.")
    ] = None,
    shape: Annotated[
        str | None, typer.Option(metavar="NAME", help=f"In place of MODEL: {_SHAPE_HELP}")
    ] = None,
    tokens: Annotated[int, typer.Option(metavar="N", help="The batch size.")] = 8,
    format: Annotated[str, typer.Option("--format", metavar="FORMAT", help=_FORMAT_HELP)] = DEFAULT_FORMAT,
    input_format: InputFormatOption = NO_INPUT_FORMAT,
    device_name: DeviceOption = None,
    engine: EngineOption = None,
    json_path: JsonOption = None,
) -> None:
    """Run, time and check one layer.

    MODEL's weights are put in --format on loading. Without MODEL the weights are seeded random numbers,
    and nothing is downloaded.
    """
    if model is not None and shape is not None:
        raise ValueError(f"--shape is {shape}, but {model} has a shape of its own. Give one or the other.")
    if model is None and layer is not None:
        raise ValueError(f"--layer is {layer}, but only a model has layers. Name one: moesaic run MODEL.")
    if tokens < 1:
        raise ValueError(f"--tokens is {tokens}, but must be 1 or more.")
    _check_writable(json_path)
    device, why_no_gpu = _choose_device(device_name)

    (formats,) = _parse_formats([format], input_format)
    if model is None:
        layer_shape = find_shape(DEFAULT_RUN_SHAPE if shape is None else shape)
        check_supported(layer_shape, formats, device)
        workload = random_workload(layer_shape, formats, device, engine)
    else:
        workload = checkpoint_workload(model, layer, formats, device, engine)
    report = Report.start(device)
    report.cells.append(Cell(workload.shape, formats, tokens, measure(workload, tokens, with_peers=False)))
    _publish(report, json_path, lambda console: display.print_run(console, report, why_no_gpu))
    _check_results(report)


@app.command()
def bench(
    shape: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME,...", help=f"{_SHAPE_HELP} {EXPERTS} and {LINEARS} are the default grids."
        ),
    ] = None,
    tokens: Annotated[list[str] | None, typer.Option(metavar="N,...", help="The batch sizes.")] = None,
    format: Annotated[
        list[str] | None,
        typer.Option("--format", metavar="FORMAT,...", help=f"{_FORMAT_HELP} Default: {DEFAULT_FORMAT}."),
    ] = None,
    input_format: InputFormatOption = NO_INPUT_FORMAT,
    peers: Annotated[
        str, typer.Option(metavar="KIND", help=f"Where torch is timed too: {', '.join(_KINDS_WITH_PEERS)}.")
    ] = "all",
    device_name: DeviceOption = None,
    engine: EngineOption = None,
    json_path: JsonOption = None,
) -> None:
    """Time a grid of layers beside their floor and torch.

    By default a GPU runs four expert layers at 1, 8, 64, 512 and 4096 tokens, and four linear layers at 1,
    16, 128 and 4096. A CPU runs one of each, at the first two sizes.
    """
    if peers not in _KINDS_WITH_PEERS:
        raise ValueError(f"--peers is {peers!r}, but must be one of {', '.join(_KINDS_WITH_PEERS)}.")
    _check_writable(json_path)
    device, why_no_gpu = _choose_device(device_name)
    grids = GRIDS[device.type]
    shapes = find_shapes(_split(shape), grids)
    all_formats = _parse_formats(_split(format) or [DEFAULT_FORMAT], input_format)
    asked_sizes = [_parse_tokens(text) for text in _split(tokens)]
    batch_sizes = {kind: asked_sizes or grid.tokens for kind, grid in grids.items()}
    layers = [(layer_shape, formats) for formats in all_formats for layer_shape in shapes]
    for layer_shape, formats in layers:
        check_supported(layer_shape, formats, device)

    report = Report.start(device)
    try:
        with _progress_bar() as progress:
            task = progress.add_task("", total=sum(len(batch_sizes[each.kind]) for each, _ in layers))
            for layer_shape, formats in layers:
                progress.update(task, description=f"{layer_shape.name} in {formats}", refresh=True)
                sizes, with_peers = (
                    batch_sizes[layer_shape.kind],
                    layer_shape.kind in _KINDS_WITH_PEERS[peers],
                )
                for cell in measure_shape(
                    layer_shape, formats, sizes, device, engine=engine, with_peers=with_peers
                ):
                    report.cells.append(cell)
                    progress.update(task, advance=1, refresh=True)
    finally:
        if report.cells:  # A failure or Ctrl-C does not lose the cells before it.
            _publish(report, json_path, lambda console: display.print_bench(console, report, why_no_gpu))
    _check_results(report)


def main() -> None:
    try:
        app(prog_name="moesaic")
    except (ValueError, OSError) as error:
        _exit(EXIT_BAD_INPUT, error)
    except (RuntimeError, MemoryError) as error:
        _exit(EXIT_FAILED, error)


def _exit(status: int, error: BaseException) -> None:
    print("Error:", " ".join(str(error).split()) or type(error).__name__, file=sys.stderr)
    sys.exit(status)


def _publish(report: Report, json_path: str | None, print_text: Callable[[Console], None]) -> None:
    if json_path != _STDOUT:
        print_text(_console())
    if json_path is not None:
        text = json.dumps(report.to_json(), indent=2, allow_nan=False) + "\n"
        if json_path == _STDOUT:
            sys.stdout.write(text)
        else:
            Path(json_path).write_text(text, encoding="utf-8")


def _check_results(report: Report) -> None:
    if not report.results:
        raise MemoryError("No cell fits in memory. Choose a smaller --shape or fewer --tokens.")
    if wrong := [(each.ours.error, each.error_limit) for each in report.results if not each.is_accurate]:
        error, limit = max(wrong)
        raise RuntimeError(
            f"The relative error reaches {error:.1e}, over the limit of {limit:.0e}. "
            "Please report it, with this output."
        )


def _choose_device(name: str | None) -> tuple[torch.device, str | None]:
    """Also says why it is the CPU, where the user did not ask for that."""
    if name is None and (why_no_gpu := _native.why_no_gpu()):
        return torch.device("cpu"), why_no_gpu
    try:
        device = _native.resolve_device("cuda" if name is None else name)
    except RuntimeError as error:
        raise ValueError(f"--device is {name}, which cannot be used: {error}") from error
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device, None


def _split(values: list[str] | None) -> list[str]:
    """An option may be repeated, or list its values between commas. Each counts once."""
    return list(dict.fromkeys(item.strip() for value in values or [] for item in value.split(",")))


def _parse_formats(texts: list[str], input_format: str) -> list[Formats]:
    if input_format != NO_INPUT_FORMAT and all(":" in text for text in texts):
        raise ValueError(
            f"--input-format is {input_format}, but --format already gives every input format. Leave one out."
        )
    return list(dict.fromkeys(Formats.parse(text, input_format) for text in texts))


def _parse_tokens(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"--tokens has {text!r}, but takes whole numbers of 1 or more, such as 1,8,64.")
    return int(text)


def _check_writable(json_path: str | None) -> None:
    """Before measuring, so that no result is lost."""
    if json_path in (None, _STDOUT):
        return
    path = Path(json_path or "")
    if (
        path.is_dir()
        or not path.parent.is_dir()
        or not os.access(path if path.exists() else path.parent, os.W_OK)
    ):
        raise ValueError(
            f"--json is {json_path!r}, which cannot be written. Name a file in a writable folder."
        )


def _console(*, stderr: bool = False) -> Console:
    """Prints text as it is: a path may look like markup, and should not be broken across lines."""
    return Console(stderr=stderr, soft_wrap=True, markup=False, emoji=False, highlight=False)


def _progress_bar() -> Progress:
    """It is redrawn only between cells: a thread of its own would disturb the timing."""
    console = _console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    return Progress(
        *columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    )
