"""The one entry point to every solver."""

import math
import numbers
import os
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import Any, NoReturn

from ..budget import parse_budget
from ..errors import BudgetError, InputError
from ..notices import current_warner
from .bounds import least_peak
from .graph_files import read_graph
from .graphs import Graph, from_networkx
from .problem import Problem
from .result import Result
from .search import Search

SOLVERS = ("cpsat", "cbc", "lp_rounding", "chen_sqrt", "chen_greedy", "anneal")
"""The names that `solve` takes as `solver`."""

OFFLOADING_SOLVERS = ("cpsat", "cbc", "anneal")


def solve(
    problem: Problem | Graph | str | os.PathLike[str] | Any,
    budget: int | float | str,
    solver: str = "cpsat",
    *,
    time_limit: float = 30.0,
    seed: int = 0,
    hint: Iterable[Hashable] | None = None,
    progress: Callable[[str], None] | None = None,
    reorder: bool = False,
) -> Result:
    """Find the cheapest schedule of `problem` whose peak is within `budget`.

    Args:
        problem: A `Problem`, a networkx `DiGraph` with a `cost` and a `size` on each node, or the
            path of a JSON file that holds one. A graph's schedule lists its node ids.
        budget: A whole number in the units of the sizes, a size ("6GiB"), a share of the plain
            schedule's peak ("50%", 0.5), or "min": the cheapest plan at the lowest peak found.
        solver: One of `SOLVERS`.
        time_limit: Seconds, model building included. The search stops earlier once the gap is
            small or it stalls, and then one seed gives one plan. A problem with a host pool takes
            two such searches: one without the pool, and one with it.
        seed: For the annealer and the integer solvers. No global random state is used.
        hint: A valid schedule to start from, which need not fit. `lp_rounding` and Chen's methods
            ignore it.
        progress: Called about twice a second with a line of text, on the calling thread.
        reorder: Let first runs leave their order. The only bound is then one run of everything.

    Raises:
        BudgetError: No schedule within the budget was found.
        InputError: An argument, or the file, is not one that is accepted.
    """
    _check_options(solver, time_limit, seed)
    wanted = parse_budget(budget, bare_integers=True)
    graph = None if isinstance(problem, Problem) else _as_graph(problem)
    source = problem if graph is None else graph.problem
    assert isinstance(source, Problem)
    source = replace(source, reorder=True) if reorder else source
    if source.host is not None and solver not in OFFLOADING_SOLVERS:
        raise InputError(
            f"{solver} cannot use a host pool: choose one of {', '.join(OFFLOADING_SOLVERS)}"
        )
    search = Search(source, 0, float(time_limit), int(seed), progress)
    limit = wanted.resolve(search.plain.peak)
    search.budget = least_peak(source) if limit == "min" else limit
    if not search.fits:
        from .strategy import run  # NumPy and the rest load only if there is something to do

        start = None
        if hint is not None:
            start = search.price(_indices(hint) if graph is None else graph.indices(hint), "hint")
        with current_warner().in_charge():
            run(search, solver, start, lowest=limit == "min")
    if not search.fits:
        _refuse(search, solver)
    best = search.best
    used = (*best.methods, search.bounded_by)
    methods = "+".join(name for name in (*SOLVERS, "hint") if name in used) or "none"
    bound = min(search.lower_bound, best.cost)
    result = Result(best.schedule, best.peak, best.cost, bound, methods, best.host_peak)
    return result if graph is None else graph.translate(result)


def _check_options(solver: object, time_limit: object, seed: object) -> None:
    if solver not in SOLVERS:
        raise InputError(f"unknown solver {solver!r}: choose one of {', '.join(SOLVERS)}")
    if not isinstance(time_limit, numbers.Real) or not 0 < float(time_limit) < math.inf:
        raise InputError(f"time_limit must be a number of seconds above zero, not {time_limit!r}")
    if not isinstance(seed, numbers.Integral):
        raise InputError(f"seed must be a whole number, not {seed!r}")


def _as_graph(source: Any) -> Graph:
    if isinstance(source, Graph):
        return source
    if isinstance(source, str | os.PathLike):
        return read_graph(source)
    if hasattr(source, "is_directed"):
        return from_networkx(source)
    raise InputError(
        f"cannot schedule a {type(source).__name__}: give a Problem, a networkx DiGraph or a path"
    )


def _indices(hint: Iterable[Any]) -> tuple[int, ...]:
    steps = tuple(hint)
    if not all(isinstance(step, numbers.Integral) for step in steps):
        raise InputError("the hint must list the indices of operators")
    return tuple(map(int, steps))


def _refuse(search: Search, solver: str) -> NoReturn:
    floor, peak = least_peak(search.problem), search.best.peak
    if search.budget < floor:
        verdict = f"is proved impossible: every schedule needs at least {floor:,}"
    elif search.impossible:
        verdict = "is proved impossible for schedules of Checkmate's form"
    else:
        when = "" if search.seconds_left else f" within {search.time_limit:g} s"
        verdict = f"was not reached by {solver}{when}, though it may be possible"
    message = f"the budget {search.budget:,} {verdict}; the smallest peak found is {peak:,}"
    error = BudgetError(message, peak, search.budget < floor or search.impossible)
    error.schedule = search.best.schedule
    raise error
