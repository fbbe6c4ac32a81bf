"""A vLLM plugin, which serves a model's expert and linear layers. It is idle until MOESAIC_VLLM is set."""

import logging

from moesaic.integrations.core.releases import is_usable
from moesaic.integrations.core.settings import Settings
from moesaic.integrations.vllm._releases import ENGINE, TESTED_RELEASES, what_has_changed

__all__ = ["register"]


def register() -> None:
    """The entry point. vLLM calls it in each of its processes."""
    settings = Settings.from_environment(ENGINE)
    if settings and is_usable(settings, TESTED_RELEASES, what_has_changed, logging.getLogger("vllm.moesaic")):
        from moesaic.integrations.vllm._hooks import install

        install()
