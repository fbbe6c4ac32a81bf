"""Where we step into vLLM: the loading of a model, each layer's choice of a method, and the way of reloading.

vLLM's registries cannot do this. Its lists of expert kernels are closed, its linear kernels see the scales
only once they are merged, and a checkpoint in BF16 has no quantisation config to replace.
"""

import functools
from collections.abc import Callable
from typing import Any

import vllm.envs
from vllm.distributed.parallel_state import is_global_first_rank
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import resolve_quant_method
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection
from vllm.model_executor.model_loader import BaseModelLoader
from vllm.model_executor.model_loader.reload import direct

import moesaic
from moesaic.integrations.core.loading import Loading, current, loading_for, wrap
from moesaic.integrations.core.objections import NOT_A_PROJECTION
from moesaic.integrations.core.settings import CHOICES, Settings, choice, switch_of
from moesaic.integrations.vllm import _block, _experts, _integers, _linear, _overlap
from moesaic.integrations.vllm._engine import VllmEngine
from moesaic.integrations.vllm._releases import ENGINE
from moesaic.integrations.vllm._sources import KNOWN_CONFIGS

_logger = init_logger("vllm.moesaic")  # Only names under "vllm" reach its handlers.
_summaries: dict[bool, str] = {}  # By whether the model is a draft.


@functools.cache
def install() -> None:
    for loader in (BaseModelLoader, *BaseModelLoader.__subclasses__()):
        if "load_model" in vars(loader):
            wrap(loader, "load_model", _load_model)
    wrap(BaseModelLoader, "create_model", _create_model)
    wrap(RoutedExperts, "_get_quant_method", _experts_method)
    wrap(LinearBase, "__init__", _init_linear)
    wrap(direct, "record_checkpoint_layout", _record_checkpoint_layout)

    # vLLM keys its compile cache on these, and sends them to Ray's workers. Otherwise a graph that was
    # compiled with our layers could be loaded without them, or for other formats.
    variables = vllm.envs.environment_variables
    for suffix in CHOICES:
        variables[switch_of(ENGINE) + suffix] = functools.partial(choice, ENGINE, suffix)
    variables["MOESAIC_VERSION"] = lambda: moesaic.__version__
    # Some options that decide which layers are ours are not in the cache's key.
    variables["MOESAIC_SUMMARIES"] = lambda: str(_summaries)
    variables[_overlap.SWITCH] = _overlap.is_wanted


def _load_model(
    stock: Callable[..., Any], loader: Any, vllm_config: Any, model_config: Any, *args: Any, **kwargs: Any
) -> Any:
    load = functools.partial(stock, loader, vllm_config, model_config, *args, **kwargs)
    if (settings := Settings.from_environment(ENGINE)) is None or current.get() is not None:
        return load()
    _integers.hook(vllm_config.quant_config)
    engine = VllmEngine(settings, vllm_config, model_config, type(loader).__name__)
    with loading_for(engine) as summary:
        model = load()
    _summaries[engine.is_draft] = str(summary)
    if summary.services:
        _overlap.overlap_compiled_kernels()
    if is_global_first_rank():
        _logger.info("%s: %s", type(model).__name__, summary)
    return model


def _create_model(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    model = stock(*args, **kwargs)
    if (loading := current.get()) is not None:
        _block.take_blocks(loading, model)
    return model


def _record_checkpoint_layout(stock: Callable[[Any], None], model: Any) -> None:
    """With this record, a reload would write to tensors that we release. Without, it goes layer by layer."""
    methods = (getattr(layer, "quant_method", None) for layer in model.modules())
    if not any(
        isinstance(method, _experts.ExpertsMethod | _linear.MoesaicLinearMethod) for method in methods
    ):
        stock(model)


def _experts_method(stock: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
    choose = functools.partial(stock, layer, *args, **kwargs)
    if (loading := current.get()) is None:
        return choose()
    engine, summary = loading

    def new_source() -> Any:
        with skip_checkpoint_backend_selection():  # vLLM need have no kernel for the format.
            return choose()

    reason = _early_objection(loading, "experts", layer) or loading.objection(
        _experts.objection, engine, layer, new_source()
    )
    if reason is not None:
        summary.decline(layer, layer.layer_name, reason, is_wanted=engine.settings.wants("experts"))
        return choose()
    method = _experts.new_method(engine, layer, new_source)
    summary.accept(layer, layer.layer_name, method.service)
    return method


def _init_linear(stock: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
    if (loading := current.get()) is None:
        return stock(layer, *args, **kwargs)
    engine, summary = loading

    if loading.objection_to_kind("linear") or type(engine.config.quant_config).__name__ not in KNOWN_CONFIGS:
        stock(layer, *args, **kwargs)
        has_kernel = True
    else:
        with skip_checkpoint_backend_selection():
            stock(layer, *args, **kwargs)
        has_kernel = False

    source, settings = layer.quant_method, engine.settings
    is_plain = type(source) is UnquantizedLinearMethod
    if not _linear.is_projection(layer, is_plain):
        summary.decline(layer, layer.prefix, NOT_A_PROJECTION, is_wanted=False)
    elif reason := _early_objection(loading, "linear", layer) or loading.objection(
        _linear.objection, engine, layer, source
    ):
        is_wanted = settings.wants("linear") and (not is_plain or bool(settings.dense_format))
        summary.decline(layer, layer.prefix, reason, is_wanted=is_wanted)
    else:
        layer.quant_method = _linear.new_method(engine, layer, source)
        return summary.accept(layer, layer.prefix, layer.quant_method.service)
    if not (has_kernel or is_plain):
        layer.quant_method = resolve_quant_method(layer.quant_config, layer, layer.prefix)
    return None


def _early_objection(loading: Loading, kind: str, layer: Any) -> str | None:
    """One that needs no look at the layer's source."""
    if (reason := loading.objection_to_kind(kind)) is not None:
        return reason
    for config in (layer.quant_config, loading.engine.config.quant_config):
        if type(config).__name__ not in KNOWN_CONFIGS:
            return f"we do not read checkpoints of {type(config).__name__}"
    return None
