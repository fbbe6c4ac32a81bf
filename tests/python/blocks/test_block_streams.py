"""A whole block on a GPU: its launches, graphs, and blocks that cannot all run at once."""

import functools

import pytest
import torch

from support.blocks import BF16, FP8, NVFP4, block_case, for_each_route
from support.cases import Backend, assert_same_bits
from support.pairings import Size, for_pairings, for_tokens
from support.streams import capture, kernels_of, replayer, run_at_once

pytestmark = pytest.mark.gpu
GPU = Backend(torch.device("cuda", 0), None)


@pytest.mark.parametrize(
    ("num_tokens", "options", "num_launches"),
    [
        (1, {}, 1),
        (16, {"shared": 2.5}, 1),
        (16, {"router_dtype": torch.float32, "router": "deepseek_v3"}, 1),
        (16, {"shared_pairing": BF16}, 2),
        (17, {}, 3),
    ],
    ids=str,
)
def test_the_plan_counts_the_launches(num_tokens, options, num_launches):
    case = block_case(NVFP4, num_tokens, **options)
    block, x = case.build(GPU), case.x.cuda()
    block(x)
    plan = block.plan(num_tokens)
    assert len(kernels_of(lambda: block(x))) == plan.num_launches == num_launches
    assert bool(plan.why_apart) == (num_launches > 1)


@for_each_route
def test_a_graph_sees_tokens_and_weights_written_after_its_capture(num_tokens):
    case, other = (block_case(NVFP4, num_tokens, shared=2.0, seed=seed) for seed in (0, 1))
    block, x = case.build(GPU), case.x.cuda()
    block(x)
    graph, y = capture(lambda: block(x))
    graph.replay()
    case.check(y.cpu())
    x.copy_(other.x)
    block.router.weight.copy_(other.router["weight"])
    block.shared.weigher.copy_(other.weigher)
    block.shared.load_weights(**other.shared_weights)
    graph.replay()
    other.but(experts=case.experts).check(y.cpu())


@for_tokens(1, 16)
@pytest.mark.parametrize("max_sms", [1, 5])
def test_few_blocks_multiply_all_the_logits(max_sms, num_tokens):
    block_case(NVFP4, num_tokens, Size(64, 64), num_experts=300).check_on(GPU, max_sms=max_sms)


@for_tokens(1, 16)
@for_pairings([NVFP4, FP8])
def test_two_blocks_at_once_each_hold_only_some_sms(pairing, num_tokens):
    cases = [block_case(pairing, num_tokens, num_experts=130, seed=seed) for seed in (0, 1)]
    calls = [functools.partial(case.build(GPU, max_sms=100), case.x.cuda()) for case in cases]
    for call, outputs in zip(calls, run_at_once(*calls, repeats=30), strict=True):
        assert_same_bits(outputs, call().expand_as(outputs))


@for_tokens(1, 16)
def test_blocks_that_start_late_keep_the_logits_of_tokens_that_have_been_replaced(num_tokens):
    green_contexts = pytest.importorskip("torch.cuda.green_contexts")
    case = block_case(NVFP4, num_tokens, num_experts=130)
    block = case.build(GPU)
    expected, tokens = block(case.x.cuda()), [case.x.cuda() for _ in range(5)]
    torch.cuda.synchronize()
    context = green_contexts.GreenContext.create(num_sms=16, device_id=0)
    with torch.cuda.stream(stream := context.Stream()):
        for x in tokens:
            block(x, out=x)
    stream.synchronize()
    for x in tokens:
        assert_same_bits(x, expected)


@for_tokens(1, 16)
@pytest.mark.parametrize("in_a_graph", [False, True], ids=["eager", "graph"])
@pytest.mark.parametrize("shared", [0.25, 64.0], ids=["short", "long"])
def test_shared_experts_beside_the_routed_ones_see_new_tokens_and_are_waited_for(
    shared, in_a_graph, num_tokens
):
    case = block_case(NVFP4, num_tokens, Size(256, 64), shared=shared, shared_pairing=BF16)
    block, first = case.build(GPU), case.x.cuda()

    def chain(between=lambda: None):
        x = first
        for _ in range(4):
            x = block(x)
            between()
        return x

    expected = chain(torch.cuda.synchronize)
    assert expected.isfinite().all()
    (outputs,) = run_at_once(replayer(chain) if in_a_graph else chain, repeats=10)
    assert_same_bits(outputs, expected.expand_as(outputs))
