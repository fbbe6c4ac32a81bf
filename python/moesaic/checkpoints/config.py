"""What a checkpoint's config says about its expert layers, checked."""

from dataclasses import dataclass
from typing import Any

from moesaic.checkpoints.families import FAMILIES, Family
from moesaic.checkpoints.files import CONFIG_FILE, Checkpoint

_MODELOPT_FILE = "hf_quant_config.json"
_SILU_NAMES = ("silu", "swish")


@dataclass(frozen=True)
class ModelConfig:
    family: Family
    hidden: int
    intermediate: int
    num_experts: int
    top_k: int
    renormalize: bool
    num_layers: int
    expert_layers: tuple[int, ...]  # Never empty.

    def check_layer(self, layer: int) -> None:
        if type(layer) is not int:
            raise TypeError(f"layer is {layer!r}, but must be an int.")
        if not 0 <= layer < self.num_layers:
            raise ValueError(f"layer is {layer}, but this model's layers are 0 to {self.num_layers - 1}.")
        if layer not in self.expert_layers:
            nearest = min(self.expert_layers, key=lambda other: abs(other - layer))
            raise ValueError(f"Layer {layer} is dense. Choose one that has experts, such as {nearest}.")


def read_config(checkpoint: Checkpoint) -> ModelConfig:
    fields = _Fields(checkpoint)
    family = _find_family(fields)
    if checkpoint.config.get("quantization_config") or checkpoint.has_file(_MODELOPT_FILE):
        raise ValueError(
            f"{checkpoint.name} is already quantised, but only BF16, FP16 and FP32 checkpoints can be "
            "loaded. Load the model that it was made from."
        )
    if (activation := fields.optional("hidden_act", "silu")) not in _SILU_NAMES:
        raise fields.refusal("hidden_act", activation, "'silu', since the layer computes SwiGLU")

    num_experts, top_k = fields.size(*family.num_experts_keys), fields.size("num_experts_per_tok")
    if top_k > num_experts:
        raise fields.refusal("num_experts_per_tok", top_k, f"at most the number of experts, {num_experts}")
    num_layers = fields.size("num_hidden_layers")
    return ModelConfig(
        family=family,
        hidden=fields.size("hidden_size"),
        intermediate=fields.size(family.intermediate_key),
        num_experts=num_experts,
        top_k=top_k,
        renormalize=family.renormalize_key is None or fields.optional(family.renormalize_key, False),
        num_layers=num_layers,
        expert_layers=_find_expert_layers(fields, family, num_layers),
    )


class _Fields:
    """Typed access to the config."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.values = checkpoint.config
        self.source = f"{CONFIG_FILE} of {checkpoint.name}"

    def size(self, *keys: str, default: int | None = None) -> int:
        key = next((key for key in keys if key in self.values), keys[0])
        value = self.values.get(key, default)
        if type(value) is not int or value < 1:
            raise self.refusal(key, value, "a positive integer")
        return value

    def optional(self, key: str, default: Any) -> Any:
        value = self.values.get(key)
        if value is not None and type(value) is not type(default):
            raise self.refusal(key, value, f"a {type(default).__name__}")
        return default if value is None else value

    def refusal(self, key: str, value: object, limit: str) -> ValueError:
        found = repr(value) if key in self.values else "missing"
        return ValueError(f"{key} is {found} in {self.source}, but must be {limit}.")


def _find_family(fields: _Fields) -> Family:
    model_type = fields.optional("model_type", "")
    if model_type not in FAMILIES:
        limit = f"one of {', '.join(FAMILIES)}. For another family, build moesaic.MoE from its tensors"
        raise fields.refusal("model_type", model_type, limit)
    return FAMILIES[model_type]


def _find_expert_layers(fields: _Fields, family: Family, num_layers: int) -> tuple[int, ...]:
    dense = fields.optional(family.dense_layers_key, []) if family.dense_layers_key else []
    step = fields.size(family.sparse_step_key, default=1) if family.sparse_step_key else 1
    layers = tuple(layer for layer in range(step - 1, num_layers, step) if layer not in dense)
    if not layers:
        raise ValueError(f"By {fields.source}, every layer is dense. Choose a model that has experts.")
    return layers
