"""The transport in which the layer's kernel writes straight to other ranks' memory."""

import torch

from moesaic._calls.plan import Plan, from_fields
from moesaic._calls.workspace import kept_scratch
from moesaic._modules.moe import MoE
from moesaic._native import destroy_with, device_index, lib
from moesaic._parallel.ranks import Ranks
from moesaic._parallel.transport import Batch, Limits, Spread


class PeerTransport:
    name = "peer"

    def __init__(self, ranks: Ranks, limits: Limits, device: torch.device) -> None:
        """Raises on every rank, saying why, unless all can write to each other."""
        self._ranks, self._device = ranks, device
        self._buffer, addresses, self._mapping = ranks.share(lib.exchange_buffer_bytes(limits), device)
        self.handle: int = ranks.together(
            lambda: lib.exchange_create(limits, ranks.rank, addresses, device_index(device))
        )
        destroy_with(self, lib.exchange_destroy, self.handle)
        self.reset()
        ranks.together(lambda: lib.exchange_greet(self.handle, self._buffer))
        if not all(ranks.gather(bool(lib.exchange_has_heard_all(self.handle, self._buffer)))):
            raise RuntimeError("The GPUs map each other's memory, but writes to it do not arrive.")

    def route(self, experts: MoE, spread: Spread) -> "PeerRoute":
        return PeerRoute(self, experts, spread)

    def check(self) -> None:
        torch.cuda.current_stream(self._device).synchronize()
        lib.exchange_check(self.handle)

    def reset(self) -> None:
        self._ranks.together(lambda: torch.cuda.synchronize(self._device))
        self._ranks.together(lambda: lib.exchange_reset(self.handle, self._buffer))


class PeerRoute:
    def __init__(self, transport: PeerTransport, experts: MoE, spread: Spread) -> None:
        self._transport = transport  # Whose buffers the handles point to.
        self._handles: dict[torch.dtype, int] = {}
        counts, rounds_before_sending, combine_format, layer_id = spread
        for dtype, local in experts._layer.handles.items():
            self._handles[dtype] = lib.spread_create(
                local, transport.handle, counts, rounds_before_sending, str(combine_format), layer_id
            )
            destroy_with(self, lib.spread_destroy, self._handles[dtype])
        self._scratch = kept_scratch(experts.packed.device)
        self._workspace_bytes = self.plan(experts, 0).workspace_bytes

    def plan(self, experts: MoE, num_tokens: int) -> Plan:
        return from_fields(lib.spread_plan(self._handles[experts._layer.dtype], num_tokens))

    def workspace_bytes(self, experts: MoE) -> int:
        return self._workspace_bytes

    def run(self, experts: MoE, batch: Batch, workspace: torch.Tensor | None) -> None:
        packed = experts.packed
        if workspace is None:
            workspace = self._scratch(self._workspace_bytes)
        lib.spread_run(self._handles[batch.x.dtype], packed, *batch, workspace)
