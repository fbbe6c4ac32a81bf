"""torch._scaled_mm, which is cuBLAS or CUTLASS in FP8. Its input is rounded before the timing starts."""

from functools import partial

import torch

from moesaic._weights.quantized import quantize_tokens
from moesaic.bench.peers.peer import Peer, Runner, Settings, Stored, Weights
from moesaic.bench.workload import Call, LinearWorkload, Workload

_FORMATS = ("fp8_tensor", "fp8_channel", "fp8_block")


def _load(workload: Workload) -> Settings:
    assert isinstance(workload, LinearWorkload)
    format, stored = workload.formats.weights, Stored.of(workload.weight)
    weights = [{"data": stored.data, "scales": stored.scales.float()}]

    def settings(num_tokens: int) -> dict[str, Runner]:
        x = quantize_tokens(next(workload.calls(num_tokens)).x, format, workload.input_scale)
        x_scales = x.scales.float()
        if format == "fp8_channel":
            x_scales = x_scales.reshape(-1, 1)
        elif format == "fp8_block":  # Tokens vary fastest.
            x_scales = x_scales.new_empty_strided(x_scales.shape, (1, num_tokens)).copy_(x_scales)

        def run(weights: Weights, call: Call, out: torch.Tensor, *, is_fast: bool) -> None:
            data, scales = weights[0]["data"], weights[0]["scales"]
            scales = scales.reshape(1, -1) if format == "fp8_channel" else scales.t()
            torch._scaled_mm(
                x.data, data.T, x_scales, scales, out_dtype=out.dtype, use_fast_accum=is_fast, out=out
            )

        ways = {"exact sums": False} | ({} if format == "fp8_block" else {"fast sums": True})
        return {
            name: Runner(weights, workload.expert_bytes, partial(run, is_fast=is_fast))
            for name, is_fast in ways.items()
        }

    return settings


def _serves(workload: Workload) -> bool:
    weights, inputs = workload.formats
    return isinstance(workload, LinearWorkload) and weights in _FORMATS and inputs == weights


_NOTE = "torch._scaled_mm on an input that is already rounded"
PEERS = [Peer("torch-scaled-mm", "scaled_mm", "torch", _NOTE, _serves, _load)]
