"""Fit a PyTorch training step into a memory budget, with the cheapest recomputation."""

from .errors import BudgetError, CheckmateError, UnsupportedError

__all__ = ["BudgetError", "CheckmateError", "UnsupportedError"]
