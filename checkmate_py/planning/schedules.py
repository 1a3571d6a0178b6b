"""The schedules that have been found, which often serve the same step at other sizes."""

from ..solvers import Result
from .prepared import Prepared
from .solution import Solution

_MOST_KEPT = 8


class Schedules(list[tuple[str, Result]]):
    """Each with the structure of the steps that can run it, the newest first."""

    def of(self, prepared: Prepared) -> list[Result]:
        return [result for structure, result in self if structure == prepared.structure]

    def add(self, solution: Solution) -> None:
        known = [result.schedule for result in self.of(solution.prepared)]
        if solution.result.solver != "none" and solution.result.schedule not in known:
            self[:] = [(solution.prepared.structure, solution.result), *self][:_MOST_KEPT]
