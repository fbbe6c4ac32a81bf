"""Layers that were pruned to numbers of experts of their own, which transformers' configs cannot say."""

import re
from typing import Any

import torch

from moesaic.integrations.transformers._experts import is_experts, sizes_of
from moesaic.integrations.transformers._routing import routing_state

_LAYER_IDX = re.compile(r"\.layers\.(\d+)\.")
_COUNTS = ("num_experts", "n_routed_experts", "num_local_experts")


def prune(model: Any, kept_experts: dict[int, int]) -> None:
    """Shrinks the experts and their routers, in a model that has no weights yet."""
    for name, experts in model.named_modules():
        if not (is_experts(experts) and (layer := _LAYER_IDX.search(name)) and int(layer[1]) in kept_experts):
            continue
        count, kept = sizes_of(experts)[0], kept_experts[int(layer[1])]
        block = model.get_submodule(name.rpartition(".")[0])
        for tensor in (*experts.parameters(), *routing_state(block).values()):
            if tensor.shape[:1] == (count,):
                tensor.data = torch.empty(kept, *tensor.shape[1:], dtype=tensor.dtype, device="meta")
        for module in block.modules():
            vars(module).update({key: kept for key in _COUNTS if vars(module).get(key) == count})
