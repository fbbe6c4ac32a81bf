"""`moesaic run` and `moesaic bench`."""

import contextlib
import os
from pathlib import Path
from typing import Annotated

import typer

from moesaic.bench import display, plot
from moesaic.bench.formats import DEFAULT_FORMAT, NO_INPUT_FORMAT
from moesaic.bench.measure import check_shape, measure, seeded_workload
from moesaic.bench.model_layers import checkpoint_block, checkpoint_workload
from moesaic.bench.peers import LIBRARIES, TORCH
from moesaic.bench.report import Report
from moesaic.bench.results import Cell
from moesaic.bench.routing import UNIFORM, check_routings
from moesaic.bench.serving import plot as serving_plot
from moesaic.bench.serving.models import SHAPES as MODEL_SHAPES
from moesaic.bench.shapes import DEFAULT_RUN_SHAPE, EXPERTS, LINEARS, RANKS, find_blocks, find_shape
from moesaic.bench.workload import ExpertWorkload
from moesaic.cli.grid import bench_grid, check_results
from moesaic.cli.options import (
    FORMAT_HELP,
    SHAPE_HELP,
    AskedPeers,
    BatchInvariantOption,
    BlockOption,
    DeviceOption,
    EngineOption,
    FormatsOption,
    InputFormatOption,
    JsonOption,
    ShapesOption,
    SharedFormatOption,
    TokensOption,
    choose_device,
    parse_batch_sizes,
    parse_blocks,
    parse_formats,
    parse_layers,
    parse_peers,
    refuse_others,
    split_values,
)
from moesaic.cli.output import check_writable, ignoring_closed_pipes, publish
from moesaic.cli.ranks import DEFAULT_RANKS_FORMATS, bench_ranks, prepare_process
from moesaic.cli.serve import DEFAULT_PREFILL, bench_serving


def run(
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="A checkpoint's folder, or its name on the hub.")
    ] = None,
    layer: Annotated[
        int | None, typer.Option(metavar="N", help="MODEL's layer. Default: the first that has experts.")
    ] = None,
    shape: Annotated[
        str | None, typer.Option(metavar="NAME", help=f"In place of MODEL: {SHAPE_HELP}")
    ] = None,
    tokens: Annotated[int, typer.Option(metavar="N", help="The batch size.")] = 8,
    format: Annotated[str, typer.Option("--format", metavar="FORMAT", help=FORMAT_HELP)] = DEFAULT_FORMAT,
    input_format: InputFormatOption = NO_INPUT_FORMAT,
    block: BlockOption = False,
    shared_format: SharedFormatOption = None,
    batch_invariant: BatchInvariantOption = False,
    device_name: DeviceOption = None,
    engine: EngineOption = None,
    json_path: JsonOption = None,
) -> None:
    """Run, time and check one layer or block.

    MODEL's weights are put in --format on loading. Without MODEL the weights are seeded random numbers,
    and nothing is downloaded.
    """
    if model is not None and shape is not None:
        raise ValueError(f"--shape is {shape}, but {model} has a shape of its own. Give one or the other.")
    if model is None and layer is not None:
        raise ValueError(f"--layer is {layer}, but only a model has layers. Name one: moesaic run MODEL.")
    if tokens < 1:
        raise ValueError(f"--tokens is {tokens}, but must be 1 or more.")
    _check_shared_format(shared_format, block)
    check_writable(json_path)
    device, why_no_gpu = choose_device(device_name)

    (formats,) = parse_formats([format], input_format)
    if model is None:
        name = DEFAULT_RUN_SHAPE if shape is None else shape
        layer_shape = find_blocks([name], shared_format)[0] if block else find_shape(name)
        check_shape(layer_shape, formats, device)
        workload = seeded_workload(layer_shape, formats, device, engine, batch_invariant)
    elif block:
        workload = checkpoint_block(model, layer, formats, shared_format, device, engine, batch_invariant)
    else:
        workload = checkpoint_workload(model, layer, formats, device, engine, batch_invariant)
    result = measure(workload, tokens, with_peers=False)
    routing = UNIFORM if isinstance(workload, ExpertWorkload) and workload.router is None else None
    report = Report.start(device, batch_invariant)
    report.cells.append(Cell(workload.shape, formats, tokens, result, routing))
    publish(json_path, report.to_json, lambda console: display.print_run(console, report, why_no_gpu))
    check_results(report)


def bench(
    context: typer.Context,
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL]...",
            help="With --serve: a checkpoint, or SHAPE[:FORMAT[:LAYERS]] with seeded weights. "
            f"The shapes are {', '.join(MODEL_SHAPES)}.",
        ),
    ] = None,
    serve: Annotated[
        str | None,
        typer.Option(
            metavar="ENGINE",
            help="Time whole models in vllm or sglang, with moesaic and without. "
            "--tokens is then decoding's batch sizes.",
        ),
    ] = None,
    prefill: Annotated[
        str | None,
        typer.Option(metavar="NxL", help=f"With --serve: N prompts of L tokens. Default: {DEFAULT_PREFILL}."),
    ] = None,
    serve_option: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="With --serve: an argument for the engine, on both sides."),
    ] = None,
    shape: ShapesOption = None,
    tokens: TokensOption = None,
    format: FormatsOption = None,
    input_format: InputFormatOption = NO_INPUT_FORMAT,
    block: BlockOption = False,
    shared_format: SharedFormatOption = None,
    batch_invariant: BatchInvariantOption = False,
    peers: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME,...",
            help=f"Who else is timed: {', '.join(LIBRARIES)}, or none. And where: {EXPERTS} or {LINEARS}. "
            "Default: all that are installed, everywhere.",
        ),
    ] = None,
    ranks: Annotated[
        int | None,
        typer.Option(metavar="N", help="Spread the experts over N ranks. --tokens is then for each."),
    ] = None,
    routing: Annotated[
        list[str] | None,
        typer.Option(metavar="KIND,...", help="uniform or skewed. Default: uniform, and with --ranks both."),
    ] = None,
    combine_format: Annotated[
        str | None, typer.Option(metavar="FORMAT", help="With --ranks: mxfp8 or nvfp4. Default: 16 bits.")
    ] = None,
    device_name: DeviceOption = None,
    engine: EngineOption = None,
    json_path: JsonOption = None,
    startup: Annotated[
        bool, typer.Option("--startup", help="Also time each layer's first result, in a new process.")
    ] = False,
    plot_path: Annotated[
        str | None,
        typer.Option("--plot", metavar="FILE", help="Also draw time against tokens: .png, .svg or .pdf."),
    ] = None,
    saved_path: Annotated[
        str | None,
        typer.Option("--from", metavar="FILE", help="With --plot: draw a saved --json, and measure nothing."),
    ] = None,
    testlist: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="In place of the grid: a list of FlashInfer's benchmark cases."),
    ] = None,
    output_path: Annotated[
        Path | None,
        typer.Option("--output_path", metavar="CSV", help="With --testlist: also write FlashInfer's CSV."),
    ] = None,
) -> None:
    """Time a grid of layers beside their floor and other libraries, or whole models in an engine.

    By default a GPU runs four expert layers at 1, 8, 64, 512 and 4096 tokens, and four linear layers at 1,
    16, 128 and 4096. A CPU runs one of each, at the first two sizes. With --block, a GPU runs three
    blocks, and a CPU one.
    """
    if serve is not None:
        refuse_others(context, "--serve", "--tokens", "--prefill", "--serve-option", "--json", "--plot")
        if plot_path is not None:
            _check_plot(plot_path, json_path)
        check_writable(json_path)
        sizes = parse_batch_sizes(tokens)
        bench_serving(serve, models or [], sizes, prefill, serve_option or [], json_path, plot_path)
        return
    if models or prefill is not None or serve_option:
        given = repr(models[0]) if models else "--serve-option" if serve_option else "--prefill"
        raise ValueError(f"{given} is only for --serve. Give that too, or choose layers with --shape.")
    if testlist is not None:
        refuse_others(context, "--testlist", "--output_path", "--device")
        with contextlib.nullcontext() if output_path is None else ignoring_closed_pipes():
            _run_testlist(testlist, output_path, device_name)
        return
    if output_path is not None:
        raise ValueError("--output_path is only for --testlist. Give that too, or use --json.")
    if plot_path is not None:
        _check_plot(plot_path, json_path or saved_path)
    if saved_path is not None:
        refuse_others(context, "--from", "--plot")
        if plot_path is None:
            raise ValueError("--from draws a file and measures nothing. Give --plot too.")
        plot.plot_file(saved_path, plot_path, serving_plot.save)
        return

    asked_peers, routings = parse_peers(peers), split_values(routing)
    check_routings(routings)
    _check_shared_format(shared_format, block)
    if block:
        _refuse_beside(
            "--block", {"--peers": peers and asked_peers.kinds, "--routing": routings, "--startup": startup}
        )
        asked_peers = AskedPeers((), ())
    check_writable(json_path)
    if ranks is not None:
        _refuse_beside(
            "--ranks",
            {
                "--startup": startup,
                "--plot": plot_path,
                "--block": block,
                "--batch-invariant": batch_invariant,
            },
        )
        if named := [name for name in split_values(peers) if name in LIBRARIES and name != TORCH]:
            raise ValueError(f"--peers has {named[0]}, but with --ranks only torch is timed. Leave one out.")
        prepare_process(ranks)
        spread_layers = parse_layers(
            shape, tokens, format or list(DEFAULT_RANKS_FORMATS), input_format, RANKS
        )
        bench_ranks(
            ranks,
            spread_layers,
            choose_device(device_name)[0],
            routings=routings,
            combine_format=combine_format,
            engine=engine,
            with_baselines=EXPERTS in asked_peers.kinds,
            json_path=json_path,
        )
        return
    if combine_format:
        raise ValueError("--combine-format is only for --ranks. Give that too.")
    device, why_no_gpu = choose_device(device_name)
    bench_grid(
        parse_blocks(shape, tokens, format, input_format, shared_format, device.type)
        if block
        else parse_layers(shape, tokens, format, input_format, device.type),
        device,
        why_no_gpu,
        peers=asked_peers,
        routings=routings,
        engine=engine,
        with_startup=startup,
        batch_invariant=batch_invariant,
        json_path=json_path,
        plot_path=plot_path,
    )


def _refuse_beside(option: str, others: dict[str, object]) -> None:
    if given := [name for name, value in others.items() if value]:
        raise ValueError(f"{given[0]} is not for {option}. Leave one out.")


def _check_shared_format(shared_format: str | None, block: bool) -> None:
    if shared_format is not None and not block:
        raise ValueError("--shared-format is only for --block. Give that too.")


def _check_plot(plot_path: str, json_path: str | None) -> None:
    if json_path is not None and os.path.realpath(json_path) == os.path.realpath(plot_path):
        raise ValueError(f"--plot is {plot_path!r}, which is the JSON's file too. Name another.")
    plot.check_plot(plot_path)


def _run_testlist(testlist: Path, output_path: Path | None, device_name: str | None) -> None:
    from moesaic.compat.flashinfer._testlist import run_testlist

    device, why_no_gpu = choose_device(device_name)
    if why_no_gpu:
        print(f"No GPU: {why_no_gpu}")
    if not run_testlist(testlist, output_path, device):
        raise typer.Exit(1)
