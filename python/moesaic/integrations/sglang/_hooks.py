"""Where we step into SGLang: the building of a model, and each layer's choice of a method.

A runner of its registry would not do, since the quantisation methods lay out the weights and some choose
their own. Nor would its registry of hooks, which carries on without one that it cannot apply.
"""

import functools
import inspect
import logging
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.model_loader import loader
from sglang.srt.runtime_context import get_parallel

from moesaic.integrations.core.conventions import Convention
from moesaic.integrations.core.loading import Loading, current, loading_for, wrap
from moesaic.integrations.core.objections import NOT_A_PROJECTION
from moesaic.integrations.core.settings import Settings
from moesaic.integrations.sglang import _experts, _linear
from moesaic.integrations.sglang._configs import convention_of
from moesaic.integrations.sglang._engine import SglangEngine
from moesaic.integrations.sglang._releases import ENGINE

_logger = logging.getLogger(__package__)


@functools.cache
def install() -> None:
    wrap(loader, "_initialize_model", _initialize_model)
    wrap(FusedMoE, "__init__", _init_experts)
    wrap(LinearBase, "__init__", _init_linear)


def _initialize_model(
    stock: Callable[..., Any], model_config: Any, load_config: Any, quant_config: Any = None
) -> Any:
    if (settings := Settings.from_environment(ENGINE)) is None:
        return stock(model_config, load_config, quant_config)
    load_format = str(getattr(load_config.load_format, "value", load_config.load_format))
    with loading_for(SglangEngine(settings, model_config, load_format)) as summary:
        model = stock(model_config, load_config, quant_config)
    if get_parallel().tp_rank == 0:
        _logger.log(
            logging.INFO if summary.services else logging.WARNING, "%s: %s", type(model).__name__, summary
        )
    return model


def _init_experts(stock: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
    if (loading := current.get()) is None:
        return stock(layer, *args, **kwargs)
    (engine, summary), options = loading, _options(stock, layer, args, kwargs)
    verdict = _judge(
        loading, "experts", layer, options, lambda each: _experts.objection(engine, layer, options, each)
    )
    if isinstance(verdict, str):
        summary.decline(layer, options.prefix, verdict, is_wanted=engine.settings.wants("experts"))
        return stock(layer, *args, **kwargs)
    method = _experts.MoesaicExpertsMethod(engine, options, verdict)
    summary.accept(layer, options.prefix, method.service)
    return stock(layer, *args, **kwargs | {"quant_method": method})


def _init_linear(stock: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
    if (loading := current.get()) is None:
        return stock(layer, *args, **kwargs)
    (engine, summary), options = loading, _options(stock, layer, args, kwargs)
    name, config, settings = options.prefix, options.quant_config, engine.settings
    if not _linear.is_projection(layer, name):
        summary.decline(layer, name, NOT_A_PROJECTION, is_wanted=False)
        return stock(layer, *args, **kwargs)

    stock(layer, **vars(options) | {"quant_config": None})  # The config would seek a kernel.
    layer.quant_config = config
    verdict = _judge(loading, "linear", layer, options, lambda each: _linear.objection(engine, layer, each))
    if isinstance(verdict, Convention):
        layer.quant_method = _linear.MoesaicLinearMethod(engine, layer, name, verdict)
        return summary.accept(layer, name, layer.quant_method.service)
    stock(layer, *args, **kwargs)
    is_plain = type(layer.quant_method).__name__ == "UnquantizedLinearMethod"
    is_wanted = settings.wants("linear") and (not is_plain or bool(settings.dense_format))
    return summary.decline(layer, name, verdict, is_wanted=is_wanted)


def _options(function: Callable[..., None], layer: Any, args: Any, kwargs: Any) -> SimpleNamespace:
    """All of a constructor's arguments, by name."""
    bound = inspect.signature(function).bind(layer, *args, **kwargs)
    bound.apply_defaults()
    return SimpleNamespace(**{name: value for name, value in bound.arguments.items() if name != "self"})


def _judge(
    loading: Loading,
    kind: str,
    layer: Any,
    options: SimpleNamespace,
    check: Callable[[Convention], str | None],
) -> Convention | str:
    """The convention of a layer that can be ours, or else the reason."""

    def judge() -> Convention | str:
        if (convention := convention_of(loading.engine, options.quant_config, layer, options.prefix)) is None:
            return f"we lack the format that {type(options.quant_config).__name__} gives this layer"
        return check(convention) or convention

    return loading.objection_to_kind(kind) or loading.objection(judge)
