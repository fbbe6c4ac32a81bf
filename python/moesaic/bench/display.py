"""A report, for a person to read."""

import statistics
from collections.abc import Iterator

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from moesaic._plan import Plan
from moesaic.bench.accuracy import MAX_ERROR
from moesaic.bench.report import Report
from moesaic.bench.results import Cell, Result, Skipped
from moesaic.bench.rotation import COLD_BYTES
from moesaic.bench.workload import FORMAT


def print_run(console: Console, report: Report, why_no_gpu: str | None) -> None:
    (cell,), (result,) = report.cells, report.results
    shape, floor, timing = cell.shape, result.floor, result.ours.timing
    work = f"read {_bytes(floor.read_bytes)}" if floor.bound == "memory" else "do the arithmetic"
    sizes = f"{shape.num_experts} experts of {shape.hidden} x {shape.intermediate}"
    verdict = "within" if result.is_accurate else "OVER"
    facts = {
        "Device": report.device_name,
        "No GPU": why_no_gpu,
        "Layer": f"{shape.name}: {sizes}, in {FORMAT.upper()}",
        "Batch": f"{_count(cell.num_tokens, 'token')}, top-{shape.top_k}",
        "Plan": _describe_plan(result.plan),
        "Time": f"{_time(timing.median_us)} a call ({_time(timing.min_us)} to {_time(timing.max_us)})",
        "Floor": f"{_time(floor.us)} to {work}: {result.floor_share:.0%} of our time",
        "Error": f"{result.ours.error:.1e} relative L2 against FP64, {verdict} the limit of {MAX_ERROR:.0e}",
        "Note": " ".join(_warnings(result)),
    }
    for label, fact in facts.items():
        if fact:
            console.print(Text.assemble((f"{label:8}", "bold"), fact))


def print_bench(console: Console, report: Report, why_no_gpu: str | None) -> None:
    console.print(f"{FORMAT.upper()} expert layers on {report.device_name}", style="bold")
    if why_no_gpu:
        console.print(f"No GPU: {why_no_gpu}")
    console.print(_table(report))
    for line in _footnotes(report):
        console.print(line)


def _table(report: Report) -> Table:
    headings = ["tokens", "ours\nus", "floor /\nours", "error", "torch\nus", "torch /\nours"]
    if report.recording:
        headings += ["Marlin\nrecorded", "Marlin /\nours"]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, padding=0)
    table.add_column("shape", overflow="fold")
    for heading in headings:
        table.add_column(heading, justify="right", no_wrap=True)
    for cell in report.cells:
        is_wrong = isinstance(cell.outcome, Result) and not cell.outcome.is_accurate
        figures = _figures(report, cell)
        table.add_row(cell.shape.name, str(cell.num_tokens), *figures, style="red" if is_wrong else None)
    return table


def _figures(report: Report, cell: Cell) -> list[str]:
    result = cell.outcome
    if isinstance(result, Skipped):
        return ["skipped"]

    def beside(peer_us: float | None) -> list[str]:
        return ["-", "-"] if peer_us is None else [f"{peer_us:.1f}", f"{result.speedup(peer_us):.2f}"]

    return [
        f"{result.ours.timing.median_us:.1f}",
        f"{result.floor_share:.0%}",
        f"{result.ours.error:.1e}",
        *beside(report.torch_us(cell)),
        *(beside(report.recorded_us(cell)) if report.recording else []),
    ]


def _footnotes(report: Report) -> Iterator[str]:
    if speedups := report.speedups(report.torch_us):
        on_cpu = report.device.type == "cpu"
        peer = "a loop over experts, the faster of BF16 and FP32" if on_cpu else "torch._grouped_mm in BF16"
        yield f"torch is {peer}, in this run."
        yield f"torch / ours: {_summarize(speedups)}."
    if report.recording and (speedups := report.speedups(report.recorded_us)):
        yield f"Marlin NVFP4 was not run: its times were recorded on such a card, {report.recording.date}."
        yield f"Marlin / ours: {_summarize(speedups)}."
    for cell in report.cells:
        warnings = [cell.outcome.reason] if isinstance(cell.outcome, Skipped) else _warnings(cell.outcome)
        for warning in warnings:
            yield f"{cell.shape.name}, {_count(cell.num_tokens, 'token')}: {warning}"


def _warnings(result: Result) -> Iterator[str]:
    if result.ours.cold_bytes < COLD_BYTES:
        yield "The layer is so small that its weights may have stayed in cache."
    for name, peer in result.peers.items():
        if isinstance(peer, Skipped):
            yield f"{name} is left out. {peer.reason}"


def _summarize(speedups: list[float]) -> str:
    mean = statistics.geometric_mean(speedups)
    return f"geometric mean {mean:.2f} over {_count(len(speedups), 'cell')}, lowest {min(speedups):.2f}"


def _describe_plan(plan: Plan) -> str:
    parts = [f"engine {plan.engine}", "tile " + " x ".join(map(str, plan.tile))]
    if plan.engine == "cpu":
        parts.append(_count(plan.num_blocks, "thread"))
    else:
        parts += [f"{plan.num_blocks} blocks", f"{plan.stages} stages", f"{_bytes(plan.shared_bytes)} shared"]
    return ", ".join([*parts, f"{_bytes(plan.workspace_bytes)} of workspace"])


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def _time(us: float) -> str:
    return f"{us:.1f} us" if us < 1000 else f"{us / 1000:.2f} ms"


def _bytes(num_bytes: float) -> str:
    return f"{num_bytes / 1e3:.0f} kB" if num_bytes < 1e6 else f"{num_bytes / 1e6:.1f} MB"
