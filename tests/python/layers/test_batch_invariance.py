"""Under `batch_invariant`, a token has the same bits in any batch."""

import pickle

import pytest
import torch

import moesaic as ms
from support.blocks import BF16, FP8, NVFP4, block_case
from support.cases import Backend, assert_same_bits, seeded
from support.pairings import PAIRINGS, Pairing, Size, for_both_layers, for_pairings, linear_case, moe_case

CPU = torch.device("cpu")


def most_tokens(device):
    """A GPU needs many, to reach every engine and every kind of tile."""
    return 70 if device.type == "cpu" else 1500


def assert_invariant(layer, inputs):
    whole, generator = layer(*inputs), seeded(0)
    for size in (1, 2, 5, 8, 9, 16, 17, 33, 64, 130, 300, 600):
        tokens = torch.randperm(len(whole), generator=generator)[:size].to(whole.device)
        assert_same_bits(layer(*(tensor[tokens] for tensor in inputs)), whole[tokens])
    return whole.cpu()


@for_both_layers
@for_pairings(PAIRINGS)
@pytest.mark.parametrize("biases", [False, True], ids=["plain", "biases"])
def test_a_layer(device, make_case, pairing, biases):
    case = make_case(pairing, most_tokens(device), biases=biases)
    layer = case.build(Backend(device, None), batch_invariant=True)
    y = assert_invariant(layer, case.inputs_on(device))
    few = type(case)(
        case.layer_type, case.arguments, tuple(tensor[:40] for tensor in case.inputs), case.dtype
    )
    few.check(y[:40])


@for_both_layers
@for_pairings([NVFP4, FP8, Pairing("fp8_channel", "fp8_channel"), Pairing("nvfp4", "nvfp4")])
def test_a_named_engine(gpu_backend, make_case, pairing):
    case = make_case(pairing, 1500)
    assert_invariant(case.build(gpu_backend, batch_invariant=True), case.inputs_on(gpu_backend.device))


@for_pairings([NVFP4, FP8, Pairing("fp8_channel", "fp8_channel"), BF16])
@pytest.mark.parametrize("size", [Size(16_384, 64), Size(512, 4096)], ids=str)
def test_a_linear_layer_whose_k_would_be_shared_or_whose_tiles_are_full(device, pairing, size):
    case = linear_case(pairing, most_tokens(device) if device.type == "cuda" else 20, size)
    layer = case.build(Backend(device, None), batch_invariant=True)
    assert layer.plan(4096).engine != "torch"
    assert_invariant(layer, case.inputs_on(device))


@pytest.mark.parametrize(
    ("pairing", "options"),
    [
        (NVFP4, {"num_experts": 130, "top_k": 8}),
        (NVFP4, {"shared_pairing": BF16, "router": "gpt_oss"}),
        (FP8, {"router": "deepseek_v3", "router_dtype": torch.float32, "shared": 2.0}),
        (Pairing("nvfp4", "nvfp4"), {"router": "olmoe"}),
    ],
    ids=str,
)
def test_a_block_and_each_of_its_parts(device, pairing, options):
    case = block_case(pairing, most_tokens(device), **options)
    block, x = case.build(Backend(device, None), batch_invariant=True), case.x.to(device)
    case.but(x=case.x[:40]).check(assert_invariant(block, [x])[:40])
    assert_invariant(block.shared, [x])
    assert_invariant(lambda tokens: block.router(tokens)[1], [x])


def test_it_is_kept_by_a_pickle():
    layer = linear_case(BF16, 1).build(Backend(CPU, None), batch_invariant=True)
    assert pickle.loads(pickle.dumps(layer))._layer.recipe.batch_invariant


def test_it_is_refused_beside_sums_in_any_order():
    with pytest.raises(ValueError, match="batch_invariant is set, but deterministic is not"):
        ms.MoE(**moe_case(NVFP4, 1).arguments, batch_invariant=True, deterministic=False)
