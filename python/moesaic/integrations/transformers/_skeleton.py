"""transformers' model of a checkpoint, without weights, and its names for the checkpoint's tensors."""

from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from moesaic.checkpoints.config import MAX_LAYERS, text_fields
from moesaic.checkpoints.files import Checkpoint

_GENERATION_FILE = "generation_config.json"
_NAMES = ("model_type", "hidden_act", "mlp_hidden_act", "dtype", "torch_dtype")


def model_config(checkpoint: Checkpoint) -> Any:
    """From what we parsed, so that transformers takes every file that we do."""
    fields = checkpoint.config
    if (model_type := fields.name("model_type")) not in transformers.CONFIG_MAPPING:
        raise fields.refusal(
            "model_type",
            f"one that transformers {transformers.__version__} has, since no code is run from a checkpoint",
        )
    text_fields(fields).size("num_hidden_layers", default=1, most=MAX_LAYERS)
    try:
        return transformers.CONFIG_MAPPING[model_type].from_dict(_cleaned(fields.values))
    except Exception as error:  # Its checks raise classes of their own.
        raise ValueError(f"transformers refuses {fields.source}: {error}") from error


def generation_config(checkpoint: Checkpoint) -> Any:
    if not checkpoint.has_file(_GENERATION_FILE):
        return None
    fields = checkpoint.read_fields(_GENERATION_FILE)
    try:
        return transformers.GenerationConfig.from_dict(fields.values)
    except Exception as error:
        raise ValueError(f"transformers refuses {fields.source}: {error}") from error


def _cleaned(values: dict[str, Any]) -> dict[str, Any]:
    """The quantisation is ours to read, and an implementation's name could be that of code on the hub."""
    cleaned: dict[str, Any] = {}
    for key, value in values.items():
        if key in ("quantization_config", "auto_map") or "implementation" in key:
            continue
        if key in _NAMES and isinstance(value, str):
            value = value.strip().lower()
        cleaned[key] = _cleaned(value) if isinstance(value, dict) else value
    return cleaned


class Skeleton:
    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
        config = model_config(checkpoint)
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise checkpoint.config.refusal("model_type", "that of a causal language model")
        factory: Any = transformers.AutoModelForCausalLM
        try:
            with torch.device("meta"):
                self.model = factory.from_config(config, dtype=dtype)
        except Exception as error:
            raise ValueError(
                f"transformers cannot build a model from {checkpoint.config.source}: {error!r}"
            ) from error
        self.state: dict[str, torch.Tensor] = self.model.state_dict()
        transforms = get_model_conversion_mapping(self.model)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]

    def target_of(self, key: str) -> tuple[str | None, bool]:
        """The entry of the state that a tensor goes to, if any, and whether it goes there as it is."""
        prefix = self.model.base_model_prefix
        for renamings, converters in ((self._renamings, self._converters), ([], [])):
            target, converter = rename_source_key(key, renamings, converters, prefix, self.state)
            if target in self.state:
                return target, converter is None
        return None, False
