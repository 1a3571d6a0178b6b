"""Make a plan with new tiles: choose them, schedule that step, and fuse it if that was asked."""

from dataclasses import replace
from typing import Literal

from .job import Job
from .pace import Effort
from .prepared import Prepared
from .search import means_of, over_budget, search
from .solution import Miss, Solution, or_miss
from .tile_search import TileSearch, Trial
from .tiled import keep


def with_new_tiles(job: Job, whole: Prepared, exact_is_impossible: bool) -> Solution | Miss:
    """The plan is unfused, since each trial of tiles would have to be compiled."""
    request, budget = job.request, job.budget
    if (trial := TileSearch(whole, job.sizes, request).best(budget)) is None:
        return Miss("the step has nothing to tile.")
    found = _finished(trial, budget, request.effort)
    if budget == "min" or found.peak_bytes <= budget:
        keep(whole, found.prepared)
        return replace(found, known_baseline=job.baseline)
    verdict = "is proved impossible" if exact_is_impossible else "was not reached"
    verdict += f" by {means_of(found.prices)}, and "
    if trial.is_hopeless:
        verdict += "is proved impossible with the tiles that were chosen, though not with all tiles"
    else:
        verdict += "was not reached with tiles, though a longer time_limit may reach it"
    return over_budget(
        budget, request.wanted, verdict, found, exact_is_impossible and trial.is_hopeless
    )


def _finished(trial: Trial, budget: int | Literal["min"], effort: Effort) -> Solution:
    """The full search on the tiles of a trial. It gives nothing worse, and may miss the budget."""
    priced, start = trial.priced, trial.result
    if trial.is_hopeless:
        return priced.solution(start, "min")
    limit = start.peak if budget == "min" else budget
    if start.solver == "none" and start.peak <= limit:
        return priced.solution(start, budget)
    found = search(priced, limit, effort, None if start.solver == "none" else start)
    if isinstance(found, Miss):
        assert found.lowest is not None
        lowest = min(start, found.lowest.result, key=lambda each: each.peak)
        return priced.solution(lowest, budget if lowest.peak <= limit else "min")
    if start.peak <= limit and start.cost < found.result.cost:
        return priced.solution(replace(start, lower_bound=found.result.lower_bound), budget)
    return priced.solution(found.result, budget)


def with_groups(job: Job, whole: Prepared, plan: Solution) -> Solution:
    """Fuse a plan with tiles, if that fits. Tiles fill the budget, so where the groups go over it,
    smaller tiles are tried, and then the lowest."""

    def fused(tiled: Prepared) -> Solution | Miss:
        found = or_miss(lambda: job.search(job.as_run(tiled)))
        return found if isinstance(found, Miss) else replace(found, known_baseline=job.baseline)

    if isinstance(first := fused(plan.prepared), Solution):
        return first
    if (budget := job.budget) == "min":
        return plan
    less = plan.peak_bytes * budget // max(first.peak_bytes or 0, budget)
    aims: tuple[int, Literal["min"]] = less, "min"
    for aim in aims:
        trial = TileSearch(whole, job.sizes, job.request).best(aim)
        if trial and isinstance(found := fused(keep(whole, trial.priced.prepared)), Solution):
            return min(found, plan, key=lambda each: each.result.cost)
    return plan
