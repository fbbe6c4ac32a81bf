"""Reads one layer's tensors, holding each to the config and quantising one matrix at a time."""

import torch

from moesaic._experts import ExpertWeights, stack_experts
from moesaic._quantized import QuantizedTensor, quantize
from moesaic.checkpoints.block import Router
from moesaic.checkpoints.config import ModelConfig
from moesaic.checkpoints.families import Matrix
from moesaic.checkpoints.files import Checkpoint

_PLAIN_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class LayerReader:
    def __init__(self, checkpoint: Checkpoint, config: ModelConfig, layer: int, device: torch.device) -> None:
        config.check_layer(layer)
        self._checkpoint = checkpoint
        self._config = config
        self._prefix = config.family.prefix.format(layer=layer)
        self._device = device

    def router(self) -> Router:
        config = self._config
        key = self._prefix + config.family.router
        stored = self._tensor(key, [config.num_experts, config.hidden])
        weight = stored.to(self._device, torch.bfloat16, copy=True)  # Lets go of the file.
        if not weight.isfinite().all():
            raise ValueError(f"{key} of {self._checkpoint.name} holds NaN or infinity. Fetch it again.")
        return Router(weight, top_k=config.top_k, renormalize=config.renormalize)

    def experts(self, format: str) -> ExpertWeights:
        family, hidden, intermediate = self._config.family, self._config.hidden, self._config.intermediate

        def read(matrix: Matrix, num_rows: int, k: int) -> QuantizedTensor:
            experts = range(self._config.num_experts)
            return stack_experts([self._quantize(matrix, idx, num_rows, k, format) for idx in experts])

        return ExpertWeights(
            gate=read(family.gate, intermediate, hidden),
            up=read(family.up, intermediate, hidden),
            down=read(family.down, hidden, intermediate),
        )

    def _quantize(
        self, matrix: Matrix, expert_idx: int, num_rows: int, k: int, format: str
    ) -> QuantizedTensor:
        key = self._prefix + matrix.key.format(expert=expert_idx)
        shape = [matrix.num_parts * num_rows, k]
        if matrix.is_per_expert:
            parts = self._tensor(key, shape)
        else:
            parts = self._tensor(key, [self._config.num_experts, *shape])[expert_idx]
        try:
            return quantize(parts.split(num_rows)[matrix.part_idx].to(self._device), format)
        except ValueError as error:
            raise ValueError(f"Cannot quantise expert {expert_idx} of {key}: {error}") from error

    def _tensor(self, key: str, shape: list[int]) -> torch.Tensor:
        tensor = self._checkpoint.tensor(key)
        if tensor.dtype not in _PLAIN_DTYPES:
            raise ValueError(
                f"{key} of {self._checkpoint.name} is {tensor.dtype}, but must be BF16, FP16 or FP32. "
                "If the checkpoint is already quantised, load the model that it was made from."
            )
        if list(tensor.shape) != shape:
            raise ValueError(
                f"{key} of {self._checkpoint.name} has shape {list(tensor.shape)}, but its config implies "
                f"{shape}. Use the config that came with these weights."
            )
        return tensor
