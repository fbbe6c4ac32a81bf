"""FlashInfer 0.7's expert layer for SM120.

The engines choose its other layers by themselves, so `moesaic bench --serve` times those.
"""

from functools import partial
from importlib import import_module
from typing import Any

import torch

from moesaic.bench.peers import b12x
from moesaic.bench.peers.peer import Peer, Runner, Settings, Weights, only, swizzled, two_gemms
from moesaic.bench.workload import Call, ExpertWorkload, Workload


def _load(workload: Workload) -> Settings:
    assert isinstance(workload, ExpertWorkload)
    shape, (gate_up, down) = workload.shape, two_gemms(workload, is_up_first=True)
    options = {"quant_mode": "w4a16", "w1_alpha": gate_up.global_scale, "w2_alpha": down.global_scale}
    if workload.input_scales is not None:
        first, second = workload.input_scales
        options |= {"quant_mode": "nvfp4", "w2_alpha": down.global_scale * second}
        options |= {"input_global_scale": first.reshape(1), "fc2_input_scale": second}
    layer = partial(import_module("flashinfer").b12x_fused_moe, **options)
    as_tiles = import_module("flashinfer.cute_dsl.utils").convert_sf_to_mma_layout

    def tiles(scales: torch.Tensor) -> Any:
        _, n, num_blocks = scales.shape
        return as_tiles(swizzled(scales).flatten(0, 1), m=n, k=16 * num_blocks, num_groups=shape.num_experts)

    def run(weights: Weights, call: Call, out: torch.Tensor) -> None:
        matrices = [tensor for gemm in weights for tensor in gemm.values()]
        layer(call.x, *matrices, *call.routing, shape.num_experts, shape.top_k, output=out)

    own_weights = [{"data": gemm.data, "scales": tiles(gemm.scales)} for gemm in (gate_up, down)]
    return only(Runner(own_weights, workload.expert_bytes, run))


PEERS = [Peer("flashinfer-b12x", "FlashInfer b12x", "flashinfer", "its b12x_fused_moe", b12x.serves, _load)]
