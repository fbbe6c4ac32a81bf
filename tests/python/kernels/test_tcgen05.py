"""SM100's engine: which layers get it, and every tile of it. On Hopper these need the emulated build."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import moesaic as ms
from moesaic.checkpoints.inputs import has_tensor_cores
from support.blocks import block_case
from support.cases import assert_same_bits, on_engine, replaced, seeded
from support.pairings import (
    FP8_INPUTS,
    PAIRINGS,
    PLAIN_DTYPES,
    SAMPLE,
    Pairing,
    Size,
    for_both_layers,
    for_pairings,
    for_tokens,
    linear_case,
    moe_case,
    quantized_tokens,
    uneven_values,
)
from support.streams import capture

UE8M0 = Pairing("fp8_block", "fp8_block_ue8m0")


def is_served(pairing):
    return pairing.format.startswith("fp8") or pairing.input_format not in FP8_INPUTS


KERNELS = [pairing for pairing in SAMPLE if is_served(pairing)]

on_tcgen05 = on_engine("tcgen05")


@pytest.mark.parametrize("gpu", ["b200", "b300"])
@for_pairings(PAIRINGS)
def test_sm100_takes_it_but_for_small_batches_of_16_bit_inputs(gpu, pairing):
    problem = {**pairing._asdict(), "dtype": pairing.dtype, "gpu": gpu}
    experts = {"hidden": 2048, "intermediate": 768, "num_experts": 128, "top_k": 8}
    large = "tcgen05" if is_served(pairing) else "mma"
    small = large if pairing.input_format else "mma"
    assert [ms.plan(**problem, **experts, num_tokens=count).engine for count in (256, 257)] == [small, large]
    linear = [
        ms.plan(**problem, in_features=4096, out_features=4096, num_tokens=count).engine for count in (48, 49)
    ]
    assert linear == (["torch"] * 2 if pairing.format in PLAIN_DTYPES else [small, large])
    if pairing.input_format:
        assert has_tensor_cores(*pairing, gpu) == is_served(pairing)


@on_tcgen05
@for_pairings(KERNELS)
def test_every_width_up_to_the_widest(backend, pairing):
    """Only so many of the batch's tokens name an expert. One block takes all tiles, so its rings go round."""
    case = moe_case(pairing, 600, biases=True).routed(torch.tensor([[3, -1]]).expand(600, -1))
    moe, (x, ids, weights) = case.build(backend, max_sms=1), case.inputs_on("cuda")
    for count in (*range(8, 129, 8), 1, 33, 97, 129):
        y = moe(x, ids.where(torch.arange(600, device="cuda")[:, None] < count, -1), weights)
        case.check(y[:count], case.expected[:count])


@on_tcgen05
@for_pairings(KERNELS)
def test_every_height_with_few_stages_and_many(backend, pairing):
    """A tile may leave either half of its lanes partly empty, and a stage may end inside a buffer."""
    for num_rows in (64, 128, 192, 256):
        case = linear_case(pairing, 70, Size(1184, num_rows), biases=True)
        layer, inputs = case.build(backend, max_sms=1), case.inputs_on("cuda")
        for stages in (2, 5):
            hints = {"stages": stages, "tile_rows": 256, "tile_tokens": 128}
            layer._follow([{"min_tokens": 1, "max_tokens": 70, "top_k": 1} | hints])
            assert layer.plan(70).tile[0] == num_rows
            case.check(layer(*inputs).cpu())


@on_tcgen05
@for_both_layers
@given(
    pairing=st.sampled_from(KERNELS),
    size=st.builds(Size, *[st.integers(2, 20).map(lambda blocks: 32 * blocks)] * 2),
    num_tokens=st.integers(1, 700),
    max_sms=st.sampled_from([5, 48]),
)
def test_any_size(backend, make_case, pairing, size, num_tokens, max_sms):
    make_case(pairing, num_tokens, size).check_on(backend, max_sms=max_sms)


@on_tcgen05
@for_tokens(3, 16, 150)
@for_pairings(KERNELS)
def test_a_whole_block(backend, pairing, num_tokens):
    block_case(pairing, num_tokens).check_on(backend)


def with_powers_of_two(case, *, but_for_one=False):
    """Every scale of the weights, or all but the very last."""

    def matrices(old, seed):
        values = uneven_values(seeded(seed), *old.shape) / old.shape[-1] ** 0.5
        new = ms.quantize(values, "fp8_block_ue8m0")
        scales = new.scales.float().clone()
        scales.view(-1)[-1] *= 1.5 if but_for_one else 1
        return replaced(new, scales=scales)

    names = ("gate", "up", "down") if case.layer_type is ms.MoE else ("weight",)
    return case.but(**{name: matrices(case.arguments[name], seed) for seed, name in enumerate(names)})


@on_tcgen05
@pytest.mark.parametrize("but_for_one", [False, True], ids=["all", "all_but_one"])
@for_tokens(5, 200)
@for_both_layers
def test_fp8_scales_that_are_powers_of_two(backend, make_case, num_tokens, but_for_one):
    """The MMA applies those itself. In one block, tiles that it scales follow tiles that it cannot."""
    case = make_case(UE8M0, num_tokens, Size(1184, 384), biases=True)
    with_powers_of_two(case, but_for_one=but_for_one).check_on(backend, max_sms=2)


@on_tcgen05
def test_quantised_tokens_keep_scales_that_are_not_powers_of_two(backend):
    case = with_powers_of_two(linear_case(UE8M0, 40))
    x = quantized_tokens(case.inputs[0], "fp8_block")
    y = case.but(x=x).run(backend)
    case.check(y, x.dequantize().double() @ case.arguments["weight"].dequantize().double().T)


@on_tcgen05
def test_a_graph_follows_weights_whose_scales_stop_being_powers_of_two(backend):
    second = moe_case(UE8M0, 200)
    first = with_powers_of_two(second)
    layer, inputs = first.build(backend), first.inputs_on("cuda")
    graph, y = capture(lambda: layer(*inputs))
    for case in (first, second):
        layer.load_weights(**case.weights)
        graph.replay()
        case.check(y.cpu())


@on_tcgen05
@for_both_layers
def test_a_negative_scale_of_quantised_tokens_negates_its_block(backend, make_case):
    """The MMA allows no sign in a scale."""
    case = make_case(Pairing("nvfp4", "nvfp4"), 40)
    x = quantized_tokens(case.inputs[0], "nvfp4")
    twice_negated = replaced(
        x, data=x.data ^ 0x88, scales=(x.scales.view(torch.uint8) ^ 0x80).view(x.scales.dtype)
    )
    assert_same_bits(case.but(x=twice_negated).run(backend), case.but(x=x).run(backend))
