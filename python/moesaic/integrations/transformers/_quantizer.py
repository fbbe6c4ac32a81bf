"""moesaic as one of transformers' quantisers, under its own name."""

import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer

from moesaic._settings.config import PLAIN_FORMATS
from moesaic._weights.experts import PLAIN_DTYPES
from moesaic.checkpoints.files import Shards
from moesaic.checkpoints.modules import is_quantized
from moesaic.integrations.transformers._blocks import fuse_blocks
from moesaic.integrations.transformers._config import Config, conversion_of
from moesaic.integrations.transformers._replacement import Replacement


@dataclass
class Prepared:
    """What `moesaic.from_pretrained` gives transformers in place of a `Config`, having read the files."""

    config: Config
    replacement: Replacement
    quant_method: str = field(default=Config.quant_method, init=False)

    def __deepcopy__(self, memo: dict[int, Any]) -> Config:
        return self.config  # The model's config is a copy, and must not keep the files open.


@register_quantizer(Config.quant_method)
class Quantizer(HfQuantizer):
    quantization_config: Any

    def __init__(self, quantization_config: Any, **kwargs: Any) -> None:
        self._replacement: Replacement | None = None
        if isinstance(quantization_config, Prepared):
            self._replacement = quantization_config.replacement
            quantization_config = quantization_config.config
        super().__init__(quantization_config, **kwargs)

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        places = set(device_map.values()) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):  # As accelerate reads them.
            raise ValueError(
                f"device_map comes to {device_map}, which offloads weights, but packed layers run where "
                "they are. Choose a smaller format, more GPUs, or the CPU alone. Or give "
                'moesaic.from_pretrained device="cuda" and experts_device="auto".'
            )

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        format = self.quantization_config.format
        chosen = PLAIN_DTYPES.get(format, dtype if dtype in PLAIN_FORMATS else torch.bfloat16)
        if chosen != dtype:
            warnings.warn(f"moesaic's layers take {chosen}, so the model is not in {dtype}.", stacklevel=1)
        return chosen

    def preprocess_model(self, model: Any, dtype: Any = None, **kwargs: Any) -> None:
        if self._replacement is None:
            with torch.device("cpu"):  # transformers has made meta the default.
                checkpoint = _open(model.config, kwargs.get("checkpoint_files"))
                choices = conversion_of(self.quantization_config)
                self._replacement = Replacement(model, checkpoint, choices, dtype, keeps_towers=True)
        self._replacement.take_out(model)

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        assert self._replacement is not None
        return self._replacement.element_bytes(param)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        from moesaic.integrations.transformers._saving import Saver  # Which loads through this module.

        replacement, self._replacement = self._replacement, None
        assert replacement is not None
        replacement.put_in(model)
        fuse_blocks(model.eval().requires_grad_(False), replacement, self.quantization_config)
        model.save_pretrained = Saver.of(model, replacement.checkpoint.opener(), replacement.dtype)
        return model

    def is_serializable(self) -> bool:
        return False

    @property
    def is_trainable(self) -> bool:
        return False

    @property
    def is_compileable(self) -> bool:
        return True


def _open(config: Any, files: list[str] | None) -> Shards:
    if getattr(config, "distributed_config", None) is not None:
        raise ValueError(
            "moesaic.Config holds whole layers, so it takes no distributed_config. Use device_map."
        )
    if not (paths := [Path(file) for file in files or () if file.endswith(".safetensors")]):
        raise ValueError(
            "moesaic.Config reads safetensors files, and this model has none. "
            "Load it with transformers alone, and save it with save_pretrained."
        )
    checkpoint = Shards(
        paths, {key: value for key, value in config.to_dict().items() if key != "quantization_config"}
    )
    if key := next((key for key in checkpoint.shard_names if is_quantized(checkpoint, key)), None):
        raise ValueError(
            f"{checkpoint.place(key)} is quantised, but moesaic.Config serves 16-bit checkpoints. "
            "Load this one with moesaic.from_pretrained."
        )
    return checkpoint
