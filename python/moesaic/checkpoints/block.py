"""The router of DeepSeek-V4's hash layers. The first release's pickles also look here for other classes."""

import torch

from moesaic._modules.block import MoEBlock
from moesaic._modules.linear_mlp import LinearMlp as SharedExperts
from moesaic._modules.router import Router

__all__ = ["HashRouter", "MoEBlock", "Router", "SharedExperts"]


class HashRouter(Router):
    """That of DeepSeek-V4's first layers, which look a token's experts up, and only weigh them by logits."""

    table: torch.Tensor  # int32 [vocabulary, top_k]

    def __init__(self, weight: torch.Tensor, table: torch.Tensor, *, scale: float) -> None:
        super().__init__(weight, top_k=table.shape[1], renormalize=True, scoring="sqrtsoftplus", scale=scale)
        self.register_buffer("table", table)

    def forward(
        self, x: torch.Tensor, input_ids: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        logits = self._logits(x)
        if not isinstance(input_ids, torch.Tensor) or input_ids.shape != x.shape[:-1]:
            raise ValueError(
                "This layer looks its experts up by token. Call it as block(x, input_ids), "
                f"with ids of shape {list(x.shape[:-1])}."
            )
        ids = torch.nn.functional.embedding(input_ids, self.table)
        # Here torch may round by a token's place in the batch. In FP64 that is lost in the last rounding.
        chosen = logits.gather(-1, ids.long())
        scores = torch.nn.functional.softplus(chosen.double() if self.batch_invariant else chosen).sqrt()
        return ids, (scores * (self.scale / (scores.sum(-1, keepdim=True) + 1e-20))).float()
