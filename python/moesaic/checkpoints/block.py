"""A model's expert block: its router, then its experts."""

import torch

from moesaic._config import PLAIN_FORMATS
from moesaic._moe import MoE
from moesaic._route import route


class Router(torch.nn.Module):
    """Chooses each token's experts by their logits, and weighs them by a softmax."""

    weight: torch.Tensor  # [E, H]

    def __init__(self, weight: torch.Tensor, *, top_k: int, renormalize: bool) -> None:
        super().__init__()
        self.register_buffer("weight", weight)  # Only the experts' own state is a Parameter.
        self.top_k = top_k
        self.renormalize = renormalize

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns `topk_ids` and `topk_weights`, each [..., top_k]."""
        self._check(x)
        logits = torch.nn.functional.linear(x.to(self.weight.dtype), self.weight)
        return route(logits, self.top_k, renormalize=self.renormalize)

    def _check(self, x: torch.Tensor) -> None:
        hidden, dtype, device = self.weight.shape[1], self.weight.dtype, self.weight.device
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"x is a {type(x).__name__}, but must be a torch.Tensor.")
        if x.dtype not in PLAIN_FORMATS:
            raise TypeError(f"x is {x.dtype}, but this block takes 16-bit floats. Pass x.to({dtype}).")
        if x.shape[-1:] != (hidden,):
            raise ValueError(f"x has shape {list(x.shape)}, but this block takes [..., {hidden}].")
        if x.device != device:
            raise ValueError(f"x is on {x.device}, but this block is on {device}. Pass x.to('{device}').")


class MoEBlock(torch.nn.Module):
    """Maps tokens [..., H] to the block's output, of the same shape."""

    def __init__(self, router: Router, experts: MoE) -> None:
        super().__init__()
        self.router = router
        self.experts = experts

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = self.experts(x, *self.router(x))
        return y
