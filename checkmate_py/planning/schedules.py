"""The schedules that have been found, which often serve the same step at other sizes."""

from typing import Literal

from ..solvers import Result
from .prepared import Prepared
from .searching import Priced
from .solution import Solution

_MOST_KEPT = 8


class Schedules(list[tuple[str, Result]]):
    """Each with the structure of the steps that can run it, the newest first."""

    def of(self, prepared: Prepared) -> list[Result]:
        return [result for structure, result in self if structure == prepared.structure]

    def longest(self, prepared: Prepared) -> Result | None:
        return max(reversed(self.of(prepared)), key=lambda each: len(each.schedule), default=None)

    def serving(
        self, priced: Priced, budget: int | Literal["min"], reuses: bool, always_recompute: bool
    ) -> Solution | None:
        """The plan with no reruns or, if it `reuses` them, the shortest schedule that will do."""
        known = sorted(self.of(priced.prepared), key=lambda result: len(result.schedule))
        if not (known and (budget == "min" or always_recompute)):
            plain = priced.run(priced.problem.plain_schedule, "none")
            # Tiles that had the lowest peak and left no schedule in hand had it with no reruns.
            if priced.prepared.tiling is not None if budget == "min" else plain.peak <= budget:
                return priced.solution(plain, budget)
        for old in known if reuses else ():
            new = priced.run(old.schedule, old.solver)
            if (budget == "min" or new.peak <= budget) and priced.fits_the_host(new):
                unchanged = (new.peak, new.cost) == (old.peak, old.cost)
                return priced.solution(old if unchanged else new, budget)
        return None

    def add(self, solution: Solution) -> None:
        known = [result.schedule for result in self.of(solution.prepared)]
        if solution.result.solver != "none" and solution.result.schedule not in known:
            self[:] = [(solution.prepared.structure, solution.result), *self][:_MOST_KEPT]
