"""`moesaic bench --ranks`."""

import os
from collections.abc import Iterator
from itertools import product

import torch

from moesaic._native import LIMITS
from moesaic.bench.formats import Formats
from moesaic.bench.memory import OUT_OF_MEMORY
from moesaic.bench.ranks.cluster import devices_for, random_cluster
from moesaic.bench.ranks.measure import Result, measure
from moesaic.bench.ranks.report import Case, Report
from moesaic.bench.routing import ROUTINGS
from moesaic.bench.shapes import ExpertShape, RankShape
from moesaic.bench.workload import check_supported
from moesaic.cli.options import AskedLayer
from moesaic.cli.output import check_errors, progress_bar, publish

DEFAULT_RANKS_FORMATS = ("bf16", "fp8_block:fp8_block", "mxfp4:mxfp8", "nvfp4", "nvfp4:nvfp4")
_MAX_RANKS = LIMITS["ranks"]


def prepare_process(num_ranks: int) -> None:
    """Before CUDA starts. Ranks on one GPU wait for each other, so their streams must not share a queue."""
    if not 1 <= num_ranks <= _MAX_RANKS:
        raise ValueError(f"--ranks is {num_ranks}, but must be from 1 to {_MAX_RANKS}.")
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", str(_MAX_RANKS))


def bench_ranks(
    num_ranks: int,
    layers: list[AskedLayer],
    device: torch.device,
    *,
    routings: list[str],
    combine_format: str | None,
    engine: str | None,
    with_baselines: bool,
    json_path: str | None,
) -> None:
    if combine_format not in (None, "mxfp8", "nvfp4"):
        raise ValueError(f"--combine-format is {combine_format!r}, but must be mxfp8 or nvfp4.")
    cases: dict[tuple[ExpertShape, Formats], list[Case]] = {}
    for shape, formats, sizes in layers:
        if isinstance(shape, RankShape):
            raise ValueError(f"{shape.name} is one rank's share already. Give --ranks a whole layer.")
        if not isinstance(shape, ExpertShape) or shape.num_experts < num_ranks:
            raise ValueError(
                f"{shape.name} has too few experts for {num_ranks} ranks. Choose another --shape."
            )
        check_supported(shape, formats, device)
        cases[shape, formats] = [Case(shape, formats, *rest) for rest in product(sizes, routings or ROUTINGS)]
    if device.type != "cuda":
        raise ValueError("--ranks needs a GPU. On CPUs, examples/expert_parallel.py runs a layer over ranks.")

    report = Report(devices_for(num_ranks, device), combine_format)
    try:
        with progress_bar() as progress:
            task = progress.add_task("", total=sum(map(len, cases.values())))
            for (shape, formats), own_cases in cases.items():
                progress.update(task, description=f"{shape.name} in {formats}", refresh=True)
                for case, result in zip(
                    own_cases, _results(report, own_cases, engine, with_baselines), strict=True
                ):
                    report.cells[case] = result
                    progress.update(task, advance=1, refresh=True)
    finally:
        if report.cells:  # A failure or Ctrl-C does not lose the cells before it.
            publish(json_path, report.to_json, report.print)
    check_errors([(result.error, result.error_limit) for result in report.cells.values() if result])


def _results(
    report: Report, cases: list[Case], engine: str | None, with_baselines: bool
) -> Iterator[Result | None]:
    """All the cases have one shape and one format."""
    shape, formats, *_ = cases[0]
    max_tokens = max(case.num_tokens for case in cases)
    try:
        cluster = random_cluster(
            shape, formats, report.devices, max_tokens, engine=engine, combine_format=report.combine_format
        )
    except OUT_OF_MEMORY:
        yield from (None for _ in cases)
        return
    for case in cases:
        try:
            result = measure(cluster, case.num_tokens, case.routing, with_baselines=with_baselines)
        except OUT_OF_MEMORY:
            result = None
        yield result
