"""Gives Llama 4's experts the common interface. Its own block runs every expert on every token."""

import functools
from typing import Any

import torch

_INTERFACE = {"has_gate": True, "has_bias": False, "is_transposed": True, "is_concatenated": True}


def adapt_llama4(model: Any) -> None:
    for block in model.modules():
        if type(block).__name__ == "Llama4TextMoe":
            experts = block.experts
            vars(experts).update(_INTERFACE, config=model.config.get_text_config())
            experts._apply_gate = functools.partial(_apply_gate, experts.act_fn)
            block.forward = functools.partial(_forward, block)


def _apply_gate(activation: torch.nn.Module, gate_up: torch.Tensor) -> Any:
    gate, up = gate_up.chunk(2, dim=-1)
    return activation(gate) * up


def _forward(block: Any, hidden_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A score scales an expert's input, not its output, so each choice is a token of its own."""
    x = hidden_states.reshape(-1, hidden_states.shape[-1])
    scores, logits = block.router(x)
    weights, ids = (each[..., None] for each in scores.topk(block.top_k))
    routed = block.experts(x[:, None] * weights, ids, torch.ones_like(weights))
    return block.shared_expert(x) + routed.sum(1), logits
