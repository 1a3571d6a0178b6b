"""`budget="auto"`: the largest budget at which training does not run the device out of memory.

Each plan is rehearsed on a model of torch's allocator: three steps, with and without accumulation,
keeping a step's outputs and dropping them, and with up to 4% less memory. Before torch 2.14 several
orders of segments are tried. A loss outside the module is taken to hold four float32 copies of the
outputs. The budget moves until its plan gets through, in at most seven searches.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

import torch

from ..budget import Budget, format_bytes
from ..costs.rehearsal import Rehearsal, loss_temporaries
from ..errors import BudgetWarning
from ..notices import Notice
from . import footprint, hopeless
from .candidates import walk
from .floor import advice
from .history import History
from .job import Job
from .room import Room
from .solution import Miss, Solution, or_miss

_SURELY_FITS = 0.4  # of the budget; a plan with a lower peak is not rehearsed
_WELL_BELOW = 0.9  # of what was needed in a rehearsal that got through
# A live step that follows no plan keeps all that fits, and no rehearsal has shown its fragments.
_LIVE_SHARE = 0.9
_SEARCHES = 7
_CLOSE_ENOUGH = 1.06  # a budget that failed, over one that served


def plan(job: Job) -> Solution | Miss:
    """Walk the candidates at one size of budget after another, until a rehearsal gets through."""
    prepared, sizes, request, known = job.prepared, job.sizes, job.request, job.request.known
    if isinstance(room := _room_for(job), Miss):
        return room
    is_first = room is not known.room
    budget = room.first_budget if is_first else known.budget_bytes or 0
    is_open = is_first and request.given is None
    fills_it = prepared.mode == "live" and room.rules is not None
    if fills_it and is_first:
        budget = int(_LIVE_SHARE * budget)

    def fitted(tiles: bool) -> Solution | Miss:
        def within(limit: int | Literal["min"]) -> Solution | Miss:
            nonlocal known
            if limit == "min":
                asked = replace(request.for_lowest(tiles), given=request.given)
            else:
                exact = request.exact if tiles else True
                asked = replace(
                    request, budget=Budget(limit), exact=exact, known=known, reuses=not is_open
                )
            if isinstance(found := walk(Job(prepared, sizes, asked)), Solution):
                known = known.after(prepared, found)
            return found

        return _fit_or_lowest(room, budget, within, tries_higher=is_open and not fills_it)

    is_undecided = job.may_tile and request.exact is None and not job.known_tiles(prepared)
    if is_undecided and footprint.is_in_reach(prepared, sizes, room.free.total_bytes):
        found = _exact_or_tiled(room, fitted)
    else:
        found = fitted(job.may_tile)
    if isinstance(found, Miss):
        return found
    if request.may_move and (doubts := [e for e in found.notices if e.kind is BudgetWarning]):
        return Miss(doubts[0].message.removeprefix("checkmate_py: "), found.peak_bytes)
    if is_first and prepared.table.cards:
        torch.cuda.empty_cache()  # the rehearsal began with none of what measuring has cached
    return replace(found, room=room, searches=known.searches - request.known.searches)


def _room_for(job: Job) -> Room | Miss:
    """Free memory is read before the optimizer's state has come to take its part, and again only on
    another device or when more weights are trained. It is a miss if no plan could fit it."""
    prepared, sizes, request = job.prepared, job.sizes, job.request
    step, earlier, needs = prepared.step, request.known.room, request.optimizer
    trained = sum(sizes(step.sources[each].layout.nbytes) for each in step.trained)
    if earlier and earlier.device != prepared.table.device:
        earlier = None
    if earlier and trained > earlier.gradient_bytes:
        earlier = needs = None  # both were read while these weights were frozen
    room = earlier or Room.of(prepared, sizes, needs, request.budget, request.weight_bytes)
    miss = hopeless.by_results(room, prepared, sizes)
    if prepared.mode == "graph" and not request.fuse:
        miss = miss or hopeless.by_operators(room, prepared, sizes, job.may_tile)
    if miss or earlier or not prepared.table.cards:
        return miss or room
    if job.may_tile and not footprint.is_in_reach(prepared, sizes, room.free.total_bytes):
        return room
    # CUDA loads each kernel's code at its first run. One that does not fit is met again later.
    or_miss(lambda: job.as_run(prepared).table.price(sizes, "estimate"))
    return Room.of(prepared, sizes, needs, request.budget)


def rehearsal_of(plan: Solution) -> Rehearsal:
    return Rehearsal(plan.prepared.table, plan.sizes, plan.prices, plan.result.schedule)


def _overflow(room: Room, plan: Solution) -> int:
    """A rehearsal costs the host as much as many steps, so it is spared at sizes that need less
    than one that got through. Close below, where fragments could undo the gain, it is played once.
    """
    if plan.peak_bytes <= _SURELY_FITS * plan.budget_bytes:
        return 0
    # Only segments of a fixed size leave fragments that depend much on the schedule.
    key = (plan.prepared.structure, plan.result.schedule) if room.has_segments else None
    needed = plan.peak_bytes + sum(loss_temporaries(plan.prepared.step, plan.sizes))
    passed = room.passed.get(key, 0)
    if needed <= (_WELL_BELOW if room.has_segments else 1) * passed:
        return 0
    if not (overflow := room.overflow(rehearsal_of(plan), is_brief=needed <= passed)):
        room.passed[key] = max(needed, passed)
    return overflow


def fit(
    room: Room,
    budget: int,
    plan_within: Callable[[int], Solution | Miss],
    tries_higher: bool = False,
) -> Solution | Miss:
    """Lower `budget` until its plan gets through a rehearsal.

    With `tries_higher`, go on towards the largest budget that does. That can be above the first,
    since a budget counts each block as the largest that the allocator might hand out.
    """
    served, failed, first = None, None, budget
    for attempt in range(_SEARCHES):
        if isinstance(plan := plan_within(budget), Miss):
            return served or plan
        if overflow := _overflow(room, plan):
            failed = plan.peak_bytes
        else:
            served = plan
        if served is None:  # the least cut is 1% of the budget, and doubles with each attempt
            budget = max(plan.peak_bytes - max(overflow, (budget << attempt) // 100), 1)
            continue
        if not (tries_higher and served.overhead):
            return served
        highest = failed or first + History(served).allowance_bytes
        if highest < _CLOSE_ENOUGH * served.budget_bytes:
            return served
        budget = (served.budget_bytes + failed) // 2 if failed else highest
    return served or Miss("the allocator's fragments leave too little memory", plan.peak_bytes)


def _fit_or_lowest(
    room: Room,
    budget: int,
    plan_within: Callable[[int | Literal["min"]], Solution | Miss],
    tries_higher: bool,
) -> Solution | Miss:
    """A plan, with a notice if it is not sure to fit. It is a miss only if it is sure not to."""
    if isinstance(plan := fit(room, budget, plan_within, tries_higher), Miss):
        if isinstance(plan := plan_within("min"), Miss):
            return plan
        if room.overflow(rehearsal := rehearsal_of(plan)):
            ways = f"{advice(plan)}{room.ways_round}"
            if not room.overflow(rehearsal, micro_batches=(1,)):
                cause = "may run out of memory, above all under gradient accumulation"
            elif plan.peak_bytes <= room.most_bytes:
                cause = (
                    "leaves too little for the allocator's fragments, so it may run out of memory"
                )
            else:
                why = f"{room.shortfall(plan.peak_bytes)}. {ways}{room.cure(plan.peak_bytes)}"
                return Miss(why, plan.peak_bytes)
            peak = format_bytes(plan.peak_bytes)
            return _may_run_out(plan, f"even the lowest peak, {peak}, {cause}. {ways}")
    if room.fits_the_optimizers_step:
        return plan
    return _may_run_out(
        plan,
        f"the step of {room.optimizer.name} may run out of memory, since it takes"
        f" {format_bytes(sum(room.optimizer.temporaries))} of temporaries. Make the optimizer with"
        " fused=True, and pass it as optimizer=",
    )


def _may_run_out(plan: Solution, why: str) -> Solution:
    return plan.noting(Notice(BudgetWarning, "may run out", f"checkmate_py: {why}."))


def _exact_or_tiled(room: Room, fitted: Callable[[bool], Solution | Miss]) -> Solution | Miss:
    """`fitted` plans with or without tiles. They serve only if no exact plan is sure to fit."""
    if isinstance(exact := fitted(False), Miss):
        return fitted(True)
    is_unsure = any(each.kind is BudgetWarning for each in exact.notices)
    if is_unsure and room.overflow(rehearsal_of(exact)):
        tiled = fitted(True)
        if isinstance(tiled, Solution) and not room.overflow(rehearsal_of(tiled)):
            return tiled
    return exact
