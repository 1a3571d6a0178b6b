"""Run a solver on a priced step, and say what to do next if it finds no plan."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Literal

from ..budget import Budget, format_bytes
from ..costs.table import Costs, Prices
from ..errors import InputError
from ..ir.sizes import Sizes
from ..solvers import Problem, Result, Schedule, reruns
from ..solvers.bounds import least_peak
from . import progress
from .floor import advice
from .pace import Effort, Pace, Shortfall, credited
from .prepared import Prepared
from .solution import Miss, Solution


@dataclass(frozen=True)
class Priced:
    """A step at one size, as the solvers see it. Its results cost what the whole step takes.

    `derive` and `time_of_tiles` are given where the prices follow from those at another size.
    """

    prepared: Prepared
    sizes: Sizes
    costs: Costs
    prices: Prices
    problem: Problem
    derive: Callable[[], Prices] | None = None
    time_of_tiles: float | None = None

    @classmethod
    def of(
        cls, prepared: Prepared, sizes: Sizes, costs: Costs, prices: Prices | None = None
    ) -> "Priced":
        progress.report("measuring operators")
        costs = prepared.possible(costs)
        prices = prices or prepared.table.price(sizes, costs)
        if prepared.offload is not None and prices.link is None:
            prices = replace(prices, link=prepared.link(costs, prices))
        return cls(prepared, sizes, costs, prices, prepared.table.problem(prices))

    @cached_property
    def pace(self) -> Pace:
        return Pace.of(self.prepared.table, self.sizes, self.costs, self.problem)

    def run(self, schedule: Schedule, solver: str) -> Result:
        return self.pace.run(schedule, solver)

    def fits_the_host(self, result: Result) -> bool:
        return result.host_peak <= (self.problem.host.capacity if self.problem.host else 0)

    def solution(self, result: Result, budget: int | Literal["min"]) -> Solution:
        prepared, sizes, prices = self.prepared, self.sizes, self.prices
        firsts = [not call.repeats for call in prepared.step.calls]
        once = max(*(sum(compress(ns, firsts)) for ns in (prices.cost_ns, self.pace.host_ns)), 1)
        time_of_tiles = self.time_of_tiles or prepared.time_of_tiles(sizes, self.costs)
        overhead = result.cost / once * time_of_tiles - 1
        limit, kept = result.peak if budget == "min" else budget, None if sizes.symbols else prices
        return Solution(
            prepared, sizes, self.costs, result, limit, overhead, prices.restrided, kept,
            link=prices.link, derive=self.derive,
        )  # fmt: skip


def search(
    priced: Priced,
    budget: int | Literal["min"],
    effort: Effort,
    start: Result | None = None,
    asked: Budget | None = None,
) -> Solution | Miss:
    """Run the solver from `start`, whose methods are credited for whatever it contributes.

    `asked` is the budget as the user gave it, so that a miss can answer in the same units.
    """
    if effort.solver == "marks":
        return _follow_marks(priced, budget, asked)
    found = priced.pace.solve(budget, effort, start.schedule if start else None)
    if not isinstance(found, Shortfall):
        return priced.solution(credited(found, start) if start else found, budget)
    verdict = (
        f"is proved impossible by {means_of(priced.prices)}"
        if found.is_proved
        else f"was not reached by {effort.solver}, though a longer time_limit or another solver"
        " may reach it"
    )
    return over_budget(
        budget, asked, verdict, priced.solution(found.lowest, "min"), found.is_proved
    )


def tighter(plan: Solution, spare_bytes: int, effort: Effort) -> Solution | Miss:
    """A plan for the same step that leaves `spare_bytes` of its budget unused."""
    priced = Priced.of(plan.prepared, plan.sizes, plan.costs, plan.prices)
    if (budget := plan.budget_bytes - spare_bytes) < (floor := least_peak(priced.problem)):
        return Miss("no schedule leaves that much of the budget unused.", floor, is_proved=True)
    return search(priced, budget, effort, plan.result if plan.saves_memory else None)


def means_of(prices: Prices) -> str:
    if prices.link is None:
        return "recomputing alone"
    return f"recomputing and offloading up to {format_bytes(prices.link.capacity_bytes)}"


def _follow_marks(
    priced: Priced, budget: int | Literal["min"], asked: Budget | None
) -> Solution | Miss:
    table = priced.prepared.table
    if not table.step.marked:
        raise InputError(
            'solver="marks" found no mark: call checkmate_py.mark_checkpoint(x) in forward, on'
            " the values to keep, or choose another solver"
        )
    kept = [table.index[buffer] for buffer in table.step.marked if buffer in table.index]
    result = priced.run(reruns.complete(priced.problem, kept), "marks")
    if budget != "min" and result.peak > budget:
        return over_budget(
            budget, asked, "was not reached by these marks", priced.solution(result, "min")
        )
    return priced.solution(result, budget)


def over_budget(
    budget: int | str, asked: Budget | None, verdict: str, lowest: Solution, proved: bool = False
) -> Miss:
    assert isinstance(budget, int)
    asked, peak = asked or Budget(budget), lowest.peak_bytes
    enough = asked.enough_for(peak, 0 if asked.share is None else lowest.baseline_peak_bytes)
    host = ""
    if (link := lowest.link) is not None:
        used, allowed = map(format_bytes, (lowest.result.host_peak, link.capacity_bytes))
        host = f", with {used} on the host of the {allowed} allowed"
    return Miss(
        f"the budget of {format_bytes(budget)} {verdict}. The smallest peak found is"
        f' {format_bytes(peak)} ({peak} bytes){host}, so a budget of "{enough}" would do.'
        f" {advice(lowest)}.",
        peak,
        proved,
        lowest,
    )
