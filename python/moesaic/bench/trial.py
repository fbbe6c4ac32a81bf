"""Times and checks contenders on the same calls."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from moesaic.bench.accuracy import Sample
from moesaic.bench.contenders import Contender
from moesaic.bench.costs import peak_bytes
from moesaic.bench.memory import require_memory
from moesaic.bench.results import Measurement
from moesaic.bench.rotation import CallSequence, Rotation, plan_rotation
from moesaic.bench.timing import Launch, Timing, min_calls, time_launches
from moesaic.bench.workload import Call, Workload


class Trial:
    """The calls that every contender is given, and the answers that it is held to."""

    def __init__(self, workload: Workload, num_tokens: int, *, is_cold: bool = True) -> None:
        shape = workload.shape
        self.workload = workload
        self.num_tokens = num_tokens
        self._is_cold = is_cold
        self._device = workload.device
        self._min_calls = min_calls(shape.kind, num_tokens, self._device)
        # Generous: FP32 rows for every (token, expert) pair, a few times over, as torch's layer holds them.
        width = max(shape.in_features, shape.out_features)
        self._batch_bytes = 4 * num_tokens * (3 * shape.top_k * width + shape.num_experts)
        require_memory(self._batch_bytes, self._device, f"a batch of {num_tokens} tokens")
        self._sequence = CallSequence(workload.calls(num_tokens))
        self._sample = Sample(workload, self._sequence.first(self._min_calls))

    def rotation(self, expert_bytes: int) -> Rotation:
        return plan_rotation(self._sequence, self._min_calls, expert_bytes, is_cold=self._is_cold)

    def time(self, contender: Contender) -> Measurement:
        rotation = self.rotation(contender.expert_bytes)
        calls, num_copies = rotation.calls, rotation.num_copies
        x = calls[0].x
        outputs_shape = torch.Size((len(calls), len(x), self.workload.shape.out_features))
        needed_bytes = rotation.filled_bytes + outputs_shape.numel() * x.itemsize + self._batch_bytes
        require_memory(needed_bytes, self._device, f"{num_copies} copies of the weights")

        outputs = x.new_empty(outputs_shape)
        launches = [
            partial(contender.run, weights, call, outputs[idx])
            for idx, (weights, call) in enumerate(_turns(contender, rotation))
        ]
        peak = _rehearse(launches[0], self._device)
        # Poisoned last, so that what is checked was written by a timed replay, and not by the first.
        timing = time_launches(launches, self._device, before_last_replay=lambda: outputs.fill_(torch.nan))
        error = self._sample.error(outputs)
        return Measurement(timing, error, len(calls), num_copies, rotation.cold_bytes, peak)

    def time_part(self, contender: Contender, part: Callable[[Any, Call], Launch]) -> Timing:
        """Some of the launches that `time` has checked, on the same calls and as cold."""
        turns = _turns(contender, self.rotation(contender.expert_bytes))
        return time_launches([part(weights, call) for weights, call in turns], self._device)


def _turns(contender: Contender, rotation: Rotation) -> list[tuple[Any, Call]]:
    copies = [contender.copy_weights(rotation.experts_of_copy(idx)) for idx in range(rotation.num_copies)]
    return [(copies[idx % len(copies)], call) for idx, call in enumerate(rotation.calls)]


def _rehearse(launch: Launch, device: torch.device) -> int | None:
    """Returns its peak memory. Raises if it waits for the GPU: in a capture, that would spoil later ones."""
    if device.type == "cpu":
        return None
    launch()  # It may compile, tune and wait this once.
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            return peak_bytes(launch, device)
        finally:
            torch.cuda.set_sync_debug_mode(mode)
