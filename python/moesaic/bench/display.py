"""A report, for a person to read."""

import statistics
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from moesaic._calls.plan import Plan
from moesaic.bench.cliffs import DROP, Cliff, find_cliffs
from moesaic.bench.peers import find_peer
from moesaic.bench.report import Group, PeerTime, Report, block_part_us, recorded_us
from moesaic.bench.results import BlockFigures, Cell, Measurement, Result, Skipped
from moesaic.bench.rotation import COLD_BYTES
from moesaic.bench.routing import SKEWED
from moesaic.bench.shapes import BLOCKS, EXPERTS, LINEARS, BlockShape
from moesaic.bench.startup import Startup

# What the peer that is run is called, and what it is.
_TORCH_PEERS = {
    ("cpu", EXPERTS): ("torch", "a loop over experts, the faster of BF16 and FP32"),
    ("cpu", LINEARS): ("torch", "one product, the faster of BF16 and FP32"),
    ("cuda", EXPERTS): ("torch", "torch._grouped_mm in BF16"),
    ("cuda", LINEARS): ("cuBLAS", "torch.mm in BF16"),
}
_BESIDE_A_BLOCK = {
    "routed": "the routed experts alone, given their ids and weights",
    "parts": "a product, route, the routed experts, any shared ones, their gate and the addition, one by one",
}


def print_run(console: Console, report: Report, why_no_gpu: str | None) -> None:
    (cell,), (result,) = report.cells, report.results
    shape, floor, timing = cell.shape, result.floor, result.ours.timing
    work = f"read {bytes_text(floor.read_bytes)}" if floor.bound == "memory" else "do the arithmetic"
    spread = f"{time_text(timing.min_us)} to {time_text(timing.max_us)}"
    verdict = f"{'within' if result.is_accurate else 'OVER'} the limit of {result.error_limit:.0e}"
    facts = {
        "Device": report.device_name,
        "No GPU": why_no_gpu,
        "Layer": f"{shape}, in {_describe_formats(report, [cell])}",
        "Batch": count_text(cell.num_tokens, "token")
        + (f", top-{shape.top_k}" if shape.kind != LINEARS else ""),
        "Plan": _describe_plan(result.plan),
        "Block": result.block and _describe_launches(result.block, report),
        "Time": f"{time_text(timing.median_us)} a call ({spread})",
        **({} if result.block is None else _beside_facts(result.block)),
        "Floor": f"{time_text(floor.us)} to {work}: {result.floor_share:.0%} of our time",
        "Error": f"{result.ours.error:.1e} relative L2 against FP64, {verdict}",
        "Note": " ".join(_warnings(result)),
    }
    for label, fact in facts.items():
        if fact:
            console.print(Text.assemble((f"{label:8}", "bold"), fact))


def _describe_formats(report: Report, cells: list[Cell]) -> str:
    """Of cells that were asked for together."""
    formats = cells[0].formats
    shared = {cell.shape.shared_format for cell in cells if isinstance(cell.shape, BlockShape)}
    parts = [f"shared experts in {each}" for each in shared - {None, formats.option}]
    return ", ".join([str(formats), *parts, *["batch-invariant"] * report.batch_invariant])


def _describe_launches(block: BlockFigures, report: Report) -> str | None:
    if report.device.type == "cpu":
        return None
    return f"{block.num_launches} launches. {block.why_apart}" if block.why_apart else "1 launch"


def _beside_facts(block: BlockFigures) -> dict[str, str]:
    return {
        name.capitalize(): f"{time_text(each.timing.median_us)} for {_BESIDE_A_BLOCK[name]}"
        for name, each in block.beside.items()
        if isinstance(each, Measurement)
    }


def print_bench(console: Console, report: Report, why_no_gpu: str | None) -> None:
    console.print(report.device_name, style="bold")
    if why_no_gpu:
        console.print(f"No GPU: {why_no_gpu}")
    for group in report.groups:
        routing = ", skewed routing" if group.routing == SKEWED else ""
        console.print(
            f"\n{group.kind.capitalize()} in {_describe_formats(report, group.cells)}{routing}", style="bold"
        )
        peers = _peers(group, report.device.type)
        _print_whole(console, _table(group, peers, with_costs=report.device.type == "cuda"))
        for line in _footnotes(group, peers):
            console.print(line)
    if report.startups:
        console.print("\nThe first result, in a new process", style="bold")
        _print_whole(console, _startup_table(report.startups))


def _print_whole(console: Console, table: Table) -> None:
    """Squeezed into a narrow terminal, it would lose digits."""
    table.width = console.measure(table, options=console.options.update_width(1000)).maximum
    console.print(table)


class _Peer(NamedTuple):
    label: str
    unit: str  # Under the label, above its times.
    note: str
    time_us: PeerTime


def _peers(group: Group, device_type: str) -> list[_Peer]:
    """Those that have a time beside one of ours."""
    if group.kind == BLOCKS:
        peers = [
            _Peer(name, "us", f"{name} is {what}.", partial(block_part_us, name))
            for name, what in _BESIDE_A_BLOCK.items()
        ]
        return [peer for peer in peers if group.speedups(peer.time_us)]
    label, what = _TORCH_PEERS[device_type, group.kind]
    peers = [_library_peer(name, time_us) for name, time_us in group.library_peers.items()]
    peers.append(_Peer(label, "us", f"{label} is {what}, in this run.", group.torch_us))
    for recording in group.recordings:
        note = f"{recording.title} was not run: its times were recorded on such a card, {recording.date}."
        peers.append(_Peer(recording.label, "recorded", note, partial(recorded_us, recording)))
    return [peer for peer in peers if group.speedups(peer.time_us)]


def _library_peer(name: str, time_us: PeerTime) -> _Peer:
    peer = find_peer(name)
    if name == peer.name:
        return _Peer(peer.label, "us", f"{peer.label} is {peer.note}, in this run.", time_us)
    label = f"{peer.label} GEMMs"
    return _Peer(label, "us", f"{label} are its two GEMMs alone, with no sort, activation or sum.", time_us)


def _empty_table(headings: list[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, padding=0)
    table.add_column("shape", overflow="fold")
    for heading in headings:
        table.add_column(heading, justify="right", no_wrap=True)
    return table


def _startup_table(startups: list[Startup]) -> Table:
    steps = ["import\ntorch", "import\nmoesaic", "build", "first\ncall", "from\nimport", "from\nbuild"]
    table = _empty_table(["format", *steps, "layer", "GPU\npeak", "host\npeak"])
    for each in startups:
        seconds = (each.import_torch_s, each.import_s, each.build_s, each.first_call_s)
        sizes = (each.layer_bytes, each.peak_device_bytes, each.peak_host_bytes)
        table.add_row(
            each.shape.name,
            each.formats.option,
            *(f"{1e3 * step:.0f} ms" for step in (*seconds, each.from_import_s, each.from_build_s)),
            *("-" if size is None else bytes_text(size) for size in sizes),
            style=None if each.error <= each.error_limit else "red",
        )
    return table


def _table(group: Group, peers: list[_Peer], *, with_costs: bool) -> Table:
    headings = ["tokens", "ours\nus", "floor /\nours", "error"]
    headings += ["host\nus", "peak\nMB"] if with_costs else []
    headings += ["launches"] if with_costs and group.kind == BLOCKS else []
    for peer in peers:
        label = peer.label.replace(" ", "\n")
        headings += [f"{label}\n{peer.unit}", f"{label}\n/ ours"]
    table = _empty_table(headings)
    for cell in group.cells:
        is_wrong = isinstance(cell.outcome, Result) and not cell.outcome.is_accurate
        figures = _figures(cell, peers, with_costs)
        table.add_row(cell.shape.name, str(cell.num_tokens), *figures, style="red" if is_wrong else None)
    return table


def _figures(cell: Cell, peers: list[_Peer], with_costs: bool) -> list[str]:
    result = cell.outcome
    if isinstance(result, Skipped):
        return ["skipped"]
    figures = [f"{result.ours.timing.median_us:.1f}", f"{result.floor_share:.0%}", f"{result.ours.error:.1e}"]
    if with_costs:
        peak_mb = None if result.ours.peak_bytes is None else result.ours.peak_bytes / 1e6
        figures += ["-" if cost is None else f"{cost:.1f}" for cost in (result.host_us, peak_mb)]
        figures += [] if result.block is None else [str(result.block.num_launches)]
    for peer in peers:
        peer_us = peer.time_us(cell)
        figures += ["-", "-"] if peer_us is None else [f"{peer_us:.1f}", f"{result.speedup(peer_us):.2f}"]
    return figures


def _footnotes(group: Group, peers: list[_Peer]) -> Iterator[str]:
    for peer in peers:
        yield peer.note
        yield f"{peer.label} / ours: {_summarize(group.speedups(peer.time_us))}."
    yield from map(_describe_cliff, find_cliffs(group.cells))
    cells_by_warning: dict[str, list[Cell]] = {}
    for cell in group.cells:
        warnings = [cell.outcome.reason] if isinstance(cell.outcome, Skipped) else _warnings(cell.outcome)
        for warning in warnings:
            cells_by_warning.setdefault(warning, []).append(cell)
    for warning, cells in cells_by_warning.items():  # A peer that cannot load says the same in every cell.
        yield f"{'Every cell' if 1 < len(cells) == len(group.cells) else _describe_cells(cells)}: {warning}"


def _describe_cells(cells: list[Cell]) -> str:
    sizes: dict[str, list[int]] = {}
    for cell in cells:
        sizes.setdefault(cell.shape.name, []).append(cell.num_tokens)
    return "; ".join(
        ", ".join([name, *map(str, others), count_text(last, "token")])
        for name, (*others, last) in sizes.items()
    )


def _describe_cliff(cliff: Cliff) -> str:
    step = f"Cliff: {cliff.shape.name}, from {cliff.from_tokens} to {cliff.to_tokens} tokens"
    if cliff.kind == DROP:
        return f"{step}: the time falls by {1 - cliff.time_ratio:.0%}."
    return f"{step}: the time grows {cliff.time_ratio:.2f} times, and the floor {cliff.floor_ratio:.2f}."


def _warnings(result: Result) -> Iterator[str]:
    if result.ours.cold_bytes < COLD_BYTES:
        yield "The layer is so small that its weights may have stayed in cache."
    for name, peer in (result.peers if result.block is None else result.block.beside).items():
        if isinstance(peer, Skipped):
            yield f"{name} is left out. {peer.reason}"
        else:
            for setting, outcome in peer.other_settings.items():
                if isinstance(outcome, str):
                    yield f"{name} is timed without its setting '{setting}'. {outcome}"


def _summarize(speedups: list[float]) -> str:
    mean = statistics.geometric_mean(speedups)
    return f"geometric mean {mean:.2f} over {count_text(len(speedups), 'cell')}, lowest {min(speedups):.2f}"


def _describe_plan(plan: Plan) -> str:
    if plan.engine == "torch":
        return "torch's own product"
    parts = [f"engine {plan.engine}", "tile " + " x ".join(map(str, plan.tile))]
    if plan.engine == "cpu":
        parts.append(count_text(plan.num_blocks, "thread"))
    else:
        parts += [
            f"{plan.num_blocks} blocks",
            f"{plan.stages} stages",
            f"{bytes_text(plan.shared_bytes)} shared",
        ]
    return ", ".join([*parts, f"{bytes_text(plan.workspace_bytes)} of workspace"])


def count_text(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def time_text(us: float) -> str:
    return f"{us:.1f} us" if us < 1000 else f"{us / 1000:.2f} ms"


def bytes_text(num_bytes: float) -> str:
    return f"{num_bytes / 1e3:.0f} kB" if num_bytes < 1e6 else f"{num_bytes / 1e6:.1f} MB"
