"""`load_moe`."""

import os

import torch

from moesaic._calls.plan import plan
from moesaic._modules.block import MoEBlock
from moesaic._modules.packed import make_batch_invariant
from moesaic._native import resolve_device
from moesaic._settings.arguments import as_flag, as_name
from moesaic._weights.experts import token_dtype
from moesaic.checkpoints.config import ExpertsConfig, read_config
from moesaic.checkpoints.dense import check_dense_format
from moesaic.checkpoints.files import Checkpoint
from moesaic.checkpoints.inputs import AUTO
from moesaic.checkpoints.layer import LayerReader
from moesaic.checkpoints.progress import progress_bar
from moesaic.checkpoints.share import as_split, find_share


def load_moe(
    folder_or_hub_id: str | os.PathLike[str],
    *,
    layer: int,
    format: str | None = None,
    input_format: str | None = "auto",
    device: torch.device | str | None = None,
    tp: tuple[int, int] = (0, 1),
    ep: tuple[int, int] = (0, 1),
    dense_format: str | None = None,
    revision: str | None = None,
    batch_invariant: bool = False,
) -> MoEBlock:
    """Loads one expert layer of a checkpoint, quantised or not, with its router and shared experts.

    `block(x)` maps tokens [..., H] to the layer's output: BF16 or FP16 for quantised weights, and otherwise
    of the weights' type. `block.experts` is its `MoE`, and `block.router(x)` gives the ids and weights that
    it is called with. DeepSeek-V4's hash layers are called as `block(x, input_ids)`.

    With `tp`, `ep` or both, only this rank's share is read. The router is whole, `block(x)` is this rank's
    part of the output, and the caller adds up the ranks' parts.

    Args:
        folder_or_hub_id: A folder with config.json and safetensors files, or a name such as
            "Qwen/Qwen3-30B-A3B". From the hub, only the files that hold the share are downloaded.
        layer: The layer's index in the model, from 0.
        format: What the routed experts are converted to as they are read: a quantised format, "bf16" or
            "fp16". None keeps the stored one. Naming another quantises quantised weights again.
        input_format: What the input of each of their GEMMs is rounded to. "auto" is the checkpoint's own
            where the device has tensor cores for it, and otherwise None. "nvfp4" and "fp8_tensor" need the
            checkpoint's calibrated scales.
        device: Default: the CPU.
        tp: (rank, size) of a split of the intermediate size, in runs of the format's whole scale blocks, the
            longer runs first. Stored codes and scales are kept. In quantising, a scale that would span ranks
            is computed from this rank's slice alone: the one for a matrix in nvfp4 and fp8_tensor, and those
            for down's rows in fp8_channel. So in these formats the weights round differently for each size.
        ep: (rank, size) of a split of the experts, in consecutive runs, the longer runs first.
            `block.experts` holds only this rank's, and its `expert_map` takes the global ids.
        dense_format: What shared experts and latent projections are quantised to, if they are not yet.
        revision: A branch, tag or commit on the hub. Default: main.
        batch_invariant: As for `MoE`, for the whole block.

    Raises:
        FileNotFoundError: The folder, the model or one of its files cannot be found.
        ValueError: The checkpoint is damaged, or it or an argument asks for what the layer cannot do, such
            as a split that leaves a rank nothing.
    """
    tp, ep = as_split("tp", tp), as_split("ep", ep)
    device = resolve_device("cpu" if device is None else device)
    check_dense_format(dense_format)
    batch_invariant = as_flag("batch_invariant", batch_invariant)

    checkpoint = Checkpoint(folder_or_hub_id, revision)
    config = read_config(checkpoint).of_layer(layer)
    reader = LayerReader(checkpoint, config, layer, device, tp=tp, ep=ep)
    find_share(config, format, tp=tp, ep=ep)  # What it refuses needs no weights, so none is downloaded.
    format = reader.stored_format() if format is None else format
    check_runnable(config, format, input_format, device)

    dtype = token_dtype(format)
    router = reader.router(dtype)
    with progress_bar(f"Loading layer {layer}", reader.num_matrices) as advance:
        experts = reader.moe(format, input_format, advance)
    dense = dense_format, input_format, dtype
    shared, latent = reader.shared(*dense), reader.latent(*dense)
    if batch_invariant:
        make_batch_invariant(torch.nn.ModuleList(filter(None, (experts, shared, *(latent or ())))))
    return MoEBlock(router, experts, shared, latent)


def check_runnable(
    config: ExpertsConfig, format: str, input_format: str | None, device: torch.device | str
) -> None:
    """Refuses experts that no layer can run. It needs no weights, so it downloads none."""
    plan(
        format=format,
        input_format=None if input_format == AUTO else input_format,
        hidden=config.expert_hidden,
        intermediate=config.intermediate,
        num_experts=config.num_experts,
        top_k=config.top_k,
        activation=config.activation,
        num_tokens=1,
        dtype=token_dtype(as_name("format", format)),
        gpu=device,
    )
