"""`load_moe`."""

import os

import torch

from moesaic._moe import MoE
from moesaic._native import resolve_device
from moesaic._plan import supports
from moesaic.checkpoints.block import MoEBlock
from moesaic.checkpoints.config import read_config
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

    `block(x)` maps BF16 tokens [..., H] to the layer's output. `block.experts` is its `MoE`, and
    `block.router(x)` gives the ids and weights that it is called with.

    Args:
        folder_or_hub_id: A folder with config.json and safetensors files, or a name such as
            "Qwen/Qwen3-30B-A3B". From the hub, only the files that hold this layer are downloaded.
        layer: The layer's index in the model, from 0.
        format: What the weights are quantised to, one matrix at a time. It must be "nvfp4": None, which
            keeps the stored format, is refused, since the layer runs no format that can be read.
        input_format: "auto" or None. Either way the tokens stay in BF16.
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
    if format is None:
        raise ValueError(
            "format is None, which keeps the stored format, but only unquantised checkpoints are read, "
            'and the layer runs only NVFP4. Pass format="nvfp4" to quantise on loading.'
        )
    device = resolve_device("cpu" if device is None else device)
    input_format = None if input_format == "auto" else input_format

    checkpoint = Checkpoint(folder_or_hub_id)
    config = read_config(checkpoint)
    reader = LayerReader(checkpoint, config, layer, device)
    # Asked before any weights are downloaded.
    is_supported, reason = supports(
        format=format,
        input_format=input_format,
        hidden=config.hidden,
        intermediate=config.intermediate,
        num_experts=config.num_experts,
        top_k=config.top_k,
        num_tokens=1,
        gpu=device,
    )
    if not is_supported:
        raise ValueError(reason)
    return MoEBlock(reader.router(), MoE(**reader.experts(format)._asdict(), input_format=input_format))
