"""A model's expert block: its router, its routed experts and its shared ones."""

import torch

from moesaic._activation import Activation
from moesaic._config import PLAIN_FORMATS
from moesaic._experts import activate, token_dtype
from moesaic._linear import Linear
from moesaic._moe import MoE
from moesaic._route import route
from moesaic.checkpoints.precision import KeepsFp32, without_autocast


class Router(KeepsFp32):
    """Chooses each token's experts by their logits, and weighs them. The settings are those of `route`."""

    weight: torch.Tensor  # [E, H]. The logits are of its type.
    bias: torch.Tensor | None  # [E], on the logits.
    selection_bias: torch.Tensor | None

    def __init__(
        self,
        weight: torch.Tensor,
        *,
        top_k: int,
        renormalize: bool,
        bias: torch.Tensor | None = None,
        selection_bias: torch.Tensor | None = None,
        scoring: str = "softmax",
        num_groups: int = 1,
        top_groups: int = 1,
        scale: float = 1.0,
    ) -> None:
        super().__init__()
        self.register_buffer("weight", weight)  # Only the experts' own state is a Parameter.
        self.register_buffer("bias", bias)
        self.register_buffer("selection_bias", selection_bias)
        self.top_k, self.renormalize, self.scoring, self.scale = top_k, renormalize, scoring, scale
        self.num_groups, self.top_groups = num_groups, top_groups

    def forward(
        self, x: torch.Tensor, input_ids: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns `topk_ids` and `topk_weights`, each [..., top_k]. Only a hash layer reads `input_ids`."""
        return route(
            self._logits(x),
            self.top_k,
            renormalize=self.renormalize,
            scoring=self.scoring,
            selection_bias=self.selection_bias,
            num_groups=self.num_groups,
            top_groups=self.top_groups,
            scale=self.scale,
        )

    def _logits(self, x: torch.Tensor) -> torch.Tensor:
        hidden, dtype, device = self.weight.shape[1], self.weight.dtype, self.weight.device
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"x is a {type(x).__name__}, but must be a torch.Tensor.")
        if x.dtype not in PLAIN_FORMATS:
            usual = dtype if dtype in PLAIN_FORMATS else torch.bfloat16
            raise TypeError(f"x is {x.dtype}, but this block takes 16-bit floats. Pass x.to({usual}).")
        if x.shape[-1:] != (hidden,):
            raise ValueError(f"x has shape {list(x.shape)}, but this block takes [..., {hidden}].")
        if x.device != device:
            raise ValueError(f"x is on {x.device}, but this block is on {device}. Pass x.to('{device}').")
        with without_autocast(device):
            return torch.nn.functional.linear(x.to(dtype), self.weight, self.bias)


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
        scores = torch.nn.functional.softplus(logits.gather(-1, ids.long()).float()).sqrt()
        return ids, scores * (self.scale / (scores.sum(-1, keepdim=True) + 1e-20))


class SharedExperts(KeepsFp32):
    """The MLP that every token takes. Its matrices are separate layers, since their formats may differ."""

    weigher: torch.Tensor | None  # [1, H]. The sigmoid of its product weighs the output.

    def __init__(
        self,
        gate: Linear | None,
        up: Linear,
        down: Linear,
        activation: Activation,
        weigher: torch.Tensor | None,
    ) -> None:
        super().__init__()
        self.gate, self.up, self.down, self.activation = gate, up, down, activation
        self.register_buffer("weigher", weigher)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate = None if self.gate is None else _apply(self.gate, x).float()
        y = _apply(self.down, activate(self.activation, gate, _apply(self.up, x).float()))
        if self.weigher is None:
            return y
        with without_autocast(x.device):
            return y * torch.nn.functional.linear(x.float(), self.weigher).sigmoid()


class MoEBlock(torch.nn.Module):
    """Maps tokens [..., H] to the block's output, of the same shape.

    `latent` is the pair of layers before and after routed experts that work at a width of their own.
    """

    to_latent: Linear | None
    from_latent: Linear | None

    def __init__(
        self,
        router: Router,
        experts: MoE,
        shared: SharedExperts | None = None,
        latent: tuple[Linear, Linear] | None = None,
    ) -> None:
        super().__init__()
        self.router = router
        self.experts = experts
        self.shared = shared
        self.to_latent, self.from_latent = latent or (None, None)

    def forward(self, x: torch.Tensor, input_ids: torch.Tensor | None = None) -> torch.Tensor:
        routing = self.router(x, input_ids)
        if self.to_latent is None or self.from_latent is None:
            y: torch.Tensor = self.experts(x, *routing)
        else:
            y = _apply(self.from_latent, _apply(self.experts, _apply(self.to_latent, x), *routing))
        return (y if self.shared is None else y.add_(self.shared(x))).to(x.dtype)


def _apply(layer: Linear | MoE, x: torch.Tensor, *routing: torch.Tensor) -> torch.Tensor:
    """In the type that the layer multiplies in. That of FP16 tokens could not hold every intermediate."""
    y: torch.Tensor = layer(x.to(token_dtype(layer.format)), *routing)
    return y
