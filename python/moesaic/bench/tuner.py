"""Searches a layer's plans for the fastest that is right, one choice at a time."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from moesaic._native import GPU_ENGINES, LIMITS
from moesaic._settings.config import Hints
from moesaic.bench.accuracy import error_limit
from moesaic.bench.contenders import Ours
from moesaic.bench.results import Measurement
from moesaic.bench.shapes import LINEARS
from moesaic.bench.trial import Trial
from moesaic.bench.workload import Workload

Choices = Mapping[str, Sequence[int | bool | str]]

_MIN_STEP_GAIN = 1.01
_MIN_GAIN = 1.02  # Less would be noise.
_NUM_FINALS = 2


@dataclass
class Tuned:
    hints: Hints  # Empty if the planner's own choice won.
    default_us: float
    tuned_us: float
    num_plans: int
    rejected: list[Hints] = field(default_factory=list)  # For a wrong output.


def tune(workload: Workload, num_tokens: int) -> Tuned:
    trial, layer = Trial(workload, num_tokens), workload.layer
    batches: Hints = {"min_tokens": num_tokens, "max_tokens": num_tokens, "top_k": workload.shape.top_k}

    def identify(hints: Hints) -> Hashable:
        layer._follow([batches | hints])
        # A Plan shows all but these.
        return workload.plan(num_tokens), *map(hints.get, ("deals_tasks", "rounds_in_tiles", "k_parts"))

    def measure(hints: Hints) -> Measurement:
        layer._follow([batches | hints])
        return trial.time(Ours(workload, num_tokens))

    try:
        limit = error_limit(workload.shape, workload.formats)
        return search(_choices(workload, num_tokens), identify, measure, limit)
    finally:
        layer._follow([])


def search(
    choices: Choices,
    identify: Callable[[Hints], Hashable],
    measure: Callable[[Hints], Measurement],
    max_error: float,
) -> Tuned:
    """Tries each choice's values in turn, beside the best so far. Equal plans are timed once."""
    rejected: list[Hints] = []

    def time_us(hints: Hints) -> float:
        measurement = measure(hints)
        if measurement.error <= max_error:
            return measurement.timing.median_us
        if not hints:
            raise RuntimeError(
                f"The default plan's relative error is {measurement.error:.1e}, over the limit of "
                f"{max_error:.0e}. Please report it, with the output of `moesaic doctor`."
            )
        rejected.append(hints)
        return float("inf")

    best: Hints = {}
    seen = {identify(best)}
    default_us = best_us = time_us(best)
    for name, values in choices.items():
        for hints in [best | {name: value} for value in values]:
            if (plan := identify(hints)) in seen:
                continue
            seen.add(plan)
            if _MIN_STEP_GAIN * (elapsed := time_us(hints)) < best_us:
                best, best_us = hints, elapsed

    if best:  # The least of many times is too low, and the clock drifts. So the two are timed anew, in turn.
        finals = [(time_us({}), time_us(best)) for _ in range(_NUM_FINALS)]
        default_us, best_us = (sum(times) / _NUM_FINALS for times in zip(*finals, strict=True))
    if _MIN_GAIN * best_us > default_us:
        best, best_us = {}, default_us
    return Tuned(best, default_us, best_us, len(seen), rejected)


def _choices(workload: Workload, num_tokens: int) -> Choices:
    """Those that matter most come first."""
    shape = workload.shape
    num_pairs = num_tokens * shape.top_k
    may_round = workload.formats.inputs is not None and num_tokens <= LIMITS["rounding_tokens"]
    return {
        "engine": GPU_ENGINES,
        "k_parts": (1, 2, 4) if shape.kind == LINEARS else (),
        "tile_tokens": (32, 64, 80, 96, 128, 256),
        "tile_rows": (256, 128, 64, 32),
        "deals_tasks": (False, True) if num_pairs <= LIMITS["dealt_pairs"] else (),
        "rounds_in_tiles": (False, True) if may_round else (),
        "stages": (3, 4, 6, 8),
    }
