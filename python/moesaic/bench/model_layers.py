"""The distinct layers of a checkpoint, as shapes and formats to measure."""

import warnings
from collections.abc import Iterator

from moesaic.bench.formats import Formats
from moesaic.bench.shapes import LinearShape, Shape, find_shape
from moesaic.checkpoints.config import has_experts, read_config
from moesaic.checkpoints.outline import Outline
from moesaic.checkpoints.survey import HEAD, ROUTED, list_items


def model_layers(model: str, conversions: list[Formats], gpu: str) -> list[tuple[Shape, Formats]]:
    """Each conversion stands for `from_pretrained`'s format. With none, layers are as they are stored."""
    return list(dict.fromkeys(_all_layers(Outline(model), conversions, gpu)))


def _all_layers(checkpoint: Outline, conversions: list[Formats], gpu: str) -> Iterator[tuple[Shape, Formats]]:
    is_dense = not has_experts(checkpoint.config)
    experts = None if is_dense else _expert_shape(checkpoint)
    for item in list_items(checkpoint, gpu):
        group = item.group
        shape = experts if group.kind == ROUTED else _linear_shape(item.matrix)
        if shape is None:
            continue
        if conversions and (group.kind == ROUTED or (is_dense and group.kind != HEAD)):
            yield from ((shape, formats) for formats in conversions)
        elif group.refusal:
            raise ValueError(f"The {group.kind} of {checkpoint.name} cannot run as stored. {group.refusal}")
        elif group.is_ours:
            yield shape, Formats("bf16" if group.format == "fp32" else group.format, group.input_format)


def _expert_shape(checkpoint: Outline) -> Shape | None:
    config = read_config(checkpoint)
    if config.activation.kind == "relu2":
        warnings.warn(f"The experts of {checkpoint.name} have no gate, and are left out.", stacklevel=1)
        return None
    return find_shape(f"{config.num_experts}x{config.expert_hidden}x{config.intermediate}-top{config.top_k}")


def _linear_shape(matrix: tuple[int, ...]) -> Shape | None:
    return LinearShape("x".join(map(str, matrix)), *matrix) if matrix else None
