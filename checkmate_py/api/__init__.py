"""The functions that users call."""

from .solving import solve

__all__ = ["solve"]
