"""What is asked of a running engine. Prompts are seeded, so both sides get the same."""

import random
import statistics
import time
from typing import NamedTuple

from moesaic._native import device_spec, resolve_device, why_no_gpu
from moesaic.bench.serving.engines import Engine, Prompts

REPEATS = 3
# The lengths of the prompts whose answers are compared. Short ones take the kernels of decoding.
PROBES = ((12,) * 8, (100,))
# Unrelated answers are 1.4 apart. Rounding alone moves a deep model's a little, since it tips some routing.
DIFFERENCE_LIMIT = 0.3


class Case(NamedTuple):
    num_prompts: int
    prompt_length: int
    num_steps: int = 0  # Of decoding. With none, the prefill is what is timed.

    @property
    def label(self) -> str:
        if self.num_steps:
            return f"Decode, batch {self.num_prompts}"
        return f"Prefill, {self.num_prompts} x {self.prompt_length}"

    @property
    def length(self) -> int:
        return self.prompt_length + self.first_tokens + self.num_steps

    @property
    def first_tokens(self) -> int:
        """By which all prompts have been read, and the batch is whole."""
        return 4 if self.num_steps else 1


def warm_up(engine: Engine, cases: list[Case]) -> None:
    for case in cases:
        engine.generate(_prompts(engine, case, seed=0), case.first_tokens)


def tokens_per_second(engine: Engine, case: Case) -> list[float]:
    """Of each repeat. Decoding takes what its steps add to a request."""
    rates = []
    for seed in range(1, REPEATS + 1):
        prompts = _prompts(engine, case, seed)
        seconds = _seconds(engine, prompts, case.first_tokens)
        if case.num_steps:
            seconds = _seconds(engine, prompts, case.first_tokens + case.num_steps) - seconds
        rates.append(case.num_prompts * (case.num_steps or case.prompt_length) / seconds)
    return rates


def answers(engine: Engine, _: None) -> list[list[float]]:
    """The log-probabilities of each group of probes."""
    return [
        [
            value
            for seed, length in enumerate(lengths)
            for value in engine.log_probabilities(_prompts(engine, Case(1, length), seed)[0])
        ]
        for lengths in PROBES
    ]


def device_name(engine: Engine, _: None) -> str:
    """It is asked of the engine's process, so that no other takes some of the GPU's memory."""
    return device_spec(resolve_device("cpu" if why_no_gpu() else "cuda")).name


def difference(ours: list[list[float]], stock: list[list[float]]) -> float:
    """In the worse group: the mean distance between answers, over that of stock's from their own mean."""

    def of_group(ours: list[float], stock: list[float]) -> float:
        mean = statistics.fmean(stock)
        return sum(abs(a - b) for a, b in zip(ours, stock, strict=True)) / sum(abs(b - mean) for b in stock)

    each = list(map(of_group, ours, stock))
    return max(each) if all(value >= 0 for value in each) else float("nan")


def _prompts(engine: Engine, case: Case, seed: int) -> Prompts:
    tokens = random.Random(f"{case} {seed}")
    ordinary = range(engine.vocabulary // 2)  # Tokens that stand for images and the like come last.
    return [tokens.choices(ordinary, k=case.prompt_length) for _ in range(case.num_prompts)]


def _seconds(engine: Engine, prompts: Prompts, num_new_tokens: int) -> float:
    start = time.perf_counter()
    engine.generate(prompts, num_new_tokens)
    return time.perf_counter() - start
