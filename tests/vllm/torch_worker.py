"""Lets vLLM's PyPI wheel, which is compiled for CUDA alone, run an engine on a CPU.

The scheduler, the model runner, the models and their loaders are vLLM's own, and its Triton kernels are
interpreted. Only its compiled CPU operators are missing, and here they are in plain torch: those for
attention, and those for BF16 experts, which run where the plugin is off. So are the two collectives that
data-parallel ranks need, which vLLM has for GPUs alone.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from vllm.v1.worker.cpu_worker import CPUWorker

# isort: split
from vllm import _cpu_ops
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d


class TorchWorker(CPUWorker):
    def __init__(self, *args, **kwargs):
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        torch.ops._C.prepack_moe_weight = lambda weight, out, isa: out.copy_(weight)
        torch.ops._C.cpu_fused_moe = swiglu_experts
        # With these, vLLM would lay weights out for operators that are not here.
        torch.cpu._is_amx_tile_supported = torch.cpu._is_avx512_bf16_supported = lambda: False
        CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = all_gatherv, reduce_scatterv
        torch.Event.elapsed_time = lambda *_: 0.0  # vLLM's stand-in lacks it, and the load balancer logs it.
        super().__init__(*args, **kwargs)


def all_gatherv(communicator, tensors, dim, sizes):
    by_rank = [None] * communicator.world_size
    dist.all_gather_object(by_rank, tensors, communicator.cpu_group)
    return [torch.cat(parts, dim) for parts in zip(*by_rank, strict=True)]


def reduce_scatterv(communicator, rows, dim, sizes):
    return communicator.all_reduce(rows.clone()).split(sizes, dim)[communicator.rank_in_group]


def swiglu_experts(out, x, w13, w2, w13_bias, w2_bias, weights, ids, is_weighted, activation, isa):
    assert (w13_bias, w2_bias, is_weighted, activation) == (None, None, False, "silu")
    gate, up = torch.einsum("th,enh->ten", x.float(), w13.float()).chunk(2, -1)
    rows = torch.einsum("tei,ehi->teh", F.silu(gate) * up, w2.float())
    is_chosen = ids[..., None] == torch.arange(len(w2))
    out.copy_(torch.einsum("tke,teh->th", is_chosen * weights[..., None].float(), rows))


def replaces(function):
    assert hasattr(_cpu_ops, function.__name__)
    setattr(_cpu_ops, function.__name__, function)
    return function


def runs(starts):
    return enumerate(map(slice, starts[:-1].tolist(), starts[1:].tolist()))


@replaces
def cpu_attn_get_scheduler_metadata(**_):
    return torch.empty(0)


@replaces
def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *_, **__):
    tokens = (slots >= 0).nonzero()[:, 0]
    blocks, offsets = slots[tokens] // key_cache.shape[2], slots[tokens] % key_cache.shape[2]
    key_cache[blocks, :, offsets], value_cache[blocks, :, offsets] = key[tokens], value[tokens]


@replaces
def cpu_attention_with_kv_cache(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, sliding_window, block_table,
    s_aux, **_,
):  # fmt: skip
    for idx, tokens in runs(query_start_loc):
        q, length = query[tokens].float(), int(seq_lens[idx])
        positions = torch.arange(length)
        blocks, offsets = block_table[idx, positions // key_cache.shape[2]], positions % key_cache.shape[2]
        k, v = (
            cache[blocks, :, offsets].float().repeat_interleave(q.shape[1] // cache.shape[1], 1)
            for cache in (key_cache, value_cache)
        )
        ages = positions[length - len(q) :, None] - positions
        is_hidden = (ages < 0) | (ages >= (sliding_window if sliding_window > 0 else length))
        scores = (torch.einsum("qhd,khd->hqk", q, k) * scale).masked_fill(is_hidden, -torch.inf)
        if s_aux is not None:  # A sink takes its share of the softmax, and has no value.
            scores = torch.cat([scores, s_aux.float()[:, None, None].expand(-1, len(q), 1)], -1)
        output[tokens] = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :length], v).to(output.dtype)


@replaces
def mla_decode_kvcache_cpu(out, query, cache, scale, block_table, seq_lens):
    for idx, length in enumerate(seq_lens.tolist()):
        latents = cache[block_table[idx]].reshape(-1, cache.shape[-1])[:length].float()
        out[idx] = (query[idx].float() @ latents.T * scale).softmax(-1) @ latents[:, : out.shape[-1]]


@replaces
def fused_gdn_gating_cpu(*, A_log, a, b, dt_bias):
    return (-A_log.float().exp() * F.softplus(a.float() + dt_bias))[None], b.float().sigmoid()[None]


def delta_rule(q, k, v, log_decay, beta, state):
    """The outputs of one sequence, and the [heads, key, value] state after each of its tokens."""
    q, k = (F.normalize(x.float(), dim=-1).repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
    states = []
    for t in range(len(q)):
        state = state.float() * log_decay[t].exp()[:, None, None]
        error = (v[t] - torch.einsum("hk,hkv->hv", k[t], state)) * beta[t][:, None]
        states.append(state := state + k[t][:, :, None] * error[:, None, :])
    states = torch.stack(states)
    return (torch.einsum("thk,thkv->thv", q, states) * q.shape[-1] ** -0.5).to(v.dtype), states


@replaces
def chunk_gated_delta_rule_cpu(
    *, query, key, value, g, beta, initial_state, cu_seqlens, initial_state_indices, **_
):
    out = torch.empty_like(value)
    for idx, tokens in runs(cu_seqlens):
        state = initial_state[initial_state_indices[idx]]
        out[0, tokens], states = delta_rule(*(x[0, tokens] for x in (query, key, value, g, beta)), state)
        state.copy_(states[-1])
    return out, None


@replaces
def fused_sigmoid_gating_delta_rule_update_cpu(
    *, A_log, dt_bias, q, k, v, a, b, initial_state_source, **rest
):
    g, beta = fused_gdn_gating_cpu(A_log=A_log, a=a, b=b, dt_bias=dt_bias)
    inputs = {"query": q, "key": k, "value": v, "g": g, "beta": beta, "initial_state": initial_state_source}
    return chunk_gated_delta_rule_cpu(**inputs, **rest)[0].transpose(0, 1)


@replaces
def fused_sigmoid_gating_delta_rule_update_spec_cpu(
    *, A_log, dt_bias, q, k, v, a, b, initial_state_source, spec_state_indices, num_accepted_tokens,
    cu_seqlens, **_,
):  # fmt: skip
    g, beta = (x[0] for x in fused_gdn_gating_cpu(A_log=A_log, a=a, b=b, dt_bias=dt_bias))
    out = torch.empty_like(v)
    for idx, tokens in runs(cu_seqlens):
        slots = spec_state_indices[idx].long()
        state = initial_state_source[slots[num_accepted_tokens[idx] - 1]]
        out[tokens], states = delta_rule(*(x[tokens] for x in (q, k, v, g, beta)), state)
        initial_state_source[slots[: len(states)]] = states.to(state.dtype)
    return out


def convolve_one_token(x, all_states, weight, bias, activation, slots, *_):
    states = all_states[slots]
    out = causal_conv1d.causal_conv1d_update_torch(x[..., None], states, weight, bias, activation)
    all_states[slots] = states
    return out[..., 0]


causal_conv1d.causal_conv1d_update_cpu_vec = convolve_one_token
