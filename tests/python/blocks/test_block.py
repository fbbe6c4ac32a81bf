"""A whole block gives its router's choices, and the sum of its routed and shared experts."""

import copy
import io

import hypothesis
import pytest
import torch
from hypothesis import strategies

import moesaic as ms
from support.blocks import BF16, FP8, NVFP4, ROUTERS, block_case, for_each_route
from support.cases import Backend, assert_same_bits, awkward_view
from support.pairings import PAIRINGS, SAMPLE, Pairing, Size, for_pairings, for_tokens

TINY = Size(64, 64)


@for_each_route
@for_pairings(SAMPLE)
def test_each_packing_on_each_engine(any_backend, pairing, num_tokens):
    block_case(pairing, num_tokens).check_on(any_backend)


@for_each_route
@pytest.mark.parametrize("router", ROUTERS)
def test_each_router(device, router, num_tokens):
    block_case(NVFP4, num_tokens, TINY, router=router, num_experts=40, top_k=6, shared=0).check_on(
        Backend(device, None)
    )


@for_each_route
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("router_dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_logits_are_fp32_whatever_the_types(device, router_dtype, dtype, num_tokens):
    case = block_case(NVFP4, num_tokens, router_dtype=router_dtype, dtype=dtype)
    block = case.check_on(Backend(device, None))
    ids, weights = block.router(case.x.to(device))
    assert ids.tolist() == case.routing[0].tolist()
    torch.testing.assert_close(weights.cpu(), case.routing[1], rtol=2e-5, atol=0)


@for_tokens(1, 7, 16, 17)
@pytest.mark.parametrize(("num_experts", "top_k"), [(1, 1), (130, 8), (512, 10), (1023, 22), (1024, 32)])
def test_from_one_expert_to_the_most(device, num_experts, top_k, num_tokens):
    block_case(NVFP4, num_tokens, TINY, num_experts=num_experts, top_k=top_k).check_on(Backend(device, None))


@for_tokens(1, 40)
@for_pairings(PAIRINGS)
@pytest.mark.parametrize("shared", [0.5, 2.25], ids="x{}".format)
def test_shared_experts_of_another_size_are_cut_to_the_routed_ones(device, pairing, shared, num_tokens):
    case = block_case(pairing, num_tokens, Size(160, 128), shared=shared, biases=True)
    block = case.check_on(Backend(device, None))
    spans_the_cut = shared > 1 and pairing.input_format == "fp8_channel"
    assert len(block.shared.packed) == (1 if shared < 1 or spans_the_cut else 3)
    assert block.shared.intermediate == 128 * shared
    case.check(block.shared(case.x.to(device)).cpu(), case.expected_shared)


@for_each_route
@pytest.mark.parametrize("gated", [False, True], ids=["plain", "gated"])
@pytest.mark.parametrize(
    ("pairing", "shared_pairing", "dtype"),
    [(NVFP4, BF16, torch.bfloat16), (NVFP4, BF16, torch.float16), (FP8, NVFP4, torch.bfloat16)],
    ids=str,
)
def test_shared_experts_in_another_format(device, pairing, shared_pairing, dtype, gated, num_tokens):
    case = block_case(
        pairing, num_tokens, shared=1.5, shared_pairing=shared_pairing, gated=gated, dtype=dtype
    )
    assert "The shared experts run apart" in case.check_on(Backend(device, None)).plan(num_tokens).why_apart


@hypothesis.given(
    num_tokens=strategies.integers(1, 20),
    size=strategies.builds(Size, strategies.integers(8, 300), strategies.integers(8, 150)),
    num_experts=strategies.integers(3, 70),
    shared=strategies.floats(0.2, 3),
    pairing=strategies.sampled_from([BF16, Pairing("fp16"), Pairing("fp8_channel")]),
    activation=strategies.sampled_from(["swiglu", "relu2", "swiglu_oai"]),
    gated=strategies.booleans(),
)
def test_any_shape(device, num_tokens, size, pairing, **options):
    block_case(pairing, num_tokens, size, **options).check_on(Backend(device, None))


@for_each_route
def test_ranks_parts_add_up(device, num_tokens):
    """The first has the shared experts, and each has every third routed one."""
    case, total = block_case(BF16, num_tokens), 0
    for rank in range(3):
        ids = torch.arange(12)
        own = {name: case.experts[name][rank::3] for name in ("gate", "up", "down")}
        experts = case.experts | own | {"expert_map": (ids // 3).where(ids % 3 == rank, -1)}
        part = (
            case.but(experts=experts) if rank == 0 else case.but(experts=experts, shared=None, weigher=None)
        )
        total += part.build(Backend(device, None))(case.x.to(device)).cpu().float()
    case.check(total.bfloat16())


@for_each_route
def test_padding_takes_no_expert(device, num_tokens):
    case = block_case(NVFP4, num_tokens, shared=0)
    is_padding = torch.arange(num_tokens) % 3 == 0
    y = case.build(Backend(device, None))(case.x.to(device), is_padding=is_padding.to(device)).cpu()
    assert not y[is_padding].any()
    if num_tokens > 1:
        case.check(y[~is_padding], case.expected[~is_padding])


@for_each_route
@pytest.mark.parametrize("router", ["qwen", "deepseek_v3"])
@pytest.mark.parametrize("value", [0, torch.nan, torch.inf])
def test_tied_and_nan_logits_choose_as_route_does(device, router, value, num_tokens):
    case = block_case(NVFP4, num_tokens, TINY, router=router, num_experts=200, top_k=6)
    x = case.x.clone()
    x[0] = value
    spoiled, ids = case.but(x=x), torch.empty(num_tokens, 6, dtype=torch.int32, device=device)
    y = case.build(Backend(device, None))(x.to(device), topk_ids=ids)
    assert ids.tolist() == spoiled.routing[0].tolist()
    if num_tokens > 1:
        case.check(y[1:].cpu(), case.expected[1:])


@for_each_route
@pytest.mark.parametrize("shared_pairing", [NVFP4, BF16], ids=str)
def test_the_output_may_replace_the_tokens(device, shared_pairing, num_tokens):
    case = block_case(NVFP4, num_tokens, shared_pairing=shared_pairing)
    block, x = case.build(Backend(device, None)), case.x.to(device, copy=True)
    expected = block(x)
    assert_same_bits(block(x, out=x), expected)


@for_tokens(0, 6, 40)
def test_leading_axes_and_strides(device, num_tokens):
    case = block_case(NVFP4, num_tokens or 2)
    block, x = case.build(Backend(device, None)), case.x[:num_tokens].to(device)
    ids = torch.empty(2, num_tokens // 2, 3, dtype=torch.int32, device=device)
    y = block(x.view(2, num_tokens // 2, 416), topk_ids=ids)
    assert_same_bits(y.flatten(0, 1), block(x))
    assert ids.flatten(0, 1).tolist() == case.routing[0][:num_tokens].tolist()
    if num_tokens > 0:
        block.router.weight = awkward_view(block.router.weight)
        case.check(block(awkward_view(x)).cpu())


def test_a_workspace_serves_every_smaller_batch(device):
    for case in (block_case(Pairing("nvfp4", "nvfp4"), 1), block_case(NVFP4, 1, shared_pairing=BF16)):
        block = case.build(Backend(device, None))
        sizes = [block.workspace_bytes(num_tokens) for num_tokens in range(300)]
        assert sizes == sorted(sizes)


@pytest.mark.parametrize("part", ["router", "experts", "shared"])
def test_a_parts_hooks_run(device, part):
    case, calls = block_case(NVFP4, 5), []
    block = case.build(Backend(device, None))
    getattr(block, part).register_forward_hook(lambda *_: calls.append(part))
    x, ids = case.x.to(device, copy=True), torch.empty(5, 3, dtype=torch.int32, device=device)
    case.check(block(x, out=x, topk_ids=ids).cpu())
    assert calls == [part]
    assert ids.tolist() == case.routing[0].tolist()
    assert "have hooks" in block.plan(5).why_apart


def test_new_weights_replace_those_that_were_cut(device):
    case, other = (block_case(NVFP4, 5, shared=2.0, seed=seed) for seed in (0, 1))
    block = case.build(Backend(device, None))
    address = block.shared.packed.data_ptr()
    block.shared.load_weights(**other.shared_weights)
    assert block.shared.packed.data_ptr() == address
    case.but(shared=other.shared).check(block(case.x.to(device)).cpu())


def test_it_is_saved_copied_and_moved(device):
    case = block_case(NVFP4, 5, shared=2.0, router="minimax", router_dtype=torch.float32)
    block, x = case.build(Backend(torch.device("cpu"), None)), case.x.to(device)
    expected = copy.deepcopy(block).to(device)(x)
    case.check(expected.cpu())
    torch.save(block, file := io.BytesIO())
    other = block_case(NVFP4, 5, shared=2.0, router="minimax", router_dtype=torch.float32, seed=1).build(
        Backend(device, None)
    )
    other.load_state_dict(block.state_dict())
    pickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for restored in (other, pickled.to(device, torch.bfloat16)):
        assert_same_bits(restored(x), expected)


@pytest.mark.parametrize("shared_pairing", [NVFP4, BF16], ids=str)
def test_one_compiled_graph_serves_every_batch(device, shared_pairing):
    torch.compiler.reset()
    case = block_case(NVFP4, 300, router="deepseek_v3", shared_pairing=shared_pairing)
    block = case.build(Backend(device, None))

    def call(x):
        ids = x.new_empty(x.shape[0], 3, dtype=torch.int32)
        return (
            block(x, topk_ids=ids, is_padding=x[:, 0] > 9),
            ids,
            *block.router(x),
            block.shared(x.bfloat16()),
        )

    compiled = torch.compile(call, fullgraph=True, backend="aot_eager", dynamic=True)
    for num_tokens in (4, 17, 300):
        x = case.x[:num_tokens].to(device, copy=True)
        with torch.compiler.set_stance("default" if num_tokens == 4 else "fail_on_recompile"):
            for actual, expected in zip(compiled(x), call(x), strict=True):
                assert_same_bits(actual, expected)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": torch.zeros(2, 416)}, TypeError, r"x is torch.float32, .* Pass x.to\(torch.bfloat16\)"),
        ({"x": torch.zeros(2, 8).bfloat16()}, ValueError, r"x has shape \[2, 8\], .* \[..., 416\]"),
        ({"topk_ids": torch.zeros(2, 3).long()}, ValueError, "topk_ids has dtype int64, but must be int32"),
        (
            {"topk_weights": torch.zeros(2, 4)},
            ValueError,
            r"topk_weights has shape \[2, 4\], but must be \[2, 3\]",
        ),
        ({"topk_ids": [1]}, TypeError, "topk_ids"),
        (
            {"is_padding": torch.zeros(2)},
            ValueError,
            r"is_padding is torch.float32 \[2\], but must be torch.bool",
        ),
        (
            {"workspace": torch.zeros(8, dtype=torch.uint8)},
            ValueError,
            "workspace has 8 bytes, but 2 tokens need",
        ),
    ],
)
def test_a_bad_call_is_refused(arguments, error, message):
    case = block_case(NVFP4, 2)
    with pytest.raises(error, match=message):
        case.build(Backend(torch.device("cpu"), None))(**{"x": case.x} | arguments)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"top_k": 13}, "top_k is 13, but .* only 12 experts"),
        ({"scoring": "tanh"}, "scoring is 'tanh'"),
        ({"weight": torch.zeros(11, 416)}, r"weight has shape \[11, 416\], but must be \[12, 416\]"),
        ({"weight": torch.zeros(12, 416).double()}, "weight has dtype float64"),
        ({"weight": torch.zeros(416)}, r"weight has shape \[416\], but must be \[experts, hidden\]"),
        ({"bias": torch.zeros(5)}, r"bias has shape \[5\], but must be \[12\]"),
    ],
)
def test_a_bad_router_is_refused_when_it_is_built(changes, message):
    case = block_case(NVFP4, 2)
    with pytest.raises(ValueError, match=message):
        case.but(router=case.router | changes).build(Backend(torch.device("cpu"), None))


def test_parts_that_do_not_fit_are_refused():
    cpu = Backend(torch.device("cpu"), None)
    block, narrow = block_case(NVFP4, 2).build(cpu), block_case(NVFP4, 2, TINY).build(cpu)
    with pytest.raises(ValueError, match="hidden size is 64, but must be the routed experts', 416"):
        ms.MoEBlock(block.router, block.experts, narrow.shared)
    with pytest.raises(ValueError, match="batch_invariant is set for only some"):
        ms.MoEBlock(block.router, block.experts, block_case(NVFP4, 2).build(cpu, batch_invariant=True).shared)
    with pytest.raises(TypeError, match=r"router is a MoE, but must be a moesaic\.Router"):
        ms.MoEBlock(block.experts, block.experts)
    with pytest.raises(ValueError, match=r"weigher has shape \[416\], but must be \[1, 416\]"):
        block_case(NVFP4, 2).but(weigher=torch.zeros(416)).build(cpu)
