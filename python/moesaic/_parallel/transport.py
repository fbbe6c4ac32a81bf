"""What the two ways of moving tokens between ranks have in common."""

from typing import NamedTuple, Protocol

import torch

from moesaic._calls.plan import Plan
from moesaic._modules.moe import MoE
from moesaic._native import lib


class Limits(NamedTuple):
    """In the order in which the library takes them."""

    num_ranks: int
    hidden: int
    top_k: int
    max_tokens: int
    timeout: float


class Spread(NamedTuple):
    """What the ranks have agreed about one layer."""

    expert_counts: list[int]
    rounds_before_sending: bool
    combine_format: str | None
    layer_id: int


class Batch(NamedTuple):
    """One rank's part in a call. Each has a row for each token."""

    x: torch.Tensor
    topk_ids: torch.Tensor
    topk_weights: torch.Tensor
    out: torch.Tensor


class Route(Protocol):
    """One layer's use of a transport."""

    def plan(self, experts: MoE, num_tokens: int) -> Plan: ...

    def workspace_bytes(self, experts: MoE) -> int: ...

    def run(self, experts: MoE, batch: Batch, workspace: torch.Tensor | None) -> None:
        """A ValueError or a TypeError comes before the rank has taken any part in the call."""


class Transport(Protocol):
    name: str

    def route(self, experts: MoE, spread: Spread) -> Route: ...

    def check(self) -> None: ...

    def reset(self) -> None: ...


def stored_input_scale(experts: MoE) -> torch.Tensor:
    """A view of the one that all experts share in their first GEMM. It is 1 if the format has none."""
    offset = lib.input_scale_offset()
    return experts.packed.data[0, offset : offset + 4].view(torch.float32)[0]
