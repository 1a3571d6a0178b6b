"""`max_batch_size`: the largest batch that fits a budget."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import nn

from ..budget import Budget, format_bytes, parse_budget
from ..costs.rehearsal import Rehearsal
from ..costs.table import Costs, Table
from ..errors import InputError
from ..ir import streams
from ..ir.sizes import Sizes
from ..planning import automatic, plans, progress
from ..planning.known import Known
from ..planning.prepared import Prepared
from ..planning.request import Request
from ..planning.room import Room
from ..planning.solution import Miss, Solution, or_miss, or_raise
from ..planning.tile_search import TileSearch
from ..runtime.plan import Plan
from ..solvers import simulate
from ..tracing.refusal import RejectedCallError
from ..tracing.results import read_outputs
from .arguments import plain_module, read_example
from .solving import read_request
from .steps import prepare

_FIRST_BATCH = 2  # batch normalization may refuse a batch of one
_GUESSES = 4  # by proportion, before falling back on bisection
_CAPTURES_KEPT = 4


@dataclass(frozen=True, repr=False)
class MaxBatch:
    """What `max_batch_size` found. Print it for a summary.

    Attributes:
        batch_size: The largest batch that fits with a plan.
        baseline_batch_size: The largest that fits in eager, or 0 if none does.
        plan: The plan for `batch_size`, which `solve` takes as `plan=`.
    """

    batch_size: int
    baseline_batch_size: int
    plan: Plan

    def __repr__(self) -> str:
        eager = self.baseline_batch_size
        versus = "where eager fits none"
        if eager:
            versus = f"{self.batch_size / eager:.1f} times eager's {eager}"
        return f"{'Batch size':<13}{self.batch_size}, {versus}\n{self.plan}"


def max_batch_size(
    module: nn.Module,
    make_inputs: Callable[[int], Any],
    budget: int | float | str | Budget,
    max_overhead: float | None = None,
    *,
    solver: str = "cpsat",
    exact: bool | None = None,
    outputs: Sequence[str | int] | None = None,
    costs: Costs = "profile",
    time_limit: float = 30,
    seed: int = 0,
    optimizer: torch.optim.Optimizer | None = None,
) -> MaxBatch:
    """Find the largest batch whose planned step fits `budget`: bytes, a size or "auto".

    No step is run. Operators are run one at a time, for their workspace, and only at batch sizes
    where the tensors that they read and write fit the budget. The search takes it that a larger
    batch never needs less memory. `time_limit` is for each search; the other options are `solve`'s.

    Args:
        make_inputs: Gives the inputs for a batch of n: a tensor, a tuple of forward's arguments,
            or a dict of its keyword arguments.
        budget: Bytes or a size for the step alone, without weights, inputs and optimizer state, or
            "auto" for what the device has free.
        max_overhead: The most extra time to accept, by the plan's own prices: 0.2 is +20%. With no
            limit, the last few samples can cost much time.
        solver: With "cpsat" or "cbc", annealing tries the batch sizes, and the integer solver makes
            only the last plan.
        exact: With False, tiles may make room for a larger batch. With None they are tried only if
            no batch fits without them.

    Raises:
        BudgetError: Not even the smallest batch fits.
    """
    module = plain_module(module)
    options = {"solver": solver, "costs": costs, "time_limit": time_limit, "seed": seed}
    request = read_request(
        absolute_budget(budget), optimizer, exact=exact, outputs=read_outputs(outputs), **options
    )
    check_overhead(max_overhead)
    if not callable(make_inputs):
        raise InputError("make_inputs must be a function that gives the inputs for a batch of n")
    with progress.shown():
        trials = _Trials(module, make_inputs, request, max_overhead)
        baseline = _largest(trials.eager, _FIRST_BATCH)
        first = max(baseline, _FIRST_BATCH)
        batch = _largest(partial(trials.planned, tiles=exact is False), first)
        if not batch and exact is None:
            batch = _largest(partial(trials.planned, tiles=True), first)
        return MaxBatch(batch, baseline, Plan(trials.best_plan()))


def absolute_budget(budget: object) -> Budget:
    parsed = parse_budget(budget)
    if parsed.size is None and not parsed.auto:
        raise InputError(
            f'the largest batch needs a budget in bytes or a size, such as "6GiB", or "auto", not'
            f" {budget!r}"
        )
    return parsed


def check_overhead(value: object) -> None:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if value is not None and not (is_number and 0 <= value < math.inf):  # type: ignore[operator]
        raise InputError(f"max_overhead must be zero or more, as in 0.2 for +20%, not {value!r}")


class _Verdict(NamedTuple):
    """Whether a batch fits. `excess` is the memory needed over the budget, if that is why not."""

    fits: bool
    excess: float | None = None


def _largest(trial: Callable[[int], _Verdict], batch: int) -> int:
    """Double `batch` until it fails, then close in. Memory is nearly proportional to the batch."""
    low = 0
    while (verdict := trial(batch)).fits:
        low, batch = batch, 2 * batch
    high, excess, guesses = batch, verdict.excess, _GUESSES
    while high - low > 1:
        guess = int(high / excess) if excess and guesses > 0 else (low + high) // 2
        batch, guesses = min(max(guess, low + 1), high - 1), guesses - 1
        if (verdict := trial(batch)).fits:
            low = batch
        else:
            high, excess = batch, verdict.excess
    return low


class _Captured(NamedTuple):
    """One batch's step and its budget. Under "auto", larger inputs leave less `room`."""

    prepared: Prepared
    sizes: Sizes
    budget: int
    room: Room | None


class _Trials:
    """Says whether a batch fits, and remembers the largest that did."""

    def __init__(
        self,
        module: nn.Module,
        make_inputs: Callable[[int], Any],
        request: Request,
        max_overhead: float | None,
    ) -> None:
        self._module, self._make_inputs = module, make_inputs
        self._request, self._max_overhead = request, max_overhead
        self._prepare = lru_cache(_CAPTURES_KEPT)(self._capture)
        self._batches: dict[int, int] = {}  # by the bytes of all the step's buffers
        self._known = Known()  # the tiles and schedules of one batch are tried first on the next
        self._best: tuple[_Captured, Solution] | None = None
        self._miss = Miss("no batch fits: its inputs alone run out of memory")

    def eager(self, batch: int) -> _Verdict:
        if (captured := self._prepare(batch)) is None:
            return _Verdict(False)
        prepared, sizes, budget, room = captured
        problem = Table(prepared.eager, abstract=True).unmeasured(sizes)
        peak = simulate(problem, problem.plain_schedule).peak
        if peak <= budget:
            if isinstance(memory := or_miss(prepared.baseline_memory, sizes), Miss):
                return _Verdict(False)
            peak = max(memory)
        if peak <= budget and room is not None:
            table = prepared.eager_table
            prices = table.price(sizes, "estimate")
            return _Verdict(
                not room.overflow(Rehearsal(table, sizes, prices, problem.plain_schedule))
            )
        return _Verdict(peak <= budget, peak / budget)

    def planned(self, batch: int, tiles: bool) -> _Verdict:
        if (captured := self._prepare(batch)) is None:
            return _Verdict(False)
        prepared, sizes, budget, room = captured
        floor = prepared.floor_bytes(sizes)
        if tiles and floor > budget and self._request.solver != "marks":
            tiled = TileSearch(prepared, sizes, self._request).least_floor(budget)
            floor = min(floor, tiled or floor)
        if floor > budget:
            return self._refuse(batch, budget, f"needs at least {format_bytes(floor)}", floor)
        within = partial(self._plan, captured, tiles)
        plan = within(budget) if room is None else automatic.fit(room, budget, within)
        if isinstance(plan, Miss):
            peak = plan.peak_bytes or budget
            return self._refuse(batch, budget, f"was not brought below {format_bytes(peak)}", peak)
        if self._is_slow(plan):
            verdict = f"takes {plan.overhead:+.1%} time, over max_overhead"
            self._refuse(batch, budget, verdict, plan.peak_bytes)
            return _Verdict(False)
        self._best = captured, plan
        return _Verdict(True)

    def best_plan(self) -> Solution:
        """The cheapest plan for the largest batch, by the solver and at the costs asked for."""
        if self._best is None:
            raise self._miss.error()
        (prepared, sizes, _, room), found = self._best
        request = replace(
            self._request,
            budget=Budget(found.budget_bytes),
            exact=found.prepared.tiling is None or None,
            known=Known().after(prepared, found),
        )
        plan = or_raise(plans.plan(prepared, sizes, request))  # the same, at those costs
        # A method that ignores hints can miss what it met at other sizes.
        again = plans.plan(prepared, sizes, replace(request, reuses=False))
        if isinstance(again, Solution) and again.result.cost <= plan.result.cost:
            plan = plan if room and room.overflow(automatic.rehearsal_of(again)) else again
        if room is not None:
            torch.cuda.empty_cache()
        return replace(plan, room=room)

    def _capture(self, batch: int) -> _Captured | None:
        """None if the inputs do not fit, or the module takes larger batches but not one of one."""
        request = self._request
        if request.budget.auto:
            torch.cuda.empty_cache()  # or the inputs would pin segments that measuring has left
        try:
            with streams.on_copies():
                start = streams.Bookmark()
                made = self._make_inputs(batch)
                start.rewind_if_alone()
        except torch.OutOfMemoryError:
            return None
        if not isinstance(made, torch.Tensor | tuple | list | Mapping):
            raise InputError(
                f"make_inputs({batch}) gave a {type(made).__name__}: return a tensor, a tuple of"
                " forward's arguments, or a dict of its keyword arguments"
            )
        call = read_example(self._module, *(None, made) if isinstance(made, Mapping) else (made,))
        try:
            prepared, sizes = prepare(self._module, *call, request.outputs)
        except RejectedCallError:
            if batch == 1:
                return None
            raise
        total = sum(buffer.nbytes for buffer in prepared.table.buffers)
        if (other := self._batches.setdefault(total, batch)) != batch:
            raise InputError(
                f"the step is the same size for make_inputs({other}) and make_inputs({batch}):"
                " make_inputs(n) must give a batch of n"
            )
        if request.budget.size is not None:
            return _Captured(prepared, sizes, request.budget.size, None)
        room = Room.of(prepared, sizes, request.optimizer, request.budget)
        return _Captured(prepared, sizes, max(room.first_budget, 1), room)

    def _plan(self, captured: _Captured, tiles: bool, budget: int) -> Solution | Miss:
        """One that fits: from those in hand if any will do, or else from a short search."""
        (prepared, sizes, _, _), is_timed = captured, self._max_overhead is not None
        solver, time_limit, _ = self._request.effort.without_proof(1 / 3)
        request = replace(
            self._request, budget=Budget(budget), solver=solver, time_limit=time_limit,
            # Times matter only to a limit on the overhead, and measuring them is slow.
            costs=self._request.costs if is_timed else "estimate",
            exact=(False if is_timed else None) if tiles else True, known=self._known,
        )  # fmt: skip
        plan = plans.plan(prepared, sizes, request)
        if isinstance(plan, Solution) and self._is_slow(plan) and not plan.searches:
            known = replace(self._known, tilings=())  # what was in hand is not the fastest
            plan = plans.plan(prepared, sizes, replace(request, reuses=False, known=known))
        if isinstance(plan, Solution):
            self._known = self._known.after(prepared, plan)
        return plan

    def _is_slow(self, plan: Solution) -> bool:
        return self._max_overhead is not None and plan.overhead > self._max_overhead

    def _refuse(self, batch: int, budget: int, verdict: str, peak: int) -> _Verdict:
        way_round = "Free some memory" if self._request.budget.auto else "Raise the budget"
        self._miss = Miss(
            f"no batch fits in {format_bytes(budget)}: a batch of {batch} {verdict}."
            f" {way_round}, use shorter inputs, or train fewer weights",
            peak,
        )
        return _Verdict(False, peak / budget)
