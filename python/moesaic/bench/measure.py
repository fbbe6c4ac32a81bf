"""Measures a layer at one batch size, and a grid of such cells."""

import dataclasses
import time
from collections.abc import Iterator, Sequence

import torch

from moesaic.bench.accuracy import MAX_PEER_ERROR, error_limit
from moesaic.bench.blocks import BlockWorkload, check_block, random_block
from moesaic.bench.contenders import Ours, torch_peers, why_peers_cannot_run
from moesaic.bench.costs import host_us
from moesaic.bench.floor import measure_floor
from moesaic.bench.formats import Formats
from moesaic.bench.measure_block import measure_block
from moesaic.bench.memory import OUT_OF_MEMORY
from moesaic.bench.peers import peers_for
from moesaic.bench.peers.race import Entrant, Outcomes, time_checked
from moesaic.bench.results import Cell, Measurement, Result, Skipped
from moesaic.bench.routing import UNIFORM
from moesaic.bench.shapes import EXPERTS, BlockShape, Shape
from moesaic.bench.trial import Trial
from moesaic.bench.workload import ExpertWorkload, Workload, check_supported, random_workload

# After the shape before, a GPU's clock is still low. That cost whoever was timed first up to 15% on an H100.
_RECOVERY_SECONDS = 0.3


def measure(
    workload: Workload | BlockWorkload, num_tokens: int, *, with_peers: bool, entrants: Sequence[Entrant] = ()
) -> Result:
    """`with_peers` stands for torch's own layers, and `entrants` are the other peers. A block has none."""
    if isinstance(workload, BlockWorkload):
        return measure_block(workload, num_tokens)
    plan = workload.plan(num_tokens)
    trial = Trial(workload, num_tokens)
    ours = trial.time(Ours(workload, num_tokens))
    if ours.peak_bytes is not None:  # It is lent its workspace, where a peer allocates its own.
        ours = dataclasses.replace(ours, peak_bytes=ours.peak_bytes + plan.workspace_bytes)
    rotation = trial.rotation(workload.expert_bytes)
    floor = measure_floor(workload, rotation)
    peers: Outcomes = {}
    is_plain = workload.formats.inputs is None and workload.formats.dtype == torch.bfloat16
    if (with_peers or entrants) and not is_plain:
        trial = Trial(workload.for_peers(), num_tokens)
    for entrant in entrants:
        peers |= entrant.time(trial)
    if with_peers:
        reason = why_peers_cannot_run(workload)
        for name, peer in torch_peers(workload).items():
            peers[name] = Skipped(reason) if reason else time_checked(trial, peer, MAX_PEER_ERROR)
    limit = error_limit(workload.shape, workload.formats)
    return Result(plan, ours, limit, floor, peers, host_us(workload.layer, rotation.calls))


def measure_alone(workload: Workload, num_tokens: int, *, is_cold: bool) -> Measurement:
    """Our layer, with no floor and no peers. Warm caches save time, and matter little to a large batch."""
    return Trial(workload, num_tokens, is_cold=is_cold).time(Ours(workload, num_tokens))


def seeded_workload(
    shape: Shape, formats: Formats, device: torch.device, engine: str | None, batch_invariant: bool
) -> Workload | BlockWorkload:
    if isinstance(shape, BlockShape):
        return random_block(shape, formats, device, engine, batch_invariant)
    return random_workload(shape, formats, device, engine, batch_invariant)


def check_shape(shape: Shape, formats: Formats, device: torch.device) -> None:
    """Raises what `seeded_workload` would, without making any weights."""
    if isinstance(shape, BlockShape):
        check_block(shape, formats, device)
    else:
        check_supported(shape, formats, device)


def measure_shape(
    shape: Shape,
    formats: Formats,
    batch_sizes: Sequence[int],
    device: torch.device,
    *,
    engine: str | None,
    with_peers: bool,
    libraries: Sequence[str] = (),
    routings: Sequence[str] = (UNIFORM,),
    batch_invariant: bool = False,
) -> Iterator[Cell]:
    """A cell for each routing and batch size, on the same random weights. What does not fit is skipped."""
    cases = [(routing, size) for routing in routings_of(shape, routings) for size in batch_sizes]
    try:
        workload = seeded_workload(shape, formats, device, engine, batch_invariant)
    except OUT_OF_MEMORY as error:
        yield from (Cell(shape, formats, size, Skipped.because(error), routing) for routing, size in cases)
        return
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        time.sleep(_RECOVERY_SECONDS)
    entrants = []
    if not isinstance(workload, BlockWorkload):
        entrants = [Entrant(peer, workload) for peer in peers_for(workload, libraries)]
    for routing, size in cases:
        if routing is not None and isinstance(workload, ExpertWorkload):
            workload = dataclasses.replace(workload, routing=routing)
        try:
            outcome: Result | Skipped = measure(workload, size, with_peers=with_peers, entrants=entrants)
        except OUT_OF_MEMORY as error:
            outcome = Skipped.because(error)
        yield Cell(shape, formats, size, outcome, routing)


def routings_of(shape: Shape, routings: Sequence[str]) -> Sequence[str | None]:
    return routings if shape.kind == EXPERTS else [None]
