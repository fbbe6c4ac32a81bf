"""A vLLM plugin, which serves a model's expert and linear layers. It is idle until MOESAIC_VLLM is set."""

import logging
from importlib import metadata

from packaging.version import Version

from moesaic.integrations.vllm._releases import TESTED_RELEASES, what_has_changed
from moesaic.integrations.vllm._settings import Settings

__all__ = ["register"]

_logger = logging.getLogger("vllm.moesaic")


def register() -> None:
    """The entry point. vLLM calls it in each of its processes."""
    if (settings := Settings.from_environment()) is None:
        return
    version, tested = metadata.version("vllm"), " or ".join(TESTED_RELEASES)
    if (change := what_has_changed()) is not None:
        problem = f"vLLM {version} lacks what moesaic's plugin relies on: {change}. Install vLLM {tested}"
        if not settings.may_be_ignored:
            raise RuntimeError(f"{problem}, or unset MOESAIC_VLLM.")
        _logger.warning("%s. Until then, vLLM's own kernels serve every layer.", problem)
        return
    if Version(version).release[:2] not in (Version(each).release for each in TESTED_RELEASES):
        _logger.warning(
            "moesaic's plugin is untested with vLLM %s, but finds what it relies on. "
            "If the engine fails, install vLLM %s, or unset MOESAIC_VLLM.",
            version,
            tested,
        )

    from moesaic.integrations.vllm._hooks import install

    install()
