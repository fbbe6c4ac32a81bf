"""The loading of one model, during which a plugin's hooks decide who serves each layer."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import moesaic
from moesaic.integrations.core.summary import Summary

T = TypeVar("T")


class Loading(NamedTuple):
    engine: Any  # The plugin's own kind of Engine.
    summary: Summary

    def objection(self, check: Callable[..., T], *args: Any) -> T | str:
        """A check changes nothing, so the engine can still serve a layer that has lost a field."""
        try:
            return check(*args)
        except AttributeError as error:
            return f"this release of {self.engine.settings.engine} lacks what we rely on: {error}"

    def objection_to_kind(self, kind: str) -> str | None:
        """To every layer of a kind, "experts" or "linear"."""
        settings = self.engine.settings
        if not settings.wants(kind):
            return f"{settings.switch}_LAYERS is {settings.layers}"
        return self.objection(self.engine.objection, kind)


current: ContextVar[Loading | None] = ContextVar("moesaic_loading", default=None)


@contextlib.contextmanager
def loading_for(engine: Any) -> Iterator[Summary]:
    summary = Summary(engine.settings, engine.is_batch_invariant)
    token = current.set(Loading(engine, summary))
    try:
        yield summary
    finally:
        current.reset(token)
    if not engine.is_draft:
        summary.check_settings_took_effect()
    if summary.services:
        # Both engines capture on streams of their own, as they start, when no dropped graph is running.
        moesaic.allow_overlap_in_graphs()


def wrap(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """The hook takes the engine's own function, and then its arguments."""
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return hook(stock, *args, **kwargs)

    setattr(owner, name, hooked)
