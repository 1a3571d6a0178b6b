"""Simulated annealing on the schedule itself.

After Imanishi et al., "A fast heuristic to optimize time-space tradeoff for large models"
(NeurIPS 2023), with two changes. The moves add and drop whole chains of reruns. And the budget is
a penalty on the excess of every part of the schedule, not on the peak alone, so that many equal
peaks come down one by one.

It is not confined to Checkmate's form, and it is the only method that reorders first runs. It
proves nothing: a plan of its own is known to be optimal only if it reruns nothing that costs.
"""

import functools
import math
import random
from dataclasses import dataclass

import numpy as np

from ..bounds import least_peak
from ..problem import Operator, Problem, Schedule
from ..search import Found, Search
from . import timeline
from .moves import sweep

_LARGEST_TOTAL = 2**61  # sizes are scaled so that no sum overflows
_MAX_SWEEP_MOVES = 20_000  # the clock and Ctrl-C are looked at between sweeps

Tables = tuple[np.ndarray, np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Cooling:
    """How one round of annealing runs. `effort` moves for each operator, from `heat` times the cost
    of a typical rerun.

    The price of excess rises until the schedule fits. With `swings` it then collapses, so that the
    schedule sheds its dearest reruns and comes back within the budget by another route.
    """

    effort: int
    heat: float
    swings: bool = False
    stops_at_first_fit: bool = False


class Annealer:
    """Anneals the plans of one search, and offers it what turns up."""

    def __init__(self, search: Search) -> None:
        self.search, problem = search, search.problem
        total = sum(problem.sizes) + max(operator.workspace for operator in problem.operators)
        self._unit = total // _LARGEST_TOTAL + 1
        self._tables = self.tabulate(self._unit)
        self._random = random.Random(search.seed)
        self._size = len(problem.operators)
        self._rounds = 0

    def tabulate(self, unit: int) -> Tables:
        return _tabulate(self.search.problem, unit)

    def encode(self, plan: Found) -> Schedule:
        """A plan as a list of the tables' operators."""
        return plan.schedule

    def decode(self, runs: Schedule) -> Schedule:
        return runs

    def before_sweep(self, line: timeline.Timeline, temperature: float) -> None:
        """For what a subclass keeps on the timeline."""

    def reheat(self, cooling: Cooling) -> None:
        self.anneal(self.search.best, self.search.budget, cooling)

    def descend(self, start: Found | None = None) -> None:
        """Lower the peak until it is within the budget, or will go no lower.

        The steps do not depend on the budget, so any peak reached once is reached again.
        """
        search, floor = self.search, least_peak(self.search.problem)
        self._random.seed(search.seed)
        plan, stride, effort = start or search.plain, 0.15, 20
        while not search.fits and plan.peak > floor and stride > 0.002 and search.seconds_left:
            target = max(floor, min(plan.peak - 1, int(plan.peak * (1 - stride))))
            found = self.anneal(plan, target, Cooling(effort, 0.3, stops_at_first_fit=True))
            if found.peak > (target + plan.peak) // 2:
                stride, effort = stride / 3, min(3 * effort, 200)
            plan = min(plan, found, key=lambda each: each.peak)

    def improve(self, rounds: int = 10, to_limit: bool = True) -> None:
        """Reheat the best plan, for longer each time, until that stops paying.

        `rounds` counts those of earlier calls too. With `to_limit`, a hurried search goes on.
        """
        search, stalls = self.search, 0
        while search.fits and not search.finished:
            if (stalls >= 3 or self._rounds >= rounds) and not (to_limit and search.hurried):
                return
            extra = search.best.cost - search.problem.base_cost
            effort = int(max(100, min(400, 60_000 // self._size)) * 1.5 ** min(self._rounds, 12))
            heat, swings = (0.3, 1.0, 1.0)[self._rounds % 3], self._rounds % 3 < 2
            cost, self._rounds = search.best.cost, self._rounds + 1
            self.reheat(Cooling(effort, heat, swings))
            stalls = stalls + 1 if cost - search.best.cost <= extra / 200 else 0

    def polish(self, plan: Found) -> None:
        """Bring a plan that is nearly right within the budget, and take what is left to gain."""
        self.anneal(plan, self.search.budget, Cooling(200, 0.1), plan.methods)

    def anneal(
        self, plan: Found, budget: int, cooling: Cooling, credit: tuple[str, ...] = ()
    ) -> Found:
        """Cool from `plan`, and return the best plan seen."""
        search, budget = self.search, budget // self._unit
        seconds = search.seconds_left
        if not seconds:
            return plan
        total = cooling.effort * max(self._size, 20)
        sweeps = max(40, total // min(_MAX_SWEEP_MOVES, 4 * self._size + 500))
        current = np.array(self.encode(plan), np.int32)
        scale, price = self._scales(current, plan.peak)
        length, room = len(current), 0
        best, best_peak, best_cost = current.copy(), 2**62, math.inf
        index = 0
        while index < sweeps:
            if length > room:
                line = timeline.allocate(*self._tables, current[:length], search.problem)
                line.state["random"] = self._random.getrandbits(63) | 1
                current = np.resize(current, len(line.runs))
                found, room = np.empty_like(current), length + length // 4
            cooled = 0.03 ** (index / sweeps) if index < sweeps - 2 else 0.0
            self.before_sweep(line, cooling.heat * scale * cooled)
            length, found_length, best_peak, best_cost, fitting = sweep(
                line, current, length, found, best_peak, best_cost,
                budget, total // sweeps, cooling.heat * scale * cooled, price,
            )  # fmt: skip
            if found_length:
                best = found[:found_length].copy()
            if not search.seconds_left or (cooling.stops_at_first_fit and best_peak <= budget):
                break
            if cooling.swings and index < sweeps - 12:
                price *= 1.5 if fitting < 0.5 else 1 / 30
            else:
                price *= (1 + min(0.5, 50 / sweeps)) ** (1 if fitting < 0.2 else -1)
            price = min(max(price, 1e-100), 1e100)
            search.report("annealing")
            index += 1
            # A schedule that is still hot when the time runs out is worthless, so cool faster.
            due = sweeps * (1.5 * (1 - search.seconds_left / seconds) - 0.4)
            if index < due < sweeps:
                index, search.hurried = int(due), True
        schedule = self.decode(tuple(best.tolist()))
        if schedule == plan.schedule:
            return plan
        return search.offer(schedule, "anneal", *credit)

    def _scales(self, runs: np.ndarray, peak: int) -> tuple[float, float]:
        """The cost of a typical rerun, and a first price for a unit of excess."""
        operators, _, buffers = self._tables
        reruns = np.bincount(runs, minlength=len(operators)) - (operators["host"] == 0)
        if not reruns.any():
            typical = float(np.median(operators["cost"][: self._size])) / 10
            return typical, typical / (int(buffers["size"].max(initial=0)) + 1)
        extra = float(reruns @ operators["cost"])
        saved = max(1, (self.search.plain.peak - peak) // self._unit)
        return extra / reruns.sum(), extra / saved * 0.5


@functools.cache
def warm_up() -> None:
    """Compile the moves, or load them from Numba's cache."""
    search = Search(Problem((Operator("only", 1, (), (0,)),), (1,)), 0, 3600)
    Annealer(search).polish(search.plain)


def _tabulate(problem: Problem, unit: int) -> Tables:
    """The problem as the timeline's tables, with sizes rounded up to `unit`."""
    sizes = [-(-size // unit) for size in problem.sizes]
    # A rerun that is free would never be dropped, so each costs a little.
    least = min((each.cost for each in problem.operators if each.cost), default=1) / 64
    operators = []
    ports: list[tuple[int, bool]] = []
    for operator in problem.operators:
        start, middle = len(ports), len(ports) + len(operator.inputs)
        ports += [(b, b in operator.overwrites) for b in operator.inputs + operator.outputs]
        change = -sum(sizes[b] for b in operator.inputs)
        rise = sum(sizes[b] for b in operator.outputs) - sum(sizes[b] for b in operator.overwrites)
        rise -= -operator.workspace // unit
        cost = operator.cost or least
        row = cost, change, rise, 0, start, middle, len(ports), 0, operator.rerunnable
        operators.append((*row, 0, 0, 0))
    buffers = [
        (sizes[b], i, b in problem.results, timeline.NONE) for b, i in enumerate(problem.producers)
    ]
    return (
        np.array(operators, timeline.OPERATOR),
        np.array(ports, timeline.PORT),
        np.array(buffers, timeline.BUFFER),
    )
