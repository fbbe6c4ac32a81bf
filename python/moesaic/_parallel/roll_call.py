"""The first step of a call over `all_to_all`: each rank sends each a few numbers, or is found missing.

A collective that fails cannot say who was missing, and spoils its group. So this goes from rank to rank,
over a gloo group of its own, and the user's group is entered only once all are known to be there.
"""

import time
import uuid
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from moesaic._parallel.ranks import ProcessRanks

_CONNECT_TIMEOUT = timedelta(minutes=1)  # All ranks have only just met.
_GRACE = 0.1  # Of the timeout. Ranks that wait for the same one do not give up at quite the same time.


class RollCall:
    def __init__(self, ranks: ProcessRanks, timeout: float) -> None:
        prefix = f"moesaic/{ranks.gather(uuid.uuid4().hex)[0]}"
        c10d: Any = dist.distributed_c10d
        store = c10d.PrefixStore(prefix, c10d._get_default_store())
        self._group: Any = c10d.ProcessGroupGloo(store, ranks.rank, ranks.size, _CONNECT_TIMEOUT)
        self._rank, self._timeout = ranks.rank, timeout
        self._messages = torch.empty(0)

    def trade(self, messages: torch.Tensor) -> torch.Tensor:
        """Row r is for rank r, and in the result is from it. After a TimeoutError, make a new RollCall."""
        self._messages = messages
        return self._trade(messages, time.monotonic() + self._timeout)

    def find_missing(self, deadline: float) -> None:
        """After a collective has failed, raises for any rank that has stopped since the last trade.

        The collective may have used up the time to its deadline, and that is not waited again.
        """
        # Of the usual size, which gloo requires: a rank whose collective ended may be in its next call.
        blanks = torch.full_like(self._messages, -1)
        self._trade(blanks, max(deadline, time.monotonic() + _GRACE * self._timeout))

    def _trade(self, messages: torch.Tensor, deadline: float) -> torch.Tensor:
        replies = messages.clone()
        others = [rank for rank in range(len(messages)) if rank != self._rank]
        pending, broken = [], []
        for rank in others:
            try:
                pending.append((rank, self._group.recv([replies[rank]], rank, 0)))
                pending.append((rank, self._group.send([messages[rank]], rank, 0)))
            except RuntimeError:  # Its connection has closed.
                broken.append(rank)
        if broken:
            raise self._missing(broken)
        for rank, work in pending:
            try:
                work.wait(timedelta(seconds=max(deadline - time.monotonic(), 1e-3)))
            except RuntimeError as error:
                raise self._missing([rank]) from error
        return replies

    def _missing(self, ranks: list[int]) -> TimeoutError:
        names = ("rank " if len(ranks) == 1 else "ranks ") + ", ".join(map(str, ranks))
        return TimeoutError(
            f"A call gave up on {names}, which did not come within the timeout ({self._timeout:g} s here), "
            "or has left. That call's output is NaN, and later ones are refused until every rank calls "
            "reset()."
        )
