"""Packed weights as stored data: the stamp that goes with them, and bringing old layouts up to date.

A stamp reads "moesaic 0.1.0, layout 1: format=nvfp4, ...". The release is there for people. Each pairing of a
format and an input format counts its layouts from 1.
"""

import re
from typing import Any

import torch

from moesaic._calls.layer import Layer
from moesaic._native import lib
from moesaic._settings.config import Config, config_fields, describe_config, token_dtypes

# The first stamps named layout 1 by a checksum, which all pairings but these shared.
_COMMON_CHECKSUM = "7cad0b7b"
_OWN_CHECKSUMS: dict[tuple[str, str | None], str] = {
    ("nvfp4", "nvfp4"): "0f5d02e0",
    ("mxfp4", "mxfp4"): "24f7233d",
    ("mxfp4", "mxfp8"): "24f7233d",
    ("mxfp8", "mxfp8"): "b8e2e562",
}


def stamp_of(config: Config) -> str:
    return f"moesaic {lib.version()}, layout {_current_layout(config)}: {describe_config(config)}"


def read_stamp(stamp: str, config: Config) -> int:
    """The layout that it names. Refuses the stamp of another kind of layer, or of an unknown layout."""
    known = {str(layout): layout for layout in range(1, _current_layout(config) + 1)}
    known[_OWN_CHECKSUMS.get((config.format, config.input_format), _COMMON_CHECKSUM)] = 1
    parts = re.fullmatch(r"moesaic \S+, layout (\w+): (.*)", stamp)
    is_like = parts is not None and parts[2] == describe_config(config)
    if parts is not None and is_like and parts[1] in known:
        return known[parts[1]]
    raise ValueError(
        f"The saved weights were packed for '{stamp}', but this layer is '{stamp_of(config)}'. "
        f"{'Update moesaic, or build' if is_like else 'Build'} the layer from the model's checkpoint instead."
    )


def as_current(packed: torch.Tensor, stamp: str, config: Config) -> torch.Tensor:
    """Saved bytes in today's layout, on their own device."""
    if read_stamp(stamp, config) == _current_layout(config):
        return packed
    upgraded = Layer(config, torch.device("cpu"), None, None, True).new_packed()
    lib.upgrade_packed(_fields(config), packed.detach().cpu().contiguous(), upgraded)
    return upgraded.to(packed.device)


def _fields(config: Config) -> dict[str, Any]:
    return config_fields(config, token_dtypes(config)[0])


def _current_layout(config: Config) -> int:
    return int(lib.layout_version(_fields(config)))
