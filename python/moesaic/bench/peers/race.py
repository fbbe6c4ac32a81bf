"""Times a peer in each of its settings. One that cannot run, or is wrong, costs the user nothing else."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch

from moesaic.bench.accuracy import peer_error_limit
from moesaic.bench.contenders import Contender
from moesaic.bench.peers import GEMMS_SUFFIX
from moesaic.bench.peers.peer import Peer, Runner
from moesaic.bench.results import Measurement, Skipped
from moesaic.bench.trial import Trial
from moesaic.bench.workload import Workload

T = TypeVar("T")
Outcomes = dict[str, Measurement | Skipped]


class Entrant:
    """A peer with its own copy of a workload's weights."""

    def __init__(self, peer: Peer, workload: Workload) -> None:
        self._peer = peer
        self._limit = peer_error_limit(workload.formats)
        self._settings = attempt(partial(peer.load, workload))

    def time(self, trial: Trial) -> Outcomes:
        """By name: its whole layer, and its GEMMs alone, each in the setting that is fastest for it."""
        peer, settings = self._peer, self._settings
        runners = settings if isinstance(settings, Skipped) else attempt(partial(settings, trial.num_tokens))
        if isinstance(runners, Skipped):
            return {peer.name if peer.is_whole else peer.name + GEMMS_SUFFIX: runners}
        layers: Outcomes = {}
        gemms: Outcomes = {}
        for setting, runner in runners.items():
            layers[setting] = layer = time_checked(trial, runner, self._limit)
            if runner.gemms_alone is not None:
                gemms[setting] = attempt(partial(_time_gemms, trial, runner, layer))
        outcomes = {peer.name: layers if peer.is_whole else {}, peer.name + GEMMS_SUFFIX: gemms}
        return {name: _fastest(each) for name, each in outcomes.items() if each}


def time_checked(trial: Trial, contender: Contender, limit: float) -> Measurement | Skipped:
    outcome = attempt(partial(trial.time, contender))
    if isinstance(outcome, Skipped) or outcome.error <= limit:
        return outcome
    return Skipped(f"Its error is {outcome.error:.1e}, over the limit of {limit:.0e}.")


def attempt(step: Callable[[], T]) -> T | Skipped:
    """Another library may raise anything."""
    try:
        return step()
    except Exception as error:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # After a fault nothing more can run, and this raises.
        return Skipped.because(error)


def _time_gemms(trial: Trial, runner: Runner, layer: Measurement | Skipped) -> Measurement | Skipped:
    """The error is that of the whole layer, which makes the same launches."""
    if isinstance(layer, Skipped) or runner.gemms_alone is None:
        return layer
    return dataclasses.replace(layer, timing=trial.time_part(runner, runner.gemms_alone), peak_bytes=None)


def _fastest(outcomes: Outcomes) -> Measurement | Skipped:
    timed = {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, Measurement)}
    if not timed:
        return next(iter(outcomes.values()))
    best = min(timed, key=lambda name: timed[name].timing.median_us)
    others = {
        name: outcome.reason if isinstance(outcome, Skipped) else outcome.timing.median_us
        for name, outcome in outcomes.items()
        if name != best
    }
    return dataclasses.replace(timed[best], setting=best, other_settings=others)
