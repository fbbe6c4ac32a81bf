"""DeepGEMM 2.6's block FP8 GEMMs on Hopper. It has nothing else of a layer, so they are timed alone.

Their inputs are sorted and rounded before the timing starts, and the host knows how many rows they have.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch.nn.functional import silu

from moesaic._weights.quantized import quantize_tokens
from moesaic.bench.formats import Formats
from moesaic.bench.peers.peer import Peer, Runner, Settings, Stored, Weights, architecture, two_gemms
from moesaic.bench.timing import Launch
from moesaic.bench.workload import Call, ExpertWorkload, LinearWorkload, Workload

_ALIGNMENTS = (128, 64)  # Of each expert's rows, and so the height of a tile. The first is its default.


def _rounded(library: Any, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    quantized = quantize_tokens(rows, "fp8_block", None)
    return quantized.data, library.get_mn_major_tma_aligned_tensor(quantized.scales)


def _load_linear(library: Any, workload: LinearWorkload) -> Settings:
    stored = Stored.of(workload.weight)

    def settings(num_tokens: int) -> dict[str, Runner]:
        x = _rounded(library, next(workload.calls(num_tokens)).x)

        def run(weights: Weights, call: Call, out: torch.Tensor) -> None:
            library.fp8_gemm_nt(x, tuple(weights[0].values()), out)

        return {"dense": Runner([{"data": stored.data, "scales": stored.scales}], workload.expert_bytes, run)}

    return settings


def _grouped_layer(
    library: Any, alignment: int, weights: Weights, call: Call, out: torch.Tensor
) -> list[Launch]:
    """The whole layer, slowly, and waiting for the GPU. Returns the launches that were its GEMMs."""
    ids, shares = call.local_ids().flatten(), call.routing[1].flatten()
    experts, pairs = ids.sort()
    experts, pairs = experts[experts >= 0], pairs[experts >= 0]
    if len(pairs) == 0:
        out.zero_()
        return []
    library.set_mk_alignment_for_contiguous_layout(alignment)  # It holds for the launches too.
    padding = -experts.bincount() % alignment
    places = torch.arange(len(pairs), device=out.device) + (padding.cumsum(0) - padding)[experts]
    row_experts = experts.new_full((len(pairs) + int(padding.sum()),), -1).index_copy_(0, places, experts)
    launches: list[Launch] = []

    def multiply(rows: torch.Tensor, gemm: dict[str, torch.Tensor]) -> torch.Tensor:
        padded = rows.new_zeros(len(row_experts), rows.shape[1]).index_copy_(0, places, rows)
        product = rows.new_empty(len(row_experts), gemm["data"].shape[1])
        operands = (_rounded(library, padded), tuple(gemm.values()), product, row_experts)
        launches.append(partial(library.m_grouped_fp8_gemm_nt_contiguous, *operands))
        launches[-1]()
        return product[places]

    tokens = pairs // call.routing[0].shape[1]
    gate, up = multiply(call.x[tokens], weights[0]).chunk(2, dim=1)
    results = multiply(silu(gate) * up, weights[1]) * shares[pairs, None]
    out.copy_(torch.zeros_like(out, dtype=results.dtype).index_add_(0, tokens, results))
    return launches


def _load_experts(library: Any, workload: ExpertWorkload) -> Settings:
    def gemms_alone(alignment: int, weights: Weights, call: Call) -> Launch:
        launches = _grouped_layer(library, alignment, weights, call, torch.empty_like(call.x))
        return lambda: [launch() for launch in launches]

    weights = [{"data": gemm.data, "scales": gemm.scales} for gemm in two_gemms(workload)]
    return lambda num_tokens: {
        f"aligned to {rows}": Runner(
            weights, workload.expert_bytes, partial(_grouped_layer, library, rows), partial(gemms_alone, rows)
        )
        for rows in _ALIGNMENTS
    }


def _load(workload: Workload) -> Settings:
    library = import_module("deep_gemm")
    library.set_pdl(True)
    if isinstance(workload, LinearWorkload):
        return _load_linear(library, workload)
    return _load_experts(library, workload)


def _serves(kind: type) -> Callable[[Workload], bool]:
    return lambda workload: (
        isinstance(workload, kind)
        and workload.formats == Formats("fp8_block", "fp8_block")
        and architecture(workload) == 9
    )


PEERS = [
    Peer(
        "deepgemm",
        "DeepGEMM",
        "deep_gemm",
        "its GEMM on an input that is already rounded",
        _serves(LinearWorkload),
        _load,
    ),
    Peer(
        "deepgemm-grouped",
        "DeepGEMM",
        "deep_gemm",
        "its contiguous grouped GEMM",
        _serves(ExpertWorkload),
        _load,
        is_whole=False,
    ),
]
