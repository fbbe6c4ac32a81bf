"""`Exchange`."""

import warnings
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from moesaic._native import lib
from moesaic._parallel.all_to_all import AllToAllTransport
from moesaic._parallel.peers import PeerTransport
from moesaic._parallel.ranks import ProcessRanks, Ranks
from moesaic._parallel.transport import Limits, Transport
from moesaic._settings.arguments import as_integer, as_real

_TRANSPORTS = (None, PeerTransport.name, AllToAllTransport.name)


class Exchange:
    """What a model's expert-parallel layers trade their tokens through. Experimental.

    Every rank of the group makes one, builds the same layers on it, and calls them in the same order.

    Args:
        group: A torch.distributed process group. The default is all ranks.
        hidden, top_k: Those of the layers.
        max_tokens: The most that one rank passes in one call.
        timeout: The seconds for which a call waits for another rank.
        transport: "peer" or "all_to_all". The default is "peer" wherever it can be had.
    """

    def __init__(
        self,
        group: "dist.ProcessGroup | None" = None,
        *,
        hidden: int,
        top_k: int,
        max_tokens: int,
        timeout: float = 60.0,
        transport: str | None = None,
    ) -> None:
        self._ranks: Ranks = group if isinstance(group, Ranks) else ProcessRanks(group)

        def checked_limits() -> Limits:
            if transport not in _TRANSPORTS:
                raise ValueError(f"transport is {transport!r}, but must be 'peer', 'all_to_all' or None.")
            sizes = {"hidden": hidden, "top_k": top_k, "max_tokens": max_tokens}
            hidden_size, num_slots, most_tokens = (as_integer(name, size) for name, size in sizes.items())
            limits = Limits(
                self._ranks.size, hidden_size, num_slots, most_tokens, as_real("timeout", timeout)
            )
            lib.exchange_buffer_bytes(
                limits._replace(num_ranks=1)
            )  # Only the peer transport limits the ranks.
            return limits

        self._limits = self._ranks.together(checked_limits)
        self._ranks.agree("exchange", {**self._limits._replace(timeout=0)._asdict(), "transport": transport})
        self._wanted_transport = transport
        self._transport: Transport | None = None
        self._device: torch.device | None = None
        self._num_layers = 0

    @property
    def rank(self) -> int:
        return self._ranks.rank

    @property
    def num_ranks(self) -> int:
        return self._ranks.size

    @property
    def transport(self) -> str | None:
        """Which is in use: "peer" or "all_to_all". It is None until the first layer is built."""
        return None if self._transport is None else self._transport.name

    def check(self) -> None:
        """Waits for the calls on the current stream. If any has given up, raises as the next would."""
        if self._transport is not None:
            self._transport.check()

    def reset(self) -> None:
        """Makes the exchange usable again after a call has given up. Every rank calls it."""
        if self._transport is not None:
            self._transport.reset()

    def __repr__(self) -> str:
        limits = ", ".join(f"{name}={value}" for name, value in self._limits._asdict().items())
        return f"Exchange(rank={self.rank}, {limits}, transport={self.transport!r})"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "An Exchange belongs to its ranks, and cannot be copied or saved. Keep layer.experts instead."
        )

    def _admit(self, device: torch.device) -> tuple[Transport, int]:
        """The transport for one more layer, and that layer's id. The first layer decides the device."""
        if self._transport is None:
            self._transport, self._device = self._connect(device), device
        self._num_layers += 1
        return self._transport, self._num_layers % 2**16

    def _connect(self, device: torch.device) -> Transport:
        ranks: Any = self._ranks
        wanted = self._wanted_transport
        if device.type != "cuda" and wanted == PeerTransport.name:
            raise ValueError(
                "transport is 'peer', which needs GPUs, but the layer is on the CPU. Leave it unset."
            )
        if device.type == "cuda" and wanted != AllToAllTransport.name:
            try:
                return PeerTransport(ranks, self._limits, device)
            except Exception as error:  # Of any kind, since every rank must take the same way.
                if wanted or not isinstance(ranks, ProcessRanks):
                    raise
                reason = str(error).partition("\n")[0]
                warnings.warn(
                    f"moesaic's ranks cannot write to each other's memory. {reason} "
                    "They use all_to_all instead, which is slower and cannot be captured. "
                    "Pass transport='all_to_all' to do without this warning.",
                    stacklevel=4,
                )
        return AllToAllTransport(ranks, self._limits, device)
