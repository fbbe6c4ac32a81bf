"""Experts whose weights stay in host memory, and whose tokens come from a GPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from moesaic._calls.layer import Tokens
from moesaic._calls.ops import layer_for
from moesaic._modules.moe import ExpertsModule, MoE
from moesaic._native import device_spec
from moesaic._offloading.capture import Runner, between_graphs
from moesaic._offloading.pinned import copy_to_host
from moesaic._offloading.streaming import fetch
from moesaic._settings.arguments import check_tensors
from moesaic._weights.quantized import QuantizedTensor

CPU = torch.device("cpu")

# A timing would choose better, but then the same batch could get other bits on the next run. So these are
# fixed: the bytes a second that reach a GPU, and the multiply-adds a second of one thread in a large batch,
# as on a Sapphire Rapids Xeon.
_LINK_RATE = 40e9
_THREAD_RATES = {"AMX": 125e9, "AVX": 30e9, "": 10e9}  # The first that its name holds.


class OffloadedMoE(MoE):
    """A few tokens go to the CPU. For many, the weights go to the GPU, and are dropped after the call."""

    def __init__(self, moe: MoE, *, pins: bool) -> None:
        """`moe` was built for the GPU, so both devices have accepted it, with one input format."""
        ExpertsModule.__init__(self, moe._config, CPU, None, None)
        self._set_expert_map(moe.expert_map)
        self.packed.data = copy_to_host(moe.packed.data, pins=pins)

    def streams(self, num_pairs: int) -> bool:
        """Whether copying all experts should take less time than the CPU would for these (token, slot)s."""
        if self._batch_invariant:
            return False
        name = device_spec(CPU).name
        if self.input_format is not None or self.format == "fp16":  # AMX takes only BF16 tokens.
            name = name.replace("AMX", "AVX-512")
        rate = next(rate for key, rate in _THREAD_RATES.items() if key in name) * torch.get_num_threads()
        num_matrices = 2 if self.activation.kind == "relu2" else 3
        multiply_adds = num_pairs * num_matrices * self.hidden * self.intermediate
        return multiply_adds / rate > self.packed.nbytes / _LINK_RATE

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self,
        x: Tokens,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        *,
        out: torch.Tensor | None = None,
        workspace: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """As for `MoE`. With tokens on a GPU it waits for that GPU, and takes no workspace."""
        if not isinstance(x, Tokens) or x.device == self.packed.device:
            return super().forward(x, topk_ids, topk_weights, out=out, workspace=workspace)
        check_tensors(topk_ids=topk_ids, topk_weights=topk_weights, **{} if out is None else {"out": out})
        if workspace is not None:
            raise ValueError("Offloaded experts run on either device, so take no workspace. Leave it out.")
        if torch.cuda.is_current_stream_capturing():
            return self._run_on_host(x, topk_ids, topk_weights, out, between_graphs())
        if self.streams(topk_ids.numel()):
            layer, packed = layer_for(self._layer.recipe_text, x.device), fetch(self, x.device)
            expert_map = None if self.expert_map is None else self.expert_map.to(x.device)
            return layer.run_moe(packed, expert_map, x, topk_ids, topk_weights, out, None)
        return self._run_on_host(x, topk_ids, topk_weights, out, lambda call: call())

    def _run_on_host(
        self, x: Tokens, ids: torch.Tensor, weights: torch.Tensor, out: torch.Tensor | None, run: Runner
    ) -> torch.Tensor:
        """Copies that do not block go through pinned memory, so one wait serves them all."""
        gpu = x.device
        dtype = x.dtype if isinstance(x, torch.Tensor) else self._layer.dtype if out is None else out.dtype
        shape = (*x.shape[:-1], self.hidden)
        if out is not None and (out.shape, out.dtype, out.device) != (shape, dtype, gpu):
            raise ValueError(
                f"out is {out.dtype} {list(out.shape)} on {out.device}, but must be {dtype} {list(shape)} "
                f"on {gpu}. Leave it out."
            )
        x = x._map(_to_host) if isinstance(x, QuantizedTensor) else _to_host(x)
        y = torch.empty(shape, dtype=dtype, device=CPU, pin_memory=True)
        run(partial(self._run_once_copied, gpu, x, _to_host(ids), _to_host(weights), out=y))
        return y.to(gpu, non_blocking=True) if out is None else out.copy_(y, non_blocking=True)

    def _run_once_copied(self, gpu: torch.device, *inputs: Any, out: torch.Tensor) -> None:
        # torch's sync debug mode allows this kind of wait, so it finds only those that would spoil a capture.
        torch.cuda.current_stream(gpu).record_event().synchronize()
        super().forward(*inputs, out=out)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """It stays where it is when the model is moved."""
        return super()._apply(fn, recurse) if fn(self.packed.new_empty(0)).is_cpu else self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.packed.is_cpu and not self._batch_invariant and torch.cuda.is_available():
            self.packed.data = copy_to_host(self.packed.data, pins=True)


def _to_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to(CPU, non_blocking=True)
