"""Ever tighter plans for one call, for when other forwards of the step take part of its budget."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace

from ..budget import Budget
from ..solvers import simulate
from ..solvers.bounds import least_peak
from . import progress, resizing
from .holdings import Holdings
from .known import Known
from .plans import plan
from .prepared import Prepared
from .request import Request
from .search import Priced, search
from .solution import Miss, Solution, or_miss

Need = Callable[[Holdings], int]
"""The bytes that a plan takes, in the way that it is going to be run."""

_MOST_TRIES = 3
_EXACT_SEARCHES = 3  # after so many the forwards keep coming, so a search leaves room for more


class Ladder:
    """The plans in hand for a call, from the `top` one, which has the whole budget, downwards.

    A search is made only where none of them fits. `exact` is the step's exact form. `found` has
    the plans searched for at any size, each with the form of its ladder's top, and is added to.
    """

    def __init__(
        self,
        top: Solution,
        exact: Prepared,
        request: Request,
        found: deque[tuple[Prepared, Solution]],
    ) -> None:
        self.top = Holdings(top)
        self._exact, self._request, self._found = exact, request, found
        self._rungs = [self.top]
        self._untried = [each for form, each in found if form is top.prepared]
        self._exhausted: set[Prepared] = set()  # the forms whose lowest plan is in hand
        self._floors: dict[Prepared, int] = {}
        self._searches, self._has_lowest_tiles = 0, False
        self._tiles_bytes = top.peak_bytes  # the budget that tiles were last chosen for

    def least_bytes(self, need: Need) -> int:
        return min(map(need, self._rungs))

    def in_hand(self, room_bytes: int, need: Need) -> Holdings | None:
        """The quickest that fits, of those that take no search."""
        if need(self.top) <= room_bytes:
            return self.top
        while self._untried:
            old = self._untried.pop()
            priced = self._priced(old.prepared)
            result = priced.run(old.result.schedule, old.result.solver)
            if priced.fits_the_host(result):
                self._rungs.append(Holdings(priced.solution(result, "min")))
        fitting = (each for each in self._rungs if need(each) <= room_bytes)
        return min(fitting, key=lambda each: each.solution.overhead, default=None)

    def fitting(self, room_bytes: int, need: Need, is_needed: bool = True) -> Holdings | None:
        """Unless it `is_needed`, a plan is not worth new tiles, or a search that cannot succeed."""
        if rung := self.in_hand(room_bytes, need):
            return rung
        with progress.shown():
            self._descend(room_bytes, need, is_needed)
            while (
                is_needed and not self.in_hand(room_bytes, need) and self._retile(room_bytes, need)
            ):
                self._descend(room_bytes, need, is_needed)
        return self.in_hand(room_bytes, need)

    def _descend(self, room_bytes: int, need: Need, is_needed: bool) -> None:
        """The solver takes each gradient to go as soon as it is made, so it may have to try again
        with the difference. No refusal comes before it has tried for the lowest peak."""
        for tries in range(_MOST_TRIES + is_needed):
            start = min(self._rungs, key=need)
            form = start.solution.prepared
            if need(start) <= room_bytes or form in self._exhausted:
                return
            if not is_needed and room_bytes < self._floors.get(form, 0):
                return
            priced = self._priced(form)
            summed = _without_gradients(priced)
            margin = need(start) - simulate(summed.problem, start.solution.result.schedule).peak
            floor, target = least_peak(summed.problem), room_bytes - margin
            self._floors[form] = floor + margin
            if target < floor and not is_needed:
                return
            if tries == _MOST_TRIES:
                target = floor
            elif self._searches >= _EXACT_SEARCHES:
                target -= (target - floor) // 4
            self._searches += 1
            hint = start.solution.result if start.solution.saves_memory else None
            found = search(summed, max(target, floor), self._request.effort.without_proof(1), hint)
            if isinstance(found, Miss) or target <= floor:
                self._exhausted.add(form)
            if solution := found.lowest if isinstance(found, Miss) else found:
                result = priced.run(solution.result.schedule, solution.result.solver)
                self._add(priced.solution(result, "min"))

    def _retile(self, room_bytes: int, need: Need) -> bool:
        """Try shorter tiles. A plan that gives eager's bits gets none unless they are welcome."""
        request, top = self._request, self.top.solution
        if self._has_lowest_tiles or (top.prepared.tiling is None and request.exact is not False):
            return False
        less = max(self.least_bytes(need) - room_bytes, self._tiles_bytes // 4)
        self._tiles_bytes = size = max(self._tiles_bytes - less, 1)
        request = replace(request, budget=Budget(size), cache_dir=None, given=None, known=Known())
        found = or_miss(plan, self._exact, top.sizes, request)
        self._has_lowest_tiles = isinstance(found, Miss) or size == 1
        if solution := found.lowest if isinstance(found, Miss) else found:
            self._add(solution)
        return solution is not None

    def _add(self, solution: Solution) -> None:
        self._rungs.append(Holdings(solution))
        self._found.append((self.top.solution.prepared, solution))

    def _priced(self, form: Prepared) -> Priced:
        top = self.top.solution
        if form is top.prepared:
            return Priced.of(form, top.sizes, top.costs, top.prices)
        return resizing.priced(form, top.sizes, top.costs)


def _without_gradients(priced: Priced) -> Priced:
    """The same step, in which the weights' gradients do not last to the end."""
    step, index = priced.prepared.step, priced.prepared.table.index
    gradients = {index.get(step.gradients[source].buffer) for source in step.trained}
    problem = replace(priced.problem, results=priced.problem.results - gradients)
    return replace(priced, problem=problem)
