"""What is timed: our layer, and its peers in torch on the same weights, decoded."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from moesaic._experts import select_expert
from moesaic.bench.torch_layers import PlainWeights, expert_loop_layer, grouped_mm_layer
from moesaic.bench.workload import Call, Workload


class Contender(Protocol):
    @property
    def expert_bytes(self) -> int:
        """What a call reads for each expert that it hits."""

    def copy_weights(self, experts: list[int]) -> Any:
        """All the layer's weights in new memory, of which only these experts are filled in."""

    def run(self, weights: Any, call: Call, out: torch.Tensor) -> None: ...


class Ours:
    def __init__(self, workload: Workload, num_tokens: int) -> None:
        self.expert_bytes = workload.expert_bytes
        self._layer = workload.layer
        self._packed = workload.layer.packed.data
        workspace_bytes = workload.layer.workspace_bytes(num_tokens, workload.shape.top_k)
        self._workspace = torch.empty(workspace_bytes, dtype=torch.uint8, device=workload.device)

    def copy_weights(self, experts: list[int]) -> torch.Tensor:
        packed = torch.empty_like(self._packed)
        for expert_idx in experts:
            packed[expert_idx] = self._packed[expert_idx]
        return packed

    def run(self, weights: torch.Tensor, call: Call, out: torch.Tensor) -> None:
        self._layer.packed.data = weights
        try:
            self._layer(*call, out=out, workspace=self._workspace)
        finally:
            self._layer.packed.data = self._packed


@dataclass(frozen=True)
class TorchPeer:
    name: str
    workload: Workload
    dtype: torch.dtype
    layer: Callable[[PlainWeights, Call, torch.Tensor], None]

    @property
    def expert_bytes(self) -> int:
        return self.workload.shape.expert_weights * self.dtype.itemsize

    def copy_weights(self, experts: list[int]) -> PlainWeights:
        shape = self.workload.shape
        gate_up = self._empty(shape.num_experts, 2 * shape.intermediate, shape.hidden)
        down = self._empty(shape.num_experts, shape.hidden, shape.intermediate)
        for plain, quantized in zip((*gate_up.chunk(2, dim=1), down), self.workload.weights, strict=True):
            for expert_idx in experts:
                plain[expert_idx] = select_expert(quantized, expert_idx).dequantize()
        return PlainWeights(gate_up, down)

    def run(self, weights: PlainWeights, call: Call, out: torch.Tensor) -> None:
        self.layer(weights, call, out)

    def _empty(self, *size: int) -> torch.Tensor:
        return torch.empty(size, dtype=self.dtype, device=self.workload.device)


def torch_peers(workload: Workload) -> list[TorchPeer]:
    if workload.device.type == "cpu":
        return [
            TorchPeer("torch-bf16", workload, torch.bfloat16, expert_loop_layer),
            TorchPeer("torch-fp32", workload, torch.float32, expert_loop_layer),
        ]
    return [TorchPeer("torch-grouped-mm-bf16", workload, torch.bfloat16, grouped_mm_layer)]


def why_peers_cannot_run(device: torch.device) -> str | None:
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] not in (9, 10):
        return "torch._grouped_mm can be captured in a CUDA graph only on SM90 and SM100."
    return None
