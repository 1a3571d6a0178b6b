"""The one entry point to every solver."""

from collections.abc import Callable

from ..budget import parse_budget
from ..errors import BudgetError, InputError
from .bounds import least_peak
from .problem import Problem, Schedule
from .result import Result
from .search import Search

SOLVERS = ("cpsat", "cbc", "lp_rounding", "chen_sqrt", "chen_greedy", "anneal")


def solve(
    problem: Problem,
    budget: int | float | str,
    solver: str = "cpsat",
    *,
    time_limit: float = 30.0,
    seed: int = 0,
    hint: Schedule | None = None,
    progress: Callable[[str], None] | None = None,
    reorder: bool = False,
) -> Result:
    """Find the cheapest schedule of `problem` within `budget`."""
    if solver not in SOLVERS:
        raise InputError(f"unknown solver {solver!r}: choose one of {', '.join(SOLVERS)}")
    search = Search(problem, 0, time_limit, seed, progress)
    limit = parse_budget(budget, bare_integers=True).resolve(search.plain.peak)
    search.budget = least_peak(problem) if limit == "min" else limit
    if not search.fits:
        from .anneal import Annealer
        from .cpsat import CPSAT
        from .integer import solve_merged

        if hint is not None:
            search.offer(hint, "hint")
        annealer = Annealer(search)
        annealer.descend()
        if limit == "min":
            search.budget = search.best.peak
        annealer.improve(3)
        if solver == "cpsat" and search.fits and not search.finished:
            solve_merged(search, CPSAT, annealer.polish)
    best = search.best
    if not search.fits:
        message = f"the budget {limit} was not reached; the smallest peak found is {best.peak}"
        raise BudgetError(message, best.peak, search.budget < least_peak(problem))
    methods = [name for name in SOLVERS if name in (*best.methods, search.bounded_by)]
    bound = min(search.lower_bound, best.cost)
    return Result(best.schedule, best.peak, best.cost, bound, "+".join(methods) or "none")
