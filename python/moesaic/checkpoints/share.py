"""Which part of a layer a rank holds."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from moesaic._settings.arguments import as_integer, as_name
from moesaic._weights.quantized import INTEGER_FORMATS, cut_multiple
from moesaic.checkpoints.config import ExpertsConfig


class Split(NamedTuple):
    rank: int
    size: int

    def run_of(self, count: int) -> range:
        """This rank's part of `count` things: consecutive runs, rank by rank, the longer ones first."""
        length, num_longer = divmod(count, self.size)
        start = self.rank * length + min(self.rank, num_longer)
        return range(start, start + length + (self.rank < num_longer))


WHOLE = Split(0, 1)


class Share(NamedTuple):
    experts: range  # Of global ids.
    channels: slice  # Of the intermediate: rows of gate and up, and columns of down.

    def expert_map(self, num_experts: int) -> torch.Tensor | None:
        """For each global id, its expert here, or -1. A share of all the experts needs none."""
        if len(self.experts) == num_experts:
            return None
        local_ids = torch.full((num_experts,), -1, dtype=torch.int32, device="cpu")
        local_ids[self.experts.start : self.experts.stop] = torch.arange(len(self.experts), device="cpu")
        return local_ids


def as_split(name: str, value: Any) -> Split:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{name} is {value!r}, but must be (rank, size). Pass {name}=(0, 1) for no split.")
    rank, size = as_integer(f"{name}'s rank", value[0]), as_integer(f"{name}'s size", value[1])
    if size < 1:
        raise ValueError(
            f"{name} is {value!r}, but its size must be at least 1. Pass {name}=(0, 1) for no split."
        )
    if not 0 <= rank < size:
        raise ValueError(
            f"{name} is {value!r}, but its rank must be from 0 to {size - 1}. "
            "Pass (rank, size), with the rank counted within that group."
        )
    return Split(rank, size)


def find_share(config: ExpertsConfig, format: str | None, *, tp: Split = WHOLE, ep: Split = WHOLE) -> Share:
    """A split that leaves any rank nothing is refused on every rank, so that none goes on to wait for it."""
    if ep.size > config.num_experts:
        raise ValueError(
            f"ep is {tuple(ep)}, but this layer has only {config.num_experts} experts, and every rank needs "
            f"one. Use an ep size of at most {config.num_experts}, and tp for further ranks."
        )
    step = 1 if format is None else cut_multiple(as_name("format", format))
    num_steps = -(-config.intermediate // step)
    if format in ("fp8_block", *INTEGER_FORMATS) and tp.size > num_steps:
        unit = 2 if format == "int4" else 1
        return Share(ep.run_of(config.num_experts), _part_of_block(config.intermediate, step, unit, tp))
    if tp.size > num_steps:
        limit = f"only {num_steps} of {format}'s scale blocks of {step}" if step > 1 else "smaller than that"
        raise ValueError(
            f"tp is {tuple(tp)}, but the intermediate size, {config.intermediate}, is {limit}, so a rank "
            f"would have nothing. Use a tp size of at most {num_steps}, and ep for further ranks."
        )
    return Share(ep.run_of(config.num_experts), _whole_blocks(config.intermediate, step, tp))


def shared_channels(intermediate: int, formats: Iterable[str], *, tp: Split, ep: Split) -> slice | None:
    """Shared experts are dealt among all the ranks, the last of which may get nothing."""
    step = math.lcm(*map(cut_multiple, formats))
    channels = _whole_blocks(intermediate, step, Split(ep.rank * tp.size + tp.rank, ep.size * tp.size))
    return channels if channels.start < channels.stop else None


def _whole_blocks(intermediate: int, step: int, split: Split) -> slice:
    steps = split.run_of(-(-intermediate // step))
    return slice(steps.start * step, min(steps.stop * step, intermediate))


def _part_of_block(intermediate: int, step: int, unit: int, tp: Split) -> slice:
    """With more ranks than blocks, several divide one and each takes its scale. Its cuts are `unit` apart."""
    blocks = [range(start, min(start + step, intermediate), unit) for start in range(0, intermediate, step)]
    ranks = [Split(idx, len(blocks)).run_of(tp.size) for idx in range(len(blocks))]
    if any(len(run) > len(block) for run, block in zip(ranks, blocks, strict=True)):
        raise ValueError(
            f"tp is {tuple(tp)}, but the intermediate size is only {intermediate}, so a rank would have "
            "nothing. Use a smaller tp size, and ep for further ranks."
        )
    block, run = next((block, run) for block, run in zip(blocks, ranks, strict=True) if tp.rank in run)
    part = Split(tp.rank - run.start, len(run)).run_of(len(block))
    return slice(block.start + unit * part.start, block.start + unit * part.stop)
