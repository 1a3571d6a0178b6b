"""The errors that checkmate_py raises."""

from typing import Any


class CheckmateError(Exception):
    """The base of every error that checkmate_py raises on purpose."""


class InputError(CheckmateError, ValueError):
    """An argument or a file is not one that is accepted."""


class UnsupportedError(CheckmateError):
    """The module does something that a plan could not repeat faithfully."""

    cause: str | None = None  # the message without its advice


class BudgetError(CheckmateError):
    """No schedule within the budget was found.

    `smallest_found` is the lowest peak reached, in the budget's units. `proved_impossible` says
    whether no schedule of Checkmate's form can fit, or the search merely did not reach one.
    """

    schedule: tuple[int, ...] | None = None  # the one with the smallest peak, from a solver

    def __init__(self, message: str, smallest_found: int, proved_impossible: bool = False) -> None:
        super().__init__(message)
        self.smallest_found = smallest_found
        self.proved_impossible = proved_impossible

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.smallest_found, self.proved_impossible)
