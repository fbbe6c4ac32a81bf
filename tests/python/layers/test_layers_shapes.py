"""Layers of any size, in batches of any size, and the shards that tensor parallelism leaves."""

import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import moesaic as ms
from moesaic import _reference
from support.cases import (
    Shape,
    assert_close,
    awkward_view,
    random_batch,
    random_weights,
    replaced,
)
from support.pairings import (
    QUANTIZED,
    SAMPLE,
    Pairing,
    Size,
    for_both_layers,
    for_pairings,
    for_sizes,
    for_tokens,
    linear_case,
    moe_case,
)

NARROW = Shape(hidden=64, intermediate=48)  # Keeps the reference quick on large batches.
ANY_SIZE = [
    Pairing("fp8_block"),
    Pairing("fp8_block", "fp8_block"),
    Pairing("fp8_channel", "fp8_channel"),
    Pairing("fp8_tensor", "fp8_tensor"),
    Pairing("bf16"),
    Pairing("fp16"),
]


@functools.cache
def random_case(num_tokens, top_k, shape):
    """With its reference, which all back ends share."""
    weights, batch = random_weights(shape), random_batch(num_tokens, top_k, shape)
    return weights, batch, _reference.moe(*batch, **weights)


def check_random_case(backend, num_tokens, top_k, shape, **options):
    weights, batch, expected = random_case(num_tokens, top_k, shape)
    assert_close(backend.run(weights, batch, **options), expected)


@for_tokens(9, 140)
@for_sizes((129, 131), (333, 70))
@for_pairings(ANY_SIZE)
@for_both_layers
def test_odd_sizes(backend, make_case, pairing, size, num_tokens):
    make_case(pairing, num_tokens, size, biases=True).check_on(backend)


@for_sizes((1, 1), (7, 3))
@for_pairings(ANY_SIZE)
@for_both_layers
def test_tiny_sizes(backend, make_case, pairing, size):
    # With so few columns, two experts might all but cancel.
    make_case(pairing, 300, size, **({"top_k": 1} if make_case is moe_case else {})).check_on(backend)


class TestExperts:
    @pytest.mark.parametrize("num_tokens", [1, 130])
    @pytest.mark.parametrize("intermediate", [352, 176, 160, 80, 16])
    def test_those_left_by_tensor_parallelism(self, backend, intermediate, num_tokens):
        check_random_case(backend, num_tokens, 2, Shape(intermediate=intermediate))

    @pytest.mark.parametrize("num_tokens", [1, 40])
    @pytest.mark.parametrize(
        "shape", [Shape(2, 2880, 2880), Shape(2, 65536, 48), Shape(2, 48, 65536)], ids=str
    )
    def test_wide_ones(self, backend, shape, num_tokens):
        check_random_case(backend, num_tokens, 2, shape)

    @given(
        shape=st.builds(Shape, st.integers(1, 20), *[st.integers(3, 24).map(lambda blocks: 16 * blocks)] * 2),
        num_tokens=st.integers(2, 300),
        top_k=st.integers(1, 10),
    )
    def test_any(self, backend, shape, num_tokens, top_k):
        check_random_case(backend, num_tokens, top_k, shape)

    @pytest.mark.parametrize(("num_tokens", "top_k"), [(1, 32), (32, 32), (300, 8), (100, 32)])
    def test_the_most_experts_and_slots(self, backend, num_tokens, top_k):
        check_random_case(backend, num_tokens, top_k, NARROW._replace(num_experts=1024))


class TestLinearLayers:
    @for_tokens(1, 16, 130)
    @for_sizes((7168, 512), (8224, 41), (32800, 24))
    @for_pairings(SAMPLE)
    def test_few_rows_and_a_long_k_which_blocks_share(self, backend, pairing, size, num_tokens):
        linear_case(pairing, num_tokens, size, biases=True).check_on(backend)

    @for_tokens(12, 70)
    @for_sizes((96, 17), (96, 1001))
    @for_pairings([pairing for pairing in QUANTIZED if pairing.format != "fp8_tensor"])
    def test_an_odd_n(self, backend, pairing, size, num_tokens):
        linear_case(pairing, num_tokens, size, biases=True).check_on(backend)

    @for_tokens(2, 40)
    @for_pairings([Pairing("nvfp4"), Pairing("fp8_block", "fp8_block"), Pairing("bf16")])
    def test_a_vocabulary(self, backend, pairing, num_tokens):
        linear_case(pairing, num_tokens, Size(32, 262_144)).check_on(backend)

    @for_pairings([Pairing("mxfp4", "mxfp8"), Pairing("fp8_channel", "fp8_channel"), Pairing("bf16")])
    def test_the_longest_k(self, backend, pairing):
        linear_case(pairing, 5, Size(65_536, 24)).check_on(backend)

    @for_pairings([Pairing("nvfp4"), Pairing("bf16")])
    def test_tokens_may_have_any_leading_axes(self, any_backend, pairing):
        case = linear_case(pairing, 24)
        linear, (x,) = case.build(any_backend), case.inputs_on(any_backend.device)
        case.check(linear(x.view(2, 3, 4, -1)), case.expected.view(2, 3, 4, -1))
        case.check(linear(awkward_view(x.view(4, 6, -1))), case.expected.view(4, 6, -1))
        case.check(linear(x[0]), case.expected[0])


@for_pairings(SAMPLE)
@for_both_layers
def test_no_tokens(backend, make_case, pairing):
    case = make_case(pairing, 3)
    y = case.build(backend)(*(tensor[:0] for tensor in case.inputs_on(backend.device)))
    assert (y.shape, y.dtype) == ((0, case.expected.shape[1]), case.dtype)


@for_pairings(SAMPLE)
@for_both_layers
def test_every_width_of_tile(backend, make_case, pairing):
    """All tokens go to one expert, and each smaller batch is the start of the largest."""
    case = make_case(pairing, 136)
    if case.layer_type is ms.MoE:
        case = case.routed(torch.tensor([[3, -1]]).expand(136, -1))
    layer, inputs = case.build(backend), case.inputs_on(backend.device)
    outputs = {
        count: layer(*(tensor[:count] for tensor in inputs)) for count in (*range(8, 137, 8), 9, 17, 65)
    }
    for count, output in outputs.items():
        case.check(output, case.expected[:count])


class TestBatchSizes:
    @pytest.mark.parametrize("num_tokens", [1, 2, 7, 8, 9, 33, 64, 65, 257])
    def test_small_ones(self, backend, num_tokens):
        check_random_case(backend, num_tokens, 2, Shape())

    @pytest.mark.parametrize(
        ("num_tokens", "top_k"), [(1024, 1), (1025, 1), (128, 8), (129, 8), (341, 3), (342, 3)]
    )
    def test_either_side_of_a_change_in_how_a_gpu_sorts(self, backend, num_tokens, top_k):
        check_random_case(backend, num_tokens, top_k, Shape())

    @pytest.mark.parametrize(
        ("num_tokens", "top_k"), [(65535, 1), (65536, 1), (2047, 32), (2048, 32), (50_000, 4)]
    )
    def test_either_side_of_a_second_chunk_and_beyond(self, backend, num_tokens, top_k):
        check_random_case(backend, num_tokens, top_k, NARROW)

    @pytest.mark.parametrize("max_sms", [1, 7])
    @pytest.mark.parametrize(
        ("num_tokens", "top_k", "shape"), [(1, 2, Shape()), (1025, 1, Shape()), (2048, 32, NARROW)]
    )
    def test_on_few_sms(self, gpu_backend, max_sms, num_tokens, top_k, shape):
        assert (
            gpu_backend.build(random_weights(shape), max_sms=max_sms).plan(num_tokens, top_k).num_blocks
            <= max_sms
        )
        check_random_case(gpu_backend, num_tokens, top_k, shape, max_sms=max_sms)


@for_tokens(3, 600)
@for_pairings([Pairing("nvfp4", "nvfp4"), Pairing("fp8_channel", "fp8_channel"), Pairing("bf16")])
def test_rounded_inputs_and_plain_weights_on_few_sms(gpu_backend, pairing, num_tokens):
    moe_case(pairing, num_tokens).check_on(gpu_backend, max_sms=2)


class TestTensorParallelism:
    @for_tokens(1, 130)
    @for_sizes((256, 352), (256, 160), (256, 96))
    @for_pairings([Pairing("mxfp4", "mxfp4"), Pairing("mxfp8"), Pairing("fp8_block", "fp8_block_ue8m0")])
    def test_sizes_that_it_leaves(self, backend, pairing, size, num_tokens):
        moe_case(pairing, num_tokens, size).check_on(backend)

    @for_tokens(1, 130)
    @for_sizes((208, 176), (256, 80))
    @for_pairings([Pairing("nvfp4", "nvfp4"), Pairing("fp8_channel"), Pairing("bf16")])
    def test_sizes_that_only_some_formats_take(self, backend, pairing, size, num_tokens):
        moe_case(pairing, num_tokens, size).check_on(backend)

    def shard(self, case, start, stop):
        """Those FP8 channels, padded with zeros to whole blocks."""
        first_block, num_blocks = start // 128, -(-stop // 128) - start // 128

        def cut(name):
            q, axis = case.arguments[name], 2 if name == "down" else 1
            data = torch.zeros_like(q.data)
            data.narrow(axis, start, stop - start).copy_(q.data.narrow(axis, start, stop - start))
            data = data.narrow(axis, 128 * first_block, 128 * num_blocks)
            return replaced(q, data=data, scales=q.scales.narrow(axis, first_block, num_blocks))

        return case.but(**{name: cut(name) for name in ("gate", "up", "down")})

    @for_tokens(9, 130)
    @pytest.mark.parametrize(
        ("input_format", "cuts"),
        [(None, (256, 512, 640)), ("fp8_block", (256, 512, 640)), (None, (192, 384, 576))],
        ids=["on_blocks", "on_blocks_rounded", "evenly"],
    )
    def test_four_fp8_shards_add_up(self, backend, input_format, cuts, num_tokens):
        case = moe_case(Pairing("fp8_block", input_format), num_tokens, Size(256, 768))
        shards = (self.shard(case, start, stop) for start, stop in zip((0, *cuts), (*cuts, 768), strict=True))
        case.check(sum(rank.run(backend).float() for rank in shards).bfloat16())
