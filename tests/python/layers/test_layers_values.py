"""Expert and linear layers compute the checkpoint's own maths, in every format."""

import pytest
import torch

import moesaic as ms
from moesaic import _reference
from support.cases import (
    assert_matches_reference,
    random_batch,
    random_weights,
    replaced,
    rescaled,
    seeded,
)
from support.pairings import (
    PAIRINGS,
    QUANTIZED,
    ROUNDED,
    SAMPLE,
    UNROUNDED,
    Pairing,
    Size,
    for_both_layers,
    for_each_path,
    for_pairings,
    for_tokens,
    moe_case,
    quantized_tokens,
)


@for_tokens(3, 200, 1100)  # One narrow tile, wide ones, and more pairs than a block sorts for itself.
@for_pairings(PAIRINGS)
@for_both_layers
def test_every_pairing(backend, make_case, pairing, num_tokens):
    make_case(pairing, num_tokens).check_on(backend)


@for_tokens(1, 150)
@for_pairings(SAMPLE)
@for_both_layers
def test_a_real_size_with_many_stages_along_k(backend, make_case, pairing, num_tokens):
    make_case(pairing, num_tokens, Size(2048, 384)).check_on(backend)


@for_tokens(4, 90)
@for_pairings([pairing for pairing in SAMPLE if pairing.format not in ("bf16", "fp16")])
@for_both_layers
def test_float16_tokens_with_quantised_weights(backend, make_case, pairing, num_tokens):
    make_case(pairing, num_tokens, dtype=torch.float16).check_on(backend)


class TestQuantizedTokens:
    @for_tokens(3, 600)
    @for_pairings([pairing for pairing in ROUNDED if pairing.format not in ("fp8_channel", "fp8_tensor")])
    @for_both_layers
    def test_are_taken_as_they_are(self, backend, make_case, pairing, num_tokens):
        case = make_case(pairing, num_tokens)
        case.but(x=quantized_tokens(case.inputs[0], pairing.input_format)).check_on(backend)

    @for_pairings([pairing for pairing in ROUNDED if pairing.input_format not in ("nvfp4", "fp8_tensor")])
    @for_both_layers
    def test_mean_what_rounding_in_the_layer_does(self, make_case, pairing):
        case = make_case(pairing, 3)
        rounded = case.but(x=quantized_tokens(case.inputs[0], pairing.input_format))
        assert _reference.relative_l2(rounded.expected, case.expected) < 1e-12

    @pytest.mark.parametrize("scale_dtype", [torch.bfloat16, torch.float16], ids=str)
    @for_both_layers
    def test_may_have_16_bit_scales(self, backend, make_case, scale_dtype):
        case = make_case(Pairing("fp8_block", "fp8_block"), 9)
        x = quantized_tokens(case.inputs[0], "fp8_block")
        case.but(x=replaced(x, scales=x.scales.to(scale_dtype))).check_on(backend)

    @for_both_layers
    def test_give_bfloat16_unless_out_is_float16(self, backend, make_case):
        case = make_case(Pairing("mxfp8", "mxfp8"), 9, dtype=torch.float16)
        case = case.but(x=quantized_tokens(case.inputs[0], "mxfp8"))
        assert case.build(backend)(*case.inputs_on(backend.device)).dtype == torch.bfloat16
        case.check_on(backend)


class TestScales:
    @pytest.mark.parametrize("gain", [2.0**60, 2.0**-60], ids=["huge_x", "tiny_x"])
    @for_pairings([*QUANTIZED, Pairing("bf16"), Pairing("mxfp4", "mxfp8"), Pairing("mxfp8", "mxfp8")])
    @for_both_layers
    def test_nothing_on_the_way_overflows_or_vanishes(self, backend, make_case, pairing, gain):
        case = make_case(pairing, 5)
        gains = {"weight": 1 / gain, "gate": 1 / gain, "up": 1 / gain, "down": gain}
        weights = {
            name: rescaled(value, gains[name]) for name, value in case.arguments.items() if name in gains
        }
        case.but(x=case.inputs[0] * gain, **weights).check_on(backend)

    @for_each_path
    @for_pairings([*UNROUNDED[:6], Pairing("fp8_tensor", "fp8_tensor"), Pairing("nvfp4", "nvfp4")])
    def test_gate_and_up_keep_their_own(self, backend, pairing, num_tokens):
        case = moe_case(pairing, num_tokens)
        gate, up = rescaled(case.arguments["gate"], 4), rescaled(case.arguments["up"], 1 / 4)
        case.but(gate=gate, up=up).check_on(backend)

    @for_each_path
    @for_pairings([Pairing("nvfp4"), Pairing("nvfp4", "nvfp4")])
    @for_both_layers
    def test_a_global_scale_is_not_folded_into_the_block_scales(
        self, backend, make_case, pairing, num_tokens
    ):
        """Folded into E4M3, these would be 0, 1.53, 0.76 and 1.09 times what they should."""

        def with_large_block_scales(matrices):
            choices = torch.randint(4, matrices.scales.shape, generator=seeded(0))
            scales = torch.tensor([32.0, 64, 128, 448])[choices].to(torch.float8_e4m3fn)
            return replaced(matrices, scales=scales, global_scale=2e-5)

        case = make_case(pairing, num_tokens)
        stacks = {name: q for name, q in case.weights.items() if isinstance(q, ms.QuantizedTensor)}
        case.but(**{name: with_large_block_scales(q) for name, q in stacks.items()}).check_on(backend)

    @for_tokens(9, 600)
    @for_pairings(
        [Pairing("nvfp4", "nvfp4"), Pairing("fp8_tensor", "fp8_tensor"), Pairing("fp8_block", "fp8_tensor")]
    )
    def test_experts_keep_input_scales_ten_times_apart(self, backend, pairing, num_tokens):
        case, gains = moe_case(pairing, num_tokens), torch.tensor([1, 10, 0.1, 1, 10])
        first, second = case.arguments["input_scales"]
        apart = case.but(input_scales=(first * gains, second * gains.flip(0)))
        assert _reference.relative_l2(apart.expected, case.expected) > 3e-2
        apart.check_on(backend)

    @for_pairings([Pairing("nvfp4", "nvfp4"), Pairing("fp8_tensor", "fp8_tensor")])
    def test_inputs_beyond_a_stored_scale_saturate(self, backend, pairing):
        case = moe_case(pairing, 9)
        clipped = case.but(
            input_scales=tuple(scales.min().item() / 40 for scales in case.arguments["input_scales"])
        )
        assert _reference.relative_l2(clipped.expected, case.expected) > 0.3
        clipped.check_on(backend)

    @for_pairings([pairing for pairing in ROUNDED if pairing.format in ("nvfp4", "mxfp4", "fp8_block")])
    def test_tokens_and_blocks_of_zeros(self, backend, pairing):
        case = moe_case(pairing, 9)
        x = case.inputs[0].clone()
        x[2], x[5, 128:256] = 0, 0
        case.but(x=x).check_on(backend)

    @pytest.mark.parametrize(("x_gain", "down_gain"), [(2.0**80, 2.0**100), (2.0**-80, 2.0**-100)])
    def test_global_scales_may_be_a_hundred_octaves_from_1(self, backend, x_gain, down_gain):
        gains = {"gate": 1 / x_gain, "up": 1 / x_gain, "down": down_gain}
        weights = {
            name: replaced(q, global_scale=q.global_scale * gains[name])
            for name, q in random_weights().items()
        }
        batch = random_batch(5)
        batch = batch._replace(x=batch.x * x_gain)
        assert_matches_reference(backend.run(weights, batch), weights, batch)
