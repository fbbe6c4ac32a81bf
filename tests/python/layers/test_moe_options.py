"""Activations, biases, the expert map, the order of the sum, and the shards of tensor parallelism."""

import pytest
import torch
from torch.nn.functional import gelu

import moesaic as ms
from moesaic import _reference
from support.cases import Batch, assert_same_bits, awkward_view, replaced
from support.pairings import (
    NUM_EXPERTS,
    SAMPLE,
    Pairing,
    Size,
    for_each_path,
    for_pairings,
    for_sizes,
    for_tokens,
    in_format,
    moe_case,
    of_floats,
)

# Each with its formula.
ACTIVATIONS = {
    "swiglu": ("swiglu", lambda g, u: g * g.sigmoid() * u),
    "swiglu_clamped": (
        ms.Activation("swiglu", limit=1.5),
        lambda g, u: g.clamp(max=1.5) * g.clamp(max=1.5).sigmoid() * u.clamp(-1.5, 1.5),
    ),
    "swiglu_oai": (
        "swiglu_oai",
        lambda g, u: g.clamp(max=7) * (1.702 * g.clamp(max=7)).sigmoid() * (u.clamp(-7, 7) + 1),
    ),
    "swiglu_oai_changed": (
        ms.Activation("swiglu_oai", alpha=0.5, beta=-2),
        lambda g, u: g * (0.5 * g).sigmoid() * (u - 2),
    ),
    "swiglu_step": (
        ms.Activation("swiglu_step", limit=1.5),
        lambda g, u: (g * g.sigmoid()).clamp(max=1.5) * u.clamp(-1.5, 1.5),
    ),
    "geglu": ("geglu", lambda g, u: gelu(g) * u),
    "geglu_clamped": (
        ms.Activation("geglu", limit=1.5, beta=1),
        lambda g, u: gelu(g.clamp(max=1.5)) * (u.clamp(-1.5, 1.5) + 1),
    ),
    "geglu_tanh": ("geglu_tanh", lambda g, u: gelu(g, approximate="tanh") * u),
    "relu2": ("relu2", lambda g, u: u.relu() ** 2),
    "relu2_clamped": (ms.Activation("relu2", limit=1.5), lambda g, u: u.clamp(0, 1.5) ** 2),
}


def with_activation(case, name):
    case = case.but(activation=ACTIVATIONS[name][0])
    return case.but(gate=None, gate_bias=None) if "relu2" in name else case


class TestActivations:
    @pytest.mark.parametrize("name", ACTIVATIONS)
    def test_follow_their_formulas_value_by_value(self, backend, name):
        """A token holds g and then u, and FP16 keeps the two GeGLUs apart."""
        activation, formula = ACTIVATIONS[name]
        g, u = torch.meshgrid(torch.arange(-64, 64) / 4, torch.arange(-32, 32) / 2 + 0.25, indexing="ij")
        select = torch.eye(128, dtype=torch.float16)[None]
        weights = {
            "gate": None if "relu2" in name else select[:, :64],
            "up": select[:, 64:],
            "down": select[..., :64],
        }
        batch = Batch(
            torch.cat([g, u], dim=1).half(), torch.zeros(128, 1, dtype=torch.int32), torch.ones(128, 1)
        )
        expected = formula(g.double(), u.double())
        reference = _reference.moe(*batch, **weights, activation=activation)[:, :64]
        torch.testing.assert_close(reference, expected, rtol=1e-5, atol=1e-9)
        # One rounding to bfloat16 and two to float16. Near zero, the two GeGLUs differ by 4e-4 u.
        errors = (backend.run(weights, batch, activation=activation)[:, :64] - expected).abs()
        assert (~(errors <= 5e-3 * expected.abs() + 1e-4 * u.abs().clamp(min=1))).nonzero().tolist() == []

    @pytest.mark.parametrize(
        "name", ["swiglu_clamped", "swiglu_oai", "swiglu_step", "geglu_clamped", "relu2_clamped"]
    )
    @for_tokens(5, 300)
    @for_pairings([Pairing("mxfp4"), Pairing("fp8_block", "fp8_block")])
    def test_clamp_after_scales_and_biases(self, backend, pairing, num_tokens, name):
        case = moe_case(pairing, num_tokens, biases=True)
        case = with_activation(case.but(x=case.inputs[0] * (8 if name == "swiglu_oai" else 2)), name)
        case.check_on(backend)

    @for_tokens(3, 33, 1100)
    @for_pairings(of_floats(SAMPLE))  # Integers round a block's largest weight.
    def test_the_clamp_is_reached(self, backend, pairing, num_tokens):
        """A gate of 20 and an up of -30, which without the limit would give -600."""
        means = {"gate": 20, "up": -30, "down": 1}
        weights = {
            name: in_format(torch.full((1, 128, 128), mean / 128), pairing.format)
            for name, mean in means.items()
        }
        batch = Batch(
            torch.ones(num_tokens, 128, dtype=pairing.dtype),
            torch.zeros(num_tokens, 1, dtype=torch.int32),
            torch.ones(num_tokens, 1),
        )
        y = backend.run(
            weights,
            batch,
            activation=ms.Activation("swiglu", limit=10),
            input_format=pairing.input_format,
            input_scales=(1 / 6, 100 / 6) if pairing.input_format == "nvfp4" else None,
        )
        # Under a power of two, E4M3 has only 96 and 104, and E2M1 96 and 128.
        assert y.unique().tolist() == [-96 if pairing.input_format in ("mxfp8", "mxfp4") else -100]

    @for_tokens(5, 600)
    @for_pairings(SAMPLE)
    def test_without_a_gate(self, backend, pairing, num_tokens):
        with_activation(moe_case(pairing, num_tokens, biases=True), "relu2").check_on(backend)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["gate_bias", "up_bias", "down_bias"])
def test_one_bias_alone(backend, name, dtype):
    plain, biased = (moe_case(Pairing("mxfp4"), 5, biases=biases) for biases in (False, True))
    case = plain.but(**{name: biased.arguments[name].to(dtype)})
    assert _reference.relative_l2(case.expected, plain.expected) > 0.1
    case.check_on(backend)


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


@for_tokens(3, 600)
@for_pairings([Pairing("nvfp4", "nvfp4"), Pairing("fp8_channel", "fp8_channel"), Pairing("bf16")])
def test_on_few_sms(gpu_backend, pairing, num_tokens):
    moe_case(pairing, num_tokens).check_on(gpu_backend, max_sms=2)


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
        case = moe_case(Pairing("nvfp4", "nvfp4"), 500, top_k=10)
        assert not torch.equal(case.run(gpu_backend, deterministic=False), case.run(gpu_backend))

    @pytest.mark.parametrize("out_is", ["x", "strided"])
    def test_leaves_the_sum_ordered_where_the_output_cannot_be_added_to(self, gpu_backend, out_is):
        case = moe_case(Pairing("nvfp4", "nvfp4"), 2100)
        x, *routing = case.inputs_on("cuda")
        moe = case.build(gpu_backend, deterministic=False)
        assert_same_bits(moe(x, *routing, out=x if out_is == "x" else awkward_view(x)), case.run(gpu_backend))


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
