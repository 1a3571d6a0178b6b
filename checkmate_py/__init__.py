"""Fit a PyTorch training step into a memory budget, with the cheapest recomputation."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from .errors import (
    BehaviorWarning,
    BudgetError,
    BudgetWarning,
    CheckmateError,
    CheckmateWarning,
    InputError,
    SolverWarning,
    SpeedWarning,
    StoredPlanWarning,
    UnsupportedError,
)
from .stored import old_names

if TYPE_CHECKING:
    from .api import solve
    from .api.batch import MaxBatch, max_batch_size
    from .api.limits import within
    from .api.marking import mark_regions
    from .api.profiling import Profile, profile
    from .api.tradeoff import Frontier, frontier
    from .api.verification import Verification, verify
    from .ir.descriptions import allow_rerun
    from .regions.applying import apply_regions
    from .regions.sequential import checkpoint_sequential
    from .runtime.plan import Plan
    from .tracing.marks import mark_checkpoint
    from .trainers import attach

# These need torch, so they load on first use: the solvers and their command start without it.
_HOMES = {
    "Frontier": "api.tradeoff",
    "MaxBatch": "api.batch",
    "Plan": "runtime.plan",
    "Profile": "api.profiling",
    "Verification": "api.verification",
    "allow_rerun": "ir.descriptions",
    "apply_regions": "regions.applying",
    "attach": "trainers",
    "checkpoint_sequential": "regions.sequential",
    "frontier": "api.tradeoff",
    "mark_checkpoint": "tracing.marks",
    "mark_regions": "api.marking",
    "max_batch_size": "api.batch",
    "profile": "api.profiling",
    "solve": "api",
    "verify": "api.verification",
    "within": "api.limits",
}

__all__ = [
    "BehaviorWarning",
    "BudgetError",
    "BudgetWarning",
    "CheckmateError",
    "CheckmateWarning",
    "Frontier",
    "InputError",
    "MaxBatch",
    "Plan",
    "Profile",
    "SolverWarning",
    "SpeedWarning",
    "StoredPlanWarning",
    "UnsupportedError",
    "Verification",
    "allow_rerun",
    "apply_regions",
    "attach",
    "checkpoint_sequential",
    "frontier",
    "mark_checkpoint",
    "mark_regions",
    "max_batch_size",
    "profile",
    "solve",
    "verify",
    "within",
]

sys.meta_path.insert(0, old_names.Finder())


def __getattr__(name: str) -> Any:
    if name == "solvers":
        return importlib.import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        globals()[name] = getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
    except AttributeError as error:  # `from ... import` would hide it, and blame the name
        release = getattr(sys.modules.get("torch"), "__version__", "")
        raise UnsupportedError(f"{name} cannot be loaded with torch {release}: {error}") from error
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
