"""FlashInfer 0.7's expert layers: the one built on CUTLASS, and the one for SM120."""

from functools import partial
from importlib import import_module
from typing import Any

import torch

from moesaic.bench.formats import Formats
from moesaic.bench.peers import b12x
from moesaic.bench.peers.peer import Peer, Runner, Settings, Weights, architecture, only, swizzled, two_gemms
from moesaic.bench.workload import Call, ExpertWorkload, Workload

_W4A4 = Formats("nvfp4", "nvfp4")
_CUTLASS_ARCHITECTURES = {
    Formats("bf16"): (9, 10, 12),
    Formats("fp8_block", "fp8_block"): (9,),
    Formats("mxfp4"): (9,),
    _W4A4: (10, 12),
}


def _cutlass_weights(workload: ExpertWorkload) -> tuple[Weights, dict[str, bool]]:
    """For each GEMM its matrices, and then its scales in the order in which they are passed. And flags."""
    gemms, format = two_gemms(workload, is_up_first=True), workload.formats.weights
    if format == "bf16":
        return [{"data": gemm.data} for gemm in gemms], {}
    if format == "fp8_block":
        weights = [{"data": gemm.data, "scales": gemm.scales} for gemm in gemms]
        return weights, {"use_deepseek_fp8_block_scale": True}
    if format == "mxfp4":
        library = import_module("flashinfer.fused_moe")
        return [
            {
                "data": library.interleave_moe_weights_for_sm90_mixed_gemm(gemm.data, "fp4"),
                "scales": library.interleave_moe_scales_for_sm90_mixed_gemm(gemm.scales.view(torch.uint8)),
            }
            for gemm in gemms
        ], {"use_w4_group_scaling": True}
    assert workload.input_scales is not None
    return [
        {
            "data": gemm.data.view(torch.int64),
            "input_factor": 1 / input_scale,
            "scales": swizzled(gemm.scales).view(torch.int32),
            "alpha": gemm.global_scale * input_scale,
        }
        for gemm, input_scale in zip(gemms, workload.input_scales, strict=True)
    ], {}


def _load_cutlass(workload: Workload) -> Settings:
    assert isinstance(workload, ExpertWorkload)
    library, shape = import_module("flashinfer"), workload.shape
    own_weights, flags = _cutlass_weights(workload)
    num_ranks, extra = divmod(shape.num_ids, shape.num_experts)
    if extra:
        raise ValueError(
            f"It needs equal ranks, but this holds {shape.num_experts} of {shape.num_ids} experts."
        )
    layer = partial(library.cutlass_fused_moe, ep_size=num_ranks, ep_rank=num_ranks - 1, **flags)

    def run(weights: Weights, call: Call, out: torch.Tensor, **options: Any) -> None:
        scales = [tensor for gemm in weights for name, tensor in gemm.items() if name != "data"]
        matrices = [gemm["data"] for gemm in weights]
        layer(call.x, *call.routing, *matrices, out.dtype, scales, output=out, **options)

    def settings(num_tokens: int) -> dict[str, Runner]:
        call, sized = next(workload.calls(num_tokens)), partial(run, tune_max_num_tokens=num_tokens)
        with library.autotune():
            sized(own_weights, call, torch.empty_like(call.x))
        return {"autotuned": Runner(own_weights, workload.expert_bytes, sized)}

    return settings


def _load_b12x(workload: Workload) -> Settings:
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


def _cutlass_serves(workload: Workload) -> bool:
    architectures = _CUTLASS_ARCHITECTURES.get(workload.formats, ())
    return isinstance(workload, ExpertWorkload) and architecture(workload) in architectures


PEERS = [
    Peer(
        "flashinfer-cutlass",
        "FlashInfer",
        "flashinfer",
        "its cutlass_fused_moe, autotuned",
        _cutlass_serves,
        _load_cutlass,
    ),
    Peer("flashinfer-b12x", "FlashInfer b12x", "flashinfer", "its b12x_fused_moe", b12x.serves, _load_b12x),
]
