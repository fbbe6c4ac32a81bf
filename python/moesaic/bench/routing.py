"""How tokens choose their experts."""

import torch

UNIFORM, SKEWED = "uniform", "skewed"
ROUTINGS = (UNIFORM, SKEWED)


def check_routings(routings: list[str]) -> None:
    if unknown := [routing for routing in routings if routing not in ROUTINGS]:
        raise ValueError(f"--routing has {unknown[0]!r}, but takes {' and '.join(ROUTINGS)}.")


def choose_experts(logits: torch.Tensor, top_k: int, routing: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Distinct ids and their weights, each [T, k], from standard Gaussian logits [T, E].

    Under skewed routing, an expert's chance falls as one over its place in a fixed random order.
    """
    keys = logits
    if routing == SKEWED:
        generator = torch.Generator(logits.device).manual_seed(0)
        places = torch.empty_like(logits[0]).normal_(generator=generator).argsort() + 1
        # Gumbel's way to draw without replacement.
        keys = -(-torch.special.log_ndtr(logits)).log() - places.log()
    ids = keys.topk(top_k).indices
    return ids.int(), logits.gather(1, ids).softmax(-1)
