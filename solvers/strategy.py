"""Which methods run for each solver's name, in what order, and what stands in when one fails."""

from dataclasses import replace
from typing import TYPE_CHECKING

from .. import notices
from ..errors import SolverWarning
from .bounds import least_peak
from .chen import solve_chen
from .eviction import evicting
from .milp.cbc import CBC
from .milp.cpsat import CPSAT
from .milp.integer import EXACT_OPERATORS, lower_peak, solve_integer
from .milp.offload import solve_with_host
from .milp.rounding import round_relaxation, solve_rounding
from .milp.rows import Backend, SolverError
from .search import Found, Search
from .transfers import trim

if TYPE_CHECKING:
    from .annealing.anneal import Annealer

# From here on an integer solver may not finish its first LP, so HiGHS solves a small one before.
_LARGE_OPERATORS = 4000
_ANNEALING = "using the best plan from annealing"


def run(search: Search, solver: str, hint: Found | None, lowest: bool) -> None:
    """Run `solver`. With `lowest`, the budget starts at a floor and rises to the peak reached."""
    if search.problem.host is not None:
        _search_with_host(search, solver, hint, lowest)
    elif solver == "lp_rounding":
        solve_rounding(search)
    elif solver in ("chen_sqrt", "chen_greedy"):
        solve_chen(search, greedy=solver == "chen_greedy")
    else:
        _search(search, _backend(solver), hint, lowest)
    if lowest:
        search.settle_for_best_peak()


def _backend(solver: str) -> Backend | None:
    return {"cpsat": CPSAT, "cbc": CBC}.get(solver)


def _warn(error: SolverError, remedy: str, more: str = "") -> None:
    notices.warn(notices.Notice(SolverWarning, remedy, f"{error}; {remedy}{more}"))


def _load_annealer(search: Search) -> None:
    with search.off_the_clock("loading the annealer (the first time, compiling it)"):
        from .annealing.anneal import warm_up

        warm_up()


def _search_with_host(search: Search, solver: str, hint: Found | None, lowest: bool) -> None:
    """The very search that there would be without the pool comes first, so that it never hurts.

    A hint that uses the pool stands in for that search.
    """
    bare = replace(search.problem, host=None)
    if not (hint and hint.host_peak) and (lowest or search.budget >= least_peak(bare)):
        without = search.branch(bare, least_peak(bare) if lowest else search.budget)
        if not without.fits:
            run(without, solver, hint, lowest)
        search.offer(without.best.schedule, *without.best.methods)
        search.restart_clock()
    _load_annealer(search)
    from .annealing.offload import OffloadAnnealer

    annealer, backend = OffloadAnnealer(search), _backend(solver)
    with search.portion(0.7):
        annealer.begin(hint)
    try:
        if backend is not None and lowest:
            with search.portion(0.5):
                lower_peak(search, backend, solve_with_host)
        if lowest:
            search.settle_for_best_peak()
        if backend is not None and search.budget >= least_peak(search.problem):
            with search.portion(0.6):
                annealer.improve(rounds=4, to_limit=False)
            with search.portion(0.6):
                solve_with_host(search, backend, annealer.polish)
    except SolverError as error:
        _warn(error, _ANNEALING)
        if lowest:
            search.settle_for_best_peak()
    if backend is None or search.hurried or not search.close_enough:
        annealer.improve()
    trim(search)


def _search(search: Search, backend: Backend | None, hint: Found | None, lowest: bool) -> None:
    _load_annealer(search)
    from .annealing.anneal import Annealer

    if hint is not None:
        search.offer(hint.schedule, *hint.methods)
    if backend is not None:
        with search.portion(0.1):  # first, since there is no time for it after a time-out
            solve_chen(search, greedy=False)
            solve_chen(search, greedy=True)
    if not search.seconds_left:
        return
    annealer = Annealer(search)
    with search.portion(0.7 if lowest else 1.0):
        if hint is not None and not search.fits and not lowest:
            annealer.polish(hint)
        annealer.descend()
        if not (search.fits or lowest):
            _start_by_eviction(search, annealer)
    if backend is None:
        if lowest:
            search.settle_for_best_peak()
        annealer.improve()
        return
    try:
        _prove(search, backend, annealer, lowest)
    except SolverError as error:
        _warn(error, _ANNEALING, ", LP rounding and Chen's methods")
        _fall_back(search, annealer, lowest)


def _start_by_eviction(search: Search, annealer: "Annealer") -> None:
    if search.budget >= least_peak(search.problem):
        schedule = evicting(search.problem, search.budget, lambda: search.seconds_left > 0)
        if schedule is not None:
            annealer.polish(search.offer(schedule, "anneal"))


def _prove(search: Search, backend: Backend, annealer: "Annealer", lowest: bool) -> None:
    problem = search.problem
    is_small = len(problem.operators) <= EXACT_OPERATORS
    is_hopeless = search.budget < least_peak(problem)
    if (lowest or is_hopeless) and is_small and not problem.reorder:
        with search.portion(0.5):
            lower_peak(search, backend)
    if lowest:
        search.settle_for_best_peak()
    if is_hopeless:
        return
    if problem.reorder:
        if is_small and not search.finished:
            with search.portion(0.5):
                _solve_in_order(search, backend)
        annealer.improve()
        return
    with search.portion(0.6):
        if len(problem.operators) < _LARGE_OPERATORS:
            annealer.improve(rounds=2, to_limit=False)
        elif plans := round_relaxation(search, search.budget, cut_count=1):
            annealer.polish(plans[0])
    if search.fits or is_small:
        with search.portion(1.0 if is_small else 0.7):
            solve_integer(search, backend, annealer.polish)
    if is_small and not search.fits:
        lower_peak(search, backend)
    if search.hurried or not search.close_enough:
        annealer.improve()


def _solve_in_order(search: Search, backend: Backend) -> None:
    """The integer program keeps first runs in order, so here it finds plans and proves nothing."""
    ordered = search.branch(replace(search.problem, reorder=False), search.budget)
    solve_integer(ordered, backend)
    search.offer(ordered.best.schedule, *ordered.best.methods)


def _fall_back(search: Search, annealer: "Annealer", lowest: bool) -> None:
    if lowest:
        search.settle_for_best_peak()
    try:
        with search.portion(0.5):
            solve_rounding(search)
    except SolverError as error:
        _warn(error, "going on without LP rounding")
    annealer.improve()
