"""Checkmate's two-phase rounding of the linear relaxation (Jain et al., MLSys 2020).

Round what is kept, then add the reruns that this makes necessary. Rounding ignores the budget, so
it is tried at several thresholds, on the relaxations of ever tighter budgets, and the simulator
picks the cheapest plan that fits. There is no polish. The relaxation is the merged program's.
"""

from ..bounds import least_peak
from ..search import Found, Search
from .program import Program, affordable_cuts, first_cuts
from .relaxation import MAX_COST, MAX_WEIGHT, relax

_THRESHOLDS = (0.5, 0.01, 0.1, 0.3, 0.7, 0.9, 0.99)
# How much of the room between the least possible peak and the budget each relaxation may use.
_SHARES = (1.0, 0.95, 0.9, 0.8, 0.7, 0.55, 0.4, 0.25, 0.1, 0.0)


def solve_rounding(search: Search) -> None:
    floor, fitted = least_peak(search.problem), False
    top = search.budget if search.budget > floor else search.plain.peak - 1
    for budget in dict.fromkeys(floor + int(share * (top - floor)) for share in _SHARES):
        plans = round_relaxation(search, budget, affordable_cuts(search.problem, 12))
        if not plans or fitted or search.finished:  # one more budget after the first that fits
            return
        fitted = any(plan.peak <= search.budget for plan in plans)


def round_relaxation(search: Search, budget: int, cut_count: int) -> list[Found]:
    """Offer the search one relaxation's bound, and its roundings, which are also returned."""
    if not search.seconds_left:
        return []
    cuts = first_cuts(search.problem, budget, cut_count)
    program = Program(search.problem, budget, cuts, proceed=lambda: search.seconds_left)
    if not program.built or program.rows.contradicted or not search.seconds_left:
        return []
    rows = program.rows.scaled(MAX_WEIGHT, MAX_COST)
    answer = relax(rows, search)
    if answer.values is None:
        return []
    if budget == search.budget:
        search.bound(int(answer.bound) * rows.cost_unit, "lp_rounding")
    search.report("LP rounding")
    return [
        search.offer(program.decode(answer.values, threshold), "lp_rounding")
        for threshold in _THRESHOLDS
        if search.seconds_left
    ]
