"""A token's output depends on its own row and its experts' weights alone, however memory is laid out."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import moesaic as ms
from support.cases import Shape, assert_same_bits, awkward_view, random_batch, random_weights

RAGGED = Shape(hidden=208, intermediate=80)  # Both GEMMs have padding, in their rows and in K.
GUARD = 0xA5


@pytest.fixture
def moe(backend):
    return backend.build(random_weights(RAGGED))


def batch_for(moe, num_tokens, top_k=2, seed=0):
    return random_batch(num_tokens, top_k, RAGGED, seed).to(moe.packed.device)


def offset_view(matrix, num_before, num_after):
    """The same values, as some columns of a wider matrix whose other columns are NaN."""
    wide = torch.nn.functional.pad(matrix, (num_before, num_after), value=torch.nan)
    return wide[:, num_before : num_before + matrix.shape[1]]


@pytest.mark.parametrize("garbage", [torch.nan, torch.inf])
@pytest.mark.parametrize("num_tokens", [8, 600])
def test_garbage_in_other_tokens_changes_nothing(moe, num_tokens, garbage):
    batch = batch_for(moe, num_tokens)
    batch.x[3:] = 0
    expected = moe(*batch)
    batch.x[3:] = garbage
    assert_same_bits(moe(*batch)[:3], expected[:3])


@pytest.mark.parametrize("fill", [0x7F, 0xFF])
@pytest.mark.parametrize("num_tokens", [1, 33, 600])
def test_what_the_workspace_and_the_output_held_changes_nothing(moe, num_tokens, fill):
    batch = batch_for(moe, num_tokens)
    batch.topk_ids[::3, 1] = -1
    clean = batch.x.new_zeros(moe.workspace_bytes(num_tokens, 2), dtype=torch.uint8)
    expected = moe(*batch, out=torch.zeros_like(batch.x), workspace=clean)
    out = torch.empty_like(batch.x)
    out.view(torch.uint8).fill_(fill)
    assert moe(*batch, out=out, workspace=torch.full_like(clean, fill)) is out
    assert_same_bits(out, expected)


@pytest.mark.parametrize("start", [256, 257, 511])
def test_a_workspace_serves_all_smaller_batches_at_any_alignment_and_is_not_overrun(moe, start):
    num_bytes = moe.workspace_bytes(600, 2)
    memory = torch.full((start + num_bytes + 4096,), GUARD, dtype=torch.uint8, device=moe.packed.device)
    for num_tokens in (1, 64, 512, 513, 600):
        batch = batch_for(moe, num_tokens)
        assert_same_bits(moe(*batch, workspace=memory[start : start + num_bytes]), moe(*batch))
    assert torch.cat([memory[:start], memory[start + num_bytes :]]).unique().tolist() == [GUARD]


@pytest.mark.parametrize("num_tokens", [1, 37, 600])
class TestViews:
    def test_transposed_and_misaligned_with_gaps(self, moe, num_tokens):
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


@pytest.mark.parametrize(("num_tokens", "top_k"), [(1, 2), (37, 2), (600, 2), (2100, 32)])
def test_out_may_be_x(moe, num_tokens, top_k):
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


def test_threads_may_share_a_layer(moe):
    batches = [batch_for(moe, num_tokens, seed=num_tokens) for num_tokens in (1, 40, 200, 600)]
    expected = [moe(*batch) for batch in batches]
    with ThreadPoolExecutor(4) as pool:
        for outputs, output in zip(
            pool.map(lambda b: [moe(*b) for _ in range(10)], batches), expected, strict=True
        ):
            assert_same_bits(torch.stack(outputs), output.expand(10, -1, -1))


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
    moe.packed.fill_(GUARD)
    moe.load_weights(**views)
    assert_same_bits(moe.packed, ms.MoE(**weights).packed)


@pytest.mark.parametrize("shape", [Shape(), Shape(1, 2048, 768), Shape(1, 2880, 2880)], ids=str)
def test_packed_weights_take_at_most_3_percent_more_than_the_checkpoint(shape):
    weights = random_weights(shape)
    checkpoint_bytes = sum(q.data.nbytes + q.scales.nbytes + q.global_scale.nbytes for q in weights.values())
    assert ms.MoE(**weights).packed.nbytes <= 1.03 * checkpoint_bytes


@pytest.mark.gpu
def test_weights_beyond_32_bit_offsets():
    if torch.cuda.mem_get_info()[0] < 16 << 30:
        pytest.skip("Needs 16 GiB of free GPU memory.")
    num_experts, size = 72, 8192  # Over 2^32 weights in a stack, and over 2^31 bytes.
    generator = torch.Generator("cuda").manual_seed(0)
    matrix = torch.randn(size, size, device="cuda", generator=generator).div(size**0.5).bfloat16()
    q = ms.quantize(matrix.expand(num_experts, size, size), "nvfp4")
    moe = ms.MoE(gate=q, up=q, down=q)
    assert torch.equal(moe.packed[-1], moe.packed[0])

    x, ids, weights = random_batch(4, 1, Shape(1, size, size)).to("cuda")
    expected = moe(x, ids, weights)
    assert expected.isfinite().all()
    assert expected.count_nonzero() > 0
    assert_same_bits(moe(x, ids + num_experts - 1, weights), expected)
