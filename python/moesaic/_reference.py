"""What the layers should compute, in float64 on the CPU."""

import torch

from moesaic._native import lib
from moesaic._quantized import QuantizedTensor, as_fields


def moe(
    x: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    *,
    gate: QuantizedTensor,
    up: QuantizedTensor,
    down: QuantizedTensor,
) -> torch.Tensor:
    """The SwiGLU expert layer on exactly decoded weights. The arguments may be on any device."""
    inputs = [
        torch.atleast_2d(tensor.detach().cpu()).flatten(0, -2) for tensor in (x, topk_ids, topk_weights)
    ]
    out = torch.empty(inputs[0].shape, dtype=torch.float64, device="cpu")
    lib.run_reference(*(as_fields(matrices.to("cpu")) for matrices in (gate, up, down)), *inputs, out)
    return out.view(x.shape)


def relative_l2(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """|actual - expected| / |expected|: zero if they are equal, and NaN if either holds one."""
    if actual.shape != expected.shape:
        raise ValueError(f"actual has shape {list(actual.shape)}, but expected has {list(expected.shape)}.")
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    error = (actual - expected).norm()
    return 0.0 if error == 0 else float(error / expected.norm())
