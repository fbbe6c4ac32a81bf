"""Ranks as streams of one process, each with its share of one GPU, trade tokens inside the layer's kernel."""

import copy
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import moesaic as ms
from moesaic._parallel.ranks import ThreadRanks, at_once
from support.cases import Backend, assert_same_bits, awkward_view
from support.pairings import PAIRINGS, SAMPLE, Pairing, Size, for_pairings, quantized_tokens
from support.spread import (
    MAX_TOKENS,
    Call,
    check_endurance,
    endurance_calls,
    new_exchange,
    share_of_experts,
    whole_layer,
)
from support.streams import kernels_of

pytestmark = pytest.mark.gpu
GPU = Backend(torch.device("cuda", 0), None)
NVFP4 = Pairing("nvfp4", "nvfp4")


class Ranks:
    def __init__(self, num_ranks, case, backend=GPU, *, combine_format=None, **exchange_options):
        self.case, self.size, self.backend = case, num_ranks, backend
        self.exchanges = ThreadRanks.run(
            num_ranks, lambda ranks: new_exchange(ranks, case, **exchange_options)
        )
        self.layers = self.spread(case, combine_format)
        self.streams = [torch.cuda.Stream() for _ in range(num_ranks)]
        self.workspaces = [
            torch.full((2 * layer.workspace_bytes(),), 0xFF, dtype=torch.uint8, device="cuda")
            for layer in self.layers
        ]

    def spread(self, case, combine_format=None):
        max_sms = torch.cuda.get_device_properties().multi_processor_count // self.size
        shares = [
            self.backend.build(share_of_experts(case.arguments, rank, self.size), max_sms=max_sms)
            for rank in range(self.size)
        ]
        return at_once(
            range(self.size),
            lambda rank: ms.ExpertParallelMoE(
                shares[rank], self.exchanges[rank], combine_format=combine_format
            ),
        )

    def prepare(self, counts, case=None):
        calls = [Call.prepare(case or self.case, rank, count, "cuda") for rank, count in enumerate(counts)]
        torch.cuda.synchronize()
        return calls

    def start(self, rank, call, layers=None):
        with torch.cuda.stream(self.streams[rank]):
            (layers or self.layers)[rank](*call.inputs, out=call.out, workspace=self.workspaces[rank])

    def check(self, rank):
        with torch.cuda.stream(self.streams[rank]):
            self.exchanges[rank].check()

    def run(self, calls, layers=None):
        for rank, call in enumerate(calls):
            self.start(rank, call, layers)
        for rank in range(self.size):
            self.check(rank)
        return calls

    def run_and_check(self, counts, combine_format=None):
        for call in self.run(self.prepare(counts)):
            call.check(combine_format)

    def reset(self):
        at_once(self.exchanges, ms.Exchange.reset)


@pytest.mark.parametrize("num_ranks", [2, 4, 8])
@for_pairings([Pairing("nvfp4"), NVFP4])
def test_a_thousand_rounds_with_no_barrier_match_and_repeat(num_ranks, pairing):
    ranks = Ranks(num_ranks, whole_layer(pairing))
    calls, periods = zip(
        *(endurance_calls(ranks.case, rank, num_ranks, "cuda") for rank in range(num_ranks)), strict=True
    )
    torch.cuda.synchronize()
    for round_calls in zip(*calls, strict=True):
        for rank, call in enumerate(round_calls):
            ranks.start(rank, call)
    for rank in range(num_ranks):
        ranks.check(rank)
    for rank in range(num_ranks):
        check_endurance(calls[rank], periods[rank])


@for_pairings(PAIRINGS)
def test_every_pairing_on_every_engine(gpu_backend, pairing):
    ranks = Ranks(3, whole_layer(pairing, biases=True), gpu_backend)
    assert {layer.dispatch_format for layer in ranks.layers} == {pairing.input_format}
    assert {exchange.transport for exchange in ranks.exchanges} == {"peer"}
    ranks.run_and_check([MAX_TOKENS, 4, 77])


@pytest.mark.parametrize(
    "activation",
    ["swiglu_oai", "swiglu_step", "geglu", "geglu_tanh", "relu2", ms.Activation("swiglu", limit=0.5)],
    ids=str,
)
def test_every_activation(activation):
    case = whole_layer().but(activation=activation, **({"gate": None} if activation == "relu2" else {}))
    Ranks(2, case).run_and_check([20, 9])


@pytest.mark.parametrize(
    ("pairing", "size"),
    [
        (Pairing("mxfp4", "mxfp8"), Size(2880, 64)),
        (Pairing("fp8_channel", "fp8_channel"), Size(2307, 70)),
        (Pairing("fp8_block", "fp8_block"), Size(333, 70)),
        (Pairing("bf16"), Size(1031, 24)),
    ],
    ids=str,
)
def test_rows_of_several_items_and_of_odd_lengths(pairing, size):
    Ranks(2, whole_layer(pairing, size)).run_and_check([33, 9])


@for_pairings([pairing for pairing in SAMPLE if pairing.format != "bf16"])
def test_float16_tokens(pairing):
    Ranks(2, whole_layer(pairing, dtype=torch.float16)).run_and_check([33, 9])


@pytest.mark.parametrize("size", [Size(416, 96), Size(2880, 64)], ids=str)
@pytest.mark.parametrize("combine_format", ["mxfp8", "nvfp4"])
def test_results_are_rounded_on_their_way_home_as_asked(combine_format, size):
    Ranks(4, whole_layer(size=size), combine_format=combine_format).run_and_check(
        [40, 0, 9, 130], combine_format
    )


@for_pairings([NVFP4, Pairing("fp8_tensor", "fp8_tensor")])
def test_tokens_travel_unrounded_to_experts_with_scales_of_their_own(pairing):
    ranks = Ranks(2, whole_layer(pairing, scales_differ=True))
    assert ranks.layers[0].dispatch_format is None
    ranks.run_and_check([130, 9])


@given(
    counts=st.lists(st.just(0) | st.integers(8, MAX_TOKENS), min_size=2, max_size=8),
    pairing=st.sampled_from(SAMPLE),
)
def test_any_number_of_ranks_with_any_batches(counts, pairing):
    ranks = Ranks(len(counts), whole_layer(pairing))
    for batches in (counts, counts[::-1]):
        ranks.run_and_check(batches)


def test_layers_on_either_side_of_the_wrap_of_their_ids():
    ranks = Ranks(2, whole_layer())
    for exchange in ranks.exchanges:
        exchange._num_layers = 2**16 - 2
    for layers in [ranks.spread(ranks.case) for _ in range(2)]:
        for call in ranks.run(ranks.prepare([20, 9]), layers):
            call.check()


def test_one_rank_is_the_local_layer():
    Ranks(1, whole_layer()).run_and_check([40])


@for_pairings([Pairing("nvfp4"), NVFP4])
def test_8192_tokens_on_a_rank_take_several_chunks(pairing):
    ranks = Ranks(4, whole_layer(pairing), max_tokens=8192)
    for counts in ([8192, 1, 0, 5000], [3, 8192, 8192, 8192], [2, 2, 2, 2]):
        ranks.run_and_check(counts)


def test_any_views_and_an_output_in_place():
    ranks = Ranks(2, whole_layer(NVFP4))
    expected, calls = ranks.run(ranks.prepare([9, 30])), ranks.prepare([9, 30])
    calls[0].inputs, calls[0].out = (
        [awkward_view(tensor) for tensor in calls[0].inputs],
        awkward_view(calls[0].out),
    )
    calls[1].out = calls[1].inputs[0]
    torch.cuda.synchronize()
    for call, plain in zip(ranks.run(calls), expected, strict=True):
        assert_same_bits(call.out.contiguous(), plain.out)


def test_a_call_is_one_kernel_on_each_rank():
    ranks = Ranks(1, whole_layer(NVFP4))
    (call,) = ranks.prepare([9])
    (name,) = kernels_of(lambda: ranks.layers[0](*call.inputs, out=call.out))
    assert "moesaic" in name


def test_layers_of_several_formats_share_an_exchange_in_graphs_that_see_new_inputs():
    cases = [whole_layer(NVFP4), whole_layer(Pairing("bf16"))]
    ranks = Ranks(4, cases[0])
    layers = [ranks.layers, ranks.spread(cases[1])]
    calls = [
        ranks.prepare(counts, case) for counts, case in zip(([8, 0, 70, 3], [2, 9, 9, 0]), cases, strict=True)
    ]
    graphs = [torch.cuda.CUDAGraph() for _ in range(ranks.size)]
    for rank, graph in enumerate(graphs):
        with torch.cuda.graph(graph):
            for layer, call in zip(layers, calls, strict=True):
                layer[rank](*call[rank].inputs, out=call[rank].out)
    for shift in range(3):
        for call in calls[0] + calls[1]:
            call.tokens = (call.tokens + shift) % MAX_TOKENS
            for tensor, pool in zip(call.inputs, call.case.inputs, strict=True):
                tensor.copy_(pool[call.tokens])
        torch.cuda.synchronize()
        for graph, stream in zip(graphs, ranks.streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        for call in calls[0] + calls[1]:
            call.check()


class TestDeadlines:
    def test_a_rank_that_is_late_by_half_the_timeout_is_waited_for(self):
        ranks = Ranks(2, whole_layer(), timeout=10)
        calls = ranks.prepare([5, 5])
        ranks.start(0, calls[0])
        time.sleep(5)
        ranks.start(1, calls[1])
        for rank, call in enumerate(calls):
            ranks.check(rank)
            call.check()

    def test_ranks_that_never_call_are_named_and_a_reset_mends_all(self):
        ranks = Ranks(4, whole_layer(), timeout=1)
        calls, queued = ranks.prepare([5] * 4), ranks.prepare([5] * 4)
        for call in (calls[0], calls[2], queued[0]):
            call.out.zero_()
        torch.cuda.synchronize()
        start = time.monotonic()
        ranks.start(0, calls[0]), ranks.start(0, queued[0]), ranks.start(2, calls[2])
        for rank in (0, 2):
            with pytest.raises(TimeoutError, match="gave up on ranks 1, 3, which"):
                ranks.check(rank)
        assert time.monotonic() - start >= 1
        assert all(call.out.isnan().all() for call in (calls[0], calls[2], queued[0]))
        with pytest.raises(TimeoutError, match="ranks 1, 3"):
            ranks.start(0, calls[0])
        ranks.reset()
        ranks.run_and_check([3, 40, 0, 7])

    def test_a_rank_that_comes_too_late_takes_no_stale_results(self):
        ranks = Ranks(2, whole_layer(), timeout=0.5)
        ranks.run_and_check([5, 5])
        calls = ranks.prepare([5, 5])
        calls[1].out.zero_()
        for rank, call in enumerate(calls):
            torch.cuda.synchronize()
            ranks.start(rank, call)
            with pytest.raises(TimeoutError, match="gave up on rank 1,"):
                ranks.check(rank)
        assert calls[1].out.isnan().all()


class TestMistakes:
    def test_too_many_tokens_are_refused_on_their_rank_and_the_others_go_on(self):
        ranks = Ranks(2, whole_layer(), max_tokens=16)
        with torch.cuda.stream(ranks.streams[1]):  # The refused call takes part with the default workspace.
            ms._calls.workspace.kept_scratch(GPU.device)(ranks.layers[1].workspace_bytes())
        calls = ranks.prepare([5, 17])
        ranks.start(0, calls[0])
        with pytest.raises(ValueError, match="has 17 tokens, but the exchange takes from 0 to 16"):
            ranks.start(1, calls[1])
        ranks.check(0)
        calls[0].check()
        ranks.run_and_check([16, 16])

    @pytest.mark.parametrize("mistake", ["layer", "dtype", "scale"])
    def test_ranks_that_are_out_of_step_are_told(self, mistake):
        ranks = Ranks(2, whole_layer(NVFP4))
        calls, layers = ranks.prepare([5, 5]), ranks.layers
        if mistake == "layer":
            layers = [layers[0], ranks.spread(ranks.case)[1]]
        elif mistake == "dtype":
            calls[1] = ranks.prepare([5, 5], whole_layer(NVFP4, dtype=torch.float16))[1]
        else:
            weights = share_of_experts(ranks.case.weights, 1, 2)
            layers[1].experts.load_weights(**(weights | {"input_scales": (0.5, weights["input_scales"][1])}))
        with pytest.raises(RuntimeError, match="found rank 1 out of step"):
            ranks.run(calls, layers)
        torch.cuda.synchronize()
        assert all(call.out.isnan().all() for call in calls)

    def test_quantised_tokens_and_copies_are_refused(self):
        (layer,) = Ranks(1, whole_layer(NVFP4)).layers
        x, *routing = whole_layer(NVFP4).inputs_on("cuda")
        with pytest.raises(TypeError, match="x is of type QuantizedTensor"):
            layer(quantized_tokens(x, "nvfp4"), *routing)
        with pytest.raises(TypeError, match="cannot be copied or saved"):
            copy.deepcopy(layer)
