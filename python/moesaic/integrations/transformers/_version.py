"""The oldest release of transformers that will do."""

import importlib.util

from packaging.version import Version

_OLDEST_RELEASE = "5.17"


def require_transformers() -> None:
    if importlib.util.find_spec("transformers") is None:
        found = "it is not installed"
    else:
        from transformers import __version__

        if Version(__version__).release >= Version(_OLDEST_RELEASE).release:
            return
        found = f"this is {__version__}"
    raise ModuleNotFoundError(
        f"Whole models need transformers {_OLDEST_RELEASE} or later, but {found}. "
        f"Run `pip install 'transformers>={_OLDEST_RELEASE}'`.",
        name="transformers",
    )
