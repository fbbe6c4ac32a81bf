"""The convention that each of SGLang's quantisation configs gives a layer.

We ask the config, and not the method that it would make, since those refuse a format on a device for which
they have no kernel. Configs are known by their exact class, since a subclass may mean anything.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.quantization.awq.awq import is_layer_skipped_awq
from sglang.srt.layers.quantization.utils import get_dynamic_override, is_layer_skipped

from moesaic.integrations.core import conventions
from moesaic.integrations.core.conventions import Convention
from moesaic.integrations.sglang._engine import SglangEngine


class _Question(NamedTuple):
    config: Any
    layer: Any  # Only its class is known yet.
    name: str
    hf_config: Any
    plain: Convention | None

    @property
    def has_experts(self) -> bool:
        return isinstance(self.layer, FusedMoE)

    @property
    def settings(self) -> dict[str, Any]:
        """The checkpoint's. Some configs have read them from a file of their own."""
        return getattr(self.config, "full_config", None) or conventions.settings_of(self.hf_config).values

    def is_among(self, names: list[str] | None) -> bool:
        return bool(names and is_layer_skipped(self.name, names, self.config.packed_modules_mapping or {}))


def convention_of(engine: SglangEngine, config: Any, layer: Any, name: str) -> Convention | None:
    """None for one that we do not have."""
    plain = conventions.plain(engine.dtype)
    if config is None:
        return plain
    read = _READERS.get(type(config).__name__)
    return read(_Question(config, layer, name, engine.model_config.hf_config, plain)) if read else None


def _read_fp8(question: _Question) -> Convention | None:
    config = question.config
    if question.is_among(config.ignored_layers):
        return question.plain
    if not config.is_checkpoint_fp8_serialized or (config.is_fp4_experts and question.has_experts):
        return None
    return (
        Convention("fp8", "mxfp8", "mxfp8")
        if config.use_mxfp8
        else conventions.fp8(config, question.hf_config)
    )


def _read_mxfp4(question: _Question) -> Convention | None:
    config = question.config
    if question.is_among(config.fp8_channelwise_layers):
        return None
    if question.has_experts:
        return conventions.mxfp4(question.hf_config) if config.is_checkpoint_mxfp4_serialized else None
    return question.plain if question.is_among(config.ignored_layers) else None


def _read_modelopt(question: _Question, algorithm: str | None) -> Convention | None:
    config = question.config
    is_skipped = not question.has_experts and question.is_among(config.exclude_modules)
    if is_skipped or config.is_layer_excluded(question.name) or algorithm is None:
        return question.plain
    # SGLang renames the tensors of the others as it loads them.
    return conventions.modelopt(algorithm) if algorithm in ("FP8", "NVFP4", "W4A16_NVFP4") else None


def _read_modelopt_fp8(question: _Question) -> Convention | None:
    return _read_modelopt(question, "FP8") if question.config.is_checkpoint_fp8_serialized else None


def _read_modelopt_nvfp4(question: _Question) -> Convention | None:
    config = question.config
    if not config.is_checkpoint_nvfp4_serialized or config.is_awq or config.group_size != 16:
        return None
    return _read_modelopt(question, "W4A16_NVFP4" if config.is_w4a16 else "NVFP4")


def _read_compressed(question: _Question) -> Convention | None:
    config, layer, name, *_ = question
    settings = conventions.settings_of(question.hf_config)
    is_rotated = bool(settings.section("transform_config").values)
    if is_rotated or config.sparsity_scheme_map or (config.linear_fp8_config and not question.has_experts):
        return None
    scheme = (
        config._get_moe_scheme_dict(layer, name)
        if question.has_experts
        else config.get_scheme_dict(layer, name)
    )
    return conventions.compressed(scheme) if scheme and scheme.get("weights") else question.plain


def _read_awq(question: _Question) -> Convention | None:
    config = question.config
    if is_layer_skipped_awq(
        question.name, modules_to_not_convert=config.modules_to_not_convert, quant_config=config
    ):
        return question.plain
    return conventions.integers("awq", question.settings)


def _read_gptq(question: _Question) -> Convention | None:
    if question.config.is_linear_unquantized(question.name):
        return question.plain
    return conventions.integers(
        "gptq", question.settings | (get_dynamic_override(question.config, question.name) or {})
    )


def _read_auto_round(question: _Question) -> Convention | None:
    bits, group_size, sym = question.config.get_layer_config(question.layer, question.name)
    if not question.config.check_quantized(bits):
        return question.plain
    return conventions.integers(
        "auto-round", question.settings | {"bits": bits, "group_size": group_size, "sym": sym}
    )


_READERS: dict[str, Callable[[_Question], Convention | None]] = {
    "Fp8Config": _read_fp8,
    "Mxfp4Config": _read_mxfp4,
    "ModelOptFp8Config": _read_modelopt_fp8,
    "ModelOptFp4Config": _read_modelopt_nvfp4,
    "ModelOptMixedPrecisionConfig": lambda each: _read_modelopt(
        each, each.config._resolve_quant_algo(each.name)
    ),
    "CompressedTensorsConfig": _read_compressed,
    **dict.fromkeys(("AWQConfig", "AWQMarlinConfig"), _read_awq),
    **dict.fromkeys(("CPUGPTQConfig", "GPTQMarlinConfig"), _read_gptq),
    "AutoRoundConfig": _read_auto_round,
}
