"""Tells one packed layout from another, for the stamp of saved state."""

import functools
import zlib

import torch

from moesaic._layer import Layer
from moesaic._quantized import quantize
from moesaic._weights import MoeWeights

_COMMON_PAIRINGS = (
    ("nvfp4", None),
    ("mxfp4", None),
    ("mxfp8", None),
    ("fp8_block", None),
    ("fp8_channel", "fp8_channel"),
    ("bf16", None),
)
_BLOCK_SCALED_PAIRINGS = (("nvfp4", "nvfp4"), ("mxfp4", "mxfp4"), ("mxfp4", "mxfp8"), ("mxfp8", "mxfp8"))


def layout_fingerprint(format: str, input_format: str | None) -> int:
    """A checksum of what some small fixed layers pack to, which changes when this pairing's layout does.

    Each block-scaled pairing has its own, so that a change to its layout refuses no other saved state.
    """
    pairing = (format, input_format)
    return _packed_checksum((pairing,) if pairing in _BLOCK_SCALED_PAIRINGS else _COMMON_PAIRINGS)


@functools.cache
def _packed_checksum(pairings: tuple[tuple[str, str | None], ...]) -> int:
    idx = torch.arange(2 * 160 * 160, device="cpu").view(2, 160, 160)
    checksum = 0
    for format, input_format in pairings:
        values = (idx**2 % 251 - 125).bfloat16()
        if (format, input_format) in _BLOCK_SCALED_PAIRINGS:
            values *= 2 ** (idx // 16 % 7)  # Or nearly all MX scales would be equal, and could move unseen.
        gate, up, down = (
            w if format == "bf16" else quantize(w, format) for w in (values, -values, values.mT)
        )
        weights = MoeWeights(
            gate=gate,
            up=up,
            down=down,
            up_bias=values[:, 0],
            down_bias=values[:, 1],
            input_scales=(1.0, 1.0) if input_format == "nvfp4" else None,
        )
        layer = Layer(weights.config("swiglu", input_format), values.device)
        layer.pack(weights, packed := layer.new_packed())
        checksum = zlib.crc32(packed.numpy().tobytes(), checksum)
    return checksum
