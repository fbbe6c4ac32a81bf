"""A whole block to measure: a router, its routed experts, and any shared ones with their gate."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from moesaic._calls.route import route
from moesaic._modules.block import MoEBlock
from moesaic._modules.router import Router
from moesaic._modules.shared_experts import SharedExperts
from moesaic._weights.experts import select_expert
from moesaic.bench.formats import Formats
from moesaic.bench.shapes import BlockShape
from moesaic.bench.workload import Call, ExpertWorkload, Gaussian, check_supported, random_experts

# FP32 logits that are closer than this may fall in either order.
_TIE = 1e-4


@dataclass(frozen=True)
class BlockWorkload:
    shape: BlockShape
    routed: ExpertWorkload  # Under the block's router.
    shared: ExpertWorkload | None  # As a layer of its own, with one expert.
    weigher: torch.Tensor | None
    block: MoEBlock

    @classmethod
    def of(
        cls,
        routed: ExpertWorkload,
        router: Router,
        shared: ExpertWorkload | None,
        weigher: torch.Tensor | None,
    ) -> "BlockWorkload":
        sizes = routed.shape
        shape = BlockShape(sizes.name, sizes.hidden, sizes.intermediate, sizes.num_experts, sizes.top_k)
        module = None
        if shared is not None:
            shape = shape.sharing(shared.shape.intermediate, shared.formats.option)
            module = _as_shared_experts(shared, weigher)
        block = MoEBlock(router, routed.layer, module)
        return cls(shape, replace(routed, router=router), shared, weigher, block)

    @property
    def device(self) -> torch.device:
        return self.routed.device

    def calls(self, num_tokens: int) -> Iterator[Call]:
        """Each has tokens of its own, and the routing that they will get."""
        return self.routed.calls(num_tokens)

    def expected(self, call: Call) -> torch.Tensor:
        """The call's own routing only breaks ties."""
        x, router = call.x, self.block.router
        logits = x.double() @ router.weight.double().T + (0 if router.bias is None else router.bias)
        ids = call.routing[0].long()
        logits.scatter_add_(1, ids, logits.new_full(ids.shape, _TIE))
        result = self.routed.expected(Call(x, choose(router, logits.float())))
        if self.shared is None:
            return result
        gates = x.new_ones(len(x), 1)
        if self.weigher is not None:
            gates = (x.double() @ self.weigher.double().T).sigmoid()
        return result + self.shared.expected(Call(x, (torch.zeros_like(ids[:, :1]), gates)))


def choose(router: Router, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    settings = ("renormalize", "scoring", "selection_bias", "num_groups", "top_groups", "scale")
    return route(logits, router.top_k, **{name: getattr(router, name) for name in settings})


def shared_formats(shared_format: str | None, formats: Formats) -> Formats:
    """By default, those of the routed experts."""
    shared = formats if shared_format is None else Formats.parse(shared_format)
    if shared.dtype != formats.dtype:
        raise ValueError(
            f"--shared-format is {shared_format}, which is measured on {shared.dtype} tokens, but {formats} "
            f"is on {formats.dtype}. Give fp16 for both, or for neither."
        )
    return shared


def check_block(shape: BlockShape, formats: Formats, device: torch.device) -> None:
    """Raises what building the block would, without making its weights."""
    check_supported(shape.routed, formats, device)
    if shape.shared_intermediate:
        check_supported(shape.shared, shared_formats(shape.shared_format, formats), device)


def random_block(
    shape: BlockShape, formats: Formats, device: torch.device, engine: str | None, batch_invariant: bool
) -> BlockWorkload:
    """Its router and its gate are Qwen's. Gaussian rows make each expert about as likely as any other."""
    rows = Gaussian(device, seed=-1)(
        shape.num_experts + 1, shape.hidden, deviation=1 / math.sqrt(shape.hidden)
    )
    rows = rows.to(formats.dtype)
    router = Router(rows[1:].clone(), top_k=shape.top_k, renormalize=True)
    routed = random_experts(shape.routed, formats, device, engine, batch_invariant)
    if not shape.shared_intermediate:
        return BlockWorkload.of(routed, router, None, None)
    own_formats = shared_formats(shape.shared_format, formats)
    shared = random_experts(shape.shared, own_formats, device, None, batch_invariant, seed=-2)
    return BlockWorkload.of(routed, router, shared, rows[:1].clone())


def _as_shared_experts(shared: ExpertWorkload, weigher: torch.Tensor | None) -> SharedExperts:
    gate, up, down = (select_expert(matrices, 0) for matrices in shared.weights)
    activation, *biases = shared.epilogue
    gate_bias, up_bias, down_bias = (bias[0] if isinstance(bias, torch.Tensor) else None for bias in biases)
    return SharedExperts(
        gate=gate if shared.epilogue.has_gate else None,
        up=up,
        down=down,
        activation=activation,
        weigher=weigher,
        gate_bias=gate_bias,
        up_bias=up_bias,
        down_bias=down_bias,
        input_format=shared.formats.inputs,
        input_scales=shared.input_scales,
        batch_invariant=shared.layer.batch_invariant,
    )
