"""The ways to come by a plan, in the order in which they are tried, and the walk down that list.

Those that need no search come first. Then the step is searched as it is, and only then in forms
that cost the user something: reruns that rewind the generator, and tiles, which differ by rounding.
"""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..notices import Notice
from ..solvers.bounds import least_peak
from . import adopting, footprint, resizing, tile_plans
from .fused import already_fused
from .job import Job
from .prepared import Prepared
from .solution import Miss, Solution, or_miss

Outcome = Solution | Miss

_log = logging.getLogger("checkmate_py")


class Candidate(NamedTuple):
    """One way to come by a plan. Both of its functions get the job, and the best outcome so far.

    Attributes:
        is_stored: Its plan comes from a file, so it is not cached.
        is_binding: If it finds the step over the budget, no other is tried.
        searches: It calls on a solver.
        competes: With `exact=False`, all of these that apply are tried, and the best is taken.
    """

    name: str
    applies: Callable[[Job, Outcome], bool]
    attempt: Callable[[Job, Outcome], Outcome]
    is_stored: bool = False
    is_binding: bool = False
    searches: bool = False
    competes: bool = False

    def outcome(self, job: Job, best: Outcome) -> Outcome | None:
        return self.attempt(job, best) if self.applies(job, best) else None


def _in_hand(job: Job) -> Outcome:
    """The plan with no reruns or a known schedule, on a form that takes no search to find."""
    known, sizes = job.request.known, job.sizes

    def serving(form: Prepared) -> Solution | None:
        if not known.may_serve(as_run := job.as_run(form), sizes, job.budget):
            return None
        if sizes.symbols:
            return job.serving(resizing.priced(as_run, sizes, job.request.costs))
        return job.serving(job.priced(as_run))

    for whole in job.whole_forms():
        for form in _forms_in_hand(job, whole):
            if isinstance(found := or_miss(serving, form), Solution):
                return found
    return Miss("no known schedule fits.")


def _forms_in_hand(job: Job, whole: Prepared) -> list[Prepared]:
    """Once there are tiles in hand, they serve wherever an exact plan would take a search."""
    tiled, request = job.known_tiles(whole), job.request
    if not job.may_tile:
        return [whole]
    if tiled and (job.budget == "min" or request.always_recompute):
        return tiled
    if job.budget == "min":  # the last search has said which kind goes lower
        return [whole] if request.known.of(already_fused(whole) or whole) else []
    # At free sizes `may_serve` rules out a step that is out of reach, once it is as run.
    is_judged = job.sizes.symbols and (already_fused(whole) or not job.fuses)
    is_near = is_judged or footprint.is_in_reach(whole, job.sizes, job.budget)
    return [whole, *tiled] if is_near else tiled


def _searched(job: Job, form: Prepared) -> Outcome:
    """A group holds all its inputs and results at once, so the unfused form may go lower."""
    found = or_miss(lambda: job.search(job.as_run(form)))
    if isinstance(found, Solution) or not job.fuses or job.budget == "min":
        return found
    if form.floor_bytes(job.sizes) > job.budget:
        return found
    return _better(job, found, job.serving(job.priced(form)) or job.search(form))


def _last_tiles(job: Job) -> Outcome:
    form = job.known_tiles(job.prepared)[0]
    if job.budget != "min" and least_peak(job.priced(job.as_run(form)).problem) <= job.budget:
        found = _searched(job, form)
        if isinstance(found, Solution):
            return found
    return Miss("the last plan's tiles do not serve.")  # other tiles say how low the step can go


def _new_tiles(job: Job, whole: Prepared, best: Outcome) -> Outcome:
    exact_is_impossible = isinstance(best, Miss) and (best.is_proved or best.peak_bytes is None)
    found = tile_plans.with_new_tiles(job, whole, exact_is_impossible)
    if job.fuses and isinstance(found, Solution) and _better(job, best, found) is found:
        return tile_plans.with_groups(job, whole, found)
    return found


def _could_go_lower(job: Job, best: Outcome) -> bool:
    """Whether the exact form, which was passed over, may yet have the lowest peak."""
    if job.exact_comes_first:
        return False
    return best.peak_bytes is None or job.prepared.floor_bytes(job.sizes) <= best.peak_bytes


def _may_rewind_exactly(job: Job) -> bool:
    if not job.may_rewind or job.budget == "min":
        return False
    return not job.may_tile or footprint.is_in_reach(job.prepared.rewinding, job.sizes, job.budget)


CANDIDATES = (
    Candidate(
        "the given plan",
        lambda job, best: job.request.given is not None,
        lambda job, best: adopting.given(job),
        is_stored=True,
        is_binding=True,
    ),
    Candidate(
        "the cache, before anything is timed",
        lambda job, best: job.request.cache_dir is not None and not job.sizes.symbols,
        lambda job, best: adopting.cached(job),
        is_stored=True,
    ),
    Candidate(
        "no search",
        lambda job, best: job.request.solver != "marks",
        lambda job, best: _in_hand(job),
    ),
    Candidate(
        "the cache, at free sizes",
        lambda job, best: job.request.cache_dir is not None and bool(job.sizes.symbols),
        lambda job, best: adopting.cached(job),
        is_stored=True,
    ),
    Candidate(
        "the last plan's tiles",
        lambda job, best: job.budget != "min" and bool(job.known_tiles(job.prepared)),
        lambda job, best: _last_tiles(job),
        searches=True,
    ),
    Candidate(
        "exact",
        lambda job, best: job.exact_comes_first,
        lambda job, best: _searched(job, job.prepared),
        searches=True,
        competes=True,
    ),
    Candidate(
        "rewinding, to stay exact",
        lambda job, best: job.request.exact is None and _may_rewind_exactly(job),
        lambda job, best: _searched(job, job.prepared.rewinding),
        searches=True,
    ),
    Candidate(
        "tiled",
        lambda job, best: job.may_tile,
        lambda job, best: _new_tiles(job, job.prepared, best),
        searches=True,
        competes=True,
    ),
    Candidate(
        "exact, for the lowest peak",
        _could_go_lower,
        lambda job, best: _searched(job, job.prepared),
        searches=True,
        competes=True,
    ),
    Candidate(
        "rewinding",
        lambda job, best: job.request.exact is not None and _may_rewind_exactly(job),
        lambda job, best: _searched(job, job.prepared.rewinding),
        searches=True,
    ),
    Candidate(
        "rewinding and tiled",
        lambda job, best: job.may_tile and job.may_rewind,
        lambda job, best: _new_tiles(job, job.prepared.rewinding, best),
        searches=True,
    ),
)


def walk(job: Job, candidates: Sequence[Candidate] = CANDIDATES) -> Outcome:
    """The first fit, or else the miss that came nearest."""
    best: Outcome = Miss("no way to plan applies.")
    winner, notices = candidates[0], list[Notice]()
    for candidate in candidates:
        if isinstance(best, Solution) and not candidate.competes:
            continue
        if (found := or_miss(candidate.outcome, job, best)) is None:
            continue
        _log.debug("%s: %s", candidate.name, found.reason if isinstance(found, Miss) else "fits")
        notices += found.notices
        if _better(job, best, found) is found:
            best, winner = found, candidate
        if isinstance(best, Miss):
            if candidate.is_binding and best.peak_bytes is not None:
                return best
        elif not (candidate.competes and job.request.exact is False):
            break
    if isinstance(best, Miss):
        return best
    is_searched = winner.searches and job.request.solver != "marks"
    best = replace(best, searches=int(is_searched), notices=tuple(notices))
    # At free sizes most plans cost nothing to make, so only the searched ones are cached.
    if job.request.cache_dir and not winner.is_stored and (is_searched or not job.sizes.symbols):
        return adopting.cache_plan(job, best)
    return best


def _better(job: Job, old: Outcome, new: Outcome) -> Outcome:
    """The quicker fit, the lower for "min", or the nearer miss. The exact form wins a tie."""

    def rank(each: Outcome) -> tuple[bool, float, bool]:
        if isinstance(each, Miss):
            is_tiled = each.lowest is not None and each.lowest.prepared.tiling is not None
            return True, math.inf if each.peak_bytes is None else each.peak_bytes, is_tiled
        measure = each.peak_bytes if job.request.wanted.is_min else each.result.cost
        return False, measure, each.prepared.tiling is not None

    return min(old, new, key=rank)
