"""Quantised expert and linear layers in one GPU launch."""

from moesaic import _native, _old_names
from moesaic._calls.graphs import allow_overlap_in_graphs
from moesaic._calls.plan import Plan, plan, supports
from moesaic._calls.route import route
from moesaic._files.tuning import load_tuning
from moesaic._modules.block import MoEBlock
from moesaic._modules.linear import Linear
from moesaic._modules.moe import MoE
from moesaic._modules.router import Router
from moesaic._modules.shared_experts import SharedExperts
from moesaic._parallel.exchange import Exchange
from moesaic._parallel.layer import ExpertParallelMoE
from moesaic._settings.activation import Activation
from moesaic._weights.quantized import QuantizedTensor, quantize
from moesaic.checkpoints import load_moe
from moesaic.integrations.transformers import Config, from_pretrained

_old_names.register()

__version__ = str(_native.lib.version())

__all__ = [
    "Activation",
    "Config",
    "Exchange",
    "ExpertParallelMoE",
    "Linear",
    "MoE",
    "MoEBlock",
    "Plan",
    "QuantizedTensor",
    "Router",
    "SharedExperts",
    "allow_overlap_in_graphs",
    "from_pretrained",
    "load_moe",
    "load_tuning",
    "plan",
    "quantize",
    "route",
    "supports",
]
