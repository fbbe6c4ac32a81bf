"""moesaic in transformers models. Importing this registers `experts_implementation="moesaic"`.

transformers takes seconds to import and is optional, so only the modules that are imported late use it.
"""

import os
from typing import Any

import torch

from moesaic.integrations.transformers._config import Config
from moesaic.integrations.transformers._registration import register_when_imported

__all__ = ["Config", "from_pretrained"]

register_when_imported()


def from_pretrained(
    name: str | os.PathLike[str],
    format: str | None = None,
    *,
    dense_format: str | None = None,
    input_format: str | None = "auto",
    device: torch.device | str | None = None,
    revision: str | None = None,
    batch_invariant: bool = False,
    fuse_shared_experts: bool = False,
    experts_device: torch.device | str | None = None,
    **options: Any,
) -> Any:
    """Returns transformers' causal language model, with our expert and linear layers, for inference.

    The weights are read a layer at a time, and quantised ones are never expanded.

    Args:
        name: A folder with config.json and safetensors files, or a name such as "Qwen/Qwen3-30B-A3B".
        format: What the routed experts are converted to: a quantised format, "bf16" or "fp16". In a model
            without experts, the linear layers but the output head. None keeps the stored one.
        dense_format: What the linear layers that would stay in 16 bits are quantised to, the output head
            among them. Routers never are.
        input_format: What those that `format` covers round their inputs to. "auto" is the checkpoint's own
            where the device has tensor cores for it, and otherwise None.
        device: Default: the CPU.
        revision: A branch, tag or commit on the hub. Default: main.
        batch_invariant: As for `MoE`. It binds our layers and blocks, and not the model's attention or norms.
        fuse_shared_experts: Whether shared experts become `SharedExperts`, which run with the routed ones.
            Their linear layers then leave the model and its state dict, and it has no `save_pretrained`.
        experts_device: With a GPU as `device`, "cpu" keeps the routed experts in host memory, and "auto" only
            those of the layers that do not fit. A few tokens go to the CPU. For a long prompt the weights are
            streamed to the GPU instead, unless `batch_invariant` is set.
        options: Those of transformers' `from_pretrained`, such as `device_map`, `attn_implementation`,
            `dtype` and `token`, and settings that replace those of the model's config.

    Raises:
        FileNotFoundError: The folder, the model or one of its files cannot be found.
        ValueError: The checkpoint is damaged, or it or an argument asks for what the layers cannot do.
        TypeError: One of the `options` would have no effect.
        MemoryError, torch.OutOfMemoryError: The host or the GPU has too little free. Nothing was loaded.
    """
    config = Config(format, dense_format, input_format, batch_invariant, fuse_shared_experts)
    from moesaic.integrations.transformers._loading import load_model

    return load_model(name, config, device, experts_device, revision, options)
