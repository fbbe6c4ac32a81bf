"""Seeded layers and batches, and the measures that their outputs are held to."""

import functools
import math
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file

import moesaic as ms
from moesaic import _reference
from support.paths import DATA

# A GPU rounds to BF16 three times: the activations, each expert's row and the sum. Each rounding adds about
# 1.7e-3 in relative L2, which makes 2.9e-3 in all.
MAX_ERROR = 6e-3
# One wrong token hides in a large batch, so each is checked too. It has fewer values to average over.
MAX_TOKEN_ERROR = 2e-2
# A linear layer rounds once.
MAX_LINEAR_ERROR = 3e-3
# An integer weight is rounded to BF16 too, and so is its scale.
MAX_INTEGER_LINEAR_ERROR = 4e-3
# With an input format, a value near a tie may fall either way. If it decides a block's scale, the whole block
# rounds differently, which can move one short token by a tenth.
MAX_ROUNDED_ERROR, MAX_ROUNDED_TOKEN_ERROR = 2e-2, 0.15


class Shape(NamedTuple):
    num_experts: int = 8
    hidden: int = 256
    intermediate: int = 128


BASE = Shape()


class Batch(NamedTuple):
    x: torch.Tensor
    topk_ids: torch.Tensor
    topk_weights: torch.Tensor

    def to(self, device):
        return Batch(*(tensor.to(device, copy=True) for tensor in self))


class Backend(NamedTuple):
    device: torch.device
    engine: str | None

    def make(self, layer_type, *weights, **arguments):
        """Skips the test if the engine lacks this pairing. test_block_scaled.py says which it must have."""
        try:
            return layer_type(*weights, **arguments, device=self.device, engine=self.engine)
        except ValueError as error:
            if "has no instruction for" not in str(error):
                raise
        pytest.skip(f"{self.engine} does not serve this pairing.")

    def build(self, weights, **options):
        return self.make(ms.MoE, **weights, **options)

    def run(self, weights, batch, **options):
        return self.build(weights, **options)(*batch.to(self.device)).cpu()


def on_engine(engine):
    """Gives a test's `backend` one engine of a GPU."""
    backend = pytest.param(Backend(torch.device("cuda", 0), engine), id="cuda", marks=pytest.mark.gpu)
    return pytest.mark.parametrize("backend", [backend], indirect=True)


def golden(name):
    return load_file(DATA / f"{name}.safetensors")


def seeded(seed):
    return torch.Generator().manual_seed(seed)


@functools.cache
def random_weights(shape=BASE, seed=0):
    """Gate, up and down on the CPU. They keep values near 1, and no two share a global scale."""
    generator = seeded(seed)

    def matrices(num_rows, k):
        gains = 0.5 + torch.rand(shape.num_experts, 1, 1, generator=generator)
        return ms.quantize(
            torch.randn(shape.num_experts, num_rows, k, generator=generator) * gains / k**0.5, "nvfp4"
        )

    return {
        "gate": matrices(shape.intermediate, shape.hidden),
        "up": matrices(shape.intermediate, shape.hidden),
        "down": matrices(shape.hidden, shape.intermediate),
    }


def random_batch(num_tokens, top_k=2, shape=BASE, seed=0):
    """A token may name an expert more than once."""
    generator = seeded(1000 + seed)
    return Batch(
        torch.randn(num_tokens, shape.hidden, generator=generator).bfloat16(),
        torch.randint(shape.num_experts, (num_tokens, top_k), generator=generator, dtype=torch.int32),
        0.1 + torch.rand(num_tokens, top_k, generator=generator),
    )


def replaced(matrices, **members):
    """A QuantizedTensor with some other members."""
    kept = {name: getattr(matrices, name) for name in ("data", "scales", "global_scale", "zeros")}
    return ms.QuantizedTensor(matrices.format, **(kept | members))


def rescaled(matrices, gain):
    """Weights in any format, times a power of two."""
    if isinstance(matrices, torch.Tensor):
        return matrices * gain
    if matrices.format == "nvfp4":
        return replaced(matrices, global_scale=matrices.global_scale * gain)
    if matrices.format.startswith("mx"):
        exponents = matrices.scales.view(torch.uint8).int() + int(math.log2(gain))
        return replaced(matrices, scales=exponents.to(torch.uint8))
    return replaced(matrices, scales=matrices.scales * gain)


def from_codes(codes, scale_codes, global_scale):
    """A QuantizedTensor from one integer for each weight and one for each block."""
    data = (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8)
    return ms.QuantizedTensor(
        "nvfp4", data, scale_codes.to(torch.uint8).view(torch.float8_e4m3fn), global_scale
    )


def awkward_view(tensor):
    """The same values, transposed in memory, with gaps, and aligned only to their element."""
    axes = list(reversed(range(tensor.dim())))
    storage = tensor.new_empty([2 * tensor.shape[axis] + 1 for axis in axes])
    return storage[(slice(1, None, 2),) * tensor.dim()].permute(axes).copy_(tensor)


def awkward(value, device):
    """Any argument of a layer, with each of its tensors as an awkward view on a device."""
    if isinstance(value, ms.QuantizedTensor):
        value = value.to(device)
        return replaced(value, data=awkward_view(value.data), scales=awkward_view(value.scales))
    if isinstance(value, tuple):
        return tuple(awkward(member, device) for member in value)
    return awkward_view(value.to(device)) if isinstance(value, torch.Tensor) else value


def assert_close(
    actual, expected, *, dtype=torch.bfloat16, max_error=MAX_ERROR, max_token_error=MAX_TOKEN_ERROR
):
    assert actual.dtype == dtype
    error = _reference.relative_l2(actual, expected)
    errors = (actual.cpu().double() - expected).square()
    # Below its normal numbers, a type has no relative precision.
    limits = max_token_error * expected.norm(dim=-1) + torch.finfo(dtype).tiny
    wrong_tokens = (~(errors.sum(-1).sqrt() <= limits)).nonzero().flatten()
    if not error < max_error or len(wrong_tokens) > 0:
        worst_columns = (
            errors.flatten(0, -2).sum(0).nan_to_num(torch.inf).argsort(descending=True, stable=True)
        )
        raise AssertionError(
            f"error {error:.2e} (limit {max_error}) in {list(actual.shape)}, "
            f"{int((~actual.isfinite()).sum())} not finite, {len(wrong_tokens)} wrong tokens "
            f"{wrong_tokens[:8].tolist()}, worst columns {worst_columns[:8].tolist()}"
        )


def assert_matches_reference(actual, weights, batch):
    assert_close(actual, _reference.moe(*batch, **weights))


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    as_integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[actual.element_size()]
    assert torch.equal(actual.cpu().view(as_integers), expected.cpu().view(as_integers))
