"""What a plugin does on a release of its engine that it was not written for."""

import inspect
import logging
from collections.abc import Callable, Iterable, Sequence
from importlib import metadata
from pkgutil import resolve_name

from packaging.version import Version

from moesaic.integrations.core.settings import Settings


def is_usable(
    settings: Settings, tested: Sequence[str], what_has_changed: Callable[[], str | None], log: logging.Logger
) -> bool:
    """Warns of an untested release. Raises if it cannot be used, and the user would lose a setting."""
    engine, version, releases = (
        settings.engine,
        metadata.version(settings.engine.lower()),
        " or ".join(tested),
    )
    try:
        change = what_has_changed()
    except (ImportError, AttributeError) as error:
        change = str(error)
    if change is not None:
        problem = f"{engine} {version} lacks what moesaic's plugin relies on: {change}. "
        problem += f"Install {engine} {releases}"
        if not settings.may_be_ignored:
            raise RuntimeError(f"{problem}, or unset {settings.switch}.")
        log.warning("%s. Until then, %s's own kernels serve every layer.", problem, engine)
    elif Version(version).release[:2] not in (Version(each).release for each in tested):
        log.warning(
            "moesaic's plugin is untested with %s %s, but finds what it relies on. "
            "If the engine fails, install %s %s, or unset %s.",
            *(engine, version, engine, releases, settings.switch),
        )
    return change is None


def changed_signature(package: str, signatures: dict[str, str]) -> str | None:
    """Each is the parameters of a function in the package. After "...", more may follow."""
    for path, signature in signatures.items():
        parameters = " ".join(inspect.signature(resolve_name(f"{package}.{path}")).parameters)
        expected, more, _ = signature.partition(" ...")
        if not (parameters == expected or (more and parameters.startswith(f"{expected} "))):
            return f"{path.partition(':')[2]} takes ({parameters}), but must take ({signature})"
    return None


def new_abstract_method(subclasses: Iterable[type]) -> str | None:
    for ours in subclasses:
        for name, member in inspect.getmembers(ours):
            if getattr(member, "__isabstractmethod__", False):
                return f"{ours.__mro__[1].__name__} asks for {name}, which is new to us"
    return None
