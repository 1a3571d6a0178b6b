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

import numpy as np

from . import timeline
from .bounds import least_peak
from .moves import sweep
from .problem import Operator, Problem
from .search import Plan, Search

_LARGEST_TOTAL = 2**61  # sizes are scaled so that no sum overflows
_MAX_SWEEP_MOVES = 50_000  # the clock and Ctrl-C are looked at between sweeps


class Annealer:
    """Anneals the plans of one search, and offers it what turns up."""

    def __init__(self, search: Search) -> None:
        self.search, problem = search, search.problem
        total = sum(problem.sizes) + max(operator.workspace for operator in problem.operators)
        self._unit = total // _LARGEST_TOTAL + 1
        self._tables = _tabulate(problem, self._unit)
        self._random = random.Random(search.seed)
        self._size = len(problem.operators)

    def descend(self) -> None:
        """Lower the peak until it is within the budget, or will go no lower.

        The steps do not depend on the budget, so any peak reached once is reached again.
        """
        search, floor = self.search, least_peak(self.search.problem)
        plan, stride, effort = search.plain, 0.15, 20
        while not search.fits and plan.peak > floor and stride > 0.002 and search.seconds_left:
            target = max(floor, min(plan.peak - 1, int(plan.peak * (1 - stride))))
            found = self._anneal(plan, target, effort, heat=0.3, first_fit=True)
            if found.peak > (target + plan.peak) // 2:
                stride, effort = stride / 3, min(3 * effort, 200)
            plan = min(plan, found, key=lambda each: each.peak)

    def improve(self, rounds: int = 8) -> None:
        """Reheat the best plan, for longer each time, until that stops paying."""
        search, effort, stalls = self.search, 100, 0
        for _ in range(rounds):
            if search.finished or not search.fits or stalls == 2:
                return
            cost = search.best.cost
            self._anneal(search.best, search.budget, effort, heat=1.0)
            gain = cost - search.best.cost
            stalls = stalls + 1 if gain <= cost / 2000 else 0
            effort *= 2

    def polish(self, plan: Plan) -> None:
        """Bring a plan that is nearly right within the budget, and take what is left to gain."""
        self._anneal(plan, self.search.budget, 200, heat=0.1, credit=plan.methods)

    def _anneal(
        self,
        plan: Plan,
        budget: int,
        effort: int,
        heat: float,
        first_fit: bool = False,
        credit: tuple[str, ...] = (),
    ) -> Plan:
        """Cool from `plan` over `effort` moves for each operator, and return the best plan seen."""
        search, budget = self.search, budget // self._unit
        total = effort * max(self._size, 50)
        sweeps = max(40, total // min(_MAX_SWEEP_MOVES, 4 * self._size + 500))
        scale, price = self._scales(plan)
        current = np.array(plan.schedule, np.int32)
        length, room = len(current), 0
        best, best_peak, best_cost = current.copy(), 2**62, math.inf
        for index in range(sweeps):
            if not search.seconds_left:
                break
            if length > room:
                line = timeline.allocate(*self._tables, current[:length], search.problem.reorder)
                line.state["random"] = self._random.getrandbits(63) | 1
                current, found = (
                    np.resize(current, len(line.runs)),
                    np.empty(len(line.runs), np.int32),
                )
                room = length + length // 4
            done = index / (sweeps - 1)
            temperature = heat * scale * 0.003**done if index < sweeps - 2 else 0.0
            length, found_length, best_peak, best_cost, fitting = sweep(
                line, current, length, found, best_peak, best_cost,
                budget, total // sweeps, temperature, price,
            )  # fmt: skip
            if found_length:
                best = found[:found_length].copy()
            if first_fit and best_peak <= budget:
                break
            rate = 1 + min(0.5, 20 / sweeps)
            price = price * rate if fitting < 0.2 else price / rate
            search.report("annealing")
        return search.offer(tuple(best.tolist()), "anneal", *credit)

    def _scales(self, plan: Plan) -> tuple[float, float]:
        """The cost of a typical rerun, and a first price for a unit of excess."""
        operators, _, buffers = self._tables
        reruns = np.bincount(plan.schedule) - 1
        if not reruns.any():
            costs = operators["cost"]
            return float(np.median(costs)) / 10, float(
                np.median(costs) / (buffers["size"].max() + 1)
            ) / 10
        extra = float(reruns @ operators["cost"])
        saved = max(1, (self.search.plain.peak - plan.peak) // self._unit)
        return extra / reruns.sum(), extra / saved * 0.5


@functools.cache
def warm_up() -> None:
    """Compile the moves, or load them from Numba's cache."""
    search = Search(Problem((Operator("only", 1, (), (0,)),), (1,)), 0, math.inf)
    Annealer(search).polish(search.plain)


def _tabulate(problem: Problem, unit: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The problem as the timeline's tables, with sizes rounded up to `unit`."""
    sizes = [-(-size // unit) for size in problem.sizes]
    # A rerun that is free would never be dropped, so each costs a little.
    least = min((each.cost for each in problem.operators if each.cost), default=1) / 64
    operators, ports = [], []  # type: list[tuple], list[tuple]
    for operator in problem.operators:
        start, middle = len(ports), len(ports) + len(operator.inputs)
        ports += [(b, b in operator.overwrites) for b in operator.inputs + operator.outputs]
        change = -sum(sizes[b] for b in operator.inputs)
        rise = sum(sizes[b] for b in operator.outputs) - sum(sizes[b] for b in operator.overwrites)
        rise -= -operator.workspace // unit
        cost = operator.cost or least
        operators.append((cost, change, rise, 0, start, middle, len(ports), 0, operator.rerunnable))
    buffers = [(sizes[b], i, b in problem.results) for b, i in enumerate(problem.producers)]
    return (
        np.array(operators, timeline.OPERATOR),
        np.array(ports, timeline.PORT),
        np.array(buffers, timeline.BUFFER),
    )
