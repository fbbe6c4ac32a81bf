"""An SGLang plugin, which serves expert and linear layers. It is idle until MOESAIC_SGLANG is set."""

import logging

from moesaic.integrations.core.releases import is_usable
from moesaic.integrations.core.settings import Settings
from moesaic.integrations.sglang._releases import ENGINE, TESTED_RELEASES, what_has_changed

__all__ = ["register"]


def register() -> None:
    """SGLang calls it in each of its processes, through the package moesaic_sglang."""
    settings = Settings.from_environment(ENGINE)
    if settings and is_usable(settings, TESTED_RELEASES, what_has_changed, logging.getLogger(__name__)):
        from moesaic.integrations.sglang._hooks import install

        install()
