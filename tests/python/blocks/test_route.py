"""route, against transformers' routers and against the formulas in torch."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import moesaic as ms
from support.paths import DATA

SCORES = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: torch.nn.functional.softplus(logits).sqrt(),
}
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# Some tens of FP32 roundings: of logit - peak, which reaches 30 here, of exp, and of a sum of 1,024 terms.
TOLERANCE = 1e-5


def gaussian(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def route_on(device, logits, top_k, *, selection_bias=None, **options):
    bias = None if selection_bias is None else selection_bias.to(device)
    ids, weights = ms.route(logits.to(device), top_k, selection_bias=bias, **options)
    assert (ids.dtype, weights.dtype) == (torch.int32, torch.float32)
    assert ids.shape == weights.shape == (*logits.shape[:-1], top_k)
    assert ids.device == weights.device == device
    return ids.cpu().long(), weights.cpu()


def same(first, second):
    return all(torch.equal(a.flatten(), b.flatten()) for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize(
    ("name", "scoring", "renormalize", "uses"),
    [
        ("softmax", "softmax", False, []),
        ("softmax_renorm", "softmax", True, []),
        ("topk_softmax", "softmax", True, []),
        ("sigmoid_bias", "sigmoid", True, ["selection_bias"]),
        ("sigmoid_grouped", "sigmoid", True, ["selection_bias", "num_groups", "top_groups", "scale"]),
        ("sqrtsoftplus", "sqrtsoftplus", True, ["selection_bias", "scale"]),
    ],
)
def test_it_matches_transformers(device, name, scoring, renormalize, uses):
    golden = load_file(DATA / "routers.safetensors")
    settings = {
        "selection_bias": golden["bias"],
        "num_groups": golden["n_group"].item(),
        "top_groups": golden["topk_group"].item(),
        "scale": golden["routed_scaling_factor"].item(),
    }
    options = {"scoring": scoring, "renormalize": renormalize} | {key: settings[key] for key in uses}
    ids, weights = route_on(device, golden["logits"], golden["top_k"].item(), **options)
    ids, order = ids.sort()
    assert ids.tolist() == golden[f"{name}.ids"].tolist()
    torch.testing.assert_close(weights.gather(-1, order), golden[f"{name}.weights"], rtol=1e-6, atol=0)


@st.composite
def sizes(draw):
    """(experts, top_k, num_groups, top_groups)"""
    num_groups = draw(st.sampled_from([1, 1, 2, 3, 8, 33, 512]))
    smallest, largest = 1 if num_groups == 1 else 2, 1024 // num_groups
    group_size = draw(st.integers(smallest, largest) | st.just(largest))
    top_groups = draw(st.integers(1, num_groups))
    top_k = draw(st.integers(1, min(32, top_groups * group_size)))
    return num_groups * group_size, top_k, num_groups, top_groups


@pytest.mark.parametrize("scoring", SCORES)
@given(
    sizes=sizes(),
    dtype=st.sampled_from(DTYPES),
    bias_dtype=st.sampled_from([None, *DTYPES]),
    renormalize=st.booleans(),
    scale=st.sampled_from([1, 2.5]),
)
def test_it_follows_the_formulas(device, scoring, sizes, dtype, bias_dtype, renormalize, scale):
    num_experts, top_k, num_groups, top_groups = sizes
    logits = (3 * gaussian(19, num_experts)).to(dtype)
    bias = None if bias_dtype is None else (0.1 * gaussian(num_experts, seed=1) - 1).to(bias_dtype)
    options = {"num_groups": num_groups, "top_groups": top_groups, "scale": scale, "selection_bias": bias}
    ids, weights = route_on(device, logits, top_k, scoring=scoring, renormalize=renormalize, **options)

    scores = SCORES[scoring](logits.double())
    merits = scores if bias is None else scores + bias.double()
    is_clear = torch.ones(len(logits), dtype=torch.bool)  # FP32 may fairly break a near tie of groups.
    if top_groups < num_groups:
        groups = merits.unflatten(-1, (num_groups, -1))
        ranked, order = groups.topk(2).values.sum(-1).sort(descending=True, stable=True)
        kept, dropped = ranked[:, top_groups - 1], ranked[:, top_groups]
        is_clear = ~torch.isclose(kept, dropped, rtol=TOLERANCE, atol=0)
        merits = groups.masked_fill(order.argsort()[..., None] >= top_groups, -math.inf).flatten(1)
    chosen, best = merits.gather(-1, ids), merits.topk(top_k).values
    torch.testing.assert_close(chosen[is_clear], best[is_clear], rtol=TOLERANCE, atol=1e-6)
    assert (ids.sort().values.diff() > 0).all()

    expected = scores.gather(-1, ids)
    expected = scale * expected / (expected.sum(-1, keepdim=True) if renormalize else 1)
    torch.testing.assert_close(weights.double(), expected, rtol=TOLERANCE, atol=0)


@pytest.mark.parametrize("scoring", SCORES)
@pytest.mark.parametrize("bias", [None, torch.zeros(1000)], ids=["by logit", "by score"])
def test_ties_go_to_the_lower_id(device, scoring, bias):
    logits = gaussian(40, 1000).round()  # With zeros of both signs.
    logits[0] = logits[0].clamp(max=0)
    ids, _ = route_on(device, logits, 32, renormalize=True, scoring=scoring, selection_bias=bias)
    assert torch.equal(ids, logits.argsort(descending=True, stable=True)[:, :32])


def test_tied_groups_go_to_the_lower_one(device):
    logits = torch.tensor([0.0, 0, 1, 2, 2, 1, 1, 2])
    ids, _ = route_on(device, logits, 4, renormalize=True, num_groups=4, top_groups=2)
    assert ids.tolist() == [3, 4, 2, 5]


@pytest.mark.parametrize("scoring", SCORES)
@given(sizes=sizes(), has_bias=st.booleans())
def test_ids_are_distinct_and_in_range_whatever_the_logits(device, scoring, sizes, has_bias):
    num_experts, top_k, num_groups, top_groups = sizes
    values = torch.tensor([math.nan, -math.nan, -math.inf, math.inf, 3e38, -3e38, 0])
    picks = torch.randint(len(values), (12, num_experts), generator=torch.Generator().manual_seed(0))
    logits = torch.cat([values[:, None].expand(-1, num_experts), values[picks], values[picks % 3]])
    bias = values[picks[0]] if has_bias else None
    options = {"num_groups": num_groups, "top_groups": top_groups, "selection_bias": bias}
    ids, _ = route_on(device, logits, top_k, renormalize=True, scoring=scoring, **options)
    assert 0 <= ids.min() <= ids.max() < num_experts
    assert (ids.sort().values.diff() > 0).all()


@pytest.mark.parametrize("scoring", SCORES)
def test_minus_infinity_weighs_nothing_and_nan_comes_last(device, scoring):
    logits = torch.tensor([[-math.inf, 1, -math.inf], [-math.inf] * 3, [math.nan, -math.inf, 1]])
    ids, weights = route_on(device, logits, 3, renormalize=True, scoring=scoring)
    assert ids.tolist() == [[1, 0, 2], [0, 1, 2], [2, 1, 0]]
    assert weights[:2].tolist() == [[1, 0, 0], [0, 0, 0]]
    assert weights[2].isnan().all()


@pytest.mark.parametrize("scoring", SCORES)
def test_large_logits_neither_overflow_nor_tie(device, scoring):
    logits = torch.tensor([-1e4, 200, 1e4, 201])
    ids, weights = route_on(device, logits, 4, renormalize=False, scoring=scoring)
    assert ids.tolist() == [2, 3, 1, 0]
    torch.testing.assert_close(weights, SCORES[scoring](logits)[ids])


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[0, 0, 0, 0],
        lambda x: x[0, 0, 0, :, 1::3],
        lambda x: x[0, 0, :, 0].T,
        lambda x: x[0].permute(2, 0, 1, 3),
        lambda x: x[:, :1, 1:, 0],
        lambda x: x[0, 0, 0, :1].expand(5, -1),
        lambda x: x.transpose(0, 1),
    ],
    ids=["one axis", "sliced", "transposed", "permuted", "gaps", "expanded", "five axes"],
)
def test_strides_and_leading_axes_make_no_difference(device, view):
    logits = view(gaussian(2, 3, 4, 5, 70).to(device, torch.bfloat16))
    bias = gaussian(logits.shape[-1], 2).to(device)[:, 1]
    rows = logits.reshape(-1, logits.shape[-1]).contiguous()
    assert same(
        route_on(device, logits, 3, renormalize=False, selection_bias=bias),
        route_on(device, rows, 3, renormalize=False, selection_bias=bias.contiguous()),
    )


@pytest.mark.parametrize("shape", [(0, 8), (3, 0, 8), (0, 1, 1, 1, 8)])
def test_no_tokens_give_no_routing(device, shape):
    ids, _ = route_on(device, torch.empty(shape), 2, renormalize=True)
    assert ids.shape == (*shape[:-1], 2)


def test_logits_may_require_a_gradient():
    _, weights = ms.route(torch.zeros(2, 4, requires_grad=True), 2, renormalize=True)
    assert weights.tolist() == [[0.5, 0.5]] * 2
    assert not weights.requires_grad


@pytest.mark.gpu
def test_a_graph_routes_what_the_kernel_before_wrote():
    source = gaussian(5000, 128).cuda()

    def chain():
        _, weights = ms.route(source.neg(), 32, renormalize=False)
        return ms.route(weights, 4, renormalize=True, scoring="sigmoid")

    chain()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = chain()
    source.copy_(gaussian(5000, 128, seed=1))
    graph.replay()
    best = source.neg().softmax(-1).topk(4).values.sigmoid()
    torch.testing.assert_close(captured[1], best / best.sum(-1, keepdim=True))
    assert same(captured, chain())


@pytest.mark.gpu
def test_a_bias_on_another_device_is_refused():
    with pytest.raises(ValueError, match="selection_bias is on cpu, but logits is on cuda:0"):
        ms.route(torch.zeros(2, 8, device="cuda:0"), 2, renormalize=True, selection_bias=torch.zeros(8))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"logits": [1.0, 2.0]}, TypeError, "logits is of type list"),
        ({"logits": torch.tensor(1.0)}, ValueError, r"logits has shape \[\]"),
        ({"logits": torch.zeros(2, 8).double()}, ValueError, "logits has dtype float64"),
        ({"logits": torch.zeros(2, 1025)}, ValueError, "1025 experts.*1 to 1024"),
        ({"logits": torch.zeros(2, 0)}, ValueError, "0 experts"),
        ({"logits": torch.zeros(2, 64), "top_k": 33}, ValueError, "top_k is 33.*1 to 32"),
        ({"top_k": -1}, ValueError, "top_k is -1"),
        ({"top_k": 2**50}, ValueError, f"top_k is {2**50}"),
        ({"top_k": 9}, ValueError, "top_k is 9.*only 8 experts"),
        ({"top_k": 2.0}, TypeError, "top_k is 2.0"),
        ({"renormalize": "no"}, TypeError, "renormalize is 'no'"),
        ({"scoring": "tanh"}, ValueError, "'tanh'.*softmax, sigmoid or sqrtsoftplus"),
        ({"selection_bias": torch.zeros(1, 8)}, ValueError, r"selection_bias has shape \[1, 8\].*\[8\]"),
        ({"selection_bias": torch.zeros(8).int()}, ValueError, "selection_bias has dtype int32"),
        ({"num_groups": 3}, ValueError, "num_groups is 3.*divisor of the 8"),
        ({"num_groups": 0}, ValueError, "num_groups is 0"),
        ({"num_groups": 8, "top_groups": 4}, ValueError, "one expert in a group"),
        ({"top_groups": 2}, ValueError, "top_groups is 2.*num_groups, which is 1"),
        ({"num_groups": 4, "top_k": 3}, ValueError, "top_k is 3.*only 2 experts are left"),
        ({"scale": math.nan}, ValueError, "scale is nan"),
        ({"scale": 1e39}, ValueError, "scale is inf in float32"),
        ({"scale": None}, TypeError, "scale is None"),
    ],
)
def test_bad_arguments_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        ms.route(**{"logits": torch.zeros(2, 8), "top_k": 2, "renormalize": True} | arguments)
