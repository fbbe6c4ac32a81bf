"""Puts "moesaic" in transformers' table of experts implementations, whichever of the two is imported first.

transformers has no entry point for that, and importing it here would slow every program that does not use it.
"""

import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from moesaic.integrations.transformers._switch import experts_forward

_TABLE_MODULE = "transformers.integrations.moe"


def register_when_imported() -> None:
    if (module := sys.modules.get(_TABLE_MODULE)) is None:
        sys.meta_path.insert(0, _Watcher())
    else:
        _register(module)


def _register(module: ModuleType) -> None:
    if (table := getattr(module, "ALL_EXPERTS_FUNCTIONS", None)) is not None:  # Older releases have none.
        table.register("moesaic", experts_forward)


class _Watcher:
    """Leaves the finding to the other finders. It only adds a step after the one module has run."""

    _is_asking = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _TABLE_MODULE or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        if spec is not None and spec.loader is not None:
            spec.loader = _RegisteringLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _RegisteringLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        _register(module)
