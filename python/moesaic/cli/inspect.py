"""`moesaic inspect`."""

from typing import Annotated, Any

import typer
from rich.console import Console

from moesaic import __version__
from moesaic._native import DeviceSpec, lib, why_no_gpu
from moesaic._plan import name_or_index
from moesaic.checkpoints.outline import Outline
from moesaic.checkpoints.survey import Group, Size, survey
from moesaic.cli.generate import RevisionOption
from moesaic.cli.options import JsonOption
from moesaic.cli.output import check_writable, publish

JSON_VERSION = 1  # Rises when a field is removed or changes its meaning.
_GPU_HELP = "A GPU's name, as for plan, or cpu, cuda or cuda:N. Default: this machine's GPU, or else its CPU."
_HEADINGS = ("layers", "format", "inputs", "runs in", "stored", "per token", "share")
_NUM_TEXT_COLUMNS = 4


def inspect(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A checkpoint's folder, or its hub name.")],
    gpu: Annotated[str | None, typer.Option("--gpu", "--device", metavar="GPU", help=_GPU_HELP)] = None,
    json_path: JsonOption = None,
    revision: RevisionOption = None,
) -> None:
    """Show each kind of layer's format, its bytes read per token, and whether it can run.

    No weights are read or downloaded.
    """
    check_writable(json_path)
    if gpu is None:
        gpu = "cpu" if why_no_gpu() else "cuda"
    try:
        device = DeviceSpec(*lib.device_spec(name_or_index(gpu)))
    except RuntimeError as error:
        raise ValueError(f"--gpu is {gpu}, which cannot be used: {error}") from error
    sizes = survey(Outline(model, revision), gpu)

    def to_json() -> dict[str, Any]:
        return {
            "version": JSON_VERSION,
            "model": model,
            "device": device._asdict(),
            "versions": {"moesaic": __version__},
            "layers": [group._asdict() | vars(size) for group, size in sizes.items()],
        }

    publish(json_path, to_json, lambda console: _print_layers(console, f"{model} on {device.name}", sizes))
    if refusal := next((group.refusal for group in sizes if group.refusal), None):
        raise RuntimeError(f"Some layers cannot run as they are stored. {refusal}")


def _print_layers(console: Console, title: str, sizes: dict[Group, Size]) -> None:
    total = Size(
        sum(size.stored_bytes for size in sizes.values()),
        sum(size.bytes_per_token for size in sizes.values()),
    )
    rows = [_HEADINGS, *((*_texts(group), *_figures(size, total)) for group, size in sizes.items())]
    rows.append(("all", "", "", "", *_figures(total, total)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    console.print(title, style="bold")
    for row in rows:
        texts = map(str.ljust, row[:_NUM_TEXT_COLUMNS], widths)
        console.print(*texts, *map(str.rjust, row[_NUM_TEXT_COLUMNS:], widths[_NUM_TEXT_COLUMNS:]), sep="  ")


def _texts(group: Group) -> tuple[str, ...]:
    if group.is_ours:
        return group.kind, group.format, group.input_format or "16-bit", "moesaic"
    return group.kind, group.format, "-", "refused" if group.refusal else "torch"


def _figures(size: Size, total: Size) -> tuple[str, ...]:
    share = size.bytes_per_token / max(total.bytes_per_token, 1)
    return _bytes_text(size.stored_bytes), _bytes_text(size.bytes_per_token), f"{share:.0%}"


def _bytes_text(num_bytes: int) -> str:
    unit, name = (1e9, "GB") if num_bytes >= 1e9 else (1e6, "MB") if num_bytes >= 1e6 else (1e3, "kB")
    return f"{num_bytes / unit:.1f} {name}"
