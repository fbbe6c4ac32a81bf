"""Measures a whole block at one batch size, beside its routed experts alone and its parts launched apart."""

import dataclasses

import torch

from moesaic._modules.router import multiply_in_cublas
from moesaic.bench.accuracy import MAX_PEER_ERROR, error_limit
from moesaic.bench.blocks import BlockWorkload, choose
from moesaic.bench.contenders import Ours, pointed_at
from moesaic.bench.costs import host_us
from moesaic.bench.floor import Dense, measure_floor
from moesaic.bench.peers.race import time_checked
from moesaic.bench.results import BlockFigures, Result
from moesaic.bench.trial import Trial
from moesaic.bench.workload import Call

Tensors = list[torch.Tensor]


def measure_block(workload: BlockWorkload, num_tokens: int) -> Result:
    block, routed, shared = workload.block, workload.routed, workload.shared
    plan = block.plan(num_tokens)
    limit = max(error_limit(part.shape, part.formats) for part in (routed, shared or routed))
    trial, experts = Trial(workload, num_tokens), Ours(routed, num_tokens)
    whole = trial.time(Whole(workload, experts, plan.workspace_bytes))
    if whole.peak_bytes is not None:
        whole = dataclasses.replace(whole, peak_bytes=whole.peak_bytes + plan.workspace_bytes)
    rotation = trial.rotation(routed.expert_bytes)

    rows = [each for each in (block.router.weight, workload.weigher) if each is not None]
    dense = [Dense(each.nbytes, each.numel(), routed.formats.plain) for each in rows]
    if shared is not None:
        dense.append(Dense(shared.expert_bytes, shared.shape.expert_weights, shared.formats))
    floor = measure_floor(routed, rotation, dense)

    parts = Parts(workload, experts, num_tokens)
    figures = BlockFigures(
        plan.num_launches,
        plan.why_apart,
        routed=time_checked(Trial(routed, num_tokens), experts, limit),
        parts=time_checked(trial, parts, max(limit, MAX_PEER_ERROR)),
    )
    eager_us = host_us(block, [Call(call.x) for call in rotation.calls])
    return Result(plan.experts, whole, limit, floor, host_us=eager_us, block=figures)


class Whole:
    """Each copy has a router, shared experts and a gate of its own, so that they are cold too."""

    def __init__(self, workload: BlockWorkload, experts: Ours, workspace_bytes: int) -> None:
        block = self._block = workload.block
        self._experts, self.expert_bytes = experts, experts.expert_bytes
        shared = [] if block.shared is None else [*block.shared.parameters(), *block.shared.buffers()]
        self._tensors = [*workload.routed.layer.parameters(), block.router.weight, *shared]
        self._workspace = torch.empty(workspace_bytes, dtype=torch.uint8, device=workload.device)

    def copy_weights(self, experts: list[int]) -> Tensors:
        routed = self._experts.copy_weights(experts)
        return routed + [tensor.clone() for tensor in self._tensors[len(routed) :]]

    def run(self, weights: Tensors, call: Call, out: torch.Tensor) -> None:
        with pointed_at(self._tensors, weights):
            self._block(call.x, out=out, workspace=self._workspace)


class Parts:
    """As a model runs them without the block. The shared experts are one launch, which is the least."""

    def __init__(self, workload: BlockWorkload, experts: Ours, num_tokens: int) -> None:
        self._experts, self.expert_bytes = experts, experts.expert_bytes
        self._router, self._weigher = workload.block.router, workload.weigher
        self._shared = None if workload.shared is None else Ours(workload.shared, num_tokens)
        self._ones = torch.ones(num_tokens, 1, device=workload.device)
        self._shared_ids = torch.zeros_like(self._ones, dtype=torch.int32)

    def copy_weights(self, experts: list[int]) -> tuple[Tensors, Tensors, Tensors]:
        rows = [each.clone() for each in (self._router.weight, self._weigher) if each is not None]
        return (
            rows,
            self._experts.copy_weights(experts),
            self._shared.copy_weights([0]) if self._shared else [],
        )

    def run(self, weights: tuple[Tensors, Tensors, Tensors], call: Call, out: torch.Tensor) -> None:
        (router, *weighers), routed, shared = weights
        x = call.x
        self._experts.run(routed, Call(x, choose(self._router, self._logits(x, router))), out)
        if self._shared is None:
            return
        gates = self._ones
        for weigher in weighers:
            gates = torch.nn.functional.linear(x.to(weigher.dtype), weigher).sigmoid_()
        self._shared.run(shared, Call(x, (self._shared_ids, gates)), shared_out := torch.empty_like(out))
        out.add_(shared_out)

    def _logits(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """In FP32, since 16-bit logits would choose other experts, and could not be checked."""
        bias = self._router.bias
        if x.device.type == "cpu":
            return torch.nn.functional.linear(
                x.float(), weight.float(), None if bias is None else bias.float()
            )
        multiply_in_cublas(x, weight, bias, logits := x.new_empty(len(x), len(weight), dtype=torch.float32))
        return logits
