"""`frontier`: what each saving of memory costs in time."""

import numbers
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import nn

from ..budget import Budget, format_bytes
from ..costs.table import Costs
from ..errors import InputError
from ..ir.sizes import Sizes
from ..planning import plans, progress
from ..planning.known import Known
from ..planning.prepared import Prepared
from ..planning.request import Request
from ..planning.solution import Miss, Solution, or_raise
from ..report import figures
from ..runtime.plan import Plan
from ..text import table
from ..tracing.results import read_outputs
from .arguments import given_or_recorded, plain_module
from .steps import prepare

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_POINTS = 1000
_SEARCHES_PER_POINT = 4
_SHORTEST_SECONDS = 0.01
_NO_LIMIT = Budget(2**62)


class Frontier(Sequence[Plan]):
    """What `frontier` returns: a sequence of plans, by rising peak and falling time.

    The budget of each is its own peak. Print it for a table.
    """

    def __init__(self, points: Iterable[Plan]) -> None:
        self._plans = tuple(points)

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
    request = Request(Budget(), solver, costs, time_limit, seed, exact=exact, reuses=False)
    wanted = read_outputs(outputs)
    if solver == "marks":
        raise InputError('solver="marks" gives one plan, not a frontier: choose another solver')
    if not isinstance(points, numbers.Integral) or not 2 <= points <= _MOST_POINTS:
        raise InputError(f"points must be a whole number from 2 to {_MOST_POINTS}, not {points!r}")
    if not (call := given_or_recorded(module, example_inputs, example_kwargs)):
        raise InputError("a frontier needs example_inputs: give the arguments of one call")
    with progress.shown():
        step = prepare(module, *call, wanted)
        return Frontier(
            map(Plan, _sweep(*step, replace(request, exact=exact is not False), points))
        )


def _sweep(prepared: Prepared, sizes: Sizes, request: Request, points: int) -> list[Solution]:
    """Plan for evenly spread budgets upwards, each from the plan below it, which always fits."""
    tiles = not request.exact

    def plan(budget: Budget, seconds: float, known: Known) -> Solution | Miss:
        seconds /= 2 if tiles else 1  # the step is then searched with them and without
        asked = replace(request, budget=budget, time_limit=seconds, known=known)
        return plans.plan(prepared, sizes, asked)

    plain = or_raise(plans.plan(prepared, sizes, replace(request, budget=_NO_LIMIT, exact=True)))
    start, share = time.monotonic(), request.time_limit * 2 / (points + 2)
    floor = or_raise(plan(Budget(), share, Known()))
    # The first search may also have had to compile the annealer, which is not counted.
    now = time.monotonic()
    deadline = now + request.time_limit - min(now - start, share)

    found, tried = _undominated([plain, floor]), {floor.peak_bytes}
    spread = np.geomspace if tiles else np.linspace
    evenly = list(map(int, spread(max(floor.peak_bytes, 1), max(plain.peak_bytes, 1), points)))[
        1:-1
    ]
    for _ in range(_SEARCHES_PER_POINT * points):
        # One share is held back, for a point that turns out no different from its neighbour.
        seconds = (deadline - time.monotonic()) / max(points - len(found) + 1, 1)
        if tiles and evenly:  # finding tiles takes time that is not a search's
            seconds = max(seconds, share / 2)
        budget = evenly.pop(0) if evenly else _middle_of_widest_gap(found, tried)
        if len(found) >= points or len(found) == 1 or budget is None or seconds < _SHORTEST_SECONDS:
            break
        tried.add(budget)
        below = next((each for each in reversed(found) if each.peak_bytes <= budget), found[0])
        point = plan(Budget(budget), seconds, Known(((below.prepared.structure, below.result),)))
        if isinstance(point, Solution):  # a method that ignores hints can miss what `below` meets
            found = _undominated([*found, point])
    once, baseline = plain.result.cost / (1 + plain.overhead), plain.baseline_peak_bytes
    return [
        replace(
            each,
            budget_bytes=each.peak_bytes,
            overhead=each.result.cost / once - 1 if tiles else each.overhead,
            known_baseline=baseline,
        )
        for each in found
    ]


def _undominated(found: list[Solution]) -> list[Solution]:
    """By rising peak, those that are cheaper than every one with no more memory."""
    kept: list[Solution] = []
    for each in sorted(found, key=lambda p: (p.peak_bytes, p.result.cost, -p.result.lower_bound)):
        if not kept or each.result.cost < kept[-1].result.cost:
            kept.append(each)
    return kept


def _middle_of_widest_gap(found: list[Solution], tried: set[int]) -> int | None:
    """A budget that was tried has settled everything from there down to the plan below it."""
    gaps = [
        (max([low, *(each for each in tried if each < high)]), high)
        for low, high in pairwise(each.peak_bytes for each in found)
    ]
    low, high = max(gaps, key=lambda gap: gap[1] - gap[0], default=(0, 0))
    return (low + high) // 2 if high - low > 1 else None
