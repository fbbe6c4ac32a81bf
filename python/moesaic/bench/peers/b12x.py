"""b12x 1.5's NVFP4 expert layer for SM120, by its tensor interface, which is the one that vLLM uses."""

from importlib import import_module
from typing import Any

import torch

from moesaic.bench.peers.peer import Peer, Runner, Settings, Weights, architecture, swizzled, two_gemms
from moesaic.bench.workload import Call, ExpertWorkload, Workload


def serves(workload: Workload) -> bool:
    is_whole_layer = isinstance(workload, ExpertWorkload) and workload.layer.expert_map is None
    return is_whole_layer and workload.formats.weights == "nvfp4" and architecture(workload) == 12


def _load(workload: Workload) -> Settings:
    assert isinstance(workload, ExpertWorkload)
    library, shape, dtype = import_module("b12x.moe.fused_moe"), workload.shape, workload.formats.dtype
    mode = "w4a16" if workload.input_scales is None else "nvfp4"
    weight_plan = library.plan_weights(
        quant_modes=mode,
        source_format="modelopt_nvfp4",
        activation="silu",
        params_dtype=dtype,
        num_experts=shape.num_experts,
        hidden_size=shape.hidden,
        intermediate_size=shape.intermediate,
        w13_layout="up_gate",
    )
    gemms = two_gemms(workload, is_up_first=True)
    ones = torch.ones_like(gemms[0].global_scale)
    tensors: dict[str, torch.Tensor] = {}
    for idx, gemm, input_scale in zip((1, 2), gemms, workload.input_scales or (ones, ones), strict=True):
        tensors |= {
            f"w{idx}_fp4": _without_negative_zeros(gemm.data),
            f"w{idx}_blockscale": swizzled(gemm.scales),
            f"w{idx}_global_scale": gemm.global_scale,
            f"a{idx}_gscale": ones / input_scale,
        }

    def prepare(weights: Weights) -> Any:
        return library.prepare_weights(plan=weight_plan, params_dtype=dtype, **weights[0])

    def settings(num_tokens: int) -> dict[str, Runner]:
        capacity = library.Caps(
            max_tokens=num_tokens,
            num_topk=shape.top_k,
            device=workload.device,
            weight_plan=weight_plan,
            core_token_counts=(num_tokens,),
            route_num_experts=0,
            quant_mode=mode,
            frozen=True,
        )
        plan = library.plan(capacity)
        (scratch_spec,) = plan.scratch_specs()
        scratch = torch.zeros(scratch_spec.shape, dtype=scratch_spec.dtype, device=workload.device)

        def run(experts: Any, call: Call, out: torch.Tensor) -> None:
            binding = library.bind(
                plan,
                scratch=scratch,
                a=call.x,
                experts=experts,
                topk_ids=call.routing[0],
                topk_weights=call.routing[1],
                output=out,
                input_scales_static=True,
                unit_scale_contract=mode == "w4a16",
            )
            library.run(binding=binding)

        return {mode: Runner([tensors], workload.expert_bytes, run, prepare=prepare)}

    return settings


def _without_negative_zeros(codes: torch.Tensor) -> torch.Tensor:
    """vLLM gives it none either."""
    low, high = codes & 0x0F, codes & 0xF0
    return low.masked_fill_(low == 0x08, 0) | high.masked_fill_(high == 0x80, 0)


PEERS = [Peer("b12x", "b12x", "b12x", "its fused_moe, with its default plan", serves, _load)]
