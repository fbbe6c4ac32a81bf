"""`load_moe`."""

import os

import torch

from moesaic._arguments import as_name
from moesaic._experts import STORED_SCALE_FORMATS, token_dtype
from moesaic._moe import MoE
from moesaic._native import resolve_device
from moesaic._plan import plan
from moesaic.checkpoints.block import MoEBlock
from moesaic.checkpoints.config import ModelConfig, read_config
from moesaic.checkpoints.files import Checkpoint
from moesaic.checkpoints.layer import LayerReader

_WHOLE = (0, 1)


def load_moe(
    folder_or_hub_id: str | os.PathLike[str],
    *,
    layer: int,
    format: str | None = None,
    input_format: str | None = "auto",
    device: torch.device | str | None = None,
    tp: tuple[int, int] = _WHOLE,
    ep: tuple[int, int] = _WHOLE,
) -> MoEBlock:
    """Loads one expert layer of a Granite MoE or Qwen3 MoE checkpoint, with the model's own router.

    `block(x)` maps tokens [..., H] to the layer's output: BF16 or FP16 for quantised weights, and otherwise
    of the weights' type. `block.experts` is its `MoE`, and `block.router(x)` gives the ids and weights that
    it is called with.

    Args:
        folder_or_hub_id: A folder with config.json and safetensors files, or a name such as
            "Qwen/Qwen3-30B-A3B". From the hub, only the files that hold this layer are downloaded.
        layer: The layer's index in the model, from 0.
        format: What the weights are converted to, one matrix at a time: a quantised format, "bf16" or
            "fp16". None keeps a BF16 or FP16 checkpoint's own.
        input_format: What each GEMM's input is rounded to. "auto" is the checkpoint's own, which for an
            unquantised one is None. "nvfp4" and "fp8_tensor" are refused, since they need calibrated scales.
        device: Default: the CPU.
        tp: (rank, size) of a tensor-parallel split. It must be (0, 1).
        ep: (rank, size) of an expert-parallel split. It must be (0, 1).

    Raises:
        FileNotFoundError: The folder, the model or one of its files cannot be found.
        ValueError: The checkpoint is damaged, or it or an argument asks for what the layer cannot do.
    """
    for name, split in (("tp", tp), ("ep", ep)):
        if split not in (_WHOLE, list(_WHOLE)):
            raise ValueError(f"{name} is {split!r}, but only whole layers are loaded. Pass {name}=(0, 1).")
    device = resolve_device("cpu" if device is None else device)
    input_format = None if input_format == "auto" else input_format

    checkpoint = Checkpoint(folder_or_hub_id)
    config = read_config(checkpoint)
    reader = LayerReader(checkpoint, config, layer, device)
    format = reader.stored_format() if format is None else format
    check_formats(config, format, input_format, device)
    router = reader.router(token_dtype(format))
    return MoEBlock(router, MoE(**reader.experts(format)._asdict(), input_format=input_format))


def check_formats(config: ModelConfig, format: str, input_format: str | None, device: torch.device) -> None:
    """Refuses what quantising on loading cannot give. It needs no weights, so it downloads none."""
    plan(
        format=format,
        input_format=input_format,
        hidden=config.hidden,
        intermediate=config.intermediate,
        num_experts=config.num_experts,
        top_k=config.top_k,
        num_tokens=1,
        dtype=token_dtype(as_name("format", format)),
        gpu=device,
    )
    if input_format in STORED_SCALE_FORMATS:
        raise ValueError(
            f"input_format is {input_format!r}, which needs calibrated scales, but an unquantised checkpoint "
            "has none. Choose an input format that computes its own, or none."
        )
