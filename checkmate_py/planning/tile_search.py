"""Choose which buffers to tile and how finely, and then the schedule.

The tilings come in levels, each of which tiles smaller buffers than the last. A level whose floor
is within the budget gets a short search, and the next level gets one for as long as that pays. The
best then tries coarser and finer tiles, and goes to the solver that was asked for. Before
that, each loop's tiles grow into whatever memory the schedule leaves around it.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import starmap
from typing import Literal, NamedTuple

from ..costs import loops as loop_costs
from ..costs.table import Table
from ..errors import UnsupportedError
from ..ir import Call, Step
from ..ir.loops import Loop
from ..ir.sizes import Sizes
from ..offload.calls import calls_of
from ..passes import tiles
from ..passes.tiles import Tiling
from ..solvers import Result, simulate
from ..solvers.bounds import least_peak
from . import progress
from .pace import Shortfall
from .prepared import Prepared
from .request import Request
from .search import Priced
from .solution import Miss, or_miss
from .tiled import restated, with_tiles

# The share of the budget that the tiles of one loop may take: at first, then coarser, then finer.
_FIRST, _COARSE, _FINE = 1 / 12, 1 / 4, 1 / 48
_SMALLEST_LEVEL = 1 / 128  # of the budget
_WORTH_A_CHANGE = 0.005  # of the time
_WORTH_A_LEVEL = 0.02  # of the peak
_TRIAL_SHARE = 1 / 6  # of the time limit
_MOST_TERMS = 256  # a sum of more tiles, one after another, rounds worse than eager's

_log = logging.getLogger("checkmate_py")


class Trial(NamedTuple):
    """One tiling, and what a short search made of it.

    `result` may be over the budget. It `is_hopeless` if no schedule of these tiles can fit.
    """

    priced: Priced
    result: Result
    is_hopeless: bool


class _Level(NamedTuple):
    """Which buffers are tiled, and the step with those loops, before its tiles have lengths."""

    tiling: Tiling
    step: Step


class TileSearch:
    """Tries the tilings of one step at one size."""

    def __init__(self, whole: Prepared, sizes: Sizes, request: Request) -> None:
        self._whole, self._sizes, self._effort = whole, sizes, request.effort
        self._costs = whole.possible(request.costs)
        self._prices: dict[tuple[Loop, int, bool], tuple[int, int]] = {}

    def best(self, budget: int | Literal["min"]) -> Trial | None:
        """The cheapest that fits, or else the lowest. None if the step has nothing to tile."""
        best: tuple[_Level, Trial] | None = None
        lowest: tuple[int, _Level] | None = None
        for level in self._levels(budget):
            floor = self._floor(level)
            lowest = (floor, level) if lowest is None or floor < lowest[0] else lowest
            goal = (1 - _WORTH_A_LEVEL) * best[1].result.peak if best else math.inf
            if floor > (goal if budget == "min" else budget):
                continue
            trial = self._try(level, budget, _FINE if budget == "min" else _FIRST, floor)
            if trial and budget != "min" and 0 < trial.result.peak - budget < 2 * _FIRST * budget:
                trial = self._try(level, budget, _FINE, floor, trial) or trial
            if trial and (best is None or _is_better(trial, best[1], budget)):
                best = level, trial
            elif trial and best and budget != "min" and best[1].result.peak <= budget:
                break
        if best is None:
            return lowest and self._try(lowest[1], budget, _FINE, lowest[0])
        level, trial = best
        if budget == "min":
            return self._filled(level, trial, trial.result.peak)
        if trial.result.peak > budget:
            return trial
        for share in (_COARSE, _FINE):
            other = self._try(level, budget, share, 0, trial)
            if other and _is_better(other, trial, budget, share):
                return self._filled(level, other, budget)
        return self._filled(level, trial, budget)

    def _filled(self, level: _Level, trial: Trial, limit: int) -> Trial:
        """The same schedule, with each loop's tiles as large as the memory around it allows."""
        priced, result = trial.priced, trial.result
        held = defaultdict[Call, int](int)
        memory = simulate(priced.problem, result.schedule).memory
        for run, amount in zip(
            calls_of(priced.prepared.table, result.schedule), memory, strict=True
        ):
            call = run.repeats or run
            held[call] = max(held[call], amount)
        loops = tiles.loops_of(priced.prepared.step)
        longer = (self._longer(call, limit - held[call]) for call in loops)
        if (other := self._priced(level, longer, trial)) is None:
            return trial
        again = other.run(result.schedule, result.solver)
        return Trial(other, again, False) if again.peak <= limit else trial

    def _longer(self, call: Call, spare: int) -> int:
        length, rows = call.args[0], call.op.extent(self._sizes.values)
        cost, workspace = self._price(call, length, True)
        while 2 * length < rows and self._price(call, 2 * length, False)[1] <= workspace + spare:
            new_cost, needed = self._price(call, 2 * length, True)
            if needed > workspace + spare or new_cost >= cost:
                break
            length, cost = 2 * length, new_cost
        return length

    def least_floor(self, budget: int) -> int | None:
        """The first floor within `budget`, or else the lowest. No kernel is run."""
        found = None
        for floor in map(self._floor, self._levels(budget)):
            if (found := min(floor, found or floor)) <= budget:
                break
        return found

    def without_reruns(self, budget: int) -> Iterator[Prepared]:
        """For a step that keeps all that it makes whole: the first form that leaves half of
        `budget`, if there is one, and then the lowest, with finer tiles. No kernel is run."""

        def form(level: _Level, share: float) -> tuple[int, Prepared]:
            calls = tiles.loops_of(level.step)
            made = self._form(level, tuple(self._length(call, share * budget) for call in calls))
            problem = made.shapes.unmeasured(self._sizes)
            return simulate(problem, problem.plain_schedule).peak, made

        lowest: tuple[int, _Level] | None = None
        is_found = False
        for level in self._levels(budget):
            peak, made = form(level, _FIRST)
            if lowest is None or peak < (1 - _WORTH_A_LEVEL) * lowest[0]:
                lowest = peak, level
            if 2 * peak <= budget and not is_found:
                is_found = True
                yield made
        if lowest is not None:
            yield form(lowest[1], _FINE)[1]

    def _floor(self, level: _Level) -> int:
        finest = tuple(map(self._shortest, tiles.loops_of(level.step)))
        return self._form(level, finest).floor_bytes(self._sizes)

    def _levels(self, budget: int | Literal["min"]) -> Iterator[_Level]:
        progress.report("looking for tiles")
        scale = self._whole.floor_bytes(self._sizes)
        least = int(_SMALLEST_LEVEL * (scale / 4 if budget == "min" else min(budget, scale)))
        return starmap(_Level, tiles.tilings(restated(self._whole), self._sizes, least))

    def _form(self, level: _Level, lengths: tuple[int, ...]) -> Prepared:
        return with_tiles(self._whole, replace(level.tiling, lengths=lengths), level.step)

    def _priced(self, level: _Level, lengths: Iterable[int], last: Trial | None) -> Priced | None:
        """None if it is no different from `last`, or one of its kernels cannot be measured.

        Working out the `lengths` measures kernels too.
        """

        def measured() -> Priced | None:
            chosen = tuple(lengths)
            if last and last.priced.prepared.tiling == replace(level.tiling, lengths=chosen):
                return None
            return Priced.of(self._form(level, chosen), self._sizes, self._costs)

        try:
            found = or_miss(measured)
        except UnsupportedError as error:
            found = Miss(str(error))
        if isinstance(found, Miss):
            _log.info("cannot use %d bands of tiles: %s", len(level.tiling.bands), found.reason)
            return None
        return found

    def _try(
        self,
        level: _Level,
        budget: int | Literal["min"],
        share: float,
        floor: int,
        start: Trial | None = None,
    ) -> Trial | None:
        """A short search, from `start`, with tiles that take this `share` of the budget."""
        room = share * (floor if budget == "min" else max(budget, floor))
        lengths = (self._length(call, room) for call in tiles.loops_of(level.step))
        if (priced := self._priced(level, lengths, start)) is None:
            return None
        is_hopeless = budget != "min" and least_peak(priced.problem) > budget
        if is_hopeless and start:
            return None
        effort = self._effort.without_proof(_TRIAL_SHARE)
        found = priced.pace.solve(budget, effort, start.result.schedule if start else None)
        result = found.lowest if isinstance(found, Shortfall) else found
        if start and "hint" in result.solver:
            result = replace(result, solver=effort.solver)
        _log.info("a trial of tiles has peak %d and cost %d", result.peak, result.cost)
        return Trial(priced, result, is_hopeless)

    def _shortest(self, call: Call) -> int:
        adds_up = any(each.is_sum for each in call.op.products)
        rows = call.op.extent(self._sizes.values) if adds_up else 0
        return 1 << (max(rows - 1, 0) // _MOST_TERMS).bit_length()

    def _length(self, call: Call, room: float) -> int:
        """The fastest power of two whose tiles take no more than `room`. A smaller one can be
        faster, since it stays in the cache."""
        least, shortest = self._price(call, 1, is_real=False)[1], self._shortest(call)
        length = 1 << max((call.op.extent(self._sizes.values) - 1).bit_length() - 1, 0)
        while length > shortest and self._price(call, length, is_real=False)[1] - least > room:
            length //= 2
        while length > shortest and self._costs == "profile":
            here, finer = (self._price(call, each, True)[0] for each in (length, length // 2))
            if finer > 0.97 * here:
                break
            length //= 2
        return length

    def _price(self, call: Call, length: int, is_real: bool) -> tuple[int, int]:
        key = call.op, length, is_real
        if key not in self._prices:
            body = self._whole.table.body_of(call) if is_real else Table(call.op.body, True)
            self._prices[key] = loop_costs.price(
                call.op,
                length,
                self._sizes.values,
                lambda at: body.problem(body.price(at, self._costs)),
                body.rates(self._costs),
            )
        return self._prices[key]


def _is_better(new: Trial, old: Trial, budget: int | Literal["min"], share: float = _FIRST) -> bool:
    """Fewer and coarser tiles win a tie. Finer ones must gain by saving reruns, since kernels that
    are small enough to stay in the cache look faster alone than they are in a step."""
    if budget == "min":
        return new.result.peak < (1 - _WORTH_A_LEVEL) * old.result.peak
    if max(new.result.peak, old.result.peak) > budget:
        return new.result.peak < old.result.peak
    unearned = max(max(old.priced.pace.plain) - max(new.priced.pace.plain), 0)
    cost = new.result.cost + unearned * (share == _FINE)
    return cost < (1 if share == _COARSE else 1 - _WORTH_A_CHANGE) * old.result.cost
