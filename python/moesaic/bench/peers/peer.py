"""What a peer is, and the weights in the form that most libraries take them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from moesaic._weights.matrices import Matrices
from moesaic._weights.quantized import QuantizedTensor
from moesaic.bench.timing import Launch
from moesaic.bench.workload import Call, ExpertWorkload, Workload

Weights = list[dict[str, torch.Tensor]]  # For each GEMM, under the library's own names.


@dataclass(frozen=True)
class Runner:
    """A library's layer in one of its settings, as a `Contender`."""

    weights: Weights
    expert_bytes: int
    # It writes `out`. A library that cannot be told where to write returns its own tensor instead.
    run: Callable[[Any, Call, torch.Tensor], object]
    # Does at once whatever else the layer does for a call, and returns the launch of its GEMMs alone.
    gemms_alone: Callable[[Weights, Call], Launch] | None = None
    prepare: Callable[[Weights], Any] | None = None  # Makes of each copy what `run` takes.

    def copy_weights(self, experts: list[int]) -> Any:
        copy = [{name: tensor.clone() for name, tensor in gemm.items()} for gemm in self.weights]
        return copy if self.prepare is None else self.prepare(copy)


Settings = Callable[[int], dict[str, Runner]]  # For a number of tokens, those worth timing, by name.


def only(runner: Runner) -> Settings:
    return lambda num_tokens: {"default": runner}


@dataclass(frozen=True)
class Peer:
    name: str  # In the JSON.
    label: str  # For a heading or a legend.
    library: str  # As --peers names it, and as it is imported.
    note: str  # What is timed. It ends a sentence that starts with the label and "is".
    serves: Callable[[Workload], bool]  # Whether it has such a layer for this device. Imports nothing.
    load: Callable[[Workload], Settings]  # Converts the weights.
    is_whole: bool = True  # If not, `run` serves only to check its GEMMs, and is never timed.


class Stored(NamedTuple):
    """The members of a `QuantizedTensor`, or plain weights with no scales."""

    data: torch.Tensor
    scales: Any = None
    global_scale: Any = None

    @classmethod
    def of(cls, matrices: Matrices) -> "Stored":
        if isinstance(matrices, QuantizedTensor):
            return cls(matrices.data, matrices.scales, matrices.global_scale)
        return cls(matrices)


def two_gemms(workload: ExpertWorkload, *, is_up_first: bool = False) -> tuple[Stored, Stored]:
    """Gate and up as one matrix [E, 2I, H] under gate's global scale, and down.

    SwiGLU is linear in up, so the ratio of the two global scales moves to down. Nothing is requantised.
    """
    shape = workload.shape
    if workload.formats.weights == "fp8_block" and (shape.hidden % 128 or shape.intermediate % 128):
        raise ValueError(
            f"It needs whole blocks of 128, but the experts are {shape.hidden} x {shape.intermediate}."
        )
    gate, up, down = map(Stored.of, workload.weights)
    halves = (up, gate) if is_up_first else (gate, up)
    data = torch.cat([half.data for half in halves], dim=1)
    scales = None if gate.scales is None else torch.cat([half.scales for half in halves], dim=1)
    if gate.global_scale is not None:
        down = down._replace(global_scale=down.global_scale * up.global_scale / gate.global_scale)
    return Stored(data, scales, gate.global_scale), down


def swizzled(scales: torch.Tensor) -> torch.Tensor:
    """[E, N, C] in the tiles of 128 rows by 4 columns that Blackwell's kernels read, padded with zeros."""
    num_experts, n, num_columns = scales.shape
    padded = torch.nn.functional.pad(scales.view(torch.uint8), (0, -num_columns % 4, 0, -n % 128))
    tiles = padded.view(num_experts, -1, 4, 32, padded.shape[2] // 4, 4).transpose(2, 4)
    return tiles.reshape(padded.shape).view(scales.dtype)


def architecture(workload: Workload) -> int:
    """9 for Hopper, 10 and 12 for the two Blackwells."""
    return torch.cuda.get_device_capability(workload.device)[0]
