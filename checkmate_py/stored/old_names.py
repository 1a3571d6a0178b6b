"""The modules that pickles of releases 7d8214f and 0734b76 name, and what now serves for each."""

import importlib
import importlib.abc
import importlib.util
import sys
from typing import Any

_PACKAGE = __name__.partition(".")[0]
_SETTINGS = "stored.old_pickles"

HOMES = {
    # A GraphModule is pickled as code, which imports the functions that it calls.
    "manual": "regions",
    "manual.edits": "regions.edits",
    "manual.host": "regions.host",
    "manual.rerun": "regions.rerun",
    "marks": "tracing.marks",
    # A planned module or a limit was pickled with the planner's own objects.
    "api.limiting": _SETTINGS,
    "planfile": _SETTINGS,
    "planner": _SETTINGS,
    "planning.planfile": _SETTINGS,
    "planning.planner": _SETTINGS,
    "planning.schedules": _SETTINGS,
    "planning.searching": _SETTINGS,
    "runtime.module": _SETTINGS,
}


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Importing an old name gives the module that serves for it."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> Any:
        package, _, name = fullname.partition(".")
        is_old = package == _PACKAGE and name in HOMES
        return importlib.util.spec_from_loader(fullname, self) if is_old else None

    def exec_module(self, module: Any) -> None:
        home = HOMES[module.__name__.partition(".")[2]]
        sys.modules[module.__name__] = importlib.import_module(f".{home}", _PACKAGE)
