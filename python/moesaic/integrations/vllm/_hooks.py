"""Where we step into vLLM: the loading of a model, each layer's choice of a method, and the way of reloading.

vLLM's registries cannot do this. Its lists of expert kernels are closed, its linear kernels see the scales
only once they are merged, and a checkpoint in BF16 has no quantisation config to replace.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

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
from moesaic.integrations.vllm import _experts, _linear
from moesaic.integrations.vllm._engine import Engine
from moesaic.integrations.vllm._schemes import KNOWN_CONFIGS
from moesaic.integrations.vllm._settings import CHOICES, Settings, choice
from moesaic.integrations.vllm._summary import Summary

_logger = init_logger("vllm.moesaic")  # Only names under "vllm" reach its handlers.


class _Loading(NamedTuple):
    engine: Engine
    summary: Summary


_loading: ContextVar[_Loading | None] = ContextVar("moesaic_loading", default=None)


@functools.cache
def install() -> None:
    for loader in (BaseModelLoader, *BaseModelLoader.__subclasses__()):
        if "load_model" in vars(loader):
            _wrap(loader, "load_model", _load_model)
    _wrap(RoutedExperts, "_get_quant_method", _experts_method)
    _wrap(LinearBase, "__init__", _init_linear)
    _wrap(direct, "record_checkpoint_layout", _record_checkpoint_layout)

    # vLLM keys its compile cache on these, and sends them to Ray's workers. Otherwise a graph that was
    # compiled with our layers could be loaded without them, or for other formats.
    for variable in CHOICES:
        vllm.envs.environment_variables[variable] = functools.partial(choice, variable)
    vllm.envs.environment_variables["MOESAIC_VERSION"] = lambda: moesaic.__version__


def _wrap(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return hook(stock, *args, **kwargs)

    setattr(owner, name, hooked)


def _load_model(
    stock: Callable[..., Any], loader: Any, vllm_config: Any, model_config: Any, *args: Any, **kwargs: Any
) -> Any:
    load = functools.partial(stock, loader, vllm_config, model_config, *args, **kwargs)
    if (settings := Settings.from_environment()) is None or _loading.get() is not None:
        return load()
    engine, summary = Engine(settings, vllm_config, model_config, type(loader).__name__), Summary(settings)
    token = _loading.set(_Loading(engine, summary))
    try:
        model = load()
    finally:
        _loading.reset(token)
    if not engine.is_draft:
        summary.check_settings_took_effect()
    if summary.has_layers_of_ours:
        # vLLM captures on streams of its own, as it starts, when no graph that it has dropped is running.
        moesaic.allow_overlap_in_graphs()
    if is_global_first_rank():
        _logger.info("%s: %s", type(model).__name__, summary)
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
    if (loading := _loading.get()) is None:
        return choose()
    engine, summary = loading

    def new_source() -> Any:
        with skip_checkpoint_backend_selection():  # vLLM need have no kernel for the format.
            return choose()

    if (reason := _early_objection(engine, "experts", layer)) is None:
        reason = _objection(_experts.can_implement, engine, layer, new_source())
    if reason is not None:
        summary.decline(layer.layer_name, reason, is_wanted=engine.settings.layers != "linear")
        return choose()
    method = _experts.new_method(engine, layer, new_source)
    summary.accept(layer.layer_name, method.formats)
    return method


def _init_linear(stock: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
    if (loading := _loading.get()) is None:
        return stock(layer, *args, **kwargs)
    engine, summary = loading

    if _objection_to_kind(engine, "linear") or type(engine.config.quant_config).__name__ not in KNOWN_CONFIGS:
        stock(layer, *args, **kwargs)
        has_kernel = True
    else:
        with skip_checkpoint_backend_selection():
            stock(layer, *args, **kwargs)
        has_kernel = False

    source = layer.quant_method
    is_plain = type(source) is UnquantizedLinearMethod
    if not _linear.is_projection(layer, is_plain):
        reason, is_wanted = "not an attention or MLP projection, or the model reads its weights itself", False
    else:
        is_wanted = engine.settings.layers != "experts" and (
            not is_plain or bool(engine.settings.dense_format)
        )
        if (objection := _early_objection(engine, "linear", layer)) is None:
            objection = _objection(_linear.can_implement, engine, layer, source)
        if objection is None:
            layer.quant_method = _linear.new_method(engine, layer, source)
            return summary.accept(layer.prefix, layer.quant_method.formats)
        reason = objection
    summary.decline(layer.prefix, reason, is_wanted=is_wanted)
    if not (has_kernel or is_plain):
        layer.quant_method = resolve_quant_method(layer.quant_config, layer, layer.prefix)
    return None


def _objection(check: Callable[..., tuple[bool, str | None]], *args: Any) -> str | None:
    """A check changes nothing, so vLLM can still serve a layer for which a release has dropped a field."""
    try:
        return check(*args)[1]
    except AttributeError as error:
        return f"this release of vLLM lacks what we rely on: {error}"


def _objection_to_kind(engine: Engine, kind: str) -> str | None:
    if engine.settings.layers not in ("all", kind):
        return f"MOESAIC_VLLM_LAYERS is {engine.settings.layers}"
    return _objection(engine.is_supported, kind)


def _early_objection(engine: Engine, kind: str, layer: Any) -> str | None:
    """One that needs no look at the layer's source."""
    if (reason := _objection_to_kind(engine, kind)) is not None:
        return reason
    for config in (layer.quant_config, engine.config.quant_config):
        if type(config).__name__ not in KNOWN_CONFIGS:
            return f"we do not read checkpoints of {type(config).__name__}"
    return None
