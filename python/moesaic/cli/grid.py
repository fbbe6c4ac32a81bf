"""`moesaic bench` on one device."""

import contextlib
import sys

import torch

from moesaic.bench import display
from moesaic.bench.formats import Formats
from moesaic.bench.measure import check_shape, measure_shape, routings_of
from moesaic.bench.peers import LIBRARIES, TORCH
from moesaic.bench.report import Report
from moesaic.bench.results import Result
from moesaic.bench.routing import UNIFORM
from moesaic.bench.shapes import LINEARS, Shape
from moesaic.bench.startup import measure_startup
from moesaic.cli.options import AskedLayer, AskedPeers
from moesaic.cli.output import check_errors, progress_bar, publish


def bench_grid(
    layers: list[AskedLayer],
    device: torch.device,
    why_no_gpu: str | None,
    *,
    peers: AskedPeers,
    routings: list[str],
    engine: str | None,
    with_startup: bool,
    batch_invariant: bool,
    json_path: str | None,
    plot_path: str | None,
) -> None:
    for shape, formats, _ in layers:
        check_shape(shape, formats, device)
    if routings and all(layer.shape.kind == LINEARS for layer in layers):
        raise ValueError("--routing is for experts, but every --shape is a linear layer. Leave it out.")

    report = Report.start(device, batch_invariant)
    try:
        _measure_cells(report, layers, peers, routings or [UNIFORM], engine)
        if with_startup:
            _measure_startups(report, engine)
    finally:
        if report.cells:  # A failure or Ctrl-C does not lose the cells before it.
            publish(
                json_path,
                report.to_json,
                lambda console: display.print_bench(console, report, why_no_gpu),
                plot_path if report.results else None,
            )
    check_results(report)
    _note_absent_peers(report, peers)


def check_results(report: Report) -> None:
    errors = [(result.ours.error, result.error_limit) for result in report.results]
    check_errors(errors + [(startup.error, startup.error_limit) for startup in report.startups])


def _measure_cells(
    report: Report, layers: list[AskedLayer], peers: AskedPeers, routings: list[str], engine: str | None
) -> None:
    # A library may print as it loads or compiles, and standard output may be the JSON.
    with progress_bar() as progress, contextlib.redirect_stdout(sys.stderr):
        total = sum(len(sizes) * len(routings_of(shape, routings)) for shape, _, sizes in layers)
        task = progress.add_task("", total=total)
        for shape, formats, sizes in layers:
            progress.update(task, description=f"{shape.name} in {formats}", refresh=True)
            libraries = peers.of(shape.kind)
            for cell in measure_shape(
                shape,
                formats,
                sizes,
                report.device,
                engine=engine,
                with_peers=TORCH in libraries,
                libraries=libraries,
                routings=routings,
                batch_invariant=report.batch_invariant,
            ):
                report.cells.append(cell)
                progress.update(task, advance=1, refresh=True)


def _measure_startups(report: Report, engine: str | None) -> None:
    """Each layer's, at the smallest batch that was measured."""
    smallest: dict[tuple[Shape, Formats], int] = {}
    for cell in report.cells:
        if isinstance(cell.outcome, Result):
            layer = (cell.shape, cell.formats)
            smallest[layer] = min(cell.num_tokens, smallest.get(layer, cell.num_tokens))
    torch.cuda.empty_cache()  # The new processes need the memory.
    for (shape, formats), num_tokens in smallest.items():
        report.startups.append(
            measure_startup(shape, formats, num_tokens, report.device, engine, report.batch_invariant)
        )


def _note_absent_peers(report: Report, peers: AskedPeers) -> None:
    """A peer that was tried and failed is in the report already."""
    if report.device.type == "cpu" and not peers.are_named:
        return
    if idle := [name for name in peers.libraries if name not in (TORCH, *report.libraries)]:
        print(f"Not timed, for want of such a layer on this device: {', '.join(idle)}.", file=sys.stderr)
    if "flashinfer" in idle:
        print("`moesaic bench --serve` times the FlashInfer layers that an engine chooses.", file=sys.stderr)
    missing = [name for name in LIBRARIES if name not in peers.libraries]
    if missing and peers.libraries and not peers.are_named:
        print(f"Not installed, and so not timed: {', '.join(missing)}.", file=sys.stderr)
