"""Drive an integer solver: the merged program with more and more cuts, then the exact one.

A plan is proved optimal when a program's bound reaches its cost. That is the rule for graphs of a
few dozen operators and the exception beyond, where the search stops at a small gap. Near the lowest
possible peak the memory between cuts decides, and the merged bound is loose.
"""

import math
from bisect import bisect_left
from collections.abc import Callable

from .bounds import least_memory
from .program import Program, choose_cuts
from .rows import Answer, Backend, Request
from .search import Plan, Search
from .simulator import simulate

SMALL_GAP = 0.003


def solve_merged(search: Search, backend: Backend, polish: Callable[[Plan], None]) -> None:
    problem = search.problem
    excess = [held - search.budget for held in simulate(problem, problem.plain_schedule).memory]
    cuts = choose_cuts(excess, least_memory(problem), 8)
    program = Program(problem, search.budget, cuts, proceed=lambda: search.seconds_left)
    plan = solve_program(search, backend, program, len(problem.operators) / 400, SMALL_GAP)
    if plan is not None and not search.finished:
        polish(plan)


def solve_program(
    search: Search, backend: Backend, program: Program, effort: float, gap: float = 0.0
) -> Plan | None:
    """Offer the search a program's bound and its best solution, which is also returned."""
    if not program.built:
        return None
    plan = None
    for cautious in (False, True):
        extra = search.extra_cost
        rows = program.rows.scaled(backend.max_weight, backend.max_cost, None, cautious)
        request = Request(
            search,
            effort,
            cutoff=None if extra is None else -(-extra // rows.cost_unit),
            tolerance=int(gap * search.best.cost / rows.cost_unit),
            hint=program.encode(search.best.schedule) if search.fits else None,
        )
        answer = (
            Answer(None, math.inf) if program.rows.contradicted else backend.solve(rows, request)
        )
        if answer.values is not None:
            plan = search.offer(program.decode(answer.values), backend.name)
        if not cautious:
            if answer.bound == math.inf:
                search.impossible = True
            else:
                search.bound(int(answer.bound) * rows.cost_unit, backend.name)
        if not (program.exact and rows.rounded and plan and plan.peak > search.budget):
            break
    return plan
