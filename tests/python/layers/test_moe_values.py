"""The layer computes the checkpoint's own maths, for every shape, routing and batch size."""

import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moesaic import _reference
from support.cases import (
    Batch,
    Shape,
    assert_close,
    assert_matches_reference,
    assert_same_bits,
    random_batch,
    random_weights,
    replaced,
)

NARROW = Shape(hidden=64, intermediate=48)  # Keeps the reference quick on large batches.


@functools.cache
def random_case(num_tokens, top_k, shape):
    """With its reference, which all back ends share."""
    weights, batch = random_weights(shape), random_batch(num_tokens, top_k, shape)
    return weights, batch, _reference.moe(*batch, **weights)


def check_random_case(backend, num_tokens, top_k, shape, **options):
    weights, batch, expected = random_case(num_tokens, top_k, shape)
    assert_close(backend.run(weights, batch, **options), expected)


class TestScales:
    def test_gate_and_up_keep_their_own_global_scales(self, backend):
        weights = dict(random_weights())
        for name, scales in (("gate", [1e-4, 1e-3]), ("up", [1e-3, 1e-4])):
            weights[name] = replaced(weights[name], global_scale=torch.tensor([1.0, *scales, 1, 1, 1, 1, 1]))
        batch = random_batch(3)._replace(topk_ids=torch.tensor([[1, 2], [2, -1], [1, -1]]))
        assert_matches_reference(backend.run(weights, batch), weights, batch)

    @pytest.mark.parametrize(("x_gain", "down_gain"), [(2.0**80, 2.0**100), (2.0**-80, 2.0**-100)])
    def test_nothing_on_the_way_overflows_or_vanishes(self, backend, x_gain, down_gain):
        gains = {"gate": 1 / x_gain, "up": 1 / x_gain, "down": down_gain}
        weights = {
            name: replaced(q, global_scale=q.global_scale * gains[name])
            for name, q in random_weights().items()
        }
        batch = random_batch(5)
        batch = batch._replace(x=batch.x * x_gain)
        assert_matches_reference(backend.run(weights, batch), weights, batch)


class TestShapes:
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

    def test_no_tokens(self, backend):
        assert backend.run(random_weights(), random_batch(0)).shape == (0, 256)


class TestRouting:
    @pytest.mark.parametrize("num_tokens", [1, 300, 1500])
    def test_every_slot_names_one_expert(self, backend, num_tokens):
        batch = random_batch(num_tokens)
        batch.topk_ids.fill_(5)
        assert_matches_reference(backend.run(random_weights(), batch), random_weights(), batch)

    @pytest.mark.parametrize("repeats", [1, 300])
    @pytest.mark.parametrize(
        "ids", [[[0, 3], [-1, 2], [-1, -1], [7, -1]], [[-1, -1]] * 4], ids=["some", "all"]
    )
    def test_empty_slots_add_nothing(self, backend, ids, repeats):
        batch = random_batch(4 * repeats)._replace(topk_ids=torch.tensor(ids * repeats, dtype=torch.int32))
        on_device = batch.to(backend.device)
        y = backend.build(random_weights())(*on_device, out=torch.full_like(on_device.x, torch.nan))
        assert_matches_reference(y, random_weights(), batch)
        assert y[2].count_nonzero() == 0
        assert_same_bits(on_device.topk_ids, batch.topk_ids)

    @pytest.mark.parametrize("num_tokens", [3, 600])
    @pytest.mark.parametrize("bad_id", [8, -2, 2**16 + 1, 2**31 - 1, 2**32 + 1, -(2**32) + 1, -(2**63)])
    def test_any_id_out_of_range_is_an_empty_slot_whatever_its_weight(self, backend, bad_id, num_tokens):
        x, ids, weights = random_batch(num_tokens)
        is_empty = (torch.arange(2 * num_tokens) % 5 < 3).view(num_tokens, 2)
        moe = backend.build(random_weights())
        marked = Batch(x, ids.masked_fill(is_empty, -1), weights)
        wild = Batch(x, ids.long().masked_fill(is_empty, bad_id), weights.masked_fill(is_empty, torch.nan))
        assert_same_bits(moe(*wild.to(backend.device)), moe(*marked.to(backend.device)))

    @pytest.mark.parametrize("ids_dtype", [torch.int32, torch.int64])
    @pytest.mark.parametrize("weights_dtype", [torch.float32, torch.bfloat16, torch.float16])
    def test_every_dtype(self, backend, ids_dtype, weights_dtype):
        x, ids, weights = random_batch(9)
        batch = Batch(x, ids.to(ids_dtype), (weights * torch.tensor([1, -0.25])).to(weights_dtype))
        assert_matches_reference(backend.run(random_weights(), batch), random_weights(), batch)
