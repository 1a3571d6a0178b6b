"""What a solver answers."""

from dataclasses import dataclass
from typing import Literal

from .problem import Schedule


@dataclass(frozen=True)
class Result:
    """A schedule within the budget, as the simulator priced it.

    No schedule of Checkmate's form within the budget costs less than `lower_bound`. `solver` names
    the methods that really found or bounded the schedule, such as "cpsat+anneal". `host_peak` is
    what it stores in the host pool.
    """

    schedule: Schedule
    peak: int
    cost: int
    lower_bound: int
    solver: str
    host_peak: int = 0

    @property
    def gap(self) -> float:
        return (self.cost - self.lower_bound) / self.cost if self.cost else 0.0

    @property
    def status(self) -> Literal["optimal", "feasible"]:
        return "optimal" if self.cost <= self.lower_bound else "feasible"
