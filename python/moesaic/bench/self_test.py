"""Holds an engine to the formulas, on small layers.

The weights, the tokens and the answers are all made on the CPU, so a GPU has no part in judging itself.
"""

import math
from functools import cache

import torch

from moesaic._calls.layer import Layer
from moesaic._native import GPU_ENGINES
from moesaic._reference import relative_l2
from moesaic._settings.config import LinearConfig
from moesaic.bench.formats import INPUT_FORMATS, WEIGHT_FORMATS, Formats
from moesaic.bench.shapes import ExpertShape, LinearShape, Shape
from moesaic.bench.workload import Call, Workload, random_workload

# By the type of device. A fault ends all use of a GPU, so the engine that has run on the fewest goes last.
ENGINES = {"cpu": ("cpu",), "cuda": GPU_ENGINES}

# More than any engine serves: `why_not_served` says which.
CANDIDATES = [Formats(weights, inputs) for weights in WEIGHT_FORMATS for inputs in INPUT_FORMATS]

_EXPERTS = ExpertShape("MoE", hidden=384, intermediate=256, num_experts=3, top_k=2)
_LINEAR = LinearShape("Linear", out_features=384, in_features=640)
SHAPES = (_EXPERTS, _LINEAR)
_BATCH_SIZES = (7, 150)  # A narrow tile and a wide one, neither of them full.


def why_not_served(device: torch.device, engine: str, formats: Formats) -> str | None:
    """Asks without weights, so that a refusal of their values is never taken for a missing engine."""
    try:
        Layer(LinearConfig(*formats, _LINEAR.in_features, _LINEAR.out_features), device, engine)
    except ValueError as error:
        return str(error)
    return None


def worst_error(shape: Shape, formats: Formats, device: torch.device, engine: str) -> float:
    """Relative L2, over all tokens of a batch. It is infinite if any output is not finite."""
    workload, answers = _solved(shape, formats)
    layer = workload.layer_on(device, engine)
    errors = []
    for call, expected in answers:
        out = torch.full(expected.shape, torch.nan, dtype=formats.dtype).to(device)
        layer(*(tensor.to(device) for tensor in (call.x, *call.routing)), out=out)
        errors.append(relative_l2(out, expected))
    return max(errors) if all(map(math.isfinite, errors)) else math.inf


@cache
def _solved(shape: Shape, formats: Formats) -> tuple[Workload, list[tuple[Call, torch.Tensor]]]:
    workload = random_workload(shape, formats, torch.device("cpu"))
    calls = [next(workload.calls(num_tokens)) for num_tokens in _BATCH_SIZES]
    return workload, [(call, workload.expected(call)) for call in calls]
