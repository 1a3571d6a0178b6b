"""What a solver answers."""

from dataclasses import dataclass
from typing import Literal

from .problem import Schedule


@dataclass(frozen=True)
class Result:
    """A schedule within the budget, as the simulator priced it.

    Attributes:
        schedule: Operator indices, or a graph's node ids, in execution order.
        peak: The most that it holds at once.
        cost: That of all its runs, and of its waits for the host pool.
        lower_bound: No schedule of Checkmate's form within the budget costs less.
        solver: The methods that found or bounded it, such as "cpsat+anneal". It is "none" if the
            budget needed no search, and "hint" if the hint was not beaten.
        host_peak: What it stores in the host pool.
    """

    schedule: Schedule
    peak: int
    cost: int
    lower_bound: int
    solver: str
    host_peak: int = 0

    @property
    def gap(self) -> float:
        """How far it can be from the cheapest schedule, as (cost - lower bound) / cost."""
        return (self.cost - self.lower_bound) / self.cost if self.cost else 0.0

    @property
    def status(self) -> Literal["optimal", "feasible"]:
        """It is "optimal" if the cost has reached the lower bound, and else "feasible"."""
        return "optimal" if self.cost <= self.lower_bound else "feasible"
