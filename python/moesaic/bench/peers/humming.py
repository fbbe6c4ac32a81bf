"""Humming 0.1.20 and 0.1.21, by the calls that vLLM 0.35 makes to it.

It has the GEMMs, and a kernel for the activation, the gathering of rows and their rounding. The sort and the
sum are the caller's. Tiles are those of its own heuristics. Where it leaves a choice, each way is timed:
the two layouts of an expert's rows, and whether a launch overlaps the one before it.
"""

import json
import math
from collections.abc import Callable
from functools import cached_property, partial
from importlib import import_module
from typing import Any

import torch

from moesaic._weights.quantized import INTEGER_FORMATS, QuantizedTensor
from moesaic.bench.formats import Formats
from moesaic.bench.peers.peer import Peer, Runner, Settings, Stored, Weights, architecture, two_gemms
from moesaic.bench.timing import Launch
from moesaic.bench.workload import Call, ExpertWorkload, Gaussian, LinearWorkload, Workload
from moesaic.checkpoints.integers import as_packed

# How a checkpoint describes each format, and what it calls the scales.
_CHECKPOINTS: dict[str, tuple[dict[str, Any], str]] = {
    "nvfp4": ({"quant_method": "modelopt", "quant_algo": "nvfp4"}, "weight_scale"),
    "mxfp4": ({"quant_method": "mxfp4"}, "weight_scale"),
    "mxfp8": ({"quant_method": "modelopt", "quant_algo": "mxfp8"}, "weight_scale"),
    "fp8_block": ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "weight_scale_inv"),
}
_INTEGERS = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "type": "int",
    "strategy": "group",
}
_WITH_FP8_INPUTS = (
    Formats("fp8_block", "fp8_block"),
    Formats("mxfp4", "fp8_block"),
    Formats("int4", "fp8_block"),
)
_SWIGLU = {"activation_type": "binary_split", "activation_impl": "__fdividef(a * b, 1.f + __expf(-a))"}
_MAX_OVERLAPPED_TOKENS = 128  # Overlap saves a microsecond a launch, and each setting is compiled apart.
_MIN_SKIPPED_PAIRS = 256  # From here, on a rank, the activation skips the pairs that are away.
_NUM_LOCKS = 1 << 16  # It needs at most two for each warp that a GPU can hold, and checks that.

Rows = tuple[torch.Tensor, torch.Tensor | None]  # A GEMM's input, and its scales if it is rounded.


def _as_checkpoint(stored: Stored, format: str) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    if format in INTEGER_FORMATS:  # Rows that end in half a group get groups of 64, as we pack them all.
        integers, tensors = as_packed(
            QuantizedTensor(format, stored.data.flatten(0, -2), stored.scales.flatten(0, -2))
        )
        return _INTEGERS | {"num_bits": integers.bits, "group_size": integers.group_size}, {
            name: tensors[name].unflatten(0, stored.data.shape[:-1])
            for name in ("weight_packed", "weight_scale")
        }
    checkpoint, scales_name = _CHECKPOINTS[format]
    tensors = {"weight": stored.data, scales_name: stored.scales}
    if stored.global_scale is not None:
        tensors["weight_scale_2"] = stored.global_scale.reshape(-1)
    return checkpoint, tensors


class _Gemm:
    """One matrix, or one for each expert, in Humming's layout."""

    def __init__(self, stored: Stored, formats: Formats) -> None:
        schemas, transform = import_module("humming.schema"), import_module("humming.transform")
        self._forward = import_module("humming.forward")
        checkpoint, tensors = _as_checkpoint(stored, formats.weights)
        *experts, n, row_bytes = stored.data.shape
        self.k = row_bytes * (2 if formats.weights.endswith("4") else 1)
        num_experts, device = (experts[0] if experts else None), stored.data.device
        schema, tensors = schemas.BaseWeightSchema.from_config(checkpoint).convert_humming(
            tensors, [n], [self.k], formats.dtype, num_experts=num_experts
        )
        rounding = {"a_dtype": "float8e4m3", "input_scale_group_size": 128} if formats.inputs else {}
        self._config, self.weights = transform.prepare_and_transform_humming_tensors(
            tensors,
            shape_n=n,
            shape_k=self.k,
            weight_schema=schema,
            input_schema=schemas.HummingInputSchema(**rounding),
            num_experts=num_experts,
            pad_n_to_multiple=256,
            pad_k_to_multiple=128,
            torch_dtype=formats.dtype,
            device=device,
        )
        self._locks = torch.zeros(_NUM_LOCKS, dtype=torch.int32, device=device)

    def tuned(self, layout: str, num_rows: int, overlap: bool) -> tuple[Callable[..., torch.Tensor], int]:
        """The GEMM for about so many rows, and how many of them a tile takes."""
        heuristics = import_module("humming.tune").get_heuristics_config
        tuning = heuristics(self._config, shape_m=num_rows, gemm_type=layout)
        fixed = {
            "locks": self._locks,
            "compute_config": json.dumps({"gemm_type": layout}),
            "tuning_config": json.dumps(tuning | {"use_pdl": True} if overlap else tuning),
        }

        def multiply(weights: dict[str, torch.Tensor], rows: Rows, **arguments: Any) -> torch.Tensor:
            product: torch.Tensor = self._forward.humming_forward(
                self._config, rows[0], input_scale=rows[1], **weights, **fixed, **arguments
            )
            return product

        return multiply, tuning["block_shape"][0]

    def prepare(self, rows: torch.Tensor, overlap: bool, **arguments: Any) -> Rows:
        """Launches nothing if there is nothing to do."""
        prepared, scales, _ = self._forward.may_process_input(
            self._config, rows, use_pdl=overlap or None, **arguments
        )
        return prepared, scales


class _Experts:
    """The layer for one batch size. If indexed, the GEMMs find their rows; if not, rows are put in order."""

    def __init__(
        self, workload: ExpertWorkload, gemms: list[_Gemm], num_tokens: int, is_indexed: bool, overlap: bool
    ) -> None:
        self._glue = import_module("moesaic.bench.peers.glue")
        self._workload, self._gemms, self._is_indexed, self._overlap = workload, gemms, is_indexed, overlap
        shape = workload.shape
        self._num_rows = math.ceil(num_tokens * shape.top_k * shape.num_experts / shape.num_ids)
        self._num_tokens = num_tokens

    def run(self, weights: Weights, call: Call, out: torch.Tensor) -> None:
        (first, second), places, gathering, skipping = self._sort(call)
        gate_up = first(weights[0], self._gemms[0].prepare(call.x, self._overlap, **gathering))
        activated = self._gemms[1].prepare(gate_up, self._overlap, **_SWIGLU, **skipping)
        results = second(weights[1], activated)
        self._glue.sum_pairs(results, places, call.routing[1], out, overlap=self._overlap)

    def gemms_alone(self, weights: Weights, call: Call) -> Launch:
        steps = list(zip(self._sort(call)[0], weights, self._random_rows, strict=True))

        def launch() -> None:
            for multiply, own, rows in steps:
                multiply(own, rows)

        return launch

    @cached_property
    def _tuned(self) -> list[tuple[Callable[..., torch.Tensor], int]]:
        layout = "indexed" if self._is_indexed else "grouped_contiguous"
        return [gemm.tuned(layout, self._num_rows, self._overlap) for gemm in self._gemms]

    def _sort(self, call: Call) -> tuple[list[Any], torch.Tensor | None, dict[str, Any], dict[str, Any]]:
        """The two GEMMs, the row of each pair, and the arguments for preparing each GEMM's input."""
        ids, shape = call.routing[0], self._workload.shape
        (first, first_size), (second, second_size) = self._tuned
        routing, is_rank = (ids, call.expert_map, shape.num_experts), call.expert_map is not None
        if not self._is_indexed:
            starts, places = self._glue.sort_into_groups(*routing, overlap=self._overlap)
            gemms = [partial(gemm, expert_layout=starts) for gemm in (first, second)]
            skipping = {"num_valid_tokens": starts[-1:]} if is_rank else {}
            return gemms, places, {"layout": "scatter", "scatter_idx": places, **skipping}, skipping

        blocks, places = self._glue.sort_into_blocks(
            *routing, (first_size, second_size), overlap=self._overlap
        )
        gemms = [
            partial(
                gemm, sorted_ids=own.pairs, expert_ids=own.experts, num_tokens_padded=own.num_rows, top_k=k
            )
            for gemm, own, k in zip((first, second), blocks, (shape.top_k, 1), strict=True)
        ]
        if is_rank and ids.numel() > _MIN_SKIPPED_PAIRS:
            return gemms, places, {}, {"layout": "scatter", "scatter_idx": places.view(-1, 1)}
        return gemms, places, {}, {}

    @cached_property
    def _random_rows(self) -> list[Rows]:
        """All calls share them, as they share x, so they are as warm as they are within the layer."""
        gaussian = Gaussian(self._workload.device, seed=0)
        num_pairs = self._num_tokens * self._workload.shape.top_k
        sizes = (self._num_tokens if self._is_indexed else num_pairs, num_pairs)
        return [
            gemm.prepare(gaussian(size, gemm.k).to(self._workload.formats.dtype), self._overlap)
            for gemm, size in zip(self._gemms, sizes, strict=True)
        ]


def _overlaps(workload: Workload, num_tokens: int) -> dict[str, bool]:
    is_worth_trying = num_tokens <= _MAX_OVERLAPPED_TOKENS and architecture(workload) >= 9
    return {"": False, ", PDL": True} if is_worth_trying else {"": False}


def _load_experts(workload: ExpertWorkload) -> Settings:
    gemms = [_Gemm(stored, workload.formats) for stored in two_gemms(workload)]
    weights = [gemm.weights for gemm in gemms]

    def settings(num_tokens: int) -> dict[str, Runner]:
        layers = {
            layout + suffix: _Experts(workload, gemms, num_tokens, layout == "indexed", overlap)
            for layout in ("indexed", "grouped")
            for suffix, overlap in _overlaps(workload, num_tokens).items()
        }
        return {
            name: Runner(weights, workload.expert_bytes, layer.run, layer.gemms_alone)
            for name, layer in layers.items()
        }

    return settings


def _load_linear(workload: LinearWorkload) -> Settings:
    gemm = _Gemm(Stored.of(workload.weight), workload.formats)

    def runner(num_tokens: int, overlap: bool) -> Runner:
        multiply, _ = gemm.tuned("dense", num_tokens, overlap)

        def run(weights: Weights, call: Call, out: torch.Tensor) -> None:
            multiply(weights[0], gemm.prepare(call.x, overlap), outputs=out)

        return Runner([gemm.weights], workload.expert_bytes, run)

    return lambda num_tokens: {
        "dense" + suffix: runner(num_tokens, overlap)
        for suffix, overlap in _overlaps(workload, num_tokens).items()
    }


def _serves(workload: Workload) -> bool:
    formats = workload.formats
    return formats in _WITH_FP8_INPUTS or (
        formats.weights in (*_CHECKPOINTS, *INTEGER_FORMATS) and formats.inputs is None
    )


def _load(workload: Workload) -> Settings:
    return _load_linear(workload) if isinstance(workload, LinearWorkload) else _load_experts(workload)


PEERS = [Peer("humming", "Humming", "humming", "its whole layer, in its fastest setting", _serves, _load)]
