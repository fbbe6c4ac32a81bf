"""A layer's experts dealt out to ranks, and rounds of calls to them. Shared by threads and by processes."""

import dataclasses
import functools
import itertools

import torch

import moesaic as ms
from moesaic import _reference
from moesaic._parallel.ranks import ThreadRanks
from support.cases import MAX_ERROR, assert_close, assert_same_bits, seeded
from support.pairings import STORED_SCALES, Case, Pairing, Size, random_matrices, uneven_values

NUM_EXPERTS, TOP_K, MAX_TOKENS = 19, 3, 300  # No number of ranks divides the experts evenly.
SIZE = Size(416, 96)
# Rounding to E4M3 moves a value by 2.7% on average, and to E2M1 under a block's scale by 10%.
MAX_COMBINE_ERRORS = {None: MAX_ERROR, "mxfp8": 0.035, "nvfp4": 0.11}


@functools.cache
def whole_layer(pairing=Pairing("nvfp4"), size=SIZE, *, biases=False, dtype=None, scales_differ=False):  # noqa: B008
    """With a pool of tokens, from which `share_of_tokens` takes batches."""
    (hidden, intermediate), dtype, generator = size, dtype or pairing.dtype, seeded(5)
    shapes = {"gate": (intermediate, hidden), "up": (intermediate, hidden), "down": (hidden, intermediate)}
    arguments = {"input_format": pairing.input_format}
    for seed, (name, shape) in enumerate(shapes.items()):
        arguments[name] = random_matrices(pairing.format, (NUM_EXPERTS, *shape), seed)
        if biases:
            arguments[f"{name}_bias"] = torch.randn(NUM_EXPERTS, shape[0], generator=generator) / 2
    if scale := STORED_SCALES.get(pairing.input_format):
        scales = scale * (1 + torch.rand(2, NUM_EXPERTS, generator=generator))
        arguments["input_scales"] = (scales[0] if scales_differ else scales[0, 0], scales[1])
    ids = torch.randint(-1, NUM_EXPERTS + 1, (MAX_TOKENS, TOP_K), generator=generator)  # Some name no expert.
    inputs = (
        uneven_values(generator, MAX_TOKENS, hidden).to(dtype),
        ids,
        0.1 + torch.rand(ids.shape, generator=generator),
    )
    return Case(ms.MoE, arguments, inputs, dtype)


def share_of_experts(arguments, rank, num_ranks):
    ids = torch.arange(NUM_EXPERTS).tensor_split(num_ranks)[rank]
    run = slice(int(ids[0]), int(ids[-1]) + 1)

    def cut(value):
        if isinstance(value, tuple):
            return tuple(map(cut, value))
        if isinstance(value, ms.QuantizedTensor):
            return ms.QuantizedTensor(value.format, *map(cut, (value.data, value.scales, value.global_scale)))
        return value[run] if isinstance(value, torch.Tensor) and value.dim() > 0 else value

    return {name: cut(value) for name, value in arguments.items()}


def share_of_tokens(rank, count):
    """Each rank starts at its own place in the pool."""
    return (torch.arange(count) + 37 * rank) % MAX_TOKENS


def new_exchange(group, case, **options):
    sizes = {"hidden": case.inputs[0].shape[1], "top_k": TOP_K, "max_tokens": MAX_TOKENS, "timeout": 20}
    return ms.Exchange(group, **(sizes | options))


def on_one_rank(moe, case):
    """The layer with an exchange of its own, through which it sends every token to itself."""
    (layer,) = ThreadRanks.run(1, lambda ranks: ms.ExpertParallelMoE(moe, new_exchange(ranks, case)))
    return layer


@dataclasses.dataclass
class Call:
    """One rank's, with all its memory ready, so that making it launches the layer and nothing else."""

    case: Case
    tokens: torch.Tensor
    inputs: list
    out: torch.Tensor

    @classmethod
    def prepare(cls, case, rank, count, device):
        tokens = share_of_tokens(rank, count)
        inputs = [tensor[tokens].to(device) for tensor in case.inputs]
        return cls(case, tokens, inputs, torch.full_like(inputs[0], torch.nan))

    def again(self):
        return dataclasses.replace(self, out=torch.full_like(self.out, torch.nan))

    def check(self, combine_format=None):
        expected = self.case.expected[self.tokens]
        if not expected.any():
            assert not self.out.any()
        elif combine_format is None:
            self.case.check(self.out, expected)
        else:
            limit = MAX_COMBINE_ERRORS[combine_format]
            assert_close(
                self.out, expected, dtype=self.case.dtype, max_error=limit, max_token_error=2 * limit
            )
            assert _reference.relative_l2(self.out, expected) > limit / 2, "The results were not rounded."


def endurance_calls(case, rank, num_ranks, device, num_rounds=1000):
    """Batches that change and are empty, and then all routes to rank 0. Returns them, and their period."""
    to_first = case.routed(case.inputs[1] % 2)
    pairs = [(0, 5), (5, 0), (0, 0), (1, MAX_TOKENS), (MAX_TOKENS, 2), (64, 64), (9, 130)]
    patterns = [(routed, (counts * num_ranks)[rank]) for routed in (case, to_first) for counts in pairs]
    patterns.append((case, 7 if rank == num_ranks - 1 else 0))
    firsts = [Call.prepare(routed, rank, count, device) for routed, count in patterns]
    return [call.again() for call in itertools.islice(itertools.cycle(firsts), num_rounds)], len(firsts)


def check_endurance(calls, period):
    for call in calls[:period]:
        call.check()
    for idx in range(period):
        outputs = torch.stack([call.out for call in calls[idx::period]])
        assert_same_bits(outputs, outputs[0].expand_as(outputs))
