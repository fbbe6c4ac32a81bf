"""Quantised mixture-of-experts layers in one GPU launch."""

from moesaic import _native
from moesaic._moe import MoE
from moesaic._plan import Plan, plan, supports
from moesaic._quantized import QuantizedTensor, quantize
from moesaic.checkpoints import load_moe

__version__ = str(_native.lib.version())

__all__ = ["MoE", "Plan", "QuantizedTensor", "load_moe", "plan", "quantize", "supports"]
