"""A vLLM plugin, which serves a model's expert and linear layers. It is idle until MOESAIC_VLLM is set."""

import logging
from importlib import metadata

from moesaic.integrations.vllm._settings import Settings

__all__ = ["register"]

# The plugin stands on parts of vLLM that are no public interface, and a change there may go unnoticed.
_VLLM_SERIES = "0.35"


def register() -> None:
    """The entry point. vLLM calls it in each of its processes."""
    if (settings := Settings.from_environment()) is None:
        return
    if (version := metadata.version("vllm")).split(".")[:2] != _VLLM_SERIES.split("."):
        problem = f"vLLM is {version}, but moesaic's plugin is for {_VLLM_SERIES}"
        if not settings.may_be_ignored:
            raise RuntimeError(f"{problem}. Install that, or unset MOESAIC_VLLM.")
        logging.getLogger("vllm.moesaic").warning("%s, so vLLM's own kernels serve every layer.", problem)
        return

    from moesaic.integrations.vllm._hooks import install

    install()
