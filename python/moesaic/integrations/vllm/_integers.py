"""The source of a layer of integers. It is ours, since vLLM's cannot be made without one of its kernels."""

from collections.abc import Callable
from typing import Any

from vllm.model_executor import parameter
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase
from vllm.model_executor.layers.quantization.online.requantization import is_requantization_source
from vllm.model_executor.layers.quantization.utils import gptq_utils
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped

from moesaic.integrations.core import conventions
from moesaic.integrations.core.conventions import Convention
from moesaic.integrations.core.creation import create_experts, create_linear
from moesaic.integrations.core.loading import current, wrap
from moesaic.integrations.vllm import _experts, _linear

_hooked: set[type] = set()


def _only_loads(*_: Any) -> Any:
    raise NotImplementedError("A source only loads.")


class IntegerLinearSource(LinearMethodBase):
    apply = _only_loads

    def __init__(self, convention: Convention) -> None:
        self.convention = convention

    def create_weights(self, layer: Any, *_: Any, weight_loader: Callable[..., Any], **__: Any) -> None:
        create_linear(layer, self.convention, _linear.shape_of(layer), weight_loader, parameter)


class IntegerExpertsSource(FusedMoEMethodBase):
    apply = get_fused_moe_quant_config = _only_loads

    def __init__(self, convention: Convention, moe_config: Any) -> None:
        super().__init__(moe_config)
        self.convention = convention

    def create_weights(self, layer: Any, weight_loader: Callable[..., Any], **_: Any) -> None:
        create_experts(layer, self.convention, _experts.shape_of(layer), weight_loader)


def hook(config: Any) -> None:
    """Has a config give those sources, whenever we ask it for a method that needs no kernel."""
    if type(config).__name__ in _READERS and type(config) not in _hooked:
        _hooked.add(type(config))
        wrap(type(config), "get_quant_method", _get_quant_method)


def _get_quant_method(stock: Callable[..., Any], config: Any, layer: Any, prefix: str) -> Any:
    loading, read = current.get(), _READERS.get(type(config).__name__)
    if loading and read and is_requantization_source() and isinstance(layer, LinearBase | RoutedExperts):
        convention = read(config, layer, prefix, loading.engine.model_config.hf_config)
        if convention is not None and convention.integers is not None:
            if isinstance(layer, LinearBase):
                return IntegerLinearSource(convention)
            return IntegerExpertsSource(convention, layer.moe_config)
    return stock(config, layer, prefix)


def _read_awq(config: Any, layer: Any, prefix: str, _: Any) -> Convention | None:
    fused = config.packed_modules_mapping if isinstance(layer, LinearBase) else {}
    if is_layer_skipped(prefix, config.modules_to_not_convert, fused, match_mode="substring"):
        return None
    return conventions.integers("awq", config.full_config)


def _read_gptq(config: Any, layer: Any, prefix: str, _: Any) -> Convention | None:
    names, overrides = config.modules_in_block_to_quantize, gptq_utils.get_dynamic_override(config, prefix)
    if isinstance(layer, LinearBase):
        is_quantized = gptq_utils.is_layer_gptq_quantized(prefix, names, config.packed_modules_mapping)
    else:
        is_quantized = gptq_utils.is_moe_layer_gptq_quantized(prefix, names)
    if overrides is False or not is_quantized:
        return None
    return conventions.integers("gptq", config.full_config | (overrides or {}))


def _read_auto_round(config: Any, layer: Any, prefix: str, hf_config: Any) -> Convention | None:
    own = config.config_parser.resolve(layer, prefix)
    if not own.is_wna16_int or (isinstance(layer, LinearBase) and config._is_checkpoint_unquantized(prefix)):
        return None
    changes = {"bits": own.bits, "group_size": own.group_size, "sym": own.sym}
    return conventions.integers("auto-round", conventions.settings_of(hf_config).values | changes)


def _read_compressed(config: Any, layer: Any, prefix: str, _: Any) -> Convention | None:
    if config.transform_config or config.quant_format not in ("pack-quantized", "mixed-precision"):
        return None
    if isinstance(layer, RoutedExperts):
        config._add_fused_moe_to_target_scheme_map()
        names = [f"{prefix}.0.{getattr(layer, f'ckpt_{part}_proj_name')}" for part in ("up", "down")]
    else:
        names = [prefix]
    first, *others = (config.get_scheme_dict(layer, name) for name in names)
    is_usable = first and first.get("weights") and all(other == first for other in others)
    return conventions.compressed(first) if is_usable else None


_READERS: dict[str, Callable[[Any, Any, str, Any], Convention | None]] = {
    "AutoAWQConfig": _read_awq,
    "AutoGPTQConfig": _read_gptq,
    "INCConfig": _read_auto_round,
    "CompressedTensorsConfig": _read_compressed,
}
