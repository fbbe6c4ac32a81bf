"""On a GPU a call is one kernel on the current stream, safe beside others and in CUDA graphs."""

import pytest
import torch

from support.cases import (
    assert_matches_reference,
    assert_same_bits,
    awkward_view,
    random_batch,
    random_weights,
)
from support.streams import capture, kernels_of, replayer, run_at_once


@pytest.fixture
def moe(gpu_backend):
    return gpu_backend.build(random_weights())


def gpu_batch(num_tokens, top_k=2, seed=0):
    return random_batch(num_tokens, top_k, seed=seed).to("cuda")


def test_a_call_is_one_kernel_and_no_memset_or_copy(moe):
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


def test_a_graph_sees_weights_loaded_after_its_capture(moe, gpu_backend):
    batch = gpu_batch(4)
    graph, y = capture(lambda: moe(*batch))
    graph.replay()
    moe.load_weights(**random_weights(seed=1))
    graph.replay()
    assert_same_bits(y, gpu_backend.run(random_weights(seed=1), batch))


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
