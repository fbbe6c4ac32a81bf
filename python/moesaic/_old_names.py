"""A pickle names each class by its module, so the modules that have moved still answer to their old names."""

import importlib
import sys

_MOVED = {
    "_calls": ("plan",),
    "_modules": ("block", "block_call", "linear", "linear_mlp", "moe", "router", "shared_experts"),
    "_settings": ("activation", "config"),
    "_weights": ("quantized",),
}


def register() -> None:
    for package, names in _MOVED.items():
        for name in names:
            sys.modules[f"moesaic._{name}"] = importlib.import_module(f"moesaic.{package}.{name}")
