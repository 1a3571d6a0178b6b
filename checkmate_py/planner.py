"""Choose a plan for a prepared step: a given one, one in hand, one on disk, or a new one."""

import hashlib
import math
import numbers
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

from . import planfile, progress, solvers
from .budget import Budget, format_bytes
from .capture.shapes import Sizes
from .costs.table import Costs, Prices
from .errors import BudgetError, InputError
from .plan import Plan
from .planfile import StoredPlan
from .prepared import Prepared
from .solvers import Problem, Result, Schedule, reruns, simulate

SOLVERS = (*solvers.SOLVERS, "marks")
_MOST_IN_HAND = 8


@dataclass(frozen=True)
class Options:
    solver: str = "cpsat"
    costs: Costs = "profile"
    time_limit: float = 30
    seed: int = 0
    cache_dir: Path | None = None

    def __post_init__(self) -> None:
        if self.solver not in SOLVERS:
            raise InputError(f"unknown solver {self.solver!r}: choose one of {', '.join(SOLVERS)}")
        if self.costs not in ("profile", "estimate"):
            raise InputError(f'unknown costs {self.costs!r}: choose "profile" or "estimate"')
        if not isinstance(self.time_limit, numbers.Real) or not 0 < self.time_limit < math.inf:
            raise InputError(f"time_limit must be seconds above zero, not {self.time_limit!r}")
        if not isinstance(self.seed, numbers.Integral):
            raise InputError(f"seed must be a whole number, not {self.seed!r}")


@dataclass(frozen=True)
class Priced:
    """A step at one size, as the solvers see it."""

    prepared: Prepared
    sizes: Sizes
    costs: Costs
    prices: Prices
    problem: Problem

    @classmethod
    def of(
        cls, prepared: Prepared, sizes: Sizes, costs: Costs, prices: Prices | None = None
    ) -> "Priced":
        progress.report("measuring operators")
        costs = "estimate" if prepared.abstract else costs
        prices = prices or prepared.table.price(sizes, costs)
        return cls(prepared, sizes, costs, prices, prepared.table.problem(prices))

    def run(self, schedule: Schedule, solver: str) -> Result:
        """Price a schedule that comes with no bound of its own."""
        simulation = simulate(self.problem, schedule)
        return Result(schedule, simulation.peak, simulation.cost, self.problem.base_cost, solver)

    def plan(self, result: Result, budget: int | Literal["min"]) -> Plan:
        limit = result.peak if budget == "min" else budget
        return Plan(self.prepared, self.sizes, self.costs, self.prices, result, limit)


def search(
    priced: Priced, budget: int | Literal["min"], options: Options, hint: Schedule | None = None
) -> Plan:
    """Run the solver."""
    if options.solver == "marks":
        return _follow_marks(priced, budget)
    try:
        result = solvers.solve(
            priced.problem,
            budget if budget == "min" else max(budget, 1),
            options.solver,
            time_limit=options.time_limit,
            seed=options.seed,
            hint=hint,
            progress=progress.report,
        )
    except BudgetError as error:
        verdict = (
            "is proved impossible for schedules of Checkmate's form"
            if error.proved_impossible
            else f"was not reached by {options.solver}, but is not proved impossible"
        )
        raise _over_budget(budget, verdict, error.smallest_found, error.proved_impossible) from None
    return priced.plan(result, budget)


def _follow_marks(priced: Priced, budget: int | Literal["min"]) -> Plan:
    table = priced.prepared.table
    if not table.step.marked:
        raise InputError(
            'solver="marks" found no mark: call checkmate_py.mark_checkpoint(x) in forward, on'
            " the values to keep, or choose another solver"
        )
    kept = [table.index[buffer] for buffer in table.step.marked if buffer in table.index]
    result = priced.run(reruns.complete(priced.problem, kept), "marks")
    if budget != "min" and result.peak > budget:
        raise _over_budget(budget, "was not reached by these marks", result.peak)
    return priced.plan(result, budget)


def _over_budget(
    budget: int | str, verdict: str, smallest: int, proved: bool = False
) -> BudgetError:
    assert isinstance(budget, int)
    return BudgetError(
        f"the budget of {format_bytes(budget)} {verdict}. The smallest peak found is"
        f" {format_bytes(smallest)} ({smallest} bytes): raise the budget, or use a smaller batch",
        smallest,
        proved,
    )


class Planner:
    """Plans for one module. It holds plain data only, so it is copied and pickled with the module.

    `searches` counts the plans that took a solver.
    """

    def __init__(self, budget: Budget, options: Options, given: StoredPlan | None = None) -> None:
        self.budget, self.options, self.searches = budget, options, 0
        self.always_recompute = False  # use a schedule in hand even where the plain one fits
        self._given = given
        self._in_hand: list[tuple[str, Result]] = []  # by the structure that each one is for

    def plan(self, prepared: Prepared, sizes: Sizes) -> Plan:
        if self._given is not None:
            plan = self._adopt(self._given, prepared, sizes)
        elif self.options.cache_dir is not None and not sizes.symbols:
            plan = self._through_cache(prepared, sizes, partial(self._make, prepared, sizes))
        else:
            plan = self._make(prepared, sizes)
        self._given = None
        if self.budget.share is not None:
            self.budget = Budget(size=plan.budget_bytes)
        known = [result.schedule for result in self.schedules_for(prepared)]
        if plan.solver != "none" and plan._result.schedule not in known:
            self._in_hand = [(prepared.structure, plan._result), *self._in_hand][:_MOST_IN_HAND]
        return plan

    def schedules_for(self, prepared: Prepared) -> list[Result]:
        return [result for structure, result in self._in_hand if structure == prepared.structure]

    def lowest(self, prepared: Prepared, sizes: Sizes) -> Plan:
        return search(Priced.of(prepared, sizes, self.options.costs), "min", self.options)

    def _make(self, prepared: Prepared, sizes: Sizes) -> Plan:
        priced = Priced.of(prepared, sizes, self.options.costs)
        shared = self.budget.share is not None
        budget = self.budget.resolve(max(prepared.baseline_memory(sizes)) if shared else 0)
        if self.options.solver == "marks":
            return search(priced, budget, self.options)
        known = sorted(self.schedules_for(prepared), key=lambda result: len(result.schedule))
        if not (known and (budget == "min" or self.always_recompute)):
            plain = priced.run(priced.problem.plain_schedule, "none")
            if budget != "min" and plain.peak <= budget:
                return priced.plan(plain, budget)
        for old in known:
            new = priced.run(old.schedule, old.solver)
            if budget == "min" or new.peak <= budget:
                unchanged = (new.peak, new.cost) == (old.peak, old.cost)
                return priced.plan(old if unchanged else new, budget)
        self.searches += 1
        solve = partial(search, priced, budget, self.options, known[-1].schedule if known else None)
        # At free sizes most plans cost nothing to make, so only the searched ones are cached.
        cached = self.options.cache_dir is not None and sizes.symbols
        return self._through_cache(prepared, sizes, solve) if cached else solve()

    def _adopt(self, stored: StoredPlan, prepared: Prepared, sizes: Sizes) -> Plan:
        """Simulate a stored plan again. Workspace is measured anew only on another set-up."""
        if stored.fingerprint != prepared.fingerprint(sizes):
            raise InputError(
                f"{stored.origin} is for another graph: the operators, shapes, dtypes or device"
                " differ. Use it with the model, mode and inputs that it was made for"
            )
        prices = stored.prices
        if stored.environment != prepared.environment:
            prices = replace(prepared.table.price(sizes, "estimate"), cost_ns=prices.cost_ns)
        try:
            priced = Priced.of(prepared, sizes, stored.costs, prices)
            result = priced.run(stored.result.schedule, stored.result.solver)
        except ValueError as error:
            raise InputError(f"{stored.origin} is damaged: {error}") from None
        budget = self.budget.resolve(stored.baseline_peak_bytes)
        if budget != "min" and result.peak > budget:
            raise _over_budget(budget, f"is not met by {stored.origin}", result.peak)
        if prices == stored.prices and (budget == "min" or budget <= stored.budget_bytes):
            result = replace(result, lower_bound=min(stored.result.lower_bound, result.cost))
        plan = priced.plan(result, budget)
        if prices is stored.prices:
            plan.baseline_peak_bytes = stored.baseline_peak_bytes
        return plan

    def _through_cache(self, prepared: Prepared, sizes: Sizes, make: Callable[[], Plan]) -> Plan:
        """Ranks that share the folder need no lock: each writes a whole, valid plan."""
        folder = self.options.cache_dir
        assert folder is not None
        options = replace(self.options, cache_dir=None, time_limit=float(self.options.time_limit))
        key = prepared.fingerprint(sizes), prepared.environment, self.budget, options
        path = folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.json"
        if path.exists():
            try:
                return self._adopt(planfile.read(path), prepared, sizes)
            except (InputError, BudgetError) as error:
                warnings.warn(f"checkmate_py replaces a cached plan: {error}", stacklevel=2)
        plan = make()
        try:
            plan.save(path)
        except InputError as error:
            warnings.warn(f"checkmate_py could not cache its plan: {error}", stacklevel=2)
        return plan
