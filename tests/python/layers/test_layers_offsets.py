"""Products of sizes may pass 2^31."""

import pytest
import torch

import moesaic as ms
from moesaic import _reference
from support.cases import Shape, assert_close, assert_same_bits, random_batch, random_weights
from support.pairings import SAMPLE, Pairing, Size, for_both_layers, for_pairings, for_tokens

PERIOD = 67  # A prime, so that an offset that has wrapped finds another token.


@pytest.fixture(autouse=True)
def give_memory_back():
    """Other workers, and the processes that their tests start, share the GPU."""
    yield
    torch.cuda.empty_cache()


def skip_without_room(device, num_gib):
    if device.type == "cuda":
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < num_gib << 30:
            pytest.skip(f"Needs {num_gib} GiB of free GPU memory.")


def repeated(tensors, num_tokens):
    return [tensor[torch.arange(num_tokens, device=tensor.device) % PERIOD] for tensor in tensors]


def test_tokens_times_slots_times_hidden(gpu_backend):
    """From token 52,429 on."""
    skip_without_room(gpu_backend.device, 4)
    shape, num_tokens = Shape(16, 4096, 128), 52_500
    weights, batch = random_weights(shape), random_batch(PERIOD, 10, shape)
    y = gpu_backend.build(weights)(*repeated(batch.to("cuda"), num_tokens))
    rows = torch.cat([torch.arange(0, 52_400, 97), torch.arange(52_400, num_tokens)])
    assert_close(y[rows].cpu(), _reference.moe(*batch, **weights)[rows % PERIOD])


@for_pairings(
    [Pairing("nvfp4"), Pairing("nvfp4", "nvfp4"), Pairing("fp8_block", "fp8_block"), Pairing("bf16")]
)
@for_both_layers
def test_tokens_times_hidden(gpu_backend, make_case, pairing):
    """From token 524,288 on, in x, and in an expert layer's output."""
    skip_without_room(gpu_backend.device, 12)
    case, num_tokens = make_case(pairing, PERIOD, Size(4096, 64)), 524_500
    y = case.build(gpu_backend)(*repeated(case.inputs_on("cuda"), num_tokens))
    rows = torch.cat([torch.arange(0, 524_200, 997), torch.arange(524_200, num_tokens)])
    case.check(y[rows].cpu(), case.expected[rows % PERIOD])


@for_tokens(5, 600)
@for_pairings(SAMPLE)
@for_both_layers
def test_tokens_times_a_stride(backend, make_case, pairing, num_tokens):
    """A CPU never touches the pages between the rows."""
    if backend.device.type == "cuda" and torch.cuda.get_device_properties().total_memory < 16 << 30:
        pytest.skip("Needs a GPU of 16 GiB.")
    case = make_case(pairing, num_tokens, Size(64, 64))
    layer, (x, *routing) = case.build(backend), case.inputs_on(backend.device)
    stride = (2**31 // (num_tokens - 1) // 8 + 1) * 8
    rows = x.new_empty((num_tokens - 1) * stride + 128).as_strided((num_tokens, 128), (stride, 1))
    far_x, far_out = rows[:, :64].copy_(x), rows[:, 64:].fill_(torch.nan)
    assert_same_bits(layer(far_x, *routing, out=far_out).contiguous(), layer(x, *routing))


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
