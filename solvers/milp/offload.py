"""The integer program with a host pool.

A *copy* is a variable for one buffer and one window, from the cut where it starts to the cut where
it ends. In any window, the copies that lie wholly inside take no longer than its operators, its
reruns and its stalls. The stalls are whole numbers, written in bits, and add to the objective.

The exact program has every window, holds a buffer while it is in transit, and lets no copy
overtake another. Its solutions are the schedules of Checkmate's form whose copies start and end at
cuts. The merged program gives each copy its widest window and no memory. Any schedule of the form,
wherever its copies start and end, gives a solution of it at no more than its cost.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import accumulate, combinations
from itertools import combinations_with_replacement as windows_of
from typing import NamedTuple

import numpy as np

from .. import transfers
from ..problem import FETCH, STORE, WAIT, Problem, Schedule
from ..reruns import complete_cuts
from ..search import SMALL_GAP, Found, Search
from .integer import effort_for, solve_program
from .program import Program, affordable_cuts, first_cuts
from .relaxation import MAX_COST, MAX_WEIGHT, relax
from .rows import FALSE, TRUE, Backend

_EXACT_OPERATORS = 24
_MOST_UNITS = 2**20  # of time, in a row
_MOST_STARTS = 16  # of the merged program's windows for stores


class _Copy(NamedTuple):
    """A transfer that the program may choose: a buffer, its window of cuts, and its variable."""

    start: int
    end: int
    buffer: int
    literal: int


class OffloadProgram(Program):
    """Builds the integer program for a problem with a host pool. With `cuts=None` it is exact.
    Stalls above `longest_stall` are of no interest, and leaving out their bits keeps the LP from
    buying them at a cost that has been capped."""

    def __init__(
        self,
        problem: Problem,
        budget: int,
        cuts: Iterable[int] | None = None,
        proceed: Callable[[], object] = lambda: True,
        longest_stall: int | None = None,
    ) -> None:
        self._is_exact, self._longest_stall = cuts is None, longest_stall
        super().__init__(problem, budget, None if cuts is None else {*cuts, problem.turn}, proceed)
        if self.built:
            self._price(self._stores)
            self._price(self._fetches)
            if self._is_exact:
                self._keep_in_order()
                self._keep_apart()

    def begin(self) -> None:
        problem, rows, turn = self.problem, self.rows, self.problem.turn
        assert problem.host is not None
        self._stores: list[_Copy] = []
        self._fetches: list[_Copy] = []
        self._stored: dict[int, int] = {}
        self._arrivals: dict[tuple[int, int], int] = {}
        self._transit: dict[int, dict[int, int]] = defaultdict(dict)
        last = len(problem.operators) - 1
        for buffer in problem.movable:
            made = problem.producers[buffer]
            spans = windows_of(range(made, turn), 2) if self._is_exact else [(made, turn - 1)]
            stores = [_Copy(*span, buffer, rows.variable()) for span in spans]
            self._stored[buffer] = stored = self._one_of(stores)
            self._stores += stores
            if self._is_exact:
                self._add_exact_fetches(buffer, stored)
                for cut in range(made, turn - 1):
                    self._transit[cut][buffer] = self._one_of([c for c in stores if c.end > cut])
                continue
            for cut, end in zip(self.cuts, [*self.cuts[1:], last], strict=True):
                if turn <= cut < end:
                    self._arrivals[cut, buffer] = arrives = rows.variable()
                    self._fetches.append(_Copy(turn, end, buffer, arrives))
                    rows.implies(arrives, stored)
        terms = ((literal, problem.sizes[buffer]) for buffer, literal in self._stored.items())
        rows.at_most(terms, problem.host.capacity)

    def _add_exact_fetches(self, buffer: int, stored: int) -> None:
        cuts = range(self.problem.turn, len(self.problem.operators) - 1)
        fetches = [_Copy(*span, buffer, self.rows.variable()) for span in windows_of(cuts, 2)]
        self._fetches += fetches
        for cut in cuts:
            self._arrivals[cut, buffer] = self._one_of([c for c in fetches if c.end == cut])
            self.rows.implies(self._arrivals[cut, buffer], stored)
            if passing := [c for c in fetches if c.start <= cut < c.end]:
                self._transit[cut][buffer] = self._one_of(passing)

    def _one_of(self, copies: list[_Copy]) -> int:
        """A variable that equals the sum of theirs."""
        if len(copies) == 1:
            return copies[0].literal
        total = self.rows.variable()
        for sign in 1, -1:
            self.rows.linear({each.literal: sign for each in copies} | {total: -sign}, 0)
        return total

    def bounds_reruns(self, stage: int) -> bool:
        """Those rows take a fetch to arrive at its stage's start."""
        is_forward = self.cuts[stage] < self.problem.turn
        return (self._is_exact or is_forward) and super().bounds_reruns(stage)

    def fetched(self, stage: int | None, buffer: int) -> int:
        if stage is None:
            return self._stored.get(buffer, FALSE)
        return self._arrivals.get((self.cuts[stage], buffer), FALSE)

    def in_transit(self, cut: int) -> dict[int, int]:
        return self._transit.get(cut, {})

    def _price(self, copies: list[_Copy]) -> None:
        """Copies are rounded down and operators up, which keeps the bound valid."""
        problem, rows = self.problem, self.rows
        costs = [operator.cost for operator in problem.operators]
        longest = sum(problem.movable.values())
        divisor = math.gcd(*costs, *problem.movable.values()) or 1
        unit = divisor * max(1, -(-longest // (divisor * _MOST_UNITS)))
        most, clock = longest // unit, list(accumulate(costs))
        starts, ends = sorted({c.start for c in copies}), sorted({c.end for c in copies})
        if not self._is_exact:
            starts = starts[:: len(starts) // _MOST_STARTS + 1]
        most *= 1 if self._is_exact else len(ends)
        if self._longest_stall is not None:
            most = min(most, self._longest_stall // unit)
        bits = most.bit_length()
        stalls = {end: {rows.variable(unit << i): -(1 << i) for i in range(bits)} for end in ends}
        for start, end in ((start, end) for start in starts for end in ends if start <= end):
            inside = (each for each in copies if start <= each.start and each.end <= end)
            weights = {each.literal: problem.movable[each.buffer] // unit for each in inside}
            total = sum(weights.values())
            for cut in filter(range(start, end + 1).__contains__, ends):
                weights |= stalls[cut]
            for cut, following, reruns in zip(
                self.cuts, [*self.cuts[1:], math.inf], self.rerun, strict=True
            ):
                if cut < end and following > start:
                    weights |= {v: max(-costs[i] // unit, -total) for i, v in reruns.items()}
            rows.linear(weights, -((clock[start] - clock[end]) // unit))

    def _keep_in_order(self) -> None:
        used: dict[tuple[int, int], int] = defaultdict(self.rows.variable)
        for each in self._stores + self._fetches:
            self.rows.implies(each.literal, used[each.start, each.end])
        for outer, inner in combinations(sorted(used), 2):
            if outer[0] < inner[0] and inner[1] < outer[1]:
                self.rows.linear({used[outer]: 1, used[inner]: 1}, 1)

    def _keep_apart(self) -> None:
        """A buffer in transit is not made again, and one that is being fetched is not there yet."""
        problem, rows = self.problem, self.rows
        for stage, cut in enumerate(self.cuts):
            keep, transit = self.keep[stage], self.in_transit(cut)
            for buffer, literal in transit.items():
                if (again := self.rerun[stage].get(problem.producers[buffer])) is not None:
                    rows.linear({literal: 1, again: 1}, 1)
            if cut < problem.turn:
                continue
            held = [(literal, problem.sizes[buffer]) for buffer, literal in keep.items()]
            for buffer in problem.movable:
                coming = self.fetched(stage, buffer), transit.get(buffer, FALSE)
                rows.at_most(((each, 1) for each in (*coming, keep.get(buffer, FALSE))), 1)
                held += [(each, problem.sizes[buffer]) for each in coming]
                if buffer not in keep:
                    rows.at_most([(coming[0], 1), (TRUE, 1)], 1)
            rows.at_most(held, self.budget)

    def encode(self, schedule: Schedule) -> None:
        """A schedule's copies need not lie at cuts, so the search gets no hint."""

    def decode(self, values: np.ndarray, threshold: float = 0.5) -> Schedule:
        problem, chosen = self.problem, (values > threshold).tolist()
        assert problem.host is not None
        fetched = defaultdict(set)
        for (cut, buffer), literal in self._arrivals.items():
            if chosen[literal]:
                fetched[cut].add(buffer)
        steps = complete_cuts(problem, self.kept(chosen), fetched)
        if not self._is_exact or problem.host.stores_late:
            return transfers.fitted(problem, steps, self.budget)
        wanted = set().union(*fetched.values())
        starts, waits = defaultdict(list), defaultdict(list)
        for kind, copies in (STORE, self._stores), (FETCH, self._fetches):
            for each in sorted(c for c in copies if chosen[c.literal] and c.buffer in wanted):
                starts[each.start].append(problem.index_of(kind, each.buffer))
                waits[each.end].append(problem.index_of(WAIT, each.buffer))
        schedule: list[int] = []
        for index in filter(range(len(problem.operators)).__contains__, steps):
            schedule += [index, *starts.pop(index, ()), *waits.pop(index, ())]
        return tuple(schedule)


def _round(search: Search, polish: Callable[[Found], None], merged_at: list[int]) -> None:
    """With one cut the LP is quick, and its bound is often as good as any."""
    program = OffloadProgram(
        search.problem, search.budget, merged_at, lambda: search.seconds_left, search.extra_cost
    )
    if program.built and not program.rows.contradicted and search.seconds_left:
        rows = program.rows.scaled(MAX_WEIGHT, MAX_COST)
        if (answer := relax(rows, search)).values is not None:
            search.bound(int(answer.bound) * rows.cost_unit, "lp_rounding")
            if not search.close_enough:
                polish(search.offer(program.decode(answer.values), "lp_rounding"))


def solve_with_host(
    search: Search, backend: Backend, polish: Callable[[Found], None] | None = None
) -> None:
    """The merged program: on a large graph after its LP, and on a small one before the exact."""
    problem = search.problem
    is_small = len(problem.operators) <= _EXACT_OPERATORS
    if polish is None and not is_small:  # the merged program's own plans seldom fit
        return
    if polish is not None and not (is_small or search.finished or search.close_enough):
        _round(search, polish, merged_at=first_cuts(problem, search.budget, 1))
    merged = first_cuts(problem, search.budget, affordable_cuts(problem, 8 if is_small else 3))
    for cuts in (merged, None) if is_small else (merged,):
        if search.finished or search.impossible or (search.close_enough and not is_small):
            return
        program = OffloadProgram(
            problem, search.budget, cuts, lambda: search.seconds_left, search.extra_cost
        )
        gap = 0 if is_small else SMALL_GAP / 2
        plan = solve_program(search, backend, program, effort_for(search), gap)
        if plan is not None and polish is not None and not search.finished:
            polish(plan)
