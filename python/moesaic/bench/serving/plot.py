"""Each model's tokens a second, with us and without. It draws from a report's JSON, and so needs no GPU."""

from importlib import import_module
from typing import Any

from moesaic.bench.plot import INK, OUR_COLOUR, printable, save_figure
from moesaic.bench.serving.report import engine_label, medians

_STOCK_COLOUR, _BAR = "#b5b5b5", 0.36


def save(report: dict[str, Any], path: str) -> None:
    save_figure(lambda: draw(report), path)


def draw(report: dict[str, Any]) -> Any:
    """A panel for each case, and in it two bars for each model."""
    models = report["models"]
    labels = [case["label"] for case in models[0]["cases"]]
    size = (2.4 + 2.3 * len(labels), 1.5 + 0.62 * len(models))
    figure = import_module("matplotlib.figure").Figure(figsize=size, layout="constrained")
    panels = figure.subplots(1, len(labels), sharey=True, squeeze=False)[0]
    rows = range(len(models))
    for idx, (axes, label) in enumerate(zip(panels, labels, strict=True)):
        stock, ours = zip(*(medians(model["cases"][idx]) for model in models), strict=True)
        theirs = axes.barh([row - _BAR / 2 for row in rows], stock, _BAR, color=_STOCK_COLOUR)
        mine = axes.barh([row + _BAR / 2 for row in rows], ours, _BAR, color=OUR_COLOUR)
        gains = [f"{b / a:.2f}x" for a, b in zip(stock, ours, strict=True)]
        axes.bar_label(mine, gains, padding=3, color=OUR_COLOUR, fontweight="bold")
        axes.set_xlim(0, 1.36 * max(*stock, *ours))
        axes.xaxis.set_major_locator(import_module("matplotlib.ticker").MaxNLocator(3))
        axes.xaxis.set_major_formatter(import_module("matplotlib.ticker").EngFormatter(sep=""))
        axes.set_title(printable(label), fontsize=11, color=INK)
        axes.set_xlabel("tokens a second", fontsize=9)
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(left=False, labelsize=9)
    panels[0].set_yticks(rows, [_model_label(model) for model in models], fontsize=10)
    panels[0].invert_yaxis()
    engine = printable(engine_label(report))
    figure.legend(
        [theirs, mine],
        [f"{engine} on {printable(report['device']['name'])}", "The same, with moesaic"],
        loc="outside upper center",
        ncols=2,
        frameon=False,
        fontsize=11,
    )
    return figure


def _model_label(model: dict[str, Any]) -> str:
    if not model["is_seeded"]:
        label = "/".join(printable(model["name"]).split("/")[-2:])
    else:
        shape, format, *layers = printable(model["name"]).split(":")
        label = f"{shape}\n{', '.join([format, *(f'{each} layers' for each in layers)])}"
    return label if model["agrees"] else f"{label}\n(the answers disagree)"
