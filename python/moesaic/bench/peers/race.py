"""Times a peer in each of its settings. One that cannot run, or is wrong, costs the user nothing else."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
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
        with _blamed(peer):
            self._settings = attempt(partial(peer.load, workload))

    def time(self, trial: Trial) -> Outcomes:
        """By name: its whole layer, and its GEMMs alone, each in the setting that is fastest for it."""
        peer, settings = self._peer, self._settings
        with _blamed(peer):
            runners = (
                settings if isinstance(settings, Skipped) else attempt(partial(settings, trial.num_tokens))
            )
            if isinstance(runners, Skipped):
                return {peer.name if peer.is_whole else peer.name + GEMMS_SUFFIX: runners}
            outcomes: dict[str, Outcomes] = {}
            for setting, runner in runners.items():
                for name, outcome in self._time_setting(trial, runner):
                    outcomes.setdefault(name, {})[setting] = outcome
        return {name: _fastest(each) for name, each in outcomes.items()}

    def _time_setting(self, trial: Trial, runner: Runner) -> Iterator[tuple[str, Measurement | Skipped]]:
        """The GEMMs are timed only if the whole layer is right."""
        if self._peer.is_whole:
            layer = time_checked(trial, runner, self._limit)
            yield self._peer.name, layer
            error = layer if isinstance(layer, Skipped) else layer.error
        else:
            error = attempt(partial(trial.check, runner))
            error = error if isinstance(error, Skipped) else _refusal(error, self._limit) or error
        if runner.gemms_alone is None:
            return
        if not isinstance(error, Skipped):
            gemms = attempt(partial(trial.time_part, runner, runner.gemms_alone, error))
            yield self._peer.name + GEMMS_SUFFIX, gemms
        elif not self._peer.is_whole:
            yield self._peer.name + GEMMS_SUFFIX, error


def time_checked(trial: Trial, contender: Contender, limit: float) -> Measurement | Skipped:
    outcome = attempt(partial(trial.time, contender))
    return outcome if isinstance(outcome, Skipped) else _refusal(outcome.error, limit) or outcome


def attempt(step: Callable[[], T]) -> T | Skipped:
    """Another library may raise anything."""
    try:
        return step()
    except Exception as error:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # After a fault nothing more can run, and this raises.
        return Skipped.because(error)


@contextlib.contextmanager
def _blamed(peer: Peer) -> Iterator[None]:
    """Only a fault gets past `attempt`, and it would otherwise look like ours."""
    try:
        yield
    except RuntimeError as error:
        raise RuntimeError(
            f"The GPU failed while {peer.name} ran. Name the other libraries in --peers to go on without "
            f"{peer.library}. {Skipped.because(error).reason}"
        ) from error


def _refusal(error: float, limit: float) -> Skipped | None:
    return None if error <= limit else Skipped(f"Its error is {error:.1e}, over the limit of {limit:.2g}.")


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
