"""`from_pretrained`: transformers' own loading, given our reading of the files and our quantiser.

transformers would hand a quantised checkpoint to its quantiser for that convention, or ignore the scales if
it has none. So it gets a config without the convention, and the tensors that will stay its own.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
import transformers

from moesaic._native import resolve_device
from moesaic._settings.config import PLAIN_FORMATS, dtype_name
from moesaic._weights.experts import PLAIN_DTYPES
from moesaic.checkpoints.config import text_fields
from moesaic.checkpoints.files import Checkpoint
from moesaic.checkpoints.schemes import read_scheme
from moesaic.integrations.transformers._config import Config, conversion_of
from moesaic.integrations.transformers._fitting import check_experts_device, count_offloaded
from moesaic.integrations.transformers._quantizer import Prepared
from moesaic.integrations.transformers._replacement import Replacement
from moesaic.integrations.transformers._skeleton import build_skeleton, generation_config, model_config

_HUB_OPTIONS = ("token", "cache_dir", "local_files_only", "force_download")
_MODEL_OPTIONS = (
    "device_map",
    "max_memory",
    "attn_implementation",
    "generation_config",
    "use_kernels",
    "kernel_config",
)
# These ask for what is so anyway, or allow what is never done.
_MOOT_OPTIONS = ("low_cpu_mem_usage", "use_safetensors", "weights_only", "trust_remote_code")


def load_model(
    name: str | os.PathLike[str],
    choices: Config,
    device: torch.device | str | None,
    experts_device: torch.device | str | None,
    revision: str | None,
    options: dict[str, Any],
) -> Any:
    hub_options, model_options, _ = (
        _take(options, keys) for keys in (_HUB_OPTIONS, _MODEL_OPTIONS, _MOOT_OPTIONS)
    )
    asked_dtype = _take(options, ("torch_dtype", "dtype")).values()
    if model_options.get("device_map") is None:
        device = resolve_device("cpu" if device is None else device)
    elif device is not None:
        raise ValueError(f"device is {device!r}, but device_map places the model too. Give one of them.")
    experts_device = check_experts_device(experts_device, device)

    checkpoint = Checkpoint(name, revision, **hub_options)
    read_scheme(checkpoint)  # What it refuses comes before what transformers does.
    dtype = _model_dtype(checkpoint, choices.format, next(iter(asked_dtype), None))
    _check_settings(checkpoint, options)
    skeleton = build_skeleton(checkpoint, model_config(checkpoint, options), dtype)
    replacement = Replacement(skeleton, checkpoint, conversion_of(choices), dtype, device)
    if isinstance(device, torch.device):  # A device_map is accelerate's to check.
        replacement.offload(
            count_offloaded(replacement, device, experts_device), pins=not choices.batch_invariant
        )
    return fill(skeleton, replacement, choices, model_options)


def fill(skeleton: Any, replacement: Replacement, choices: Config, model_options: dict[str, Any]) -> Any:
    """A model like the skeleton, with the weights of the replacement's checkpoint."""
    checkpoint = replacement.checkpoint
    with _no_progress_bar():
        model, report = type(skeleton).from_pretrained(
            None,
            config=skeleton.config,
            state_dict=replacement.the_rest(),
            dtype=replacement.dtype,
            quantization_config=Prepared(choices, replacement),
            output_loading_info=True,
            **{"generation_config": generation_config(checkpoint)} | model_options,
        )
    if report["missing_keys"]:
        raise checkpoint.missing(min(report["missing_keys"]))
    model.config.name_or_path = model.name_or_path = checkpoint.name
    return model


def _take(options: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: options.pop(key) for key in keys if key in options}


def _check_settings(checkpoint: Checkpoint, settings: dict[str, Any]) -> None:
    config = model_config(checkpoint).get_text_config(decoder=True) if settings else None
    for key in settings:
        if not hasattr(config, key) or "implementation" in key:
            raise TypeError(
                f"from_pretrained has no use for {key}. Beside its own arguments it takes dtype, "
                f"{', '.join(_MODEL_OPTIONS + _HUB_OPTIONS)}, and settings of the model's config."
            )


def _model_dtype(checkpoint: Checkpoint, format: str | None, asked: Any) -> torch.dtype:
    if asked not in (None, "auto"):
        allowed = [PLAIN_DTYPES[format]] if format in PLAIN_DTYPES else list(PLAIN_FORMATS)
        if (dtype := next((each for each in allowed if asked in (each, dtype_name(each))), None)) is None:
            names = " or ".join(map(str, allowed))
            raise ValueError(f"dtype is {asked!r}, but with format={format!r} it must be {names}.")
        return dtype
    if format is not None:
        return PLAIN_DTYPES.get(format, torch.bfloat16)
    holders = checkpoint.config, text_fields(checkpoint.config)
    stored = {fields.name(key) for fields in holders for key in ("dtype", "torch_dtype")}
    return torch.float16 if "float16" in stored else torch.bfloat16


@contextmanager
def _no_progress_bar() -> Iterator[None]:
    logging: Any = transformers.logging
    was_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            logging.enable_progress_bar()


def _refuse_to_save(*args: Any, **kwargs: Any) -> NoReturn:
    """The `save_pretrained` of models that the first release pickled, which name it in this module."""
    raise ValueError(
        "This model's weights are packed for moesaic's layers, which is no format to store. "
        "Keep the checkpoint that it was loaded from."
    )
