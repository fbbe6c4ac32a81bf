"""Routing of any kind: ids that repeat or name no expert, the expert map, and the order of the sum."""

import pytest
import torch

import moesaic as ms
from moesaic import _native
from support.cases import (
    Batch,
    assert_matches_reference,
    assert_same_bits,
    awkward_view,
    random_batch,
    random_weights,
)
from support.pairings import (
    NUM_EXPERTS,
    SAMPLE,
    Pairing,
    Size,
    for_each_path,
    for_pairings,
    for_tokens,
    moe_case,
)


class TestRouting:
    @pytest.mark.parametrize("num_tokens", [1, 300, 1500])
    def test_every_slot_names_one_expert(self, backend, num_tokens):
        batch = random_batch(num_tokens)
        batch.topk_ids.fill_(5)
        assert_matches_reference(backend.run(random_weights(), batch), random_weights(), batch)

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


@for_each_path
@for_pairings(SAMPLE)
def test_ids_that_name_no_expert_add_nothing_and_stay_as_they_were(backend, pairing, num_tokens):
    ids = torch.tensor([[0, 3], [-1, 2], [-1, -1], [4, -1]])[torch.arange(num_tokens) % 4]
    case = moe_case(pairing, num_tokens, biases=True).routed(ids)
    moe, (x, _, weights) = case.build(backend), case.inputs_on(backend.device)

    def run(ids):
        on_device = ids.to(backend.device, copy=True)
        y = moe(x, on_device, weights, out=torch.full_like(x, torch.nan))
        assert_same_bits(on_device, ids)
        return y

    y = run(ids)
    case.check(y)
    assert y[2::4].count_nonzero() == 0
    assert_same_bits(run(ids.where(ids >= 0, NUM_EXPERTS)), y)
    assert run(torch.full_like(ids, -1)).count_nonzero() == 0


@for_tokens(3, 200, 1100)
@for_pairings([Pairing("nvfp4"), Pairing("fp8_block", "fp8_block"), Pairing("fp16")])
def test_empty_slots_and_an_output_in_place(backend, pairing, num_tokens):
    case = moe_case(pairing, num_tokens)
    ids = case.inputs[1].clone()
    ids[1], ids[::3, 0] = -1, -1
    case = case.routed(ids)
    case.check_on(backend)
    x, *routing = case.inputs_on(backend.device)
    case.check(case.build(backend)(x, *routing, out=x))


class TestExpertMap:
    MAP = torch.tensor([-1, 4, -1, 0, 2, -1, -1, 3, 1, -1, 4], dtype=torch.int32)

    def global_ids(self, num_tokens):
        """With some beyond either end of the map."""
        return (7 * torch.arange(2 * num_tokens) % (len(self.MAP) + 4) - 2).view(num_tokens, 2)

    def local_ids(self, ids, expert_map):
        return expert_map[ids % len(expert_map)].where((ids >= 0) & (ids < len(expert_map)), -1)

    @for_tokens(1, 9, 600)
    @for_pairings([Pairing("nvfp4"), Pairing("fp8_block", "fp8_block")])
    def test_is_applied_to_the_ids(self, backend, pairing, num_tokens):
        case, ids = moe_case(pairing, num_tokens, biases=True), self.global_ids(num_tokens)
        mapped, local = case.routed(ids).but(expert_map=self.MAP), case.routed(self.local_ids(ids, self.MAP))
        assert torch.equal(mapped.expected, local.expected)
        mapped.check_on(backend)

    @for_tokens(9, 600)
    def test_may_be_rewritten_in_place_with_anything(self, backend, num_tokens):
        case = moe_case(Pairing("nvfp4"), num_tokens).routed(self.global_ids(num_tokens))
        moe, new_map = case.but(expert_map=self.MAP.long()).build(backend), self.MAP.flip(0)
        new_map[[1, 4]] = torch.tensor([NUM_EXPERTS, -(2**31)], dtype=torch.int32)
        moe.expert_map.copy_(new_map)
        case.routed(self.local_ids(case.inputs[1], new_map)).check(moe(*case.inputs_on(backend.device)))

    def test_is_a_buffer_and_no_parameter(self, device):
        moe = ms.MoE(**moe_case(Pairing("nvfp4"), 1).arguments, expert_map=self.MAP).to(device)
        assert [name for name, _ in moe.named_parameters()] == ["packed"]
        assert [(name, buffer.device) for name, buffer in moe.named_buffers()] == [("expert_map", device)]
        assert_same_bits(moe.expert_map, self.MAP)


class TestAddingInAnyOrder:
    """With deterministic=False, a GPU adds experts straight to the output from 4,096 pairs on."""

    @pytest.mark.parametrize(("num_tokens", "top_k"), [(3, 2), (2100, 2), (500, 10)])
    @for_pairings(SAMPLE)
    def test_is_as_accurate_as_promised(self, backend, pairing, num_tokens, top_k):
        moe_case(pairing, num_tokens, biases=True, top_k=top_k).check_on(backend, deterministic=False)

    @for_pairings([Pairing("nvfp4"), Pairing("nvfp4", "nvfp4")])
    def test_clears_each_chunk_and_skips_empty_slots(self, gpu_backend, pairing):
        case = moe_case(pairing, 9000, Size(64, 64), top_k=8)
        ids = case.inputs[1].clone()
        ids[1], ids[-1], ids[::3, 0] = -1, -1, -1
        case.routed(ids).check_on(gpu_backend, deterministic=False, max_sms=20)

    def test_takes_effect(self, gpu_backend):
        """Each addition then rounds to 16 bits, where the ordered sum rounds once."""
        if _native.device_spec(gpu_backend.device).architecture < 90:
            pytest.skip("Before Hopper the ordered sum is always the faster.")
        case = moe_case(Pairing("nvfp4", "nvfp4"), 500, top_k=10)
        assert not torch.equal(case.run(gpu_backend, deterministic=False), case.run(gpu_backend))

    @pytest.mark.parametrize("out_is", ["x", "strided"])
    def test_leaves_the_sum_ordered_where_the_output_cannot_be_added_to(self, gpu_backend, out_is):
        case = moe_case(Pairing("nvfp4", "nvfp4"), 2100)
        x, *routing = case.inputs_on("cuda")
        moe = case.build(gpu_backend, deterministic=False)
        assert_same_bits(moe(x, *routing, out=x if out_is == "x" else awkward_view(x)), case.run(gpu_backend))
