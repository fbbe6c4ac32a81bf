"""Which CUDA graphs may let our kernels overlap the ones before them. include/moesaic/graphs.h says why."""

import torch

from moesaic._native import lib
from moesaic._settings.arguments import as_flag

_is_allowed_everywhere = False


def allow_overlap_in_graphs(allowed: bool = True) -> None:
    """Lets our kernels start a microsecond or two early in every CUDA graph that is captured from now on.

    That is safe if the program synchronises before each capture, as `torch.cuda.graph` does, or never drops a
    graph that is still running. Otherwise NVIDIA's driver can hang. By default they start early only in
    graphs that `torch.cuda.graph` captures on its own stream.
    """
    global _is_allowed_everywhere
    _is_allowed_everywhere = as_flag("allowed", allowed)


def _is_safe(capturing_stream: int) -> bool:
    own_stream = torch.cuda.graph.default_capture_stream
    return _is_allowed_everywhere or (own_stream is not None and own_stream.cuda_stream == capturing_stream)


lib.ask_about_overlap(_is_safe)
