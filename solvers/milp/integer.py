"""Drive an integer solver: the merged program, with more cuts wherever its plan overshoots.

A plan is proved optimal when a program's bound reaches its cost. That is the rule for graphs of a
few dozen operators and the exception beyond, where the search stops at a small gap. Near the lowest
possible peak the memory between cuts decides, and the bound rises only slowly.
"""

import math
from collections.abc import Callable

from ..bounds import least_peak
from ..search import SMALL_GAP, Found, Search
from .program import Program, affordable_cuts, first_cuts, overshooting_cuts
from .rows import Answer, Backend, Settings

EXACT_OPERATORS = 60  # up to here the aim is a proof, and beyond it a small gap
_ROUNDS = 16
_COVER_ROUNDS = 8


def solve_integer(
    search: Search, backend: Backend, polish: Callable[[Found], None] | None = None
) -> None:
    """A time limit above the default buys more effort."""
    problem = search.problem
    size = len(problem.operators)
    is_small = size <= EXACT_OPERATORS
    effort = effort_for(search)
    allowance = search.effort_spent + 2 * effort
    if not search.seconds_left:
        return
    cuts = set(first_cuts(problem, search.budget, affordable_cuts(problem, 8)))
    for _ in range(_ROUNDS):
        if search.finished or search.impossible or (search.close_enough and not is_small):
            return
        program = Program(problem, search.budget, cuts, proceed=lambda: search.seconds_left)
        plan = solve_program(search, backend, program, effort, 0 if is_small else SMALL_GAP / 2)
        if plan is None:
            return
        if polish is not None and _is_promising(plan, search):
            polish(plan)
        more = overshooting_cuts(problem, plan.schedule, search.budget, 4) - cuts
        if not more or search.effort_spent >= allowance:
            return
        cuts |= more


def effort_for(search: Search) -> float:
    """What one program may take."""
    return _effort(len(search.problem.operators)) * min(max(1, search.time_limit / 30), 1000) ** 2


def _effort(operators: int) -> float:
    """Enough for a proof on a tiny graph, and for little more than the first LP on a large one."""
    if operators <= 24:
        return 2.0
    return 0.25 if operators <= EXACT_OPERATORS else 0.05 + operators / 900


def _is_promising(plan: Found, search: Search) -> bool:
    return not search.finished and (not search.fits or plan.cost < search.best.cost)


def lower_peak(
    search: Search, backend: Backend, solve: Callable[[Search, Backend], None] = solve_integer
) -> None:
    """Ask for a plan just under the lowest peak so far, until there is none or none is found."""
    floor = max(search.budget, least_peak(search.problem))
    while search.best.peak > floor and search.seconds_left:
        attempt = search.branch(search.problem, search.best.peak - 1)
        solve(attempt, backend)
        search.hurried |= attempt.hurried
        if not attempt.fits:
            return
        search.offer(attempt.best.schedule, *attempt.best.methods)


def solve_program(
    search: Search, backend: Backend, program: Program, effort: float, gap: float = 0.0
) -> Found | None:
    """Offer the search a program's bound and its best solution, which is also returned.

    Sizes are rounded down, so that the bound holds. A solution that fits only thanks to that is
    ruled out by a row of its own, and in the end by rounding up, which bounds nothing.
    """
    plan = None
    for attempt in range(_COVER_ROUNDS + 1):
        if not program.built or not search.seconds_left:
            break
        extra, cautious = search.extra_cost, attempt == _COVER_ROUNDS
        rows = program.rows.scaled(backend.max_weight, backend.max_cost, extra, cautious)
        settings = Settings(
            search,
            effort,
            cutoff=None if extra is None else -(-extra // rows.cost_unit),
            tolerance=int(gap * search.best.cost) // rows.cost_unit,
            hint=program.encode(search.best.schedule) if search.fits else None,
        )
        if program.rows.contradicted:
            answer = Answer(None, math.inf)
        else:
            answer = backend.solve(rows, settings)
            search.effort_spent += answer.effort
        if not cautious and answer.bound < math.inf:
            search.bound(int(answer.bound) * rows.cost_unit, backend.name)
        elif not cautious and extra is not None:  # the best plan is not of Checkmate's form
            search.bound(extra, backend.name)
        elif not cautious:
            search.impossible = True
        if answer.values is None:
            break
        plan = search.offer(program.decode(answer.values), backend.name)
        if gap or search.finished:
            break
        # Costs are cut to that of the best plan, so a much better plan allows a finer unit.
        is_coarse = rows.rounded_costs and search.fits and search.extra_cost != extra
        if not program.rows.exclude_overflows(answer.values) and not is_coarse:
            break
    return plan
