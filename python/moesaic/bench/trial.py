"""Times and checks contenders on the same calls."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from moesaic.bench.accuracy import Sample
from moesaic.bench.contenders import Contender
from moesaic.bench.costs import peak_bytes
from moesaic.bench.memory import require_memory
from moesaic.bench.results import Measurement
from moesaic.bench.rotation import CallSequence, Rotation, plan_rotation
from moesaic.bench.timing import Launch, min_calls, time_launches
from moesaic.bench.workload import Call, Checkable


class Trial:
    """The calls that every contender is given, and the answers that it is held to."""

    def __init__(self, workload: Checkable, num_tokens: int, *, is_cold: bool = True) -> None:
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
        needed_bytes = rotation.filled_bytes + 2 * outputs_shape.numel() * x.itemsize + self._batch_bytes
        require_memory(needed_bytes, self._device, f"{num_copies} copies of the weights")

        outputs = x.new_empty(outputs_shape)
        written = list(outputs)

        def launch(idx: int, weights: Any, call: Call) -> None:
            # Copying a result that comes back in a tensor of its own would be timed too.
            if isinstance(returned := contender.run(weights, call, outputs[idx]), torch.Tensor):
                written[idx] = returned

        def poison() -> None:
            """Last, so that what is checked was written by a timed replay, and not by the first."""
            for tensor in written:
                tensor.fill_(torch.nan)

        launches = [partial(launch, idx, *turn) for idx, turn in enumerate(_turns(contender, rotation))]
        peak = _rehearse(launches[:num_copies], self._device)
        timing = time_launches(launches, self._device, before_last_replay=poison)
        error = self._sample.error(torch.stack(written))
        return Measurement(timing, error, len(calls), num_copies, rotation.cold_bytes, peak)

    def check(self, contender: Contender) -> float:
        """The error of eager calls, with no timing."""
        calls = self._sequence.first(self._min_calls)
        weights = contender.copy_weights(sorted(set().union(*self._sequence.experts_hit(len(calls)))))
        x = calls[0].x
        outputs = x.new_full((len(calls), len(x), self.workload.shape.out_features), torch.nan)
        for call, out in zip(calls, outputs, strict=True):
            contender.run(weights, call, out)
        return self._sample.error(outputs)

    def time_part(
        self, contender: Contender, part: Callable[[Any, Call], Launch], error: float
    ) -> Measurement:
        """Some of a layer's launches, on the same calls and as cold. The error is that of the whole."""
        rotation = self.rotation(contender.expert_bytes)
        launches = [part(weights, call) for weights, call in _turns(contender, rotation)]
        timing = time_launches(launches, self._device)
        return Measurement(timing, error, len(launches), rotation.num_copies, rotation.cold_bytes)


def _turns(contender: Contender, rotation: Rotation) -> list[tuple[Any, Call]]:
    copies = [contender.copy_weights(rotation.experts_of_copy(idx)) for idx in range(rotation.num_copies)]
    return [(copies[idx % len(copies)], call) for idx, call in enumerate(rotation.calls)]


def _rehearse(launches: Sequence[Launch], device: torch.device) -> int | None:
    """Returns a call's peak memory. Raises if it waits for the GPU, which would spoil the capture."""
    if device.type == "cpu":
        return None
    for launch in launches:  # This once it may compile, tune, wait, and repack each copy of the weights.
        launch()
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            return peak_bytes(launches[0], device)
        finally:
            torch.cuda.set_sync_debug_mode(mode)
