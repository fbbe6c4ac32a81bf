"""Puts "moesaic" in transformers' table of experts implementations, whichever of the two is imported first.

transformers has no entry point for that, and importing it here would slow every program that does not use it.
So the table's folder gets a finder of ours, which no other import meets, and which leaves once it has served.
"""

import importlib.util
import os
import sys
from importlib.machinery import SOURCE_SUFFIXES, FileFinder, SourceFileLoader
from types import ModuleType

_TABLE_MODULE = "transformers.integrations.moe"


def register_when_imported() -> None:
    if (module := sys.modules.get(_TABLE_MODULE)) is not None:
        _register(module)
    elif (package := importlib.util.find_spec("transformers")) is not None:
        for root in package.submodule_search_locations or ():
            folder = f"{root}{os.sep}integrations"
            sys.path_importer_cache[folder] = FileFinder(folder, (_RegisteringLoader, SOURCE_SUFFIXES))


def _register(module: ModuleType) -> None:
    from moesaic.integrations.transformers._switch import experts_forward

    if (table := getattr(module, "ALL_EXPERTS_FUNCTIONS", None)) is not None:  # Older releases have none.
        table.register("moesaic", experts_forward)


class _RegisteringLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        if self.name == _TABLE_MODULE:
            _register(module)
            sys.path_importer_cache.pop(self.path.rpartition(os.sep)[0], None)
