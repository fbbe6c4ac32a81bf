"""A router, as a torch module."""

from numbers import Real
from typing import Any

import torch
from torch.compiler import is_compiling

from moesaic._calls.ops import operator
from moesaic._calls.route import route
from moesaic._modules.precision import KeepsFp32, without_autocast
from moesaic._native import lib
from moesaic._settings.arguments import as_flag, as_integer, as_name, check_tensors
from moesaic._settings.config import PLAIN_FORMATS

# On an H200, cuBLAS multiplies larger batches faster than we do.
_MAX_OWN_TOKENS = 128


class Router(KeepsFp32):
    """Chooses each token's experts by their FP32 logits, and weighs them.

    Args:
        weight: float32, bfloat16 or float16 [E, H]. Like the biases, it is kept as a buffer and not copied,
            so it may be rewritten in place.
        bias: [E], on the logits.
        batch_invariant: As for MoE. In a block, it follows the experts'.
        The others: Those of `route`.
    """

    weight: torch.Tensor
    bias: torch.Tensor | None
    selection_bias: torch.Tensor | None
    top_k: int
    renormalize: bool
    scoring: str
    num_groups: int
    top_groups: int
    scale: float
    batch_invariant = False  # For one that was pickled without it.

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
        batch_invariant: bool = False,
    ) -> None:
        super().__init__()
        check_tensors(weight=weight)
        for name, tensor in {"weight": weight, "bias": bias, "selection_bias": selection_bias}.items():
            self.register_buffer(name, as_buffer(name, tensor))  # Only the experts' own state is a Parameter.
        if isinstance(scale, bool) or not isinstance(scale, Real):
            raise TypeError(f"scale is {scale!r}, but must be a number.")
        self.top_k, self.renormalize = as_integer("top_k", top_k), as_flag("renormalize", renormalize)
        self.scoring, self.scale = as_name("scoring", scoring), float(scale)
        self.num_groups, self.top_groups = (
            as_integer("num_groups", num_groups),
            as_integer("top_groups", top_groups),
        )
        self.batch_invariant = as_flag("batch_invariant", batch_invariant)
        if weight.ndim != 2:
            raise ValueError(f"weight has shape {list(weight.shape)}, but must be [experts, hidden].")
        # A call on no tokens refuses whatever any call would.
        Router.forward(self, weight.new_empty(0, weight.shape[1], dtype=torch.bfloat16))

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

    def extra_repr(self) -> str:
        return f"num_experts={len(self.weight)}, top_k={self.top_k}, scoring={self.scoring}"

    def _logits(self, x: torch.Tensor) -> torch.Tensor:
        check_tokens(x, self.weight.shape[1], self.weight.dtype, self.weight.device)
        return logits_of(x, self.weight, self.bias, self.batch_invariant)


def as_buffer(name: str, tensor: Any) -> torch.Tensor | None:
    """The same memory, as DLPack would describe it."""
    if tensor is None:
        return None
    check_tensors(**{name: tensor})
    return torch.detach(tensor).resolve_neg()


def check_tokens(x: Any, hidden: int, dtype: torch.dtype, device: torch.device) -> None:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"x is a {type(x).__name__}, but must be a torch.Tensor.")
    if x.dtype not in PLAIN_FORMATS:
        usual = dtype if dtype in PLAIN_FORMATS else torch.bfloat16
        raise TypeError(f"x is {x.dtype}, but this block takes 16-bit floats. Pass x.to({usual}).")
    if x.shape[-1:] != (hidden,):
        raise ValueError(f"x has shape {list(x.shape)}, but this block takes [..., {hidden}].")
    if x.device != device:
        raise ValueError(f"x is on {x.device}, but this block is on {device}. Pass x.to('{device}').")


def logits_of(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, batch_invariant: bool
) -> torch.Tensor:
    rows = x.detach().resolve_neg().reshape(-1, x.shape[-1])
    logits = rows.new_empty(rows.shape[0], weight.shape[0], dtype=torch.float32)
    (torch.ops.moesaic.logits if is_compiling() else _logits)(rows, weight, bias, batch_invariant, logits)
    return logits.view(*x.shape[:-1], weight.shape[0])


def is_left_to_cublas(num_tokens: int, device: torch.device, batch_invariant: bool) -> bool:
    return num_tokens > _MAX_OWN_TOKENS and device.type == "cuda" and not batch_invariant


def multiply_in_cublas(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, logits: torch.Tensor
) -> None:
    with without_autocast(x.device):
        if weight.dtype == x.dtype:
            torch.mm(x, weight.t(), out_dtype=torch.float32, out=logits)
        else:
            torch.mm(x.float(), weight.float().t(), out=logits)
    if bias is not None:
        logits += bias


@operator("logits", "Tensor x, Tensor weight, Tensor? bias, bool batch_invariant, Tensor(a!) logits")
def _logits(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    batch_invariant: bool,
    logits: torch.Tensor,
) -> None:
    if is_left_to_cublas(len(x), x.device, batch_invariant):
        multiply_in_cublas(x, weight, bias, logits)
    else:
        lib.router_logits(x, weight, bias, logits)
