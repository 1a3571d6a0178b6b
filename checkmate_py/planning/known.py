"""`Known`: what earlier plans have shown, which often serves the same step at other sizes."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from ..ir.sizes import Sizes
from ..passes.tiles import Tiling
from ..solvers import Result, Schedule
from . import footprint
from .prepared import Prepared
from .room import Room
from .search import Priced
from .solution import Solution

_MOST_SCHEDULES, _MOST_TILINGS = 8, 4


@dataclass(frozen=True)
class Known:
    """What the plans of one module or limit hand on to the next.

    Attributes:
        schedules: The newest first, each with the structure of the steps that can run it.
        tilings: Likewise, each with the structure of the step without tiles.
        budget_bytes: What a share has come to, or "auto" in this `room`.
        room: What the device had free before the optimizer's state came to take its part.
        searches: How many times a solver has been called on.
        needs_tiles: A live step has been found not to fit without them.
    """

    schedules: tuple[tuple[str, Result], ...] = ()
    tilings: tuple[tuple[str, Tiling], ...] = ()
    budget_bytes: int | None = None
    room: Room | None = None
    searches: int = 0
    needs_tiles: bool = False

    def after(self, prepared: Prepared, plan: Solution) -> "Known":
        """With the schedule and the tiles of a `plan` for `prepared`."""
        schedules, tilings, result = self.schedules, self.tilings, plan.result
        is_new = all(each.schedule != result.schedule for each in self.of(plan.prepared))
        if is_new and result.solver != "none":
            schedules = ((plan.prepared.structure, result), *schedules)[:_MOST_SCHEDULES]
        if plan.prepared.tiling is not None:
            newest = prepared.structure, plan.prepared.tiling
            tilings = tuple(dict.fromkeys((newest, *tilings)))[:_MOST_TILINGS]
        searches = self.searches + plan.searches
        return replace(self, schedules=schedules, tilings=tilings, searches=searches)

    def of(self, prepared: Prepared) -> list[Result]:
        return [result for structure, result in self.schedules if structure == prepared.structure]

    def tilings_of(self, prepared: Prepared) -> list[Tiling]:
        return [tiling for structure, tiling in self.tilings if structure == prepared.structure]

    def longest(self, prepared: Prepared) -> Result | None:
        return max(reversed(self.of(prepared)), key=lambda each: len(each.schedule), default=None)

    def may_serve(self, prepared: Prepared, sizes: Sizes, budget: int | Literal["min"]) -> bool:
        """If not, `serving` would find nothing, so the step's kernels need not be measured."""
        plain = tuple(range(len(prepared.step.calls)))
        schedules = plain, *(result.schedule for result in self.of(prepared))
        return not all(_is_over(prepared, sizes, each, budget) for each in schedules)

    def serving(
        self, priced: Priced, budget: int | Literal["min"], reuses: bool, always_recompute: bool
    ) -> Solution | None:
        """The plan with no reruns or, if it `reuses` them, the shortest schedule that will do."""
        known = sorted(self.of(priced.prepared), key=lambda result: len(result.schedule))
        is_over = partial(_is_over, priced.prepared, priced.sizes, budget=budget)
        skips_plain = known and (budget == "min" or always_recompute)
        if not (skips_plain or is_over(priced.problem.plain_schedule)):
            plain = priced.run(priced.problem.plain_schedule, "none")
            # Tiles that had the lowest peak and left no schedule in hand had it with no reruns.
            is_lowest = budget == "min" and priced.prepared.tiling is not None
            if is_lowest or (budget != "min" and plain.peak <= budget):
                return priced.solution(plain, budget)
        for old in known:
            if not reuses or is_over(old.schedule):
                continue
            new = priced.run(old.schedule, old.solver)
            if (budget == "min" or new.peak <= budget) and priced.fits_the_host(new):
                unchanged = (new.peak, new.cost) == (old.peak, old.cost)
                return priced.solution(old if unchanged else new, budget)
        return None


def _is_over(
    prepared: Prepared, sizes: Sizes, schedule: Schedule, budget: int | Literal["min"]
) -> bool:
    """Whether shapes alone rule a schedule out. Only a step of free sizes is asked often."""
    if budget == "min" or not sizes.symbols:
        return False
    return footprint.peak_bytes(prepared.table, schedule, sizes) > footprint.SURELY_OVER * budget
