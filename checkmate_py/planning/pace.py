"""A step on a card takes the longer of two times: the card's, and the host's to launch its calls.

The solvers minimize a sum, so they are given a weighted mean of each call's two times. A mean is
never above the longer of the two, so what bounds it from below bounds the step too. The weight
starts on the side that binds with no reruns, and moves only if the plan is then bound by the other.

With a host pool only the card's times count, since they say which copies are hidden. If the host
binds that plan, the step is also searched without the pool. A saved plan holds only the card's
times, so where it was bound by a timed host it loses its bound.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

from .. import solvers
from ..costs.table import Costs, Table
from ..errors import BudgetError
from ..ir.sizes import Sizes
from ..solvers import Problem, Result, Schedule, simulate
from ..solvers.search import SMALL_GAP
from . import progress

_WHOLE = 4  # the host's weight is counted in quarters
_MOST_SEARCHES = 3
_TRANSFER_CALLS = 2  # a copy's start and its wait are four together: events, waits and the copy


class Times(NamedTuple):
    """How long a step takes the GPU, with its waits for copies, and how long it takes the host."""

    card_ns: int
    host_ns: int

    @property
    def is_host_bound(self) -> bool:
        return self.host_ns > self.card_ns


class Effort(NamedTuple):
    """Which solver searches, and for how many seconds."""

    solver: str
    time_limit: float
    seed: int

    def without_proof(self, share: float) -> "Effort":
        """For a trial, which gets this `share` of the time. Only the last plan is worth a proof."""
        solver = "anneal" if self.solver in ("cpsat", "cbc") else self.solver
        return Effort(solver, share * self.time_limit, self.seed)


class Shortfall(NamedTuple):
    """A search that did not meet its budget: the lowest that it found, and whether none can."""

    lowest: Result
    is_proved: bool


@dataclass(frozen=True)
class Pace:
    """Times and solves a problem by whichever of the GPU and the host is the slower.

    `problem` has the GPU's times, and `host_ns` the host's for each of its operators. On a CPU,
    whose times include the host's, those are all zero.
    """

    problem: Problem
    host_ns: tuple[int, ...]
    transfer_ns: int = 0

    @classmethod
    def of(cls, table: Table, sizes: Sizes, costs: Costs, problem: Problem) -> "Pace":
        rates = table.rates(costs)
        if rates.card is None:
            return cls(problem, (0,) * len(problem.operators))
        host_ns = tuple(rates.launch_ns * count for count in table.host_calls(sizes))
        return cls(problem, host_ns, _TRANSFER_CALLS * rates.launch_ns)

    @cached_property
    def plain(self) -> Times:
        """With no reruns."""
        return Times(self.problem.base_cost, sum(self.host_ns))

    def times(self, schedule: Schedule) -> Times:
        return Times(simulate(self.problem, schedule).cost, self._host_time(schedule))

    def run(self, schedule: Schedule, solver: str) -> Result:
        """Price a schedule that comes with no bound of its own."""
        found = simulate(self.problem, schedule)
        cost = max(found.cost, self._host_time(schedule))
        return Result(schedule, found.peak, cost, max(self.plain), solver, found.host_peak)

    def solve(
        self, budget: int | Literal["min"], effort: Effort, hint: Schedule | None
    ) -> Result | Shortfall:
        """As `solvers.solve`, for the longer of the two times."""
        if self.problem.host is None:
            return self._balanced(budget, effort, hint)
        # Only the card's times say which copies are hidden.
        found = self._weighted(0, budget, effort, hint)
        if isinstance(found, Shortfall):
            return found
        if not self.times(found.schedule).is_host_bound or found.gap <= SMALL_GAP:
            return found
        bare = replace(self, problem=replace(self.problem, host=None))
        start = hint if hint and max(hint) < len(self.host_ns) else None
        other = bare.solve(found.peak if budget == "min" else budget, effort, start)
        if isinstance(other, Shortfall):  # it fits only with copies
            return found
        return _quicker(found, replace(other, lower_bound=0))  # that bound leaves out offload

    def _balanced(
        self, budget: int | Literal["min"], effort: Effort, hint: Schedule | None
    ) -> Result | Shortfall:
        weight = _WHOLE if self.plain.is_host_bound else 0
        found = self._weighted(weight, budget, effort, hint)
        if isinstance(found, Shortfall):
            return found
        best = found
        limit, tried = best.peak if budget == "min" else budget, {weight}
        brief = effort._replace(time_limit=effort.time_limit / 2)
        while best.gap > SMALL_GAP and len(tried) < _MOST_SEARCHES and any(self.host_ns):
            towards = 1 if self.times(found.schedule).is_host_bound else -1
            weight += towards * _WHOLE // 2
            if weight in tried:
                weight -= towards
            if not 0 <= weight <= _WHOLE:
                break
            tried.add(weight)
            found = self._weighted(weight, limit, brief, best.schedule)
            if isinstance(found, Shortfall):  # a method that ignores hints can miss what it has met
                break
            best = _quicker(best, credited(found, best))
        return best

    def _weighted(
        self, weight: int, budget: int | Literal["min"], effort: Effort, hint: Schedule | None
    ) -> Result | Shortfall:
        problem = self.problem
        if weight:
            operators = tuple(
                replace(each, cost=(weight * host_ns + (_WHOLE - weight) * each.cost) // _WHOLE)
                for each, host_ns in zip(problem.operators, self.host_ns, strict=True)
            )
            problem = replace(problem, operators=operators)
        try:
            found = solvers.solve(
                problem,
                budget if budget == "min" else max(budget, 1),
                effort.solver,
                time_limit=effort.time_limit,
                seed=effort.seed,
                hint=hint,
                progress=progress.report,
            )
        except BudgetError as error:
            assert error.schedule is not None
            return Shortfall(self.run(error.schedule, effort.solver), error.proved_impossible)
        result = self.run(found.schedule, found.solver)
        return replace(result, lower_bound=max(result.lower_bound, found.lower_bound))

    def _host_time(self, schedule: Schedule) -> int:
        own, count = self.host_ns, len(self.host_ns)
        return sum(own[index] if index < count else self.transfer_ns for index in schedule)


def credited(found: Result, start: Result) -> Result:
    """`found`, naming the methods behind `start` for whatever that contributed as a hint."""
    methods = found.solver.replace("hint", start.solver).split("+")
    return replace(found, solver="+".join(dict.fromkeys(methods)))


def _quicker(first: Result, second: Result) -> Result:
    """With the higher of their bounds. The annealer can beat a bound, which is then lowered."""
    best = min(first, second, key=lambda each: each.cost)
    return replace(best, lower_bound=min(max(first.lower_bound, second.lower_bound), best.cost))
