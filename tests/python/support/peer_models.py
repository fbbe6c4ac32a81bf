"""Stand-ins for the libraries that the benchmark times: what each does with its arguments, in plain torch.

They show that an adapter hands over the layer that we run. They cannot show that the library takes it.
"""

from types import SimpleNamespace

import torch
from torch.nn.functional import silu

import moesaic as ms
from moesaic.compat import flashinfer as compat


def nvfp4(data, scales, global_scale):
    return ms.QuantizedTensor("nvfp4", data.view(torch.uint8), scales, global_scale).dequantize()


def fp8(data, scales):
    return data.float() if scales is None else ms.QuantizedTensor("fp8_block", data, scales).dequantize()


def swizzled_nvfp4(data, scales, global_scale):
    """A tile of 128 rows by 4 columns is 32 lines of 16 bytes, and line i has rows i, i + 32, and so on."""
    data = data.view(torch.uint8)
    rows, columns = torch.arange(data.shape[1])[:, None], torch.arange(data.shape[2] // 8)
    tiles = rows // 128 * -(-len(columns) // 4) + columns // 4
    places = 512 * tiles + 16 * (rows % 32) + 4 * (rows % 128 // 32) + columns % 4
    plain = scales.flatten(1).view(torch.uint8)[:, places].view(torch.float8_e4m3fn)
    return nvfp4(data, plain, global_scale)


def pair_rows(x, first, second, ids, shares, *, is_up_first=False):
    """[T, k, H]. An id that is negative adds nothing."""
    halves = torch.einsum("tknh,th->tkn", first[ids.clamp(min=0)], x.float()).chunk(2, dim=2)
    gate, up = reversed(halves) if is_up_first else halves
    activated = silu(gate) * up * (shares * (ids >= 0))[..., None]
    return torch.einsum("tkhi,tki->tkh", second[ids.clamp(min=0)], activated)


def local(ids, expert_map):
    return ids if expert_map is None else expert_map[ids]


def vllm():
    def fused_marlin_moe(x, *, topk_ids, topk_weights, expert_map, moe_sum, output, **rest):
        gemms = (nvfp4(rest[f"w{n}"], rest[f"w{n}_scale"], rest[f"global_scale{n}"]) for n in (1, 2))
        moe_sum(pair_rows(x, *gemms, local(topk_ids, expert_map), topk_weights), output, topk_ids, expert_map)

    def marlin_linear(x, weight, weight_scale, weight_global_scale, workspace, size_n, size_k):
        return (x.float() @ nvfp4(weight, weight_scale, weight_global_scale).view(size_n, size_k).T).to(x)

    def fused_experts(x, w1, w2, topk_weights, topk_ids, global_num_experts, expert_map, quant_config):
        gemms = map(fp8, (w1, w2), quant_config or (None, None))
        return pair_rows(x, *gemms, local(topk_ids, expert_map), topk_weights).sum(1).to(x)

    layers = {
        "quantization.utils.marlin_utils": SimpleNamespace(
            marlin_make_workspace_new=lambda device, blocks: torch.zeros(blocks), MARLIN_MAX_BLOCKS_PER_SM=4
        ),
        "quantization.utils.marlin_utils_fp4": SimpleNamespace(
            prepare_nvfp4_moe_layer_for_marlin=lambda layer, *tensors, is_act_and_mul: tensors,
            prepare_fp4_layer_for_marlin=lambda layer: None,
            apply_fp4_marlin_linear=marlin_linear,
        ),
        "fused_moe.experts.marlin_moe": SimpleNamespace(fused_marlin_moe=fused_marlin_moe),
        "fused_moe.fused_moe": SimpleNamespace(fused_experts=fused_experts),
        "fused_moe.config": SimpleNamespace(fp8_w8a8_moe_quant_config=lambda *scales, block_shape: scales),
    }
    types = SimpleNamespace(float4_e2m1f=SimpleNamespace(id=0))
    return {f"vllm.model_executor.layers.{name}": module for name, module in layers.items()} | {
        "vllm._custom_ops": SimpleNamespace(moe_sum=lambda rows, out, *routing: out.copy_(rows.sum(1))),
        "vllm.scalar_type": SimpleNamespace(scalar_types=types),
    }


def flashinfer():
    """Our own version of its calls, whose arguments are tested against FlashInfer's."""
    return dict.fromkeys(["flashinfer", "flashinfer.cute_dsl.utils"], compat)


def deep_gemm():
    tile = SimpleNamespace(rows=None)

    def tokens(data, scales):
        return data.float() * scales.repeat_interleave(128, dim=1)

    def grouped_gemm(a, b, out, row_experts):
        """A tile takes the expert of its first row."""
        assert (row_experts.dtype, len(row_experts) % tile.rows) == (torch.int32, 0)
        tiles = tokens(*a).unflatten(0, (-1, tile.rows)) @ fp8(*b)[row_experts[:: tile.rows]].mT
        out.copy_(tiles.flatten(0, 1))

    return {
        "deep_gemm": SimpleNamespace(
            set_pdl=lambda is_on: None,
            set_mk_alignment_for_contiguous_layout=lambda rows: setattr(tile, "rows", rows),
            get_mn_major_tma_aligned_tensor=lambda scales: scales,
            fp8_gemm_nt=lambda a, b, out: out.copy_(tokens(*a) @ fp8(*b).T),
            m_grouped_fp8_gemm_nt_contiguous=grouped_gemm,
        )
    }


def b12x():
    def prepare_weights(plan, params_dtype, **own):
        names = ("fp4", "blockscale", "global_scale")
        gemms = [swizzled_nvfp4(*(own[f"w{n}_{name}"] for name in names)) for n in (1, 2)]
        return SimpleNamespace(gemms=gemms, is_up_first=plan["w13_layout"] == "up_gate")

    def run(binding):
        experts, routing = binding.experts, (binding.topk_ids, binding.topk_weights)
        rows = pair_rows(binding.a, *experts.gemms, *routing, is_up_first=experts.is_up_first)
        binding.output.copy_(rows.sum(1))

    scratch = SimpleNamespace(shape=(1,), dtype=torch.uint8)
    return {
        "b12x.moe.fused_moe": SimpleNamespace(
            plan_weights=dict,
            prepare_weights=prepare_weights,
            Caps=dict,
            plan=lambda capacity: SimpleNamespace(scratch_specs=lambda: (scratch,)),
            bind=lambda plan, **arguments: SimpleNamespace(**arguments),
            run=run,
        )
    }


def humming():
    """Release 0.1.20's linear layer in NVFP4."""

    def convert_humming(tensors, shape_n_stacks, shape_k_stacks, param_dtype, num_experts):
        return None, tensors

    def forward(config, inputs, weight, weight_scale, weight_scale_2, outputs, **options):
        return outputs.copy_(inputs.float() @ nvfp4(weight, weight_scale, weight_scale_2.squeeze()).T)

    schema = SimpleNamespace(convert_humming=convert_humming)
    return {
        "humming.ops": SimpleNamespace(),
        "humming.schema": SimpleNamespace(
            BaseWeightSchema=SimpleNamespace(from_config=lambda config: schema), HummingInputSchema=dict
        ),
        "humming.transform": SimpleNamespace(
            prepare_and_transform_humming_tensors=lambda tensors, **config: (config, tensors)
        ),
        "humming.tune": SimpleNamespace(
            get_heuristics_config=lambda config, shape_m, gemm_type: {"block_shape": (16, 128, 64)}
        ),
        "humming.forward": SimpleNamespace(
            humming_forward=forward, may_process_input=lambda config, inputs, use_pdl: (inputs, None, None)
        ),
    }


def modules():
    """By the names that are imported."""
    return vllm() | flashinfer() | deep_gemm() | b12x() | humming()
