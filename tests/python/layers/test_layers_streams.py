"""In every format, a call on a GPU is one kernel, in its place on the stream and under CUDA graphs."""

import ctypes
import functools

import pytest
import torch

import moesaic as ms
from support.cases import (
    Backend,
    assert_matches_reference,
    assert_same_bits,
    awkward_view,
    random_batch,
    random_weights,
)
from support.pairings import (
    PAIRINGS,
    SAMPLE,
    Pairing,
    Size,
    for_both_layers,
    for_pairings,
    for_tokens,
    linear_case,
    moe_case,
    quantized_tokens,
)
from support.streams import capture, kernels_of, replayer, run_at_once


@pytest.fixture
def moe(gpu_backend):
    return gpu_backend.build(random_weights())


def gpu_batch(num_tokens, top_k=2, seed=0):
    return random_batch(num_tokens, top_k, seed=seed).to("cuda")


@for_pairings(PAIRINGS)
def test_a_call_is_one_kernel_and_no_memset_or_copy(gpu_backend, pairing):
    cases = [
        moe_case(pairing, 3),
        moe_case(pairing, 1100),
        linear_case(pairing, 200),
        linear_case(pairing, 3, Size(8192, 48), biases=True),
    ]
    if pairing.input_format:
        cases += [case.but(x=quantized_tokens(case.inputs[0], pairing.input_format)) for case in cases]
    calls = [(case.build(gpu_backend), case.inputs_on("cuda")) for case in cases]
    names = kernels_of(lambda: [layer(*inputs) for layer, inputs in calls])
    assert len(names) == len(calls), names
    assert all("moesaic" in name for name in names), names


def test_chunks_and_awkward_views_add_no_kernel_and_no_tokens_need_none(moe):
    batches = [
        gpu_batch(1),
        gpu_batch(64),
        gpu_batch(4096),
        gpu_batch(2100, 32),
        [*map(awkward_view, gpu_batch(9))],
    ]
    no_tokens = gpu_batch(0)
    names = kernels_of(lambda: [moe(*batch) for batch in (*batches, no_tokens)])
    assert len(names) == len(batches), names
    assert all("moesaic" in name for name in names), names


def test_a_call_with_out_allocates_nothing_once_the_workspace_has_grown(moe):
    large, small = gpu_batch(600), gpu_batch(5)
    moe(*large, out=large.x)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    moe(*large, out=large.x)
    moe(*small, out=small.x)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


def test_a_call_waits_its_turn_on_the_current_stream(moe):
    batch = gpu_batch(9)
    expected, x = moe(*batch), torch.zeros_like(batch.x)
    (outputs,) = run_at_once(lambda: moe(x.copy_(batch.x), *batch[1:]), repeats=1)
    assert_same_bits(outputs[0], expected)


@pytest.mark.parametrize("num_tokens", [4, 600])
def test_a_graph_sees_new_inputs_and_touches_no_memory_but_its_own(moe, num_tokens):
    batch = gpu_batch(num_tokens)
    graph, y = capture(lambda: moe(*batch))
    moe(*gpu_batch(4096))
    torch.cuda.empty_cache()
    patterns = [
        torch.full((size,), 0xA5, dtype=torch.uint8, device="cuda") for size in (1 << 12, 1 << 19, 64 << 20)
    ]
    for seed in (1, 2):
        for tensor, new in zip(batch, gpu_batch(num_tokens, seed=seed), strict=True):
            tensor.copy_(new)
        graph.replay()
        assert_matches_reference(y, random_weights(), batch)
    assert all((pattern == 0xA5).all() for pattern in patterns)


@for_tokens(5, 200)
@for_pairings([*SAMPLE, Pairing("fp8_tensor", "fp8_tensor")])
@for_both_layers
def test_a_graph_sees_inputs_weights_biases_and_scales_written_after_its_capture(
    gpu_backend, make_case, pairing, num_tokens
):
    first, second = (make_case(pairing, num_tokens, biases=True, seed=seed) for seed in (0, 1))
    layer, inputs = first.build(gpu_backend), first.inputs_on("cuda")
    graph, y = capture(lambda: layer(*inputs))
    graph.replay()
    layer.load_weights(**second.weights)
    for tensor, new in zip(inputs, second.inputs, strict=True):
        tensor.copy_(new)
    graph.replay()
    second.check(y)


@pytest.mark.gpu
def test_a_graph_sees_new_plain_weights_in_a_batch_left_to_torch():
    first, second = (linear_case(Pairing("bf16"), 200, biases=True, seed=seed) for seed in (0, 1))
    linear, inputs = ms.Linear(**first.arguments, device="cuda"), second.inputs_on("cuda")
    linear(*inputs)  # cuBLAS cannot set itself up during a capture.
    graph, y = capture(lambda: linear(*inputs))
    linear.load_weights(**second.weights)
    graph.replay()
    second.check(y)


def test_a_graph_sees_an_expert_map_written_after_its_capture(gpu_backend):
    case, new_map = moe_case(Pairing("mxfp4"), 9), torch.tensor([3, -1, 0, 4, 1])
    moe, inputs = case.but(expert_map=torch.arange(5)).build(gpu_backend), case.inputs_on("cuda")
    graph, y = capture(lambda: moe(*inputs))
    graph.replay()
    moe.expert_map.copy_(new_map)
    graph.replay()
    case.but(expert_map=new_map).check(y)


@pytest.mark.parametrize("in_a_graph", [False, True], ids=["eager", "graph"])
class TestBehindAKernelThatLetsOursStartEarly:
    """Our own kernels do, so each call here writes what the next one reads, which until then is garbage."""

    def check(self, chain, spoil, in_a_graph):
        for call in chain:
            expected = call()
            torch.cuda.synchronize()
        expected = expected.clone()
        assert expected.isfinite().all()

        def run():
            spoil()
            return [call() for call in chain][-1]

        (outputs,) = run_at_once(replayer(run) if in_a_graph else run, repeats=10)
        assert_same_bits(outputs, expected.expand_as(outputs))

    def slow_writer(self, num_tokens, num_columns):
        """A long K keeps a few blocks busy, and leaves the other SMs free for the next kernel."""
        case = linear_case(Pairing("bf16"), num_tokens, Size(16_384, num_columns))
        linear, (source,) = ms.Linear(**case.arguments, device="cuda", engine="mma"), case.inputs_on("cuda")
        out = source.new_empty(num_tokens, num_columns)
        return lambda: linear(source, out=out), out

    @for_tokens(4, 600)
    @for_pairings([Pairing("nvfp4"), Pairing("fp8_block", "fp8_block"), Pairing("bf16")])
    @for_both_layers
    def test_new_tokens_are_seen(self, gpu_backend, make_case, pairing, num_tokens, in_a_graph):
        case = make_case(pairing, num_tokens, Size(64, 64))
        layer, (_, *routing) = case.build(gpu_backend), case.inputs_on("cuda")
        write, x = self.slow_writer(num_tokens, 64)
        self.check([write, lambda: layer(x, *routing)], lambda: x.fill_(torch.nan), in_a_graph)

    @for_tokens(4, 600)
    def test_new_routing_and_quantised_tokens_are_seen(self, gpu_backend, num_tokens, in_a_graph):
        moe = moe_case(Pairing("mxfp8", "mxfp8"), num_tokens, Size(64, 64)).build(gpu_backend)
        write, x = self.slow_writer(num_tokens, 64)

        def block():
            tokens = ms.quantize(x, "mxfp8")
            return moe(tokens, *ms.route(x[:, :5], 2, renormalize=True))

        def spoil():
            """Leaves other tokens and routing in the memory that torch hands out next."""
            x.neg_()
            block()

        self.check([write, block], spoil, in_a_graph)


@pytest.mark.parametrize("in_graphs", [False, True], ids=["eager", "graphs"])
@pytest.mark.parametrize("max_sms", [None, 7])
@pytest.mark.parametrize("sizes", [(9, 9), (9, 2000), (2000, 2000)], ids=str)
def test_two_streams_at_once(gpu_backend, sizes, max_sms, in_graphs):
    moe = gpu_backend.build(random_weights(), max_sms=max_sms)
    batches = [gpu_batch(num_tokens, seed=seed) for seed, num_tokens in enumerate(sizes)]
    calls = [lambda batch=batch: moe(*batch) for batch in batches]
    results = run_at_once(*(map(replayer, calls) if in_graphs else calls), repeats=20)
    for outputs, batch in zip(results, batches, strict=True):
        assert_same_bits(outputs, moe(*batch).expand_as(outputs))


def test_beside_a_kernel_that_fills_the_gpu(moe):
    batch, matrix = gpu_batch(9), torch.ones(4096, 4096, dtype=torch.bfloat16, device="cuda")
    outputs, _ = run_at_once(
        replayer(lambda: moe(*batch)), lambda: (matrix @ matrix)[0, 0].clone(), repeats=1000
    )
    assert_same_bits(outputs, moe(*batch).expand_as(outputs))


@for_pairings([Pairing("nvfp4", "nvfp4"), Pairing("fp8_channel", "fp8_channel"), Pairing("bf16")])
def test_experts_and_a_linear_layer_on_two_streams_at_once(gpu_backend, pairing):
    cases = [moe_case(pairing, 9), linear_case(pairing, 16, Size(8192, 48))]
    calls = [functools.partial(case.build(gpu_backend), *case.inputs_on("cuda")) for case in cases]
    for call, outputs in zip(calls, run_at_once(*calls, repeats=20), strict=True):
        assert_same_bits(outputs, call().expand_as(outputs))


@pytest.mark.gpu
@for_tokens(1, 20, 600)
@for_both_layers
def test_a_call_ends_on_a_stream_that_has_fewer_sms_than_it_has_blocks(make_case, num_tokens):
    green_contexts = pytest.importorskip("torch.cuda.green_contexts")
    case = make_case(Pairing("fp8_block", "fp8_block"), num_tokens, Size(2048, 1024))
    layer, inputs = case.build(Backend(torch.device("cuda", 0), None)), case.inputs_on("cuda")
    expected = layer(*inputs)
    torch.cuda.synchronize()
    context = green_contexts.GreenContext.create(num_sms=16, device_id=0)
    with torch.cuda.stream(stream := context.Stream()):
        outputs = [layer(*inputs) for _ in range(3)]
    stream.synchronize()
    for y in outputs:
        assert_same_bits(y, expected)


@pytest.mark.gpu
def test_counters_pass_from_streams_that_are_gone_to_new_ones():
    case = moe_case(Pairing("nvfp4"), 5)
    layer, inputs = case.build(Backend(torch.device("cuda", 0), None)), case.inputs_on("cuda")
    workspace = torch.empty(case.workspace_bytes(layer), dtype=torch.uint8, device="cuda")
    expected, driver = layer(*inputs), ctypes.CDLL("libcuda.so.1")
    outputs = expected.new_empty(400, *expected.shape)  # More than the pool holds.
    for out in outputs:
        torch.cuda.synchronize()
        stream = ctypes.c_void_p()
        assert driver.cuStreamCreate(ctypes.byref(stream), 0) == 0
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.value)):
            layer(*inputs, out=out, workspace=workspace)
        assert driver.cuStreamDestroy_v2(stream) == 0
    assert_same_bits(outputs, expected.expand_as(outputs))


def test_more_graphs_than_counters_were_set_aside_for(moe):
    """A pool of 256 grows during a capture, and the second generation takes over the first one's."""
    batch = gpu_batch(9)
    expected, workspace = moe(*batch), batch.x.new_empty(moe.workspace_bytes(9, 2), dtype=torch.uint8)
    for _ in range(2):
        outputs, graphs = (
            expected.new_zeros(600, *expected.shape),
            [torch.cuda.CUDAGraph() for _ in range(600)],
        )
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for graph, out in zip(graphs, outputs, strict=True):
                graph.capture_begin()
                moe(*batch, out=out, workspace=workspace)
                graph.capture_end()
        for graph in graphs:
            graph.replay()
        assert_same_bits(outputs, expected.expand_as(outputs))
