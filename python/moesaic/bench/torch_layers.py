"""The expert layer as one would write it in torch, on unquantised weights."""

from typing import NamedTuple

import torch
from torch.nn.functional import linear, silu

from moesaic.bench.workload import Call


class PlainWeights(NamedTuple):
    gate_up: torch.Tensor  # [E, 2I, H], gate's rows first.
    down: torch.Tensor  # [E, H, I]


def grouped_mm_layer(weights: PlainWeights, call: Call, out: torch.Tensor) -> None:
    """Sort, gather, two grouped products, gather back and sum. Nothing waits for the host."""
    topk_ids, topk_weights = call.local_ids(), call.routing[1]
    num_tokens, top_k = topk_ids.shape
    is_away = None if call.expert_map is None else topk_ids < 0
    if is_away is not None:  # Sorted last, such pairs are in no group, and their results are never written.
        topk_ids = topk_ids.masked_fill(is_away, len(weights.down))
    sorted_ids, pairs = topk_ids.flatten().sort()
    experts = torch.arange(len(weights.down), dtype=sorted_ids.dtype, device=out.device)
    ends = torch.searchsorted(sorted_ids, experts, right=True, out_int32=True)

    rows = call.x.index_select(0, pairs // top_k)
    gate, up = torch._grouped_mm(rows, weights.gate_up.transpose(1, 2), offs=ends).chunk(2, dim=1)
    # The routing weights go on the intermediate, which is no wider than the output.
    activated = silu(gate).mul_(up).mul_(topk_weights.flatten()[pairs, None])
    results = torch._grouped_mm(activated, weights.down.transpose(1, 2), offs=ends)

    places = torch.empty_like(pairs).scatter_(0, pairs, torch.arange(len(pairs), device=out.device))
    results = results.index_select(0, places).view(num_tokens, top_k, -1)
    torch.sum(results if is_away is None else results.masked_fill_(is_away[..., None], 0), dim=1, out=out)


def expert_loop_layer(weights: PlainWeights, call: Call, out: torch.Tensor) -> None:
    """Sorts once, then makes two products for each expert that is hit, with all of its tokens together."""
    topk_ids, topk_weights = call.local_ids(), call.routing[1]
    sorted_ids, pairs = topk_ids.flatten().sort()
    if call.expert_map is not None:
        sorted_ids, pairs = sorted_ids[sorted_ids >= 0], pairs[sorted_ids >= 0]
        if len(pairs) == 0:
            out.zero_()
            return
    experts, counts = sorted_ids.unique_consecutive(return_counts=True)
    tokens = pairs // topk_ids.shape[1]

    results = []
    groups = call.x.to(weights.down.dtype).index_select(0, tokens).split(counts.tolist())
    for expert_idx, rows in zip(experts.tolist(), groups, strict=True):
        gate, up = _product(rows, weights.gate_up[expert_idx]).chunk(2, dim=1)
        results.append(_product(silu(gate).mul_(up), weights.down[expert_idx]))

    weighted = torch.cat(results) * topk_weights.flatten()[pairs, None]
    out.copy_(torch.zeros_like(out, dtype=weighted.dtype).index_add_(0, tokens, weighted))


def _product(rows: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """Each type in the order that is faster for a few rows: on an AMD EPYC, by up to twice in FP32."""
    return (matrix @ rows.T).T if matrix.dtype == torch.float32 else linear(rows, matrix)
