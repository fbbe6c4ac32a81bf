"""Tokens, routing, weights and the output may be any views, and the output may be the tokens."""

import pytest
import torch

import moesaic as ms
from support.cases import (
    Backend,
    Shape,
    assert_same_bits,
    awkward,
    awkward_view,
    random_batch,
    random_weights,
)
from support.pairings import (
    SAMPLE,
    Pairing,
    Size,
    for_both_layers,
    for_pairings,
    for_tokens,
    moe_case,
    quantized_tokens,
)

RAGGED = Shape(hidden=208, intermediate=80)  # Both GEMMs have padding, in their rows and in K.


@pytest.fixture
def moe(backend):
    return backend.build(random_weights(RAGGED))


def batch_for(moe, num_tokens, top_k=2, seed=0):
    return random_batch(num_tokens, top_k, RAGGED, seed).to(moe.packed.device)


def offset_view(matrix, num_before, num_after):
    """The same values, as some columns of a wider matrix whose other columns are NaN."""
    wide = torch.nn.functional.pad(matrix, (num_before, num_after), value=torch.nan)
    return wide[:, num_before : num_before + matrix.shape[1]]


@for_tokens(5, 150)
@for_pairings(SAMPLE)
@for_both_layers
class TestViews:
    def test_transposed_and_misaligned_with_gaps(self, backend, make_case, pairing, num_tokens):
        case = make_case(pairing, num_tokens, biases=True)
        views = case.but(**{name: awkward(value, backend.device) for name, value in case.arguments.items()})
        out = awkward(torch.zeros_like(case.expected, dtype=case.dtype), backend.device)
        case.check(views.build(backend)(*awkward(case.inputs, backend.device), out=out))

    @pytest.mark.parametrize("margin", [8, 1], ids="margin{}".format)
    def test_columns_of_a_wider_matrix_of_nan(self, backend, make_case, pairing, num_tokens, margin):
        case = make_case(pairing, num_tokens, biases=True)
        x, *routing = case.inputs_on(backend.device)
        wide_x, wide_out = (
            torch.nn.functional.pad(matrix, (margin, margin, 1, 1), value=torch.nan)
            for matrix in (x, x.new_zeros(case.expected.shape))
        )
        inside = slice(1, -1), slice(margin, -margin)
        case.check(case.build(backend)(wide_x[inside], *routing, out=wide_out[inside]))
        assert wide_out.isnan().sum() == wide_out.numel() - case.expected.numel()


@pytest.mark.parametrize("num_tokens", [1, 37, 600])
class TestViewsGiveTheBitsOfCopies:
    def test_awkward_ones(self, moe, num_tokens):
        batch = batch_for(moe, num_tokens)
        out = awkward_view(torch.zeros_like(batch.x))
        assert_same_bits(moe(*map(awkward_view, batch), out=out), moe(*batch))

    @pytest.mark.parametrize(("num_before", "num_after"), [(8, 24), (1, 7), (0, 1)])
    def test_columns_of_a_wider_matrix(self, moe, num_tokens, num_before, num_after):
        batch = batch_for(moe, num_tokens)
        x, out = (
            offset_view(matrix, num_before, num_after) for matrix in (batch.x, torch.zeros_like(batch.x))
        )
        assert_same_bits(moe(x, *batch[1:], out=out), moe(*batch))
        assert out._base.isnan().sum() == num_tokens * (num_before + num_after)

    def test_x_and_out_as_halves_of_one_matrix(self, moe, num_tokens):
        batch = batch_for(moe, num_tokens)
        x, out = batch.x.repeat(1, 2).chunk(2, dim=1)
        assert_same_bits(moe(x, *batch[1:], out=out), moe(*batch))

    def test_one_row_broadcast(self, moe, num_tokens):
        views = [tensor.expand(num_tokens, -1) for tensor in batch_for(moe, 1)]
        assert_same_bits(moe(*views), moe(*(view.contiguous() for view in views)))


@for_pairings([pairing for pairing in SAMPLE if pairing.input_format])
@for_both_layers
def test_quantised_tokens_may_be_any_views(backend, make_case, pairing):
    case = make_case(pairing, 37)
    case = case.but(x=quantized_tokens(case.inputs[0], pairing.input_format))
    layer = case.build(backend)
    assert_same_bits(layer(*awkward(case.inputs, backend.device)), layer(*case.inputs_on(backend.device)))


@for_pairings([Pairing("bf16"), Pairing("fp8_block"), Pairing("fp8_block", "fp8_block")])
@for_both_layers
def test_a_row_that_ends_inside_16_bytes_is_not_read_beyond(backend, make_case, pairing):
    case = make_case(pairing, 9, Size(333, 70), biases=True)
    x, *routing = case.inputs_on(backend.device)
    case.check(case.build(backend)(torch.nn.functional.pad(x, (0, 3), value=torch.nan)[:, :333], *routing))


@for_both_layers
def test_negated_views_count_with_their_sign(device, make_case):
    case = make_case(Pairing("fp8_channel", "fp8_channel"), 5)
    layer, inputs = case.build(Backend(device, None)), case.inputs_on(device)
    expected = layer(*inputs)
    for idx, tensor in enumerate(inputs):
        assert_same_bits(layer(*inputs[:idx], torch._neg_view(-tensor), *inputs[idx + 1 :]), expected)
    tokens = quantized_tokens(inputs[0], "fp8_channel")
    negated = ms.QuantizedTensor("fp8_channel", tokens.data, torch._neg_view(-tokens.scales))
    assert_same_bits(layer(negated, *inputs[1:]), layer(tokens, *inputs[1:]))
    with pytest.raises(ValueError, match="out is a negated view"):
        layer(*inputs, out=torch._neg_view(torch.empty_like(expected)))


@for_tokens(5, 600)
@for_pairings(SAMPLE)
def test_experts_may_write_over_x(backend, pairing, num_tokens):
    case = moe_case(pairing, num_tokens)
    moe, (x, *routing) = case.build(backend), case.inputs_on(backend.device)
    expected = moe(x, *routing)
    assert_same_bits(moe(x, *routing, out=x), expected)


@pytest.mark.parametrize(("num_tokens", "top_k"), [(1, 2), (2100, 32)])
def test_one_token_and_two_chunks_may_write_over_x(moe, num_tokens, top_k):
    batch = batch_for(moe, num_tokens, top_k)
    expected = moe(*batch)
    assert_same_bits(moe(*batch, out=batch.x), expected)


def test_tokens_may_have_any_leading_axes(moe):
    batch = batch_for(moe, 6)
    expected = moe(*batch).view(2, 3, -1)
    x, ids, weights = (tensor.view(2, 3, -1) for tensor in batch)
    assert_same_bits(moe(x, ids, weights), expected)
    assert_same_bits(moe(x, *batch[1:]), expected)
    assert_same_bits(moe(awkward_view(x), ids, weights), expected)
    assert_same_bits(moe(*(tensor[0] for tensor in batch)), moe(*(tensor[:1] for tensor in batch))[0])


def test_packing_takes_any_views_and_gives_the_same_bytes_on_every_device(device):
    weights = random_weights(RAGGED)
    views = {
        name: ms.QuantizedTensor(
            "nvfp4", *(awkward_view(member.to(device)) for member in (q.data, q.scales, q.global_scale))
        )
        for name, q in weights.items()
    }
    moe = ms.MoE(**views)
    assert moe.packed.device == device
    moe.packed.fill_(0xA5)
    moe.load_weights(**views)
    assert_same_bits(moe.packed, ms.MoE(**weights).packed)
