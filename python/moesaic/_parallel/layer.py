"""`ExpertParallelMoE`."""

import itertools
import weakref
from typing import Any

import torch
from torch.compiler import is_compiling

from moesaic._calls.layer import routing_as_rows
from moesaic._calls.ops import ROUTING, WRITTEN, operator, traced_output
from moesaic._calls.plan import Plan
from moesaic._calls.workspace import new_workspace
from moesaic._modules.moe import MoE
from moesaic._modules.packed import blame_arguments
from moesaic._native import lib
from moesaic._parallel.exchange import Exchange
from moesaic._parallel.transport import Batch, Spread, stored_input_scale
from moesaic._settings.arguments import as_integer, check_tensors

# A layer belongs to its ranks, so a compiled graph knows it by its place in the order of building.
_ordinals = itertools.count()
_layers: "weakref.WeakValueDictionary[int, ExpertParallelMoE]" = weakref.WeakValueDictionary()


class ExpertParallelMoE(torch.nn.Module):
    """A layer whose experts are spread over ranks, in consecutive runs. Experimental.

    With the "peer" transport, a call is one kernel launch on each rank. Building it is collective.

    Args:
        local_moe: This rank's experts. Ranks may have different numbers of them, but are otherwise alike.
        exchange: What tokens travel through. One serves all of a model's layers.
        combine_format: What results are rounded to on their way home: None for 16 bits, "mxfp8" or "nvfp4".

    Attributes:
        experts: The `local_moe`.
        expert_ids: The range of ids that this rank holds.
        num_experts: Of all ranks together.
    """

    def __init__(self, local_moe: MoE, exchange: Exchange, *, combine_format: str | None = None) -> None:
        super().__init__()
        if not isinstance(exchange, Exchange):
            raise TypeError(f"exchange is of type {type(exchange).__name__}, but must be a moesaic.Exchange.")
        ranks = exchange._ranks
        ranks.together(lambda: _check_local(local_moe, exchange, combine_format))
        ranks.agree("layer", {**_shared_facts(local_moe), "combine_format": combine_format})
        counts = ranks.gather(local_moe.num_experts)
        self.experts, self.exchange, self.combine_format = local_moe, exchange, combine_format
        self.expert_ids = range(sum(counts[: ranks.rank]), sum(counts[: ranks.rank + 1]))
        self.num_experts = sum(counts)
        ranks.together(self._check_expert_map)

        # One rounding serves every rank only if they would all round alike.
        is_shared = local_moe.input_format is not None and not local_moe._config.has_expert_input_scales
        scales = set(ranks.gather(stored_input_scale(local_moe).item() if is_shared else None))
        transport, layer_id = exchange._admit(local_moe.packed.device)
        self._spread = Spread(counts, is_shared and len(scales) == 1, combine_format, layer_id)
        self._route = ranks.together(lambda: transport.route(local_moe, self._spread))
        self._ordinal = next(_ordinals)
        _layers[self._ordinal] = self

    @property
    def dispatch_format(self) -> str | None:
        """What tokens travel in: the layer's input format, or None for 16 bits."""
        return self.experts.input_format if self._spread.rounds_before_sending else None

    def forward(
        self,
        x: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        *,
        out: torch.Tensor | None = None,
        workspace: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """As `MoE`'s, for this rank's 16-bit tokens, with ids over all ranks' experts.

        Every rank calls it, even with no tokens. A call that is refused still takes part, with none, so the
        other ranks get their results.
        """
        if is_compiling():
            out = traced_output(x, out, self.experts.hidden)
            torch.ops.moesaic.spread_moe(
                self._ordinal, x.detach(), topk_ids, topk_weights.detach(), out, workspace
            )
            return out
        return self._run(x, topk_ids, topk_weights, out, workspace)

    def plan(self, num_tokens: int) -> Plan:
        """How this rank runs a call in which it has this many tokens."""
        return self._route.plan(self.experts, as_integer("num_tokens", num_tokens))

    def workspace_bytes(self) -> int:
        """Enough for any call, since other ranks may send their most whatever this one has."""
        return self._route.workspace_bytes(self.experts)

    def extra_repr(self) -> str:
        return f"{self.expert_ids} of {self.num_experts} experts, combine_format={self.combine_format}"

    def _run(
        self,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        out: torch.Tensor | None,
        workspace: torch.Tensor | None,
    ) -> torch.Tensor:
        try:
            # Beforehand, unlike MoE: a transport must not find these out once it has taken part.
            check_tensors(x=x)
            blame_arguments(x, out, workspace, topk_ids=ids, topk_weights=weights)
            if out is None and x.shape[:-1].numel() > self.exchange._limits.max_tokens:
                out = x.new_empty(()).expand(x.shape)  # A call that will be refused takes no memory.
            _, rows, out_rows, result = self.experts._layer.prepare_call(x, out)
            if out_rows is not result or ids.ndim != 2:
                ids = routing_as_rows("topk_ids", ids, x.shape)
                weights = routing_as_rows("topk_weights", weights, x.shape)
            self._route.run(
                self.experts, Batch(rows, ids.resolve_neg(), weights.resolve_neg(), out_rows), workspace
            )
        except (TypeError, ValueError):
            self._take_part(getattr(x, "dtype", None))
            raise
        return result

    def _take_part(self, dtype: Any) -> None:
        """With no tokens."""
        layer, limits = self.experts._layer, self.exchange._limits
        x = torch.empty(
            0, limits.hidden, dtype=dtype if dtype in layer.handles else layer.dtype, device=layer.device
        )
        ids = x.new_empty(0, limits.top_k, dtype=torch.int32)
        self._route.run(self.experts, Batch(x, ids, x.new_empty(ids.shape), x), None)

    def _check_expert_map(self) -> None:
        """`load_moe(ep=...)` gives one, which says what the ranks' order does."""
        if self.experts.expert_map is None:
            return
        ids = self.expert_ids
        if self.experts.expert_map.tolist() != [
            idx - ids.start if idx in ids else -1 for idx in range(self.num_experts)
        ]:
            raise ValueError(
                f"local_moe has an expert_map, but not the one for ids {ids.start} to {ids.stop - 1} of "
                f"{self.num_experts}, which are this rank's. Build it without one, and map the ids first."
            )


@operator("spread_moe", f"int ordinal, Tensor x, {ROUTING}, {WRITTEN}")
def _spread_moe(ordinal: int, x: torch.Tensor, *arguments: Any) -> None:
    topk_ids, topk_weights, out, workspace = arguments
    layer = _layers[ordinal]
    if workspace is None:
        workspace = new_workspace(out.device, layer.workspace_bytes())
    layer._run(x, topk_ids, topk_weights, out, workspace)


def _check_local(moe: MoE, exchange: Exchange, combine_format: str | None) -> None:
    if not isinstance(moe, MoE):
        raise TypeError(f"local_moe is of type {type(moe).__name__}, but must be a moesaic.MoE.")
    if exchange._device not in (None, moe.packed.device):
        raise ValueError(
            f"local_moe is on {moe.packed.device}, but the exchange is on {exchange._device}. Move it there."
        )
    lib.spread_check_options(exchange._limits, moe.hidden, moe._deterministic, str(combine_format))


def _shared_facts(moe: MoE) -> dict[str, Any]:
    own = ("num_experts", "has_expert_input_scales")
    facts = {name: value for name, value in moe._config._asdict().items() if name not in own}
    return {**facts, "device": moe.packed.device.type}
