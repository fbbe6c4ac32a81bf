"""moesaic in transformers models. Importing this registers `experts_implementation="moesaic"`.

transformers takes seconds to import and is optional, so only the modules that are imported late use it.
"""

import importlib.util
import os
from typing import Any

import torch

from moesaic.integrations.transformers._registration import register_when_imported

__all__ = ["from_pretrained"]

_OLDEST_RELEASE = "5.17"

register_when_imported()


def from_pretrained(
    name: str | os.PathLike[str],
    format: str | None = None,
    *,
    dense_format: str | None = None,
    input_format: str | None = "auto",
    device: torch.device | str | None = None,
    revision: str | None = None,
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

    Raises:
        FileNotFoundError: The folder, the model or one of its files cannot be found.
        ValueError: The checkpoint is damaged, or it or an argument asks for what the layers cannot do.
    """
    require_transformers()
    from moesaic.integrations.transformers._loading import load_model

    return load_model(name, format, dense_format, input_format, device, revision)


def require_transformers() -> None:
    if importlib.util.find_spec("transformers") is None:
        found = "it is not installed"
    else:
        from transformers import __version__

        if list(map(int, __version__.split(".")[:2])) >= list(map(int, _OLDEST_RELEASE.split("."))):
            return
        found = f"this is {__version__}"
    raise ModuleNotFoundError(
        f"Whole models need transformers {_OLDEST_RELEASE} or later, but {found}. "
        f"Run `pip install 'transformers>={_OLDEST_RELEASE}'`.",
        name="transformers",
    )
