"""Time against tokens, with the floor and the peers. It draws from a report's JSON, and so needs no GPU."""

import io
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module, util
from pathlib import Path
from typing import Any

from moesaic._files.json import read_json
from moesaic._files.output import FileKind, check_output, write_output
from moesaic.bench.contenders import TORCH_PEERS
from moesaic.bench.formats import Formats
from moesaic.bench.peers import GEMMS_SUFFIX, PEERS
from moesaic.bench.recorded import recorded_labels
from moesaic.bench.report import JSON_VERSION
from moesaic.bench.routing import SKEWED
from moesaic.bench.shapes import BLOCKS, EXPERTS, LINEARS

SUFFIXES = (".png", ".svg", ".pdf")
# matplotlib names itself at the start of a PNG or an SVG, and opens a PDF with a comment of its own.
_PICTURE = FileKind("a plot", rb"(\x89PNG|<\?xml).{,1000}Matplotlib|%PDF-1.4\n%\xac\xdc \xab\xba")
_MAX_COLUMNS = 4
_TITLES = {EXPERTS: "Expert layers", LINEARS: "Linear layers", BLOCKS: "Blocks"}
_OURS, _FLOOR = "moesaic", "Floor"
# Okabe and Ito's colours, which stay apart for the colour-blind.
OUR_COLOUR, _PEER_COLOURS = "#0072b2", ("#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
INK, _GREY = "#222222", "#8a8a8a"
_PEER_STYLES: dict[str, dict[str, Any]] = {
    "run": {"linewidth": 1.5, "marker": "s", "markersize": 4.5, "zorder": 3},
    "gemms": {"linewidth": 1, "linestyle": (0, (3, 1.5)), "marker": "_", "markersize": 9},
    "recorded": {"linestyle": "", "marker": "D", "markersize": 5, "markerfacecolor": "none"},
    "torch": {"linewidth": 1.2, "marker": "^", "markersize": 4},
}
# A name may hold a dollar sign, which must not start a formula. The salt makes the SVG repeatable.
_STYLE = {"text.parse_math": False, "text.usetex": False, "font.size": 10, "svg.hashsalt": "moesaic"}

Curve = dict[int, float]  # Microseconds, by the number of tokens.


@dataclass(frozen=True)
class Series:
    label: str
    source: str  # Those of one source share a colour.
    style: str = "run"  # Or gemms, recorded or torch.


_BESIDE_A_BLOCK = {
    "routed": Series("Routed experts alone", "routed", "gemms"),
    "parts": Series("Parts launched apart", "parts"),
}


@dataclass
class Panel:
    ours: Curve = field(default_factory=dict)
    floor: Curve = field(default_factory=dict)
    peers: dict[Series, Curve] = field(default_factory=dict)


Groups = dict[str, dict[str, Panel]]  # By title, then by shape.


def check_plot(path: str) -> None:
    """Before measuring."""
    if Path(path).suffix.lower() not in SUFFIXES:
        raise ValueError(f"--plot is {path!r}, but must end in one of {', '.join(SUFFIXES)}.")
    if util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib, which is not installed. Run: pip install matplotlib")
    check_output(path, "--plot", _PICTURE)


def plot_file(json_path: str, path: str, save_models: Callable[[Any, str], None]) -> None:
    """The file may be of any release, or damaged. `save_models` draws one of whole models."""
    from moesaic.bench import schemas  # Measuring does not pay for this.

    try:
        document = read_json(Path(json_path))
        if (version := document.get("version", JSON_VERSION)) == JSON_VERSION:
            document = schemas.checked(document, "it")
    except ValueError as error:
        raise ValueError(
            f"{json_path} is not what `moesaic bench --json` writes without --ranks: {error}"
        ) from error
    if version != JSON_VERSION:
        raise ValueError(f"{json_path} has version {version!r}, but this release reads {JSON_VERSION}.")
    if "models" in document:
        return save_models(document, path)
    title, groups = read_report(document)
    if not groups:
        raise ValueError(f"{json_path} holds no measured cell, so there is nothing to plot.")
    return save(title, groups, path)


def read_report(document: dict[str, Any]) -> tuple[str, Groups]:
    """The device's name, and what is drawn."""
    groups: Groups = {}
    for cell in document["cells"]:
        if "skipped" in cell:
            continue
        # The first reports had only experts, and no input formats.
        layers = _TITLES[cell.get("kind", EXPERTS)]
        formats = Formats(cell["format"], cell.get("input_format"))
        title = f"{layers} in {formats}"
        if (shared := cell["shape"].get("shared_format")) not in (None, formats.option):
            title += f", shared experts in {shared}"
        title += ", batch-invariant" if document.get("batch_invariant") else ""
        title += ", skewed routing" if cell.get("routing") == SKEWED else ""
        panel = groups.setdefault(printable(title), {}).setdefault(printable(cell["shape"]["name"]), Panel())
        tokens = math.ceil(cell["tokens"])
        panel.ours[tokens], panel.floor[tokens] = cell["us"], cell["floor"]["us"]
        for name, peer in cell["peers"].items():
            if "us" in peer:
                curve = panel.peers.setdefault(_series(printable(name), peer.get("recorded", False)), {})
                curve[tokens] = min(peer["us"], curve.get(tokens, math.inf))
        for name, series in _BESIDE_A_BLOCK.items() if "block" in cell else ():
            if "us" in (part := cell["block"][name]):
                panel.peers.setdefault(series, {})[tokens] = part["us"]
    return printable(document["device"]["name"]), groups


def save_report(document: dict[str, Any], path: str) -> None:
    save(*read_report(document), path)


def save(device_name: str, groups: Groups, path: str) -> None:
    save_figure(lambda: draw(device_name, groups), path)


def save_figure(new_figure: Callable[[], Any], path: str) -> None:
    picture = io.BytesIO()
    with import_module("matplotlib").rc_context(_STYLE):
        new_figure().savefig(picture, format=Path(path).suffix[1:], dpi=150, facecolor="white")
    write_output(path, picture.getvalue())


def draw(device_name: str, groups: Groups) -> Any:
    num_columns = min(_MAX_COLUMNS, max(map(len, groups.values())))
    rows = [math.ceil(len(panels) / num_columns) for panels in groups.values()]
    heights = [0.7 + 2.9 * num_rows for num_rows in rows]
    size = (max(9, 3.2 * num_columns), 0.35 + sum(heights))
    figure = import_module("matplotlib.figure").Figure(figsize=size, layout="constrained")
    note = f"{device_name}. Lower is better. The floor: only reading the weights, or only the arithmetic."
    figure.supxlabel(note, fontsize=9, color="#555555")
    parts = figure.subfigures(len(groups), 1, height_ratios=heights, squeeze=False)[:, 0]
    every_panel = [panel for panels in groups.values() for panel in panels.values()]
    sources = dict.fromkeys(each.source for panel in every_panel for each in panel.peers if each.source)
    colours = {source: _PEER_COLOURS[idx % len(_PEER_COLOURS)] for idx, source in enumerate(sources)}

    for part, num_rows, (title, panels) in zip(parts, rows, groups.items(), strict=True):
        part.suptitle(title, x=0.005, ha="left", fontsize=13, fontweight="bold", color=INK)
        grid = part.subplots(num_rows, num_columns, squeeze=False)
        handles: dict[str, Any] = {}
        for axes, (name, panel) in zip(grid.flat, panels.items(), strict=False):
            _draw_panel(axes, name, panel, colours)
            handles |= {line.get_label(): line for line in axes.lines}
        for axes in grid.flat[len(panels) :]:
            axes.set_axis_off()
        for axes in grid[:, 0]:
            axes.set_ylabel("microseconds a call")
        labels = _legend_labels(list(panels.values()))
        part.legend(
            [handles[label] for label in labels],
            list(labels.values()),
            loc="outside lower center",
            ncols=min(len(labels), 6 if num_columns == _MAX_COLUMNS else 3),
            frameon=False,
            columnspacing=1.4,
        )
    return figure


def _draw_panel(axes: Any, name: str, panel: Panel, colours: dict[str, str]) -> None:
    tokens = sorted(panel.ours)

    def line(curve: Curve, label: str, **style: Any) -> None:
        """It breaks at a size that has no time, since a straight line there would make one up."""
        axes.plot(tokens, [curve.get(size, math.nan) for size in tokens], label=label, **style)

    line(panel.ours, _OURS, color=OUR_COLOUR, linewidth=2.2, marker="o", markersize=3.5, zorder=4)
    for series, curve in panel.peers.items():
        line(curve, series.label, color=colours.get(series.source, _GREY), **_PEER_STYLES[series.style])
    line(panel.floor, _FLOOR, color="#b5b5b5", linewidth=1, marker="_" if len(tokens) == 1 else "")

    ticker = import_module("matplotlib.ticker")
    axes.set_xscale("log", base=2)
    axes.set_yscale("log")
    bottom, top = axes.get_ylim()
    axes.fill_between(tokens, bottom, [panel.floor[each] for each in tokens], color="#ececec", linewidth=0)
    axes.set_ylim(bottom, top)
    axes.set_xticks(tokens[:: math.ceil((len(tokens) - 1) / 4) or 1])
    if top / bottom >= 5:
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    else:
        axes.yaxis.set_major_locator(ticker.MaxNLocator(5))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
        axis.set_minor_locator(ticker.NullLocator())
    axes.grid(color="#000000", alpha=0.07, linewidth=0.7)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(_GREY)
    axes.tick_params(color=_GREY, labelsize=9)
    axes.set_title(name, fontsize=11, color=INK)
    axes.set_xlabel("tokens", labelpad=1)


def _legend_labels(panels: list[Panel]) -> dict[str, str]:
    """Each peer's has the geometric mean of its time over ours."""
    ratios: dict[str, list[float]] = {}
    for panel in panels:
        for series, curve in panel.peers.items():
            ratios.setdefault(series.label, []).extend(us / panel.ours[size] for size, us in curve.items())
    means = {label: statistics.geometric_mean(each) for label, each in ratios.items()}
    peers = {label: f"{label}: {means[label]:.2f}x" for label in sorted(means, key=means.__getitem__)}
    return {_OURS: f"{_OURS}: 1x", **peers, _FLOOR: _FLOOR}


def _series(name: str, is_recorded: bool) -> Series:
    if is_recorded:
        label = recorded_labels().get(name, name)
        return Series(f"{label}, recorded", label, "recorded")
    if name in TORCH_PEERS:  # On a CPU the faster of the two counts.
        label = {"cublas-bf16": "cuBLAS BF16", "torch-grouped-mm-bf16": "torch BF16"}.get(name, "torch")
        return Series(label, "", "torch")
    whole = name.removesuffix(GEMMS_SUFFIX)
    label = PEERS[whole].label if whole in PEERS else whole
    return Series(label, label) if name == whole else Series(f"{label}, GEMMs alone", label, "gemms")


def printable(value: Any) -> str:
    """XML has no way to hold a control character."""
    return "".join(char if char.isprintable() else "?" for char in str(value)) or "?"
