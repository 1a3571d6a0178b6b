"""`frontier`: what each saving of memory costs in time."""

import numbers
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from torch import nn

from ..budget import format_bytes
from ..costs.table import Costs
from ..errors import BudgetError, InputError
from ..planning import progress
from ..planning.searching import Options, Priced, search
from ..planning.solution import Solution
from ..planning.tile_planner import finish
from ..planning.tile_search import TileSearch
from ..report import figures
from ..runtime.plan import Plan
from ..solvers import Result
from ..text import table
from ..tracing.results import read_outputs
from .arguments import given_or_recorded, plain_module, read_exact
from .steps import prepare

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_POINTS = 1000
_SEARCHES_PER_POINT = 4
_SHORTEST_SECONDS = 0.01


class Frontier(Sequence[Plan]):
    """What `frontier` returns: a sequence of plans, by rising peak and falling time.

    The budget of each is its own peak. Print it for a table.
    """

    def __init__(self, plans: Iterable[Plan]) -> None:
        self._plans = tuple(plans)

    def __len__(self) -> int:
        return len(self._plans)

    def __getitem__(self, key: Any) -> Any:
        return self._plans[key]

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draw extra time against peak, with the lower bound.

        It needs matplotlib. With `path`, the figure is also saved there.
        """
        return figures.saved(figures.frontier_figure([plan.solution for plan in self]), path)

    def __repr__(self) -> str:
        baseline = self[-1].baseline_peak_bytes
        rows = [
            (
                format_bytes(plan.peak_bytes),
                f"{plan.peak_bytes / max(baseline, 1):.0%}",
                f"{plan.overhead:+.1%}",
                f"{plan.solution.least_overhead:+.1%}",
                plan.status,
                plan.solver,
            )
            for plan in self
        ]
        header = "Peak", "Of eager's", "Extra time", "Lower bound", "Status", "Solver"
        lines: list[tuple[str, ...]] = [header, *rows]
        if not all(plan.exact for plan in self):
            marks = "Exact", *("yes" if plan.exact else "no: tiles" for plan in self)
            lines = [(*line, mark) for line, mark in zip(lines, marks, strict=True)]
        shown = table(lines, ">>>><<<"[: len(lines[0])])
        return f"{shown}\nEager's peak is {format_bytes(baseline)}."


def frontier(
    module: nn.Module,
    example_inputs: Any = None,
    points: int = 8,
    *,
    solver: str = "cpsat",
    exact: bool | None = None,
    outputs: Sequence[str | int] | None = None,
    example_kwargs: Mapping[str, Any] | None = None,
    costs: Costs = "profile",
    time_limit: float = 60,
    seed: int = 0,
) -> Frontier:
    """Return `points` plans, from the lowest peak found up to the plan with no reruns.

    The step is captured and profiled once. There are fewer plans only if the step has no more
    that are worth their memory, or time runs out. `solve(module, plan.peak_bytes, plan=plan)`
    runs one. `time_limit` is for all the searches together; the other options are `solve`'s.
    The plans are always a graph's, and have tiles only with `exact=False`.
    """
    module = plain_module(module)
    options = Options(solver, costs, time_limit, seed)
    may_tile, wanted = read_exact(exact) is False, read_outputs(outputs)
    if solver == "marks":
        raise InputError('solver="marks" gives one plan, not a frontier: choose another solver')
    if not isinstance(points, numbers.Integral) or not 2 <= points <= _MOST_POINTS:
        raise InputError(f"points must be a whole number from 2 to {_MOST_POINTS}, not {points!r}")
    if not (call := given_or_recorded(module, example_inputs, example_kwargs)):
        raise InputError("a frontier needs example_inputs: give the arguments of one call")
    with progress.shown():
        priced = Priced.of(*prepare(module, *call, wanted), costs)
        options = replace(options, time_limit=time_limit / (1 + may_tile))
        plans = [priced.solution(each, "min") for each in sweep(priced, int(points), options)]
        baseline = plans[0].baseline_peak_bytes
        if may_tile:
            plans = _with_tiles(plans, int(points), options)
    return Frontier(Plan(replace(each, known_baseline=baseline)) for each in plans)


def sweep(priced: Priced, points: int, options: Options) -> list[Result]:
    """Search evenly spaced budgets upwards, each from the plan below it, which always fits."""
    plain = priced.run(priced.problem.plain_schedule, "none")
    start, share = time.monotonic(), options.time_limit * 2 / (points + 2)
    floor = search(priced, "min", replace(options, time_limit=share)).result
    # The first search may also have had to compile the annealer, which is not counted.
    now = time.monotonic()
    deadline = now + options.time_limit - min(now - start, share)

    found, tried = _undominated([plain, floor]), {floor.peak}
    span = plain.peak - floor.peak
    evenly = [floor.peak + span * step // (points - 1) for step in range(1, points - 1)]
    for _ in range(_SEARCHES_PER_POINT * points):
        budget = evenly.pop(0) if evenly else _middle_of_widest_gap(found, tried)
        left = deadline - time.monotonic()
        if len(found) >= points or len(found) == 1 or budget is None or left < _SHORTEST_SECONDS:
            break
        tried.add(budget)
        below = next(each for each in reversed(found) if each.peak <= budget)
        # One share is held back, for a point that turns out no different from its neighbour.
        timed = replace(options, time_limit=left / (points - len(found) + 1))
        try:
            found = _undominated([*found, search(priced, budget, timed, below).result])
        except BudgetError:
            continue  # a method that ignores hints can miss a budget that the plan below meets
    return found


def _with_tiles(exact: list[Solution], points: int, options: Options) -> list[Solution]:
    """Search budgets in equal ratios from the lowest peak with tiles up, and keep the plans, with
    tiles or without, that are the most evenly spread. The last of `exact` has no reruns."""
    plain, options = exact[-1], replace(options, time_limit=options.time_limit / points)
    tiles = TileSearch(plain.prepared, plain.sizes, options)
    if (lowest := tiles.best("min")) is None:
        return exact
    found = [finish(lowest, "min", options)]
    ratio = plain.peak_bytes / max(found[0].peak_bytes, 1)
    for step in range(1, points - 1) if ratio > 1 else ():
        budget = int(found[0].peak_bytes * ratio ** (step / (points - 1)))
        found += [finish(trial, budget, options) for trial in [tiles.best(budget)] if trial]
    plans = {id(each.result): each for each in (*found, *exact)}
    kept = [plans[id(each)] for each in _undominated([each.result for each in plans.values()])]
    while len(kept) > points:
        peaks = [each.peak_bytes for each in kept]
        del kept[min(range(1, len(kept) - 1), key=lambda at: peaks[at + 1] / peaks[at - 1])]
    once = plain.result.cost / (1 + plain.overhead)
    return [
        replace(each, budget_bytes=each.peak_bytes, overhead=each.result.cost / once - 1)
        for each in kept
    ]


def _undominated(results: list[Result]) -> list[Result]:
    """By rising peak, those that are cheaper than every one with no more memory."""
    kept: list[Result] = []
    for result in sorted(results, key=lambda each: (each.peak, each.cost, -each.lower_bound)):
        if not kept or result.cost < kept[-1].cost:
            kept.append(result)
    return kept


def _middle_of_widest_gap(found: list[Result], tried: set[int]) -> int | None:
    """A budget that was tried has settled everything from there down to the plan below it."""
    gaps = [
        (max([low.peak, *(each for each in tried if each < high.peak)]), high.peak)
        for low, high in pairwise(found)
    ]
    low, high = max(gaps, key=lambda gap: gap[1] - gap[0], default=(0, 0))
    return (low + high) // 2 if high - low > 1 else None
