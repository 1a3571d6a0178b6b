"""Fit a PyTorch training step into a memory budget, with the cheapest recomputation."""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import BudgetError, CheckmateError, UnsupportedError

if TYPE_CHECKING:
    from .api import solve
    from .manual.marking import mark_regions
    from .manual.regions import apply_regions
    from .manual.sequential import checkpoint_sequential
    from .marks import mark_checkpoint
    from .plan import Plan
    from .profiling import profile
    from .questions.batch import max_batch_size
    from .questions.tradeoff import frontier
    from .verification import verify

# These need torch, so they load on first use: the solvers and their command start without it.
_HOMES = {
    "Plan": "plan",
    "apply_regions": "manual.regions",
    "checkpoint_sequential": "manual.sequential",
    "frontier": "questions.tradeoff",
    "mark_checkpoint": "marks",
    "mark_regions": "manual.marking",
    "max_batch_size": "questions.batch",
    "profile": "profiling",
    "solve": "api",
    "verify": "verification",
}

__all__ = [
    "BudgetError",
    "CheckmateError",
    "Plan",
    "UnsupportedError",
    "apply_regions",
    "checkpoint_sequential",
    "frontier",
    "mark_checkpoint",
    "mark_regions",
    "max_batch_size",
    "profile",
    "solve",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name == "solvers":
        return importlib.import_module(".solvers", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
