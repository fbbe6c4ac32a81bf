"""Each path through the kernels once, in launches small enough for compute-sanitizer.

Outputs and workspaces are fresh and of their exact size, so that the tools see a stray or an early read.
"""

import pytest
import torch

import moesaic as ms
from moesaic._native import GPU_ENGINES
from support.blocks import block_case
from support.cases import Backend, assert_same_bits, awkward_view, seeded
from support.pairings import Pairing, Size, linear_case, moe_case, quantized_tokens
from support.spread import on_one_rank, whole_layer

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
SANITIZED = [pytest.mark.gpu, pytest.mark.sanitized]
NVFP4, FP8 = Pairing("nvfp4", "nvfp4"), Pairing("fp8_block", "fp8_block")
SMALL, TINY = Size(160, 96), Size(64, 64)
MAX_SMS = 4  # The tools' time goes by the warps.

on_each_device = pytest.mark.parametrize(
    "device", [pytest.param(CPU, id="cpu"), pytest.param(GPU, id="cuda", marks=SANITIZED)], indirect=True
)
on_each_engine = pytest.mark.parametrize(
    "backend",
    [
        pytest.param(Backend(CPU, "cpu"), id="cpu"),
        *(pytest.param(Backend(GPU, engine), id=f"cuda-{engine}", marks=SANITIZED) for engine in GPU_ENGINES),
    ],
    indirect=True,
)


def with_scales_for_each_expert(case):
    first, second = case.arguments["input_scales"]
    return case.but(input_scales=(first * torch.arange(1, 6), second))


def with_quantized_tokens(case):
    return case.but(x=quantized_tokens(case.inputs[0], case.arguments["input_format"]))


def with_one_slot_in(period, case):
    ids = case.inputs[1]
    return case.routed(ids.where(torch.arange(ids.numel()).view_as(ids) % period == 0, -1))


# Between them they have every packing, and so every kernel of an engine.
PATHS = {
    "decode": lambda: moe_case(Pairing("nvfp4"), 3, SMALL, biases=True),
    "one_token": lambda: moe_case(FP8, 1, SMALL).but(expert_map=torch.tensor([3, -1, 0, 1, 2])),
    "decode_rounded_in_tiles": lambda: moe_case(NVFP4, 8, SMALL),
    "sorted_in_blocks": lambda: moe_case(Pairing("mxfp4"), 40, SMALL).but(
        expert_map=torch.tensor([3, -1, 0, 1])
    ),
    "sorted_in_blocks_rounded_by_tasks": lambda: moe_case(FP8, 40, SMALL),
    "mxfp4_as_fp8": lambda: moe_case(Pairing("mxfp4", "fp8_block"), 40, SMALL),
    "mxfp4_as_fp8_by_row": lambda: linear_case(Pairing("mxfp4", "fp8_channel"), 20, SMALL),
    "rounded_in_the_epilogue": lambda: moe_case(FP8, 300, SMALL),
    "converted_and_ungated": lambda: moe_case(Pairing("mxfp8"), 20, SMALL, dtype=torch.float16).but(
        activation="relu2", gate=None
    ),
    "quantized_tokens": lambda: with_quantized_tokens(moe_case(Pairing("mxfp4", "mxfp8"), 20, SMALL)),
    "sorted_by_tasks": lambda: moe_case(Pairing("bf16"), 130, TINY, top_k=8),
    "sorted_by_tasks_rounded_for_each_pair": lambda: with_scales_for_each_expert(
        with_one_slot_in(3, moe_case(NVFP4, 130, TINY, top_k=8))
    ),
    "two_chunks": lambda: with_one_slot_in(301, moe_case(Pairing("fp8_channel"), 2048, TINY, top_k=32)),
    "linear_few_tokens": lambda: linear_case(Pairing("nvfp4"), 5, SMALL, biases=True),
    "linear_rounded_in_tiles": lambda: linear_case(Pairing("mxfp8", "mxfp8"), 8, SMALL),
    "linear_wide": lambda: linear_case(Pairing("mxfp4", "mxfp4"), 140, SMALL, biases=True),
    "linear_odd": lambda: linear_case(Pairing("fp16"), 9, Size(133, 35)),
    "linear_split_k": lambda: linear_case(Pairing("fp8_channel", "fp8_channel"), 9, Size(16_384, 32)),
}


def check(backend, case, view=lambda tensor: tensor, **options):
    if backend.device.type == "cuda" and case.layer_type is ms.MoE:
        options["max_sms"] = MAX_SMS
    layer = case.build(backend, **options)
    workspace = torch.empty(case.workspace_bytes(layer), dtype=torch.uint8, device=backend.device)
    case.check(layer(*map(view, case.inputs_on(backend.device)), workspace=workspace).cpu())


@on_each_engine
@pytest.mark.parametrize("path", PATHS)
def test_a_layer(backend, path):
    check(backend, PATHS[path]())


@on_each_engine
def test_atomic_sums(backend):
    case = with_one_slot_in(11, moe_case(Pairing("mxfp4", "mxfp4"), 512, TINY, top_k=8))
    check(backend, case, deterministic=False)


BLOCKS = {
    "one_token": lambda: block_case(FP8, 1, TINY, router="deepseek_v3", router_dtype=torch.float32),
    "routed_inside": lambda: block_case(Pairing("bf16"), 11, TINY, router="gpt_oss", shared=2.0),
    "shared_apart": lambda: block_case(Pairing("nvfp4"), 3, TINY, shared_pairing=Pairing("bf16")),
    "routed_apart": lambda: block_case(Pairing("nvfp4"), 20, TINY, router="minimax"),
}


@on_each_device
@pytest.mark.parametrize("path", BLOCKS)
def test_a_block(device, path):
    BLOCKS[path]().check_on(Backend(device, None), **({"max_sms": MAX_SMS} if device.type == "cuda" else {}))


@on_each_device
def test_strided_inputs(device):
    check(Backend(device, None), moe_case(Pairing("nvfp4"), 9, SMALL), awkward_view)


@pytest.mark.gpu
@pytest.mark.sanitized
def test_dispatch_and_combine_on_one_rank():
    case = whole_layer(NVFP4, TINY)
    layer = on_one_rank(case.build(Backend(GPU, None), max_sms=MAX_SMS), case)
    y = layer(*(tensor[:20].to(GPU) for tensor in case.inputs))
    layer.exchange.check()
    case.check(y.cpu(), case.expected[:20])


@on_each_device
@pytest.mark.parametrize("groups", [{}, {"num_groups": 4, "top_groups": 3}], ids=["plain", "groups"])
def test_the_router(device, groups):
    logits = torch.randn(5, 72, generator=seeded(0))
    logits[:, 54:] = -10  # So that dropping the last group changes nothing.
    ids, weights = ms.route(logits.to(device), 6, renormalize=False, **groups)
    expected = logits.softmax(-1).topk(6)
    assert ids.tolist() == expected.indices.tolist()
    torch.testing.assert_close(weights.cpu(), expected.values, rtol=1e-4, atol=0)


@pytest.mark.gpu
@pytest.mark.sanitized
@pytest.mark.parametrize("format", ["mxfp4", "fp8_block", "nvfp4"], ids=["by_lanes", "by_blocks", "by_grid"])
def test_the_quantiser(format):
    w = torch.randn(72, 160, generator=seeded(0))
    assert_same_bits(ms.quantize(w.to(GPU), format).dequantize(), ms.quantize(w, format).dequantize())
