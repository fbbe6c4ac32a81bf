"""transformers' model of a checkpoint, without weights."""

import re
from typing import Any, NoReturn

import torch
import transformers

from moesaic.checkpoints.config import MAX_LAYERS, model_type, text_fields
from moesaic.checkpoints.files import Checkpoint

GENERATION_FILE = "generation_config.json"
_NAMES = ("model_type", "hidden_act", "mlp_hidden_act", "dtype", "torch_dtype")
_OTHER_SENSES = re.compile(r"vis(ion|ual)|image|video|audio|modal|projector|connector|merger")


def model_config(checkpoint: Checkpoint, settings: dict[str, Any] | None = None) -> Any:
    """From what we parsed, so that transformers takes every file that we do. `settings` come first."""
    fields = checkpoint.config
    if (name := model_type(fields)) not in transformers.CONFIG_MAPPING:
        raise fields.refusal(
            "model_type",
            f"one that transformers {transformers.__version__} has, since no code is run from a checkpoint",
        )
    text_fields(fields).size("num_hidden_layers", default=1, most=MAX_LAYERS)
    values: dict[str, Any] = _cleaned(fields.values) | {"model_type": name}
    if "text_config" in values and text_fields(fields).values:
        text = values["text_config"] = values["text_config"] | (settings or {})
        if values.get("tie_word_embeddings") is True:  # The language model may be built from its own config.
            text["tie_word_embeddings"] = True
    try:
        return transformers.CONFIG_MAPPING[name].from_dict(values | (settings or {}))
    except Exception as error:  # Its checks raise classes of their own.
        raise ValueError(f"transformers refuses {fields.source}: {error}") from error


def generation_config(checkpoint: Checkpoint) -> Any:
    if not checkpoint.has_file(GENERATION_FILE):
        return None
    fields = checkpoint.read_fields(GENERATION_FILE)
    try:
        return transformers.GenerationConfig.from_dict(fields.values | {"use_mtp": None})
    except Exception as error:
        raise ValueError(f"transformers refuses {fields.source}: {error}") from error


def _cleaned(values: dict[str, Any]) -> dict[str, Any]:
    """The quantisation is ours to read, and an implementation's name could be that of code on the hub.

    `use_mtp` would have `generate` look for draft layers, which are not loaded.
    """
    cleaned: dict[str, Any] = {}
    for key, value in values.items():
        if key in ("quantization_config", "auto_map", "use_mtp") or "implementation" in key:
            continue
        if key in _NAMES and isinstance(value, str):
            value = value.strip().lower()
        cleaned[key] = _cleaned(value) if isinstance(value, dict) else value
    return cleaned


def build_skeleton(checkpoint: Checkpoint, config: Any, dtype: torch.dtype) -> Any:
    factory: Any = transformers.AutoModelForCausalLM
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        factory = transformers.AutoModelForImageTextToText
        model_class: Any = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), object)
        if config.is_encoder_decoder or not issubclass(model_class, transformers.GenerationMixin):
            raise checkpoint.config.refusal(
                "model_type", "that of a causal language model, which may also see"
            )
    try:
        with torch.device("meta"):
            return factory.from_config(config, dtype=dtype)
    except Exception as error:
        raise ValueError(
            f"transformers cannot build a model from {checkpoint.config.source}: {error!r}"
        ) from error


def find_towers(model: Any) -> list[str]:
    """The modules beside a language model that serve its images and sounds."""
    if model.config.get_text_config(decoder=True) is model.config:
        return []
    decoder = model.get_decoder()
    path = next(name for name, module in model.named_modules() if module is decoder).split(".")
    towers = []
    for depth, step in enumerate(filter(None, path)):
        for name, module in model.get_submodule(".".join(path[:depth])).named_children():
            if name != step and (
                isinstance(module, transformers.PreTrainedModel) or _OTHER_SENSES.search(name)
            ):
                towers.append(".".join([*path[:depth], name]))
    return towers


class NotLoaded(torch.nn.Module):
    """In the place of a tower."""

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(
            "moesaic.from_pretrained loads only the language model, which takes text alone. For the whole "
            "model, give transformers' from_pretrained quantization_config=moesaic.Config()."
        )
