"""Every code and scale decodes exactly. Token t is the unit vector t, so it reads out column t."""

import functools

import pytest
import torch

import moesaic as ms
from support.cases import Batch
from support.pairings import PAIRINGS, PLAIN_DTYPES, QUANTIZED, Pairing, for_pairings, in_format, of_floats

SIZE = 256
ROW, COLUMN = torch.arange(SIZE)[:, None], torch.arange(SIZE)
E4M3_NAN = 0x7F
BF16_MAX, BF16_MIN = torch.finfo(torch.bfloat16).max, torch.finfo(torch.bfloat16).tiny
# Each has at most three significant bits, so its product with a code is exact in bfloat16.
FP8_SCALES = torch.tensor([0.75, 1.25 * 2**-20, 448, 1.75 * 2**20, 1])
# No one matrix may span them all.
MX_SCALES = {"low": range(128), "middle": range(90, 190), "high": range(155, 255)}


def as_data(format, codes):
    if format.endswith("fp4"):
        return (codes[:, 0::2] % 16 | codes[:, 1::2] % 16 << 4).to(torch.uint8)
    return (codes % 256).where(codes % 128 != E4M3_NAN, 0).to(torch.uint8).view(torch.float8_e4m3fn)


def block_scaled_table(format, scale_bytes):
    """Each scale comes to every block of a row, and the blocks between them hold every code."""
    block = 16 if format == "nvfp4" else 32
    scale_idx = (ROW + 17 * (COLUMN // block)) % len(scale_bytes)
    scales, codes = torch.tensor(scale_bytes, dtype=torch.uint8)[scale_idx[:, ::block]], COLUMN + scale_idx
    if format == "nvfp4":
        return ms.QuantizedTensor(format, as_data(format, codes), scales.view(torch.float8_e4m3fn), 1.0)
    fits = ms.QuantizedTensor(format, as_data(format, codes), scales).dequantize().abs() <= BF16_MAX
    return ms.QuantizedTensor(format, as_data(format, codes * fits), scales)


@functools.cache
def table(format, mx_scales="middle"):
    if format in PLAIN_DTYPES:
        return (ROW * SIZE + COLUMN).to(torch.int16).view(PLAIN_DTYPES[format]).nan_to_num(0, 0, 0)
    if not format.startswith("fp8"):
        return block_scaled_table(format, range(E4M3_NAN) if format == "nvfp4" else MX_SCALES[mx_scales])
    scales = {
        "fp8_block": FP8_SCALES[:4].view(2, 2),
        "fp8_channel": FP8_SCALES[ROW % len(FP8_SCALES)],
        "fp8_tensor": FP8_SCALES[0],
    }
    return ms.QuantizedTensor(format, as_data(format, ROW + COLUMN), scales[format])


def assert_reads_out(actual, matrix, gain):
    """A weight below bfloat16's normal numbers may become zero."""
    weights = (matrix.float() if isinstance(matrix, torch.Tensor) else matrix.dequantize()).T
    actual, expected = actual.cpu().float(), gain * weights
    is_tiny = weights.abs() < BF16_MIN
    is_wrong = ~(actual == expected).where(~is_tiny, actual.abs() <= gain * BF16_MIN)
    wrong = [(n, k, actual[k, n].item(), expected[k, n].item()) for k, n in is_wrong.nonzero()[:5].tolist()]
    assert wrong == [], f"{int(is_wrong.sum())} differ. These are (row, column, actual, expected)."


def check_linear(backend, pairing, matrix, tokens_per_call):
    gain = 1.5 if pairing.input_format == "nvfp4" else 1  # Which every input format holds exactly.
    linear = backend.make(
        ms.Linear,
        matrix,
        input_format=pairing.input_format,
        input_scale=1.0 if pairing.input_format in ("nvfp4", "fp8_tensor") else None,
    )
    x = gain * torch.eye(SIZE, dtype=pairing.dtype, device=backend.device)
    assert_reads_out(torch.cat([linear(tokens) for tokens in x.split(tokens_per_call)]), matrix, gain)


@pytest.mark.parametrize("tokens_per_call", [16, SIZE], ids="t{}".format)
@for_pairings([pairing for pairing in of_floats(PAIRINGS) if pairing.input_format in (None, pairing.format)])
def test_through_a_linear_layer(backend, pairing, tokens_per_call):
    check_linear(backend, pairing, table(pairing.format), tokens_per_call)


@pytest.mark.parametrize("mx_scales", ["low", "high"])
@for_pairings([Pairing("mxfp4"), Pairing("mxfp8"), Pairing("mxfp4", "fp8_block_ue8m0")])
def test_the_ends_of_the_mx_scales(backend, pairing, mx_scales):
    check_linear(backend, pairing, table(pairing.format, mx_scales), SIZE)


@pytest.mark.parametrize("name", ["up", "down"])
@for_pairings(of_floats(QUANTIZED))
def test_through_an_expert(backend, pairing, name):
    """SiLU leaves a gate of 32 as it is, and the identity passes its input on."""

    def stacked(q):
        return ms.QuantizedTensor(q.format, q.data[None], q.scales[None], q.global_scale)

    identity, matrix = stacked(in_format(torch.eye(SIZE), pairing.format)), table(pairing.format)
    zeros = stacked(in_format(torch.zeros(SIZE, SIZE), pairing.format))
    weights = {"gate": zeros, "up": identity, "down": identity, name: stacked(matrix)}
    batch = Batch(torch.eye(SIZE).bfloat16(), torch.zeros(SIZE, 1, dtype=torch.int32), torch.ones(SIZE, 1))
    assert_reads_out(backend.run(weights, batch, gate_bias=torch.full((1, SIZE), 32.0)), matrix, 32)
