"""Plans with tiles for the batches that `max_batch_size` tries."""

from dataclasses import replace

from ..budget import Budget
from ..ir.sizes import Sizes
from ..planning.planner import Planner
from ..planning.prepared import Prepared
from ..planning.searching import Options
from ..planning.solution import Solution
from ..planning.tile_search import TileSearch


class Tiler:
    """The tiles and schedules of one batch are tried first on the next."""

    def __init__(self, options: Options, max_overhead: float | None) -> None:
        if options.solver in ("cpsat", "cbc"):  # only the last plan is worth a proof
            options = replace(options, solver="anneal", time_limit=options.time_limit / 3)
        # Times matter only to a limit on the overhead, and measuring them is slow.
        self._options = replace(options, costs="estimate") if max_overhead is None else options
        self._max_overhead = max_overhead
        self._planner = self._new_planner()

    def _new_planner(self) -> Planner:
        planner = Planner(Budget(), self._options)
        planner.exact = None if self._max_overhead is None else False
        return planner

    def floor(self, prepared: Prepared, sizes: Sizes, budget: int) -> int:
        """One that is within `budget` if any is, and otherwise the lowest."""
        if (floor := prepared.floor_bytes(sizes)) <= budget:
            return floor
        return min(floor, TileSearch(prepared, sizes, self._options).least_floor(budget) or floor)

    def plan(self, prepared: Prepared, sizes: Sizes, budget: int) -> Solution:
        self._planner.budget, searches = Budget(size=budget), self._planner.searches
        plan = self._planner.plan(prepared, sizes)
        is_slow = self._max_overhead is not None and plan.overhead > self._max_overhead
        if is_slow and self._planner.searches == searches and self._planner.in_hand:
            self._planner = self._new_planner()  # what was in hand fits, but is not the fastest
            return self.plan(prepared, sizes, budget)
        return plan
