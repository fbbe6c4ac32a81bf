"""Where each family of models keeps an expert layer, and what its config calls the settings."""

from dataclasses import dataclass, replace
from typing import NamedTuple


class Part(NamedTuple):
    """Of the rows of a module that holds several matrices, such as gate and up."""

    idx: int = 0
    num_parts: int = 1
    is_interleaved: bool = False  # The parts' rows alternate. Otherwise one part follows the other.

    def rows(self, num_rows: int) -> slice:
        """`num_rows` counts those of all the parts."""
        if self.is_interleaved:
            return slice(self.idx, None, self.num_parts)
        length = num_rows // self.num_parts
        return slice(self.idx * length, (self.idx + 1) * length)


class Matrix(NamedTuple):
    """Where one of an expert's matrices is stored.

    A module with `{expert}` in its name holds one [N, K] matrix, and any other all of them, as [E, N, K].
    Either may have several parts along N.
    """

    module: str
    part: Part = Part()
    is_transposed: bool = False  # It is [K, N], unless it is stored as blocks or packed.

    @property
    def is_per_expert(self) -> bool:
        return "{expert}" in self.module


class Layout(NamedTuple):
    gate: Matrix | None
    up: Matrix
    down: Matrix

    def under(self, prefix: str) -> "Layout":
        gate = self.gate and self.gate._replace(module=prefix + self.gate.module)
        return Layout(gate, *(each._replace(module=prefix + each.module) for each in (self.up, self.down)))


def _apart(gate: str, up: str, down: str) -> Layout:
    return Layout(Matrix(gate), Matrix(up), Matrix(down))


def _fused(gate_up: str, down: str, *, is_interleaved: bool = False, is_transposed: bool = False) -> Layout:
    gate, up = (Matrix(gate_up, Part(idx, 2, is_interleaved), is_transposed) for idx in range(2))
    return Layout(gate, up, Matrix(down, Part(), is_transposed))


_PROJECTIONS = _apart(*(f"experts.{{expert}}.{name}_proj" for name in ("gate", "up", "down")))
_NUMBERED = _apart(*(f"experts.{{expert}}.w{number}" for number in (1, 3, 2)))
_STACKED_NAMES = "experts.gate_up_proj", "experts.down_proj"
_STACKED = _fused(*_STACKED_NAMES)


@dataclass(frozen=True)
class Family:
    """Of each tuple of names or layouts, a checkpoint has one.

    The first is the released one. The others are what transformers and the quantisers may save in its place.
    """

    prefixes: tuple[str, ...] = ("model.layers.{layer}.mlp.",)  # Of every name below.
    routers: tuple[str, ...] = ("gate",)
    layouts: tuple[Layout, ...] = (_PROJECTIONS, _STACKED)
    intermediate_key: str = "moe_intermediate_size"
    activation: str = "swiglu"
    default_limit: float | None = None  # Of `swiglu_limit`, in a family that clamps.

    scoring: str = "softmax"
    renormalizes_by_default: bool | None = None  # Of `norm_topk_prob`. None: always, whatever that says.
    default_scale: float | None = None  # Of `routed_scaling_factor`, in a family that has one.
    default_groups: tuple[int, int] | None = None  # Of `n_group` and `topk_group`, likewise.
    selection_biases: tuple[str, ...] = ()
    has_fp32_logits: bool = False
    has_biases: bool = False  # On the logits, and on every matrix of the experts.

    shared: str | None = None
    shared_intermediate_key: str | None = None  # Without one, the size of `n_shared_experts` routed ones.
    shared_gate: str | None = None

    default_dense_layers: int | None = None  # Of `first_k_dense_replace`, in a family that has it.
    default_hash_layers: int | None = None  # Of `num_hash_layers`, likewise.
    lists_dense_layers: bool = False  # By `mlp_only_layers` and `decoder_sparse_step`.
    is_hybrid: bool = False  # A layer is attention, Mamba, a dense MLP or experts, which may be latent.


MLP_NAMES = {"gate": ("gate_proj", "w1"), "up": ("up_proj", "w3"), "down": ("down_proj", "w2")}

_SPARSE_PREFIXES = ("model.layers.{layer}.block_sparse_moe.", "model.layers.{layer}.mlp.")
_MIXTRAL = Family(
    _SPARSE_PREFIXES, layouts=(_NUMBERED, _PROJECTIONS, _STACKED), intermediate_key="intermediate_size"
)
_DEEPSEEK_V3 = Family(
    scoring="sigmoid",
    renormalizes_by_default=True,
    default_scale=2.5,
    default_groups=(8, 4),
    selection_biases=("gate.e_score_correction_bias",),
    has_fp32_logits=True,
    shared="shared_experts",
    default_dense_layers=3,
)
_GLM = replace(_DEEPSEEK_V3, default_scale=1.0, default_groups=(1, 1), default_dense_layers=1)
_QWEN3_5 = Family(
    shared="shared_expert",
    shared_intermediate_key="shared_expert_intermediate_size",
    shared_gate="shared_expert_gate",
)
_GPT_OSS = Family(
    routers=("router",),
    layouts=(_fused(*_STACKED_NAMES, is_interleaved=True, is_transposed=True), _PROJECTIONS),
    intermediate_key="intermediate_size",
    activation="swiglu_oai",
    default_limit=7.0,
    has_biases=True,
)

# By `model_type`.
FAMILIES = {
    "granitemoe": replace(
        _MIXTRAL,
        routers=("router.layer", "router"),
        layouts=(_fused("input_linear", "output_linear"), _PROJECTIONS, _STACKED),
    ),
    "qwen3_moe": Family(renormalizes_by_default=False, lists_dense_layers=True),
    "qwen3_5_moe": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5,
    "qwen3_next": replace(_QWEN3_5, renormalizes_by_default=True, lists_dense_layers=True),
    "olmoe": Family(intermediate_key="intermediate_size", renormalizes_by_default=False),
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": _DEEPSEEK_V3,
    "glm4_moe": _GLM,
    "glm_moe_dsa": replace(_DEEPSEEK_V3, default_groups=(1, 1)),
    "deepseek_v4": Family(
        ("layers.{layer}.ffn.", "model.layers.{layer}.ffn.", "model.layers.{layer}.mlp."),
        layouts=_MIXTRAL.layouts,
        default_limit=10.0,
        scoring="sqrtsoftplus",
        default_scale=1.5,
        selection_biases=("gate.bias", "gate.e_score_correction_bias"),
        has_fp32_logits=True,
        shared="shared_experts",
        default_hash_layers=3,
    ),
    "mixtral": _MIXTRAL,
    "minimax_m2": replace(
        _MIXTRAL, scoring="sigmoid", selection_biases=("e_score_correction_bias",), has_fp32_logits=True
    ),
    "nemotron_h": replace(
        _GLM,
        prefixes=("backbone.layers.{layer}.mixer.", "model.layers.{layer}.mixer."),
        layouts=(
            _PROJECTIONS._replace(gate=None),
            Layout(None, Matrix("experts.up_proj"), Matrix("experts.down_proj")),
        ),
        activation="relu2",
        shared_intermediate_key="moe_shared_expert_intermediate_size",
        default_dense_layers=None,
        is_hybrid=True,
    ),
    "gpt_oss": _GPT_OSS,
}

# Releases of a known architecture under a `model_type` of their own.
ALIASES = {"kimi_k2": "deepseek_v3", "deepseek_ref": "deepseek_v4"}

# Where a model that also sees keeps what a language model has under "model.".
TEXT_PREFIXES = ("model.language_model.", "language_model.model.")

# OpenAI's own layout of gpt-oss, whose config has no `model_type`.
ORIGINAL_GPT_OSS = replace(
    _GPT_OSS,
    prefixes=("block.{layer}.mlp.",),
    routers=("gate",),
    layouts=(_fused("mlp1", "mlp2", is_interleaved=True),),
)
