"""What a pickle holds of ours: the name of `restore`, and settings and plans as JSON text.

It names no class, so it survives any refactoring. `old_pickles.py` opens those that did.
"""

import importlib
import json
from collections.abc import Callable, Mapping
from dataclasses import astuple
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from ..budget import Budget
from ..costs.optimizer import Needs
from ..errors import InputError
from ..offload.setting import Offload
from ..passes.tiles import Choice, Tiling
from ..solvers import Result
from . import planfile

VERSION = 1

# What builds each kind of object. These are in higher layers, so they are looked up by name.
_BUILDERS = {
    "planned module": ("runtime.planned", "restored"),
    "assigned forward": ("runtime.planned", "Assignment"),
    "limit": ("api.limits", "restored"),
    "spent hook": ("stored.pickles", "SpentHook"),
}


class SpentHook:
    """What a copy of a module has in place of a hook that served only the original."""

    def __call__(self, *args: Any) -> None:
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced("spent hook", None)


class _Field(NamedTuple):
    """How a value that is not None is written as JSON, and read from it with tuples for lists."""

    write: Callable[[Any], Any] = lambda value: value
    read: Callable[[Any], Any] = lambda value: value


def _budget(row: tuple[Any, ...]) -> Budget:
    size, share, *rest = row
    return Budget(size, share and Fraction(share), *rest)


def _tiling(early: Any, bands: Any, lengths: Any, edition: int = 0) -> Tiling:
    return Tiling(early, tuple(Choice(*each) for each in bands), lengths, edition)


# The fields of a request that are stored. One that a pickle lacks takes its default.
FIELDS = {
    "budget": _Field(lambda b: (b.size, b.share and str(b.share), *astuple(b)[2:]), _budget),
    "solver": _Field(),
    "costs": _Field(),
    "time_limit": _Field(float),
    "seed": _Field(int),
    "mode": _Field(),
    "exact": _Field(),
    "fuse": _Field(),
    "outputs": _Field(),
    "offload": _Field(lambda offload: [offload.size], lambda row: Offload(*row)),
    "optimizer": _Field(astuple, lambda row: Needs(*row)),
    "weight_bytes": _Field(),
    "cache_dir": _Field(str, Path),
    "given": _Field(
        lambda plan: (json.dumps(planfile.to_document(plan)), plan.origin),
        lambda row: planfile.from_document(json.loads(row[0]), row[1]),
    ),
    "schedules": _Field(
        lambda rows: [(structure, astuple(result)) for structure, result in rows],
        lambda rows: tuple((structure, Result(*result)) for structure, result in rows),
    ),
    "tilings": _Field(
        lambda rows: [(structure, astuple(tiling)) for structure, tiling in rows],
        lambda rows: tuple((structure, _tiling(*tiling)) for structure, tiling in rows),
    ),
    "budget_bytes": _Field(),
    "searches": _Field(),
}


def dumps(values: Mapping[str, Any]) -> str:
    held = (name for name in FIELDS if values.get(name) is not None)
    fields = {name: FIELDS[name].write(values[name]) for name in held}
    return json.dumps({"version": VERSION, "fields": fields}, default=int)


def loads(text: str) -> dict[str, Any]:
    document = json.loads(text)
    if document["version"] > VERSION:
        raise InputError(
            f"this pickle has the newer format version {document['version']}, and this release"
            f" reads up to {VERSION}: upgrade checkmate_py"
        )
    return {name: FIELDS[name].read(_frozen(each)) for name, each in document["fields"].items()}


def reduced(kind: str, values: Mapping[str, Any] | None, *parts: Any) -> tuple[Any, ...]:
    """For `__reduce__`. The `parts` are the user's own objects, such as the module."""
    return restore, (kind, None if values is None else dumps(values), *parts)


def restore(kind: str, text: str | None, *parts: Any) -> Any:
    """Pickles name this function, so it keeps its module, its name and its arguments."""
    module, name = _BUILDERS[kind]
    build = getattr(importlib.import_module(f"..{module}", __package__), name)
    return build(*parts) if text is None else build(*parts, loads(text))


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
