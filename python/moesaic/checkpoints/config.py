"""What a checkpoint's config says about its expert layers, checked."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from moesaic._files.json import Fields
from moesaic._settings.activation import Activation
from moesaic.checkpoints.families import ALIASES, FAMILIES, ORIGINAL_GPT_OSS, Family
from moesaic.checkpoints.files import Checkpoint
from moesaic.checkpoints.schemes import Scheme, read_scheme

MAX_LAYERS = 10_000
_SILU_NAMES = ("silu", "swish")
_NUM_EXPERTS_KEYS = ("num_experts", "n_routed_experts", "num_local_experts")
_TOP_K_KEYS = ("num_experts_per_tok", "experts_per_token")


class Routing(NamedTuple):
    """The settings of `route`."""

    top_k: int
    renormalize: bool
    scoring: str = "softmax"
    num_groups: int = 1
    top_groups: int = 1
    scale: float = 1.0


@dataclass(frozen=True)
class ExpertsConfig:
    """All that reading a layer's routed experts needs."""

    scheme: Scheme
    expert_hidden: int
    intermediate: int
    num_experts: int
    top_k: int
    activation: Activation
    has_biases: bool


@dataclass(frozen=True)
class ModelConfig(ExpertsConfig):
    family: Family
    hidden: int
    latent: int | None  # The width at which the routed experts work, if that is not the model's.
    shared_intermediate: int  # 0 without shared experts.
    routing: Routing
    num_layers: int
    expert_layers: tuple[int, ...]  # Never empty.
    hash_layers: tuple[int, ...]  # These look their experts up by token.

    def of_layer(self, layer: int) -> "ModelConfig":
        """Pruning may have left each layer a number of experts of its own."""
        self._check_layer(layer)
        return replace(self, num_experts=self.scheme.kept_experts.get(layer, self.num_experts))

    def _check_layer(self, layer: int) -> None:
        if type(layer) is not int:
            raise TypeError(f"layer is {layer!r}, but must be an int.")
        if not 0 <= layer < self.num_layers:
            raise ValueError(f"layer is {layer}, but this model's layers are 0 to {self.num_layers - 1}.")
        if layer not in self.expert_layers:
            nearest = min(self.expert_layers, key=lambda other: abs(other - layer))
            raise ValueError(f"Layer {layer} is dense. Choose one that has experts, such as {nearest}.")


def read_config(checkpoint: Checkpoint) -> ModelConfig:
    fields = text_fields(checkpoint.config)
    if (family := find_family(checkpoint.config)) is None:
        raise checkpoint.config.refusal(
            "model_type",
            f"one of {', '.join([*FAMILIES, *ALIASES])}, whose routers moesaic knows. For another that "
            "transformers has, load the whole model with moesaic.from_pretrained",
        )
    num_experts, intermediate = fields.size(*_NUM_EXPERTS_KEYS), fields.size(family.intermediate_key)
    num_layers, expert_layers = _find_expert_layers(fields, family)
    if not expert_layers:
        raise ValueError(f"By {fields.source}, every layer is dense. Choose a model that has experts.")
    has_latent = family.is_hybrid and fields.has("moe_latent_size")
    hidden, latent = fields.size("hidden_size"), fields.size("moe_latent_size") if has_latent else None
    routing = read_routing(checkpoint.config, family)
    return ModelConfig(
        family=family,
        scheme=read_scheme(checkpoint),
        hidden=hidden,
        latent=latent,
        expert_hidden=latent or hidden,
        intermediate=intermediate,
        shared_intermediate=_shared_intermediate(fields, family, intermediate),
        num_experts=num_experts,
        activation=_read_activation(fields, family),
        has_biases=family.has_biases,
        top_k=routing.top_k,
        routing=routing,
        num_layers=num_layers,
        expert_layers=expert_layers,
        hash_layers=_find_hash_layers(fields, family, num_layers),
    )


def text_fields(config: Fields) -> Fields:
    """A model that also sees keeps its language model's settings apart."""
    return config.section("text_config") if config.has("text_config") else config


def has_experts(config: Fields) -> bool:
    """Whether the config is of a model with expert layers, in a known family or not."""
    fields = text_fields(config)
    if (family := find_family(config)) is not None:
        return bool(_find_expert_layers(fields, family)[1])
    return any(fields.values.get(key) for key in _NUM_EXPERTS_KEYS)


def count_layers(config: Fields) -> int:
    """Those beyond are for speculative decoding."""
    fields = text_fields(config)
    if (family := find_family(config)) is not None:
        return _find_expert_layers(fields, family)[0]
    return fields.size("num_hidden_layers", default=MAX_LAYERS)


def find_family(config: Fields) -> Family | None:
    """That of the language model, in a model that also sees."""
    if not config.has("model_type") and config.has("experts_per_token") and config.has("swiglu_limit"):
        return ORIGINAL_GPT_OSS
    names = (model_type(fields) for fields in (config, text_fields(config)))
    return next((FAMILIES[name] for name in names if name in FAMILIES), None)


def model_type(config: Fields) -> str:
    """As transformers knows it."""
    name = config.name("model_type")
    return ALIASES.get(name, name)


def _read_activation(fields: Fields, family: Family) -> Activation:
    if family.activation == "relu2" and fields.name("mlp_hidden_act", "relu2") != "relu2":
        raise fields.refusal("mlp_hidden_act", "'relu2', since these experts have no gate")
    if family.activation == "swiglu" and fields.name("hidden_act", "silu") not in _SILU_NAMES:
        raise fields.refusal("hidden_act", "'silu', since the layer computes SwiGLU")
    limit = None if family.default_limit is None else fields.positive("swiglu_limit", family.default_limit)
    has_alpha = family.activation == "swiglu_oai" and fields.has("swiglu_alpha")
    alpha = fields.positive("swiglu_alpha", 1.0) if has_alpha else None
    return Activation(family.activation, limit=limit, alpha=alpha)


def read_routing(config: Fields, family: Family) -> Routing:
    fields = text_fields(config)
    num_experts, top_k = fields.size(*_NUM_EXPERTS_KEYS), fields.size(*_TOP_K_KEYS)
    if top_k > num_experts:
        key = next(filter(fields.has, _TOP_K_KEYS))
        raise fields.refusal(key, f"at most the number of experts, {num_experts}")
    if family.scoring != "softmax" and fields.name("scoring_func", family.scoring) != family.scoring:
        raise fields.refusal("scoring_func", f"{family.scoring!r}, as in the released models")

    num_groups = top_groups = 1
    if family.default_groups is not None:
        num_groups = fields.size("n_group", default=family.default_groups[0])
        top_groups = fields.size("topk_group", default=family.default_groups[1])
        if num_groups > 1 and (num_experts % num_groups != 0 or num_experts < 2 * num_groups):
            raise fields.refusal(
                "n_group", f"a number that divides {num_experts} experts into runs of 2 or more"
            )
        if top_groups > num_groups or top_groups * (num_experts // num_groups) < top_k:
            raise fields.refusal("topk_group", f"at most n_group, and keep at least {top_k} experts")

    renormalizes, scale = family.renormalizes_by_default, family.default_scale
    return Routing(
        top_k,
        renormalize=renormalizes is None or fields.optional("norm_topk_prob", renormalizes),
        scoring=family.scoring,
        num_groups=num_groups,
        top_groups=top_groups,
        scale=1.0 if scale is None else fields.positive("routed_scaling_factor", scale),
    )


def _shared_intermediate(fields: Fields, family: Family, intermediate: int) -> int:
    if family.shared is None:
        return 0
    if family.shared_intermediate_key is not None:
        return fields.size(family.shared_intermediate_key, least=0)
    return intermediate * fields.size("n_shared_experts", default=1, least=0)


def _find_expert_layers(fields: Fields, family: Family) -> tuple[int, tuple[int, ...]]:
    """Also how many layers there are in all."""
    if family.is_hybrid:
        kinds = fields.names("layers_block_type") or list(fields.optional("hybrid_override_pattern", ""))
        if not kinds:
            raise fields.refusal("layers_block_type", "given, unless hybrid_override_pattern is")
        return len(kinds), tuple(layer for layer, kind in enumerate(kinds) if kind.lower() in ("moe", "e"))

    num_layers = fields.size("num_hidden_layers", most=MAX_LAYERS)
    if family.lists_dense_layers:
        dense: list[object] = fields.optional("mlp_only_layers", [])
        step = fields.size("decoder_sparse_step", default=1)
        return num_layers, tuple(layer for layer in range(step - 1, num_layers, step) if layer not in dense)
    if family.default_dense_layers is None:
        return num_layers, tuple(range(num_layers))
    if kinds := fields.names("mlp_layer_types")[:num_layers]:
        return num_layers, tuple(layer for layer, kind in enumerate(kinds) if kind.lower() != "dense")
    first = fields.size("first_k_dense_replace", default=family.default_dense_layers, least=0)
    return num_layers, tuple(range(first, num_layers))


def _find_hash_layers(fields: Fields, family: Family, num_layers: int) -> tuple[int, ...]:
    if family.default_hash_layers is None:
        return ()
    if kinds := fields.names("mlp_layer_types"):
        return tuple(layer for layer, kind in enumerate(kinds) if kind.lower() == "hash_moe")
    count = fields.size("num_hash_layers", default=family.default_hash_layers, least=0)
    return tuple(range(min(count, num_layers)))
