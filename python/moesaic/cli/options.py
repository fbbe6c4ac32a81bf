"""The options that several commands take, and what they mean."""

from typing import Annotated, NamedTuple

import torch
import typer

from moesaic import _native
from moesaic.bench.formats import DEFAULT_FORMAT, NO_INPUT_FORMAT, Formats
from moesaic.bench.peers import LIBRARIES, is_installed
from moesaic.bench.shapes import (
    BLOCK_GRIDS,
    BLOCK_SHAPES,
    EXPERTS,
    GRIDS,
    LINEARS,
    SHAPES,
    SWEEP,
    SWEEP_TOKENS,
    Shape,
    find_blocks,
    find_shapes,
)

FORMAT_HELP = (
    "nvfp4, mxfp4, mxfp8, fp8_block, fp8_channel, fp8_tensor, int4, int8, bf16 or fp16. "
    "WEIGHTS:INPUTS, as in mxfp4:mxfp8, gives the input format too."
)
SHAPE_HELP = (
    f"{', '.join(SHAPES)}, NxK for a linear layer, ExHxI-topK for other experts, "
    "or LofExHxI-topK for a rank's L of them."
)

ShapesOption = Annotated[
    list[str] | None,
    typer.Option(
        "--shape", metavar="NAME,...", help=f"{SHAPE_HELP} {EXPERTS} and {LINEARS} are the default grids."
    ),
]
TokensOption = Annotated[
    list[str] | None,
    typer.Option(
        "--tokens", metavar="N,...", help=f"The batch sizes. {SWEEP} is every power of two up to 4096."
    ),
]
FormatsOption = Annotated[
    list[str] | None,
    typer.Option("--format", metavar="FORMAT,...", help=f"{FORMAT_HELP} Default: {DEFAULT_FORMAT}."),
]
DeviceOption = Annotated[
    str | None,
    typer.Option("--device", metavar="DEVICE", help="cpu, cuda or cuda:N. Default: a GPU, if one is usable."),
]
EngineOption = Annotated[
    str | None,
    typer.Option(
        "--engine",
        metavar="ENGINE",
        help=f"On a GPU, one of {', '.join(_native.GPU_ENGINES)}. Default: the planner's choice.",
    ),
]
InputFormatOption = Annotated[
    str,
    typer.Option(
        "--input-format",
        metavar="FORMAT",
        help="What each GEMM's input is rounded to, where --format does not say.",
    ),
]
BlockOption = Annotated[
    bool,
    typer.Option(
        "--block",
        help="Time the whole block, with its router and shared experts. --shape is then "
        f"{', '.join(BLOCK_SHAPES)}, or ExHxI-topK, with +S for a gated shared expert of that size.",
    ),
]
SharedFormatOption = Annotated[
    str | None,
    typer.Option(
        metavar="FORMAT", help="With --block: that of the shared experts. Default: as the routed ones."
    ),
]
BatchInvariantOption = Annotated[
    bool, typer.Option("--batch-invariant", help="Build our layers with batch_invariant=True.")
]
JsonOption = Annotated[
    str | None,
    typer.Option("--json", metavar="FILE", help="Also write the results as JSON. With -, print only that."),
]


class AskedLayer(NamedTuple):
    shape: Shape
    formats: Formats
    batch_sizes: tuple[int, ...]


def parse_layers(
    shapes: list[str] | None,
    tokens: list[str] | None,
    formats: list[str] | None,
    input_format: str,
    grids_name: str,
) -> list[AskedLayer]:
    """Each shape in each format. What is not given comes from the grids of that name."""
    grids = GRIDS[grids_name]
    all_shapes = find_shapes(split_values(shapes), grids)
    all_formats = parse_formats(split_values(formats) or [DEFAULT_FORMAT], input_format)
    sizes = parse_batch_sizes(tokens)
    return [
        AskedLayer(shape, each, sizes or grids.get(shape.kind, grids[EXPERTS]).tokens)
        for each in all_formats
        for shape in all_shapes
    ]


def parse_blocks(
    shapes: list[str] | None,
    tokens: list[str] | None,
    formats: list[str] | None,
    input_format: str,
    shared_format: str | None,
    device_type: str,
) -> list[AskedLayer]:
    grid = BLOCK_GRIDS[device_type]
    blocks = find_blocks(split_values(shapes) or grid.shapes, shared_format)
    return [
        AskedLayer(block, each, parse_batch_sizes(tokens) or grid.tokens)
        for each in parse_formats(split_values(formats) or [DEFAULT_FORMAT], input_format)
        for block in blocks
    ]


def choose_device(name: str | None) -> tuple[torch.device, str | None]:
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


class AskedPeers(NamedTuple):
    kinds: tuple[str, ...]  # Of layer.
    libraries: tuple[str, ...]
    are_named: bool = False  # If not, the libraries are those that are installed.

    def of(self, kind: str) -> tuple[str, ...]:
        return self.libraries if kind in self.kinds else ()


def parse_peers(values: list[str] | None) -> AskedPeers:
    """Kinds of layer and libraries, in any order. Either, if none is named, means all."""
    names = split_values(values)
    if names == ["none"]:
        return AskedPeers((), ())
    for name in names:
        if name not in ("all", EXPERTS, LINEARS, *LIBRARIES):
            raise ValueError(
                f"--peers is {name!r}, but must be none alone, or any of all, {EXPERTS}, {LINEARS}, "
                f"{', '.join(LIBRARIES)}."
            )
        if name in LIBRARIES and not is_installed(name):
            raise ValueError(f"--peers has {name}, but {LIBRARIES[name]} is not installed. Install it first.")
    chosen = [] if "all" in names else names
    kinds = tuple(name for name in chosen if name not in LIBRARIES) or (EXPERTS, LINEARS)
    named = tuple(name for name in chosen if name in LIBRARIES)
    return AskedPeers(kinds, named or tuple(filter(is_installed, LIBRARIES)), bool(named))


def refuse_others(context: typer.Context, option: str, *companions: str) -> None:
    """For an option that takes the place of all the command's others, but for its companions."""
    for parameter in context.command.params:
        source, name = context.get_parameter_source(parameter.name or ""), parameter.opts[0]
        is_given = source is not None and source.name == "COMMANDLINE"
        if is_given and name.startswith("--") and name not in (option, *companions):
            raise ValueError(
                f"{name} is not for {option}, which takes only {' and '.join(companions)}. Leave one out."
            )


def split_values(values: list[str] | None) -> list[str]:
    """An option may be repeated, or list its values between commas. Each counts once."""
    return list(dict.fromkeys(item.strip() for value in values or [] for item in value.split(",")))


def parse_formats(texts: list[str], input_format: str) -> list[Formats]:
    if input_format != NO_INPUT_FORMAT and all(":" in text for text in texts):
        raise ValueError(
            f"--input-format is {input_format}, but --format already gives every input format. Leave one out."
        )
    return list(dict.fromkeys(Formats.parse(text, input_format) for text in texts))


def parse_batch_sizes(tokens: list[str] | None) -> tuple[int, ...]:
    return tuple(dict.fromkeys(size for text in split_values(tokens) for size in _parse_tokens(text)))


def _parse_tokens(text: str) -> tuple[int, ...]:
    if text == SWEEP:
        return SWEEP_TOKENS
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(
            f"--tokens has {text!r}, but takes whole numbers of 1 or more, such as 1,8,64, or {SWEEP}."
        )
    return (int(text),)
