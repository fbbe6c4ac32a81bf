"""What is timed: our layer, and its peers in torch on the same weights, decoded."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from moesaic._weights.experts import decode, select_expert
from moesaic.bench.shapes import EXPERTS
from moesaic.bench.torch_layers import PlainWeights, expert_loop_layer, grouped_mm_layer
from moesaic.bench.workload import Call, ExpertWorkload, LinearWorkload, Workload

TORCH_PEERS = ("torch-bf16", "torch-fp32", "cublas-bf16", "torch-grouped-mm-bf16")


class Contender(Protocol):
    @property
    def expert_bytes(self) -> int:
        """What a call reads for each expert that it hits."""

    def copy_weights(self, experts: list[int]) -> Any:
        """All the layer's weights in new memory, of which only these experts need be filled in."""

    def run(self, weights: Any, call: Call, out: torch.Tensor, /) -> object: ...


class Ours:
    def __init__(self, workload: Workload, num_tokens: int) -> None:
        self.expert_bytes = workload.expert_bytes
        # Only a CPU saves memory on experts that are never filled in.
        self._is_copied_whole = workload.device.type != "cpu" or workload.shape.kind != EXPERTS
        self._layer = workload.layer
        self._parameters = list(workload.layer.parameters())
        self._own_weights = [parameter.data for parameter in self._parameters]
        workspace_bytes = workload.plan(num_tokens).workspace_bytes
        self._workspace = torch.empty(workspace_bytes, dtype=torch.uint8, device=workload.device)

    def copy_weights(self, experts: list[int]) -> list[torch.Tensor]:
        if self._is_copied_whole:
            return [own.clone() for own in self._own_weights]
        copies = [torch.empty_like(own) for own in self._own_weights]
        for copy, own in zip(copies, self._own_weights, strict=True):
            for expert_idx in {0, *experts}:  # An input scale that all experts share is read from the first.
                copy[expert_idx] = own[expert_idx]
        return copies

    def run(self, weights: list[torch.Tensor], call: Call, out: torch.Tensor) -> None:
        with pointed_at(self._parameters, weights):
            self._layer(call.x, *call.routing, out=out, workspace=self._workspace)


@contextmanager
def pointed_at(tensors: Sequence[torch.Tensor], copies: Sequence[torch.Tensor]) -> Iterator[None]:
    """Gives a module's tensors the memory of their copies, for a while."""
    originals = [tensor.data for tensor in tensors]
    for tensor, copy in zip(tensors, copies, strict=True):
        tensor.data = copy
    try:
        yield
    finally:
        for tensor, original in zip(tensors, originals, strict=True):
            tensor.data = original


@dataclass(frozen=True)
class TorchExperts:
    workload: ExpertWorkload
    dtype: torch.dtype
    layer: Callable[[PlainWeights, Call, torch.Tensor], None]

    @property
    def expert_bytes(self) -> int:
        return self.workload.shape.expert_weights * self.dtype.itemsize

    def copy_weights(self, experts: list[int]) -> PlainWeights:
        shape = self.workload.shape
        gate_up = self._empty(shape.num_experts, 2 * shape.intermediate, shape.hidden)
        down = self._empty(shape.num_experts, shape.hidden, shape.intermediate)
        for plain, stored in zip((*gate_up.chunk(2, dim=1), down), self.workload.weights, strict=True):
            for expert_idx in experts:
                plain[expert_idx] = decode(select_expert(stored, expert_idx))
        return PlainWeights(gate_up, down)

    def run(self, weights: PlainWeights, call: Call, out: torch.Tensor) -> None:
        self.layer(weights, call, out)

    def _empty(self, *size: int) -> torch.Tensor:
        return torch.empty(size, dtype=self.dtype, device=self.workload.device)


class TorchLinear:
    def __init__(self, workload: LinearWorkload, dtype: torch.dtype) -> None:
        self._matrix = decode(workload.weight).to(dtype)
        self.expert_bytes = self._matrix.nbytes

    def copy_weights(self, experts: list[int]) -> torch.Tensor:
        return self._matrix.clone()

    def run(self, weights: torch.Tensor, call: Call, out: torch.Tensor) -> None:
        if weights.dtype == out.dtype:
            torch.mm(call.x, weights.T, out=out)
        else:
            out.copy_((weights @ call.x.to(weights.dtype).T).T)


def torch_peers(workload: Workload) -> dict[str, Contender]:
    """By name."""
    on_cpu = workload.device.type == "cpu"
    cpu_dtypes = {"torch-bf16": torch.bfloat16, "torch-fp32": torch.float32}
    if isinstance(workload, LinearWorkload):
        dtypes = cpu_dtypes if on_cpu else {"cublas-bf16": torch.bfloat16}
        return {name: TorchLinear(workload, dtype) for name, dtype in dtypes.items()}
    if on_cpu:
        return {name: TorchExperts(workload, dtype, expert_loop_layer) for name, dtype in cpu_dtypes.items()}
    return {"torch-grouped-mm-bf16": TorchExperts(workload, torch.bfloat16, grouped_mm_layer)}


def why_peers_cannot_run(workload: Workload) -> str | None:
    is_grouped_mm = workload.shape.kind == EXPERTS and workload.device.type == "cuda"
    if is_grouped_mm and torch.cuda.get_device_capability(workload.device)[0] not in (9, 10):
        return "torch._grouped_mm can be captured in a CUDA graph only on SM90 and SM100."
    return None
