"""A random layer dealt out to ranks, and calls to it. Everything random is seeded."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from moesaic._modules.moe import MoE
from moesaic._parallel.exchange import Exchange
from moesaic._parallel.layer import ExpertParallelMoE
from moesaic._parallel.ranks import ThreadRanks
from moesaic._weights.experts import ExpertWeights, encode, stack_experts
from moesaic.bench import formulas
from moesaic.bench.formats import Formats
from moesaic.bench.routing import choose_experts
from moesaic.bench.shapes import ExpertShape
from moesaic.bench.workload import Gaussian
from moesaic.checkpoints.share import Split

_SAMPLE_TOKENS = 8
_TIMEOUT_SECONDS = 20

InputScales = tuple[torch.Tensor, torch.Tensor] | None


class Tokens(NamedTuple):
    x: torch.Tensor
    topk_ids: torch.Tensor
    topk_weights: torch.Tensor


class Sample(NamedTuple):
    """A few tokens that are put among the timed ones, and two answers for them, in FP64."""

    tokens: Tokens
    expected: torch.Tensor  # By the layer's own formats.
    unquantized: torch.Tensor  # By the BF16 weights that they were made from.


@dataclass(frozen=True)
class Cluster:
    shape: ExpertShape
    formats: Formats
    devices: list[torch.device]  # Each rank's.
    layers: list[ExpertParallelMoE]
    sample: Sample
    whole: torch.Tensor | None  # If ranks share a GPU, the packed weights of which theirs are slices.


def devices_for(num_ranks: int, device: torch.device) -> list[torch.device]:
    if torch.cuda.device_count() >= num_ranks > 1:
        return [torch.device("cuda", idx) for idx in range(num_ranks)]
    return [device] * num_ranks


def random_cluster(
    shape: ExpertShape,
    formats: Formats,
    devices: list[torch.device],
    max_tokens: int,
    *,
    engine: str | None,
    combine_format: str | None,
) -> Cluster:
    is_shared = len(set(devices)) == 1
    max_sms = (
        torch.cuda.get_device_properties(devices[0]).multi_processor_count // len(devices)
        if is_shared
        else None
    )
    tokens = random_tokens(shape, formats, Gaussian(devices[0], seed=-1), _SAMPLE_TOKENS, "uniform")
    sample = Sample(tokens, *(torch.zeros_like(tokens.x, dtype=torch.float64) for _ in range(2)))
    scales = _input_scales(shape, formats, devices[0])

    shares, whole = [], None
    for rank, device in enumerate(devices):
        run = Split(rank, len(devices)).run_of(shape.num_experts)
        experts = [_random_expert(shape, formats, idx, sample, scales) for idx in run]
        weights = ExpertWeights(*map(stack_experts, zip(*experts, strict=True)))
        del experts
        share = MoE(
            **weights._asdict(),
            input_format=formats.inputs,
            input_scales=scales,
            device=device,
            engine=engine,
            max_sms=max_sms,
        )
        del weights
        if is_shared:
            whole = (
                share.packed.new_empty(shape.num_experts, share.packed.shape[1]) if whole is None else whole
            )
            share.packed.data = whole[run.start : run.stop].copy_(share.packed)
        shares.append(share)

    def connect(ranks: Any) -> ExpertParallelMoE:
        exchange = Exchange(
            ranks, hidden=shape.hidden, top_k=shape.top_k, max_tokens=max_tokens, timeout=_TIMEOUT_SECONDS
        )
        return ExpertParallelMoE(shares[ranks.rank], exchange, combine_format=combine_format)

    return Cluster(shape, formats, devices, ThreadRanks.run(len(devices), connect), sample, whole)


def random_tokens(
    shape: ExpertShape, formats: Formats, gaussian: Gaussian, count: int, routing: str
) -> Tokens:
    ids, weights = choose_experts(gaussian(count, shape.num_experts), shape.top_k, routing)
    return Tokens(gaussian(count, shape.hidden).to(formats.dtype), ids, weights)


def _random_matrices(shape: ExpertShape, expert_idx: int, device: torch.device) -> list[torch.Tensor]:
    gaussian = Gaussian(device, seed=1 + expert_idx)
    sizes = [(shape.intermediate, shape.hidden)] * 2 + [(shape.hidden, shape.intermediate)]
    return [gaussian(num_rows, k, deviation=1 / math.sqrt(k)).bfloat16() for num_rows, k in sizes]


def _random_expert(
    shape: ExpertShape, formats: Formats, expert_idx: int, sample: Sample, scales: InputScales
) -> ExpertWeights:
    """Also adds its part to the sample's answers, since its BF16 weights are not kept."""
    x, ids, weights = sample.tokens
    plain = _random_matrices(shape, expert_idx, x.device)
    expert = ExpertWeights(*(encode(matrix, formats.weights) for matrix in plain))
    shares = (weights * (ids == expert_idx)).sum(1, keepdim=True)
    if shares.any():
        own_scales = None if scales is None else (scales[0], scales[1][None])
        for answer, matrices, rounding in (
            (sample.expected, expert, (formats.inputs, own_scales)),
            (sample.unquantized, plain, (None, None)),
        ):
            alone = ExpertWeights(*(stack_experts([matrix]) for matrix in matrices))
            answer += formulas.expert_layer(x, torch.zeros_like(ids[:, :1]), shares, alone, *rounding)
    return expert


def _input_scales(shape: ExpertShape, formats: Formats, device: torch.device) -> InputScales:
    """The experts are all alike, so one of them calibrates all, with room to spare."""
    if formats.inputs is None or not formats.has_stored_scales:
        return None
    x = Gaussian(device, seed=0)(64, shape.hidden)
    first = ExpertWeights(*(matrix[None] for matrix in _random_matrices(shape, 0, device)))
    return 2 * formulas.calibrate(x, formats.inputs), 2 * formulas.calibrate(
        formulas.intermediate(x, first, 0), formats.inputs
    )
