"""A layer to measure, and an endless supply of calls to it. Everything random is seeded."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from moesaic._experts import ExpertWeights, stack_experts
from moesaic._moe import MoE
from moesaic._quantized import QuantizedTensor, quantize
from moesaic.bench.memory import require_memory
from moesaic.bench.shapes import Shape
from moesaic.checkpoints.block import Router
from moesaic.checkpoints.config import read_config
from moesaic.checkpoints.files import Checkpoint
from moesaic.checkpoints.layer import LayerReader

FORMAT = "nvfp4"
_BYTES_PER_WEIGHT = 1 / 2 + 1 / 16  # A code, and its share of a scale.


class Call(NamedTuple):
    x: torch.Tensor  # [T, H]
    topk_ids: torch.Tensor  # [T, k]
    topk_weights: torch.Tensor  # [T, k]


@dataclass
class Workload:
    shape: Shape
    device: torch.device
    weights: ExpertWeights
    layer: MoE
    router: Router | None = None  # Without one, routing is uniform.

    @cached_property
    def host_weights(self) -> ExpertWeights:
        return self.weights.to("cpu")

    @property
    def expert_bytes(self) -> int:
        """One expert's weights and scales, as a checkpoint holds them: without our padding."""
        return sum(matrices.data[0].nbytes + matrices.scales[0].nbytes for matrices in self.weights)

    def calls(self, num_tokens: int) -> Iterator[Call]:
        generator = torch.Generator(self.device).manual_seed(num_tokens)

        def gaussian(num_columns: int) -> torch.Tensor:
            return torch.randn(num_tokens, num_columns, generator=generator, device=self.device)

        x = gaussian(self.shape.hidden).bfloat16()
        while True:
            if self.router is None:
                logits, ids = gaussian(self.shape.num_experts).topk(self.shape.top_k)
                weights = logits.softmax(-1)
            else:  # A real router makes other choices only for other tokens.
                x = gaussian(self.shape.hidden).bfloat16()
                ids, weights = self.router(x)
            yield Call(x, ids.int(), weights)


def random_workload(shape: Shape, device: torch.device, engine: str | None = None) -> Workload:
    """Gaussian weights of variance 1 / K, which keeps every activation near 1."""
    _require_layer_memory(shape, device)
    generator = torch.Generator(device).manual_seed(0)

    def matrices(num_rows: int, k: int) -> QuantizedTensor:
        matrix, deviation = torch.empty(num_rows, k, device=device), 1 / math.sqrt(k)
        draws = (matrix.normal_(std=deviation, generator=generator) for _ in range(shape.num_experts))
        return stack_experts([quantize(draw, FORMAT) for draw in draws])

    weights = ExpertWeights(
        gate=matrices(shape.intermediate, shape.hidden),
        up=matrices(shape.intermediate, shape.hidden),
        down=matrices(shape.hidden, shape.intermediate),
    )
    return Workload(shape, device, weights, MoE(**weights._asdict(), engine=engine))


def checkpoint_workload(
    model: str, layer: int | None, device: torch.device, engine: str | None = None
) -> Workload:
    """One of a model's layers, by default the first that has experts, under its own router."""
    checkpoint = Checkpoint(model)
    config = read_config(checkpoint)
    layer = config.expert_layers[0] if layer is None else layer
    reader = LayerReader(checkpoint, config, layer, device)
    name = f"{model}, layer {layer}"
    shape = Shape(name, config.hidden, config.intermediate, config.num_experts, config.top_k)
    _require_layer_memory(shape, device)
    router, weights = reader.router(), reader.experts(FORMAT)
    return Workload(shape, device, weights, MoE(**weights._asdict(), engine=engine), router)


def _require_layer_memory(shape: Shape, device: torch.device) -> None:
    layer_bytes = int(shape.num_experts * shape.expert_weights * _BYTES_PER_WEIGHT)
    # The host holds the weights for the reference and, if it runs the layer, the packed ones too.
    require_memory(layer_bytes * (2 if device.type == "cpu" else 1), torch.device("cpu"), "the weights")
