"""`moesaic inspect`."""

from collections.abc import Iterator
from typing import Annotated, Any

import torch
import typer
from rich.console import Console

from moesaic import __version__
from moesaic._calls.memory import available_host_bytes, bytes_text
from moesaic._calls.plan import name_or_index
from moesaic._native import DeviceSpec, lib, why_no_gpu
from moesaic._offloading.placement import Placement, Sizes, as_experts_device, place
from moesaic.checkpoints.dense import Conversion
from moesaic.checkpoints.outline import Outline
from moesaic.checkpoints.survey import ROUTED, Footprint, Group, Size, add_up, footprint, list_items
from moesaic.cli.generate import DenseFormatOption, ExpertsDeviceOption, FormatOption, RevisionOption
from moesaic.cli.options import JsonOption
from moesaic.cli.output import check_writable, publish
from moesaic.integrations.transformers._outline import expert_readers
from moesaic.integrations.vllm._forecast import Verdict, forecast

JSON_VERSION = 1  # Rises when a field is removed or changes its meaning.
_GPU_HELP = "A GPU's name, as for plan, or cpu, cuda or cuda:N. Default: this machine's GPU, or else its CPU."
_HEADINGS = ("layers", "format", "inputs", "runs in", "stored", "per token", "share")
_NUM_TEXT_COLUMNS = 4
_PLUGIN_KINDS = {"experts": "experts", "linear": "projections"}
# As their makers give them, for the larger A100. Each has a few per cent more, and its driver takes some.
_GIGABYTES = {
    "a100": 80,
    "a10": 24,
    "rtx-3090": 24,
    "l4": 24,
    "l40s": 48,
    "rtx-4090": 24,
    "h20": 96,
    "h100": 80,
    "rtx-5080": 16,
    "h200": 141,
    "b200": 180,
    "b300": 288,
    "rtx-pro-6000": 96,
    "rtx-5090": 32,
    "dgx-spark": 128,
}


def inspect(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A checkpoint's folder, or its hub name.")],
    gpu: Annotated[str | None, typer.Option("--gpu", "--device", metavar="GPU", help=_GPU_HELP)] = None,
    json_path: JsonOption = None,
    revision: RevisionOption = None,
    format: FormatOption = None,
    dense_format: DenseFormatOption = None,
    experts_device: ExpertsDeviceOption = None,
) -> None:
    """Show each kind of layer's format and bytes per token, and whether the model can run and fits.

    It also says which layers the vLLM plugin would take. No weights are read or downloaded.
    """
    check_writable(json_path)
    if gpu is None:
        gpu = "cpu" if why_no_gpu() else "cuda"
    try:
        device = DeviceSpec(*lib.device_spec(name_or_index(gpu)))
    except RuntimeError as error:
        raise ValueError(f"--gpu is {gpu}, which cannot be used: {error}") from error
    if as_experts_device(experts_device) is not None and device.architecture == 0:
        raise ValueError("--experts-device is for a model on a GPU. Name one with --gpu, or leave it out.")
    (conversion := Conversion(format, dense_format)).check()
    checkpoint = Outline(model, revision)
    items = list(list_items(checkpoint, gpu, conversion, expert_readers))
    sizes, in_vllm = add_up(items), forecast(checkpoint, items, gpu)
    weights, capacity = footprint(sizes), _capacity(gpu)
    fits = None if capacity is None else weights.peak_bytes <= capacity
    experts = [item.loaded_bytes for item in items if item.group.kind == ROUTED]
    if experts_device is not None and not experts:
        raise ValueError(f"--experts-device is {experts_device}, but {model} has no experts. Leave it out.")
    if experts_device is None and fits is False and experts and device.architecture != 0:
        experts_device = "auto"
    placement = None
    if experts_device is not None:
        if capacity is None and experts_device == "auto":
            raise ValueError(f"--experts-device is auto, but the memory of {gpu} is not known. Use cpu.")
        placement = place(Sizes(experts, weights.loaded_bytes - sum(experts)), experts_device, capacity or 0)

    def to_json() -> dict[str, Any]:
        return {
            "version": JSON_VERSION,
            "model": model,
            "device": device._asdict(),
            "versions": {"moesaic": __version__},
            "layers": [
                group._asdict() | {"stored_bytes": size.stored_bytes, "bytes_per_token": size.bytes_per_token}
                for group, size in sizes.items()
            ],
            "memory": weights._asdict() | {"capacity_bytes": capacity, "fits": fits},
            "offloading": placement and placement._asdict() | {"experts_device": experts_device},
            "plugins": {"vllm": [verdict._asdict() for verdict in in_vllm]},
        }

    def show(console: Console) -> None:
        _print_layers(console, f"{model} on {device.name}", sizes)
        console.print(_verdict(weights, capacity))
        if placement is not None:
            where = _offloading(placement, len(experts), capacity)
            console.print(f"With --experts-device {experts_device}, {where}")
        for line in _plugin_lines(in_vllm):
            console.print(line)

    publish(json_path, to_json, show)
    if refusal := next((group.refusal for group in sizes if group.refusal), None):
        raise RuntimeError(f"Some layers cannot run. {refusal}")


def _capacity(gpu: str) -> int | None:
    if isinstance(which := name_or_index(gpu), str):
        return gigabytes * 10**9 if (gigabytes := _GIGABYTES.get(which.lower())) else None
    return (
        available_host_bytes()
        if gpu.startswith("cpu")
        else torch.cuda.get_device_properties(which).total_memory
    )


def _verdict(weights: Footprint, capacity: int | None) -> str:
    loaded, peak = map(bytes_text, weights)
    text = f"Loaded, the weights take {loaded}, and {peak} on the way."
    if capacity is None:
        return text
    if weights.peak_bytes > capacity:
        return f"{text} They do not fit in {bytes_text(capacity)}."
    spare = bytes_text(capacity - weights.loaded_bytes)
    return f"{text} They fit in {bytes_text(capacity)}, and leave {spare}."


def _offloading(placement: Placement, num_layers: int, capacity: int | None) -> str:
    host, gpu = bytes_text(placement.host_bytes), bytes_text(placement.device_bytes)
    is_too_much = capacity is not None and placement.device_bytes > capacity
    return (
        f"the experts of {placement.num_offloaded} of {num_layers} layers take {host} of host memory. "
        f"The GPU needs {gpu}{', which is too much' * is_too_much}."
    )


def _plugin_lines(verdicts: list[Verdict]) -> Iterator[str]:
    layers: dict[str | None, list[str]] = {}  # By the objection.
    for kind, format, objection in verdicts:
        layers.setdefault(objection, []).append(f"{format} {_PLUGIN_KINDS[kind]}")
    taken = " and the ".join(layers.pop(None, []))
    yield f"The vLLM plugin would take {f'the {taken}' if taken else 'no layer'}."
    for objection, names in layers.items():
        yield f"It would leave the {' and the '.join(names)} to vLLM: {str(objection).removesuffix('.')}."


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
    return bytes_text(size.stored_bytes), bytes_text(size.bytes_per_token), f"{share:.0%}"
