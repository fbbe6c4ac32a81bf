"""vLLM 0.35's Marlin layers for NVFP4, and its Triton experts for BF16 and block FP8."""

from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch

from moesaic.bench.formats import Formats
from moesaic.bench.peers.peer import Peer, Runner, Settings, Stored, Weights, only, two_gemms
from moesaic.bench.workload import Call, ExpertWorkload, LinearWorkload, Workload

_TRITON_FORMATS = (Formats("bf16"), Formats("fp8_block", "fp8_block"))


def _layers(name: str) -> Any:
    return import_module(f"vllm.model_executor.layers.{name}")


def _marlin_locks(device: torch.device) -> torch.Tensor:
    """Left to itself outside a server, Marlin would zero new ones in every call."""
    utils = _layers("quantization.utils.marlin_utils")
    locks: torch.Tensor = utils.marlin_make_workspace_new(device, utils.MARLIN_MAX_BLOCKS_PER_SM)
    return locks


def _load_marlin_experts(workload: ExpertWorkload) -> Settings:
    shape, (gate_up, down) = workload.shape, two_gemms(workload)
    sizes = SimpleNamespace(
        num_experts=shape.num_experts,
        hidden_size=shape.hidden,
        intermediate_size_per_partition=shape.intermediate,
        params_dtype=workload.formats.dtype,
    )
    packed = _layers("quantization.utils.marlin_utils_fp4").prepare_nvfp4_moe_layer_for_marlin(
        sizes, *gate_up, *down, is_act_and_mul=True
    )
    names = ("w1", "w1_scale", "global_scale1", "w2", "w2_scale", "global_scale2")
    operators = import_module("vllm._custom_ops")

    def sum_pairs(rows: torch.Tensor, out: torch.Tensor, ids: torch.Tensor, expert_map: Any) -> None:
        """The server's own sum, which is quicker than the default, torch's."""
        operators.moe_sum(rows, out, *(() if expert_map is None else (ids, expert_map)))

    layer = partial(
        _layers("fused_moe.experts.marlin_moe").fused_marlin_moe,
        bias1=None,
        bias2=None,
        quant_type_id=import_module("vllm.scalar_type").scalar_types.float4_e2m1f.id,
        global_num_experts=shape.num_ids,
        moe_sum=sum_pairs,
        workspace=_marlin_locks(workload.device),
    )

    def run(weights: Weights, call: Call, out: torch.Tensor) -> None:
        ids, shares = call.routing
        layer(call.x, **weights[0], topk_ids=ids, topk_weights=shares, expert_map=call.expert_map, output=out)

    return only(Runner([dict(zip(names, packed, strict=True))], workload.expert_bytes, run))


def _load_marlin_linear(workload: LinearWorkload) -> Settings:
    utils, shape = _layers("quantization.utils.marlin_utils_fp4"), workload.shape
    holder: Any = torch.nn.Module()
    holder.output_size_per_partition, holder.input_size_per_partition = shape.out_features, shape.in_features
    holder.params_dtype = workload.formats.dtype
    names = ("weight", "weight_scale", "weight_global_scale")
    for name, tensor in zip(names, Stored.of(workload.weight), strict=True):
        holder.register_parameter(name, torch.nn.Parameter(tensor.clone(), requires_grad=False))
    utils.prepare_fp4_layer_for_marlin(holder)
    layer = partial(
        utils.apply_fp4_marlin_linear,
        workspace=_marlin_locks(workload.device),
        size_n=shape.out_features,
        size_k=shape.in_features,
    )
    weights = [{name: getattr(holder, name).data for name in names}]
    return only(Runner(weights, workload.expert_bytes, lambda own, call, out: layer(call.x, **own[0])))


def _load_marlin(workload: Workload) -> Settings:
    if isinstance(workload, LinearWorkload):
        return _load_marlin_linear(workload)
    return _load_marlin_experts(workload)


def _load_triton(workload: Workload) -> Settings:
    assert isinstance(workload, ExpertWorkload)
    gate_up, down = two_gemms(workload)
    layer = _layers("fused_moe.fused_moe").fused_experts
    rounding = None
    if workload.formats.inputs:  # The copies share the scales, which are 1 / 4096 of the bytes.
        rounding = _layers("fused_moe.config").fp8_w8a8_moe_quant_config(
            gate_up.scales, down.scales, block_shape=[128, 128]
        )

    def run(weights: Weights, call: Call, out: torch.Tensor) -> object:
        return layer(
            call.x,
            **weights[0],
            topk_ids=call.routing[0],
            topk_weights=call.routing[1],
            global_num_experts=workload.shape.num_ids,
            expert_map=call.expert_map,
            quant_config=rounding,
        )

    return only(Runner([{"w1": gate_up.data, "w2": down.data}], workload.expert_bytes, run))


PEERS = [
    Peer(
        "vllm-marlin",
        "vLLM Marlin",
        "vllm",
        "vLLM's whole Marlin layer",
        lambda workload: workload.formats == Formats("nvfp4"),
        _load_marlin,
    ),
    Peer(
        "vllm-triton",
        "vLLM Triton",
        "vllm",
        "vLLM's whole Triton layer, in the tiles that it picks",
        lambda workload: isinstance(workload, ExpertWorkload) and workload.formats in _TRITON_FORMATS,
        _load_triton,
    ),
]
