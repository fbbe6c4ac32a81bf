"""Quantised expert and linear layers in one GPU launch."""

from moesaic import _native
from moesaic._activation import Activation
from moesaic._block import MoEBlock
from moesaic._graphs import allow_overlap_in_graphs
from moesaic._linear import Linear
from moesaic._moe import MoE
from moesaic._parallel.exchange import Exchange
from moesaic._parallel.layer import ExpertParallelMoE
from moesaic._plan import Plan, plan, supports
from moesaic._quantized import QuantizedTensor, quantize
from moesaic._route import route
from moesaic._router import Router
from moesaic._shared_experts import SharedExperts
from moesaic._tuning import load_tuning
from moesaic.checkpoints import load_moe
from moesaic.integrations.transformers import Config, from_pretrained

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
