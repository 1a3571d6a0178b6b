"""The errors that checkmate_py raises, and its warnings."""

from typing import Any


class CheckmateError(Exception):
    """The base of checkmate_py's own errors.

    It is raised itself when host memory or matplotlib is lacking. It does not cover the plain
    `RuntimeError` of a backward that finds a tensor changed or freed, nor errors from torch or from
    the module's own code.
    """


class InputError(CheckmateError, ValueError):
    """An argument or a file is not one that is accepted."""


class UnsupportedError(CheckmateError):
    """The module, or the way it is run, is one that a plan could not serve faithfully.

    The message names the cause and a way round, and the source line where that is known.
    """

    cause: str | None = None  # the message without its advice


class BudgetError(CheckmateError):
    """No schedule within the budget was found.

    Attributes:
        smallest_found: The lowest peak reached, in bytes, or in a graph's own units. From a live
            forward it is what that needed when it stopped, and the whole step may need more.
        proved_impossible: True if no schedule of Checkmate's form can fit, and False if the search
            only did not reach one.
    """

    schedule: tuple[int, ...] | None = None  # the one with the smallest peak, from a solver

    def __init__(self, message: str, smallest_found: int, proved_impossible: bool = False) -> None:
        super().__init__(message)
        self.smallest_found = smallest_found
        self.proved_impossible = proved_impossible

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.smallest_found, self.proved_impossible)


class CheckmateWarning(Warning):
    """The base of checkmate_py's own warnings. Each points at your line, and comes once."""


class BudgetWarning(CheckmateWarning, UserWarning):
    """The results are right, but a step may take more memory than it was given."""


class SpeedWarning(CheckmateWarning, UserWarning):
    """A step runs unfused, or keeps being planned again. That costs only time."""


class StoredPlanWarning(CheckmateWarning, UserWarning):
    """A given or cached plan did not suit and is replaced, or a plan could not be cached."""


class BehaviorWarning(CheckmateWarning, UserWarning):
    """The program may act differently: a generator is rewound, or a `forward` is left behind."""


class SolverWarning(CheckmateWarning, RuntimeWarning):
    """A solver failed and another stands in, or the annealer cannot be cached. The plan fits."""
