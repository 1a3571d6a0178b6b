"""Modules of earlier releases, under the names that pickles and programs know them by."""

import importlib
import importlib.abc
import importlib.util
import sys
from typing import Any

HOMES = {
    "capture.refusal": "tracing.refusal",
    "manual": "regions",
    "manual.edits": "regions.edits",
    "manual.host": "regions.host",
    "manual.marking": "api.marking",
    "manual.regions": "regions.applying",
    "manual.rerun": "regions.rerun",
    "manual.sequential": "regions.sequential",
    "marks": "tracing.marks",
    "plan": "runtime.plan",
    "planfile": "stored.planfile",
    "planner": "planning.planner",
    "planning.planfile": "stored.planfile",
    "profiling": "api.profiling",
    "questions": "api",
    "questions.batch": "api.batch",
    "questions.tradeoff": "api.tradeoff",
    "verification": "api.verification",
}


class OldNames(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Importing an old name gives the module that has taken its place."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> Any:
        package, _, name = fullname.partition(".")
        is_old = package == __package__ and name in HOMES
        return importlib.util.spec_from_loader(fullname, self) if is_old else None

    def exec_module(self, module: Any) -> None:
        home = HOMES[module.__name__.partition(".")[2]]
        sys.modules[module.__name__] = importlib.import_module(f".{home}", __package__)
