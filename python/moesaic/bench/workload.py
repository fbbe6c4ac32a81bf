"""A layer to measure, and an endless supply of calls to it. Everything random is seeded."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from moesaic._calls.plan import Plan, plan
from moesaic._modules.linear import Linear
from moesaic._modules.moe import MoE
from moesaic._modules.router import Router
from moesaic._settings.activation import Activation
from moesaic._weights.experts import ExpertWeights, encode, stack_experts, stored_bytes
from moesaic._weights.matrices import Matrices
from moesaic.bench import formulas
from moesaic.bench.formats import Formats
from moesaic.bench.formulas import SWIGLU, Epilogue
from moesaic.bench.memory import require_memory
from moesaic.bench.routing import UNIFORM, choose_experts
from moesaic.bench.shapes import ExpertShape, LinearShape, RankShape, Shape

_CALIBRATION_TOKENS = 64


class Call(NamedTuple):
    x: torch.Tensor  # [T, in_features]
    routing: tuple[torch.Tensor, ...] = ()  # For experts, the ids and the weights, each [T, k].
    expert_map: torch.Tensor | None = None  # The layer's own, if it is one rank's share.

    def local_ids(self) -> torch.Tensor:
        """[T, k], with -1 for an expert that is held elsewhere."""
        return self.routing[0] if self.expert_map is None else self.expert_map[self.routing[0]]

    def experts_hit(self) -> set[int]:
        return set(self.local_ids().unique().tolist()) - {-1} if self.routing else {0}


@dataclass(frozen=True)
class ExpertWorkload:
    shape: ExpertShape
    formats: Formats
    weights: ExpertWeights  # Without a gate, up stands in its place too.
    layer: MoE
    input_scales: tuple[torch.Tensor, torch.Tensor] | None = None
    router: Router | None = None
    routing: str = UNIFORM  # Where there is no router.
    epilogue: Epilogue = SWIGLU

    @property
    def device(self) -> torch.device:
        return self.weights.up.device

    @property
    def expert_bytes(self) -> int:
        matrices = self.weights if self.epilogue.has_gate else self.weights[1:]
        return sum(map(stored_bytes, matrices)) // self.shape.num_experts

    def plan(self, num_tokens: int) -> Plan:
        return self.layer.plan(num_tokens, self.shape.top_k)

    def calls(self, num_tokens: int) -> Iterator[Call]:
        gaussian = Gaussian(self.device, seed=num_tokens)
        x = gaussian(num_tokens, self.shape.hidden).to(self.formats.dtype)
        while True:
            if self.router is None:
                logits = gaussian(num_tokens, self.shape.num_ids)
                yield Call(x, choose_experts(logits, self.shape.top_k, self.routing), self.layer.expert_map)
            else:  # A real router makes other choices only for other tokens.
                tokens = gaussian(num_tokens, self.router.weight.shape[1]).to(x.dtype)
                # Latent experts work at a width of their own.
                yield Call(tokens if tokens.shape == x.shape else x, self.router(tokens))

    def expected(self, call: Call) -> torch.Tensor:
        ids = call.local_ids()
        weights = call.routing[1] * (ids >= 0)
        return formulas.expert_layer(
            call.x,
            ids.clamp(min=0),
            weights,
            self.weights,
            self.formats.inputs,
            self.input_scales,
            self.epilogue,
        )

    def layer_on(self, device: torch.device, engine: str) -> MoE:
        """Another layer of the same weights."""
        return MoE(
            **moe_arguments(self.weights, self.epilogue),
            input_format=self.formats.inputs,
            input_scales=self.input_scales,
            expert_map=self.layer.expert_map,
            device=device,
            engine=engine,
        )

    def for_peers(self) -> "ExpertWorkload":
        """The same weights and routing, with BF16 tokens that are not rounded."""
        return dataclasses.replace(self, formats=Formats("bf16"), input_scales=None)


@dataclass(frozen=True)
class LinearWorkload:
    shape: LinearShape
    formats: Formats
    weight: Matrices
    layer: Linear
    input_scale: torch.Tensor | None = None

    @property
    def device(self) -> torch.device:
        return self.weight.device

    @property
    def expert_bytes(self) -> int:
        return stored_bytes(self.weight)

    def plan(self, num_tokens: int) -> Plan:
        return self.layer.plan(num_tokens)

    def calls(self, num_tokens: int) -> Iterator[Call]:
        x = Gaussian(self.device, seed=num_tokens)(num_tokens, self.shape.in_features).to(self.formats.dtype)
        while True:
            yield Call(x)

    def expected(self, call: Call) -> torch.Tensor:
        return formulas.product(formulas.rounded(call.x, self.formats.inputs, self.input_scale), self.weight)

    def layer_on(self, device: torch.device, engine: str) -> Linear:
        """Another layer of the same weights."""
        return Linear(
            self.weight,
            input_format=self.formats.inputs,
            input_scale=self.input_scale,
            device=device,
            engine=engine,
        )

    def for_peers(self) -> "LinearWorkload":
        """The same weights, with BF16 tokens that are not rounded."""
        return dataclasses.replace(self, formats=Formats("bf16"), input_scale=None)


Workload = ExpertWorkload | LinearWorkload


class Checkable(Protocol):
    """What a trial needs of a workload. A block's has no more in common with these."""

    @property
    def shape(self) -> Shape: ...

    @property
    def device(self) -> torch.device: ...

    def calls(self, num_tokens: int) -> Iterator[Call]: ...

    def expected(self, call: Call) -> torch.Tensor: ...


def moe_arguments(weights: ExpertWeights, epilogue: Epilogue) -> dict[str, Any]:
    return weights._asdict() | epilogue._asdict() | ({} if epilogue.has_gate else {"gate": None})


def check_supported(shape: Shape, formats: Formats, device: torch.device) -> None:
    """Raises what building the layer would, without making its weights."""
    plan_shape(shape, formats, 1, device)


def plan_shape(
    shape: Shape, formats: Formats, num_tokens: int, gpu: str | torch.device, engine: str | None = None
) -> Plan:
    sizes = {
        name: size
        for name, size in dataclasses.asdict(shape).items()
        if name not in ("name", "total_experts")
    }
    if isinstance(shape, ExpertShape):
        sizes["activation"] = shape.activation
    try:
        return plan(
            format=formats.weights,
            input_format=formats.inputs,
            dtype=formats.dtype,
            num_tokens=num_tokens,
            gpu=gpu,
            engine=engine,
            **sizes,
        )
    except ValueError as error:
        raise ValueError(f"Cannot run {shape.name} in {formats}: {error}") from error


def random_workload(
    shape: Shape,
    formats: Formats,
    device: torch.device,
    engine: str | None = None,
    batch_invariant: bool = False,
) -> Workload:
    if isinstance(shape, ExpertShape):
        return random_experts(shape, formats, device, engine, batch_invariant)
    require_layer_memory(shape, formats, device)
    gaussian = Gaussian(device, seed=0)
    weight, scale = gaussian.matrix(shape.out_features, shape.in_features, formats.weights), None
    if formats.inputs and formats.has_stored_scales:
        scale = formulas.calibrate(gaussian(_CALIBRATION_TOKENS, shape.in_features), formats.inputs)
    linear = Linear(
        weight, input_format=formats.inputs, input_scale=scale, engine=engine, batch_invariant=batch_invariant
    )
    return LinearWorkload(shape, formats, weight, linear, scale)


def random_experts(
    shape: ExpertShape,
    formats: Formats,
    device: torch.device,
    engine: str | None,
    batch_invariant: bool,
    seed: int = 0,
) -> ExpertWorkload:
    require_layer_memory(shape, formats, device)
    gaussian = Gaussian(device, seed)

    def matrices(num_rows: int, k: int) -> Matrices:
        return stack_experts(
            [gaussian.matrix(num_rows, k, formats.weights) for _ in range(shape.num_experts)]
        )

    epilogue = Epilogue(Activation(shape.activation))
    gate = matrices(shape.intermediate, shape.hidden)
    up = matrices(shape.intermediate, shape.hidden) if epilogue.has_gate else gate
    weights = ExpertWeights(gate, up, matrices(shape.hidden, shape.intermediate))
    scales = None
    if formats.inputs and formats.has_stored_scales:
        x = gaussian(_CALIBRATION_TOKENS, shape.hidden)
        scales = _calibrate_experts(x, weights, epilogue, formats.inputs)
    expert_map = None
    if isinstance(shape, RankShape):
        expert_map = torch.arange(shape.num_experts - shape.total_experts, shape.num_experts).clamp(min=-1)
    moe = MoE(
        **moe_arguments(weights, epilogue),
        input_format=formats.inputs,
        input_scales=scales,
        expert_map=expert_map,
        engine=engine,
        batch_invariant=batch_invariant,
    )
    return ExpertWorkload(shape, formats, weights, moe, scales, epilogue=epilogue)


class Gaussian:
    def __init__(self, device: torch.device, seed: int) -> None:
        self._generator = torch.Generator(device).manual_seed(seed)

    def __call__(self, *size: int, deviation: float = 1) -> torch.Tensor:
        values = torch.empty(size, dtype=torch.float32, device=self._generator.device)
        return values.normal_(std=deviation, generator=self._generator)

    def matrix(self, num_rows: int, k: int, format: str) -> Matrices:
        """Of variance 1 / K, which keeps every activation near 1."""
        return encode(self(num_rows, k, deviation=1 / math.sqrt(k)), format)


def _calibrate_experts(
    x: torch.Tensor, weights: ExpertWeights, epilogue: Epilogue, input_format: str
) -> tuple[torch.Tensor, torch.Tensor]:
    """One scale for the first GEMM, and for the second, one for each expert. Each expert sees every token."""
    activated = (formulas.intermediate(x, weights, idx, epilogue) for idx in range(weights.up.shape[0]))
    second = torch.stack([formulas.calibrate(rows, input_format) for rows in activated])
    return formulas.calibrate(x, input_format), second


def require_layer_memory(shape: Shape, formats: Formats, device: torch.device) -> None:
    """The weights as they are stored and as they are packed, and one expert's in FP64 for the check."""
    layer_bytes = int(shape.num_experts * shape.expert_weights * formats.weight_bytes)
    require_memory(2 * layer_bytes + 12 * shape.expert_weights, device, "the weights")
