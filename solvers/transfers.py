"""Decide when each copy starts and ends, given which buffers are fetched for which readers.

An *outline* is a schedule whose only transfers are fetches, each just before its first reader. It
holds the least memory, as if copies took no time. `place` spends whatever the budget leaves on
hiding them: a store ends as late, and a fetch starts as early, as memory allows. That needs no
clock, so it hides as much as it can whether or not the operators take as long as they were priced.
"""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from .problem import FETCH, STORE, WAIT, Problem, Schedule
from .search import Search


def outline(problem: Problem, schedule: Iterable[int]) -> Schedule:
    """Fetches that nothing reads are left out, and so are those that the host has no room for."""
    assert problem.host is not None
    room, stored = problem.host.capacity, set[int]()
    arrived: set[int] = set()
    steps: list[int] = []
    for index in schedule:
        if (transfer := problem.transfer(index)) is not None:
            if transfer.kind == FETCH and transfer.buffer in problem.movable:
                arrived.add(transfer.buffer)
            continue
        operator = problem.operators[index]
        for buffer in filter(arrived.__contains__, operator.inputs):
            needed = 0 if buffer in stored else problem.sizes[buffer]
            if needed <= room:
                room -= needed
                stored.add(buffer)
                steps.append(problem.index_of(FETCH, buffer))
        arrived.difference_update(operator.inputs, operator.outputs)
        steps.append(index)
    return tuple(steps)


def fetching_all(problem: Problem, schedule: Schedule) -> Schedule:
    """The outline in which what forward hands to backward goes by the host, as far as that fits."""
    steps = [index for index in schedule if index < len(problem.operators)]
    turn = steps.index(problem.turn) + 1
    fetches = (problem.index_of(FETCH, buffer) for buffer in problem.movable)
    return outline(problem, (*steps[:turn], *fetches, *steps[turn:]))


def place(problem: Problem, steps: Schedule, budget: int) -> Schedule:
    """The schedule for an outline. Its peak is within `budget`, or else is the outline's."""
    count = len(problem.operators)
    fetches = [(at, each.buffer) for at, i in enumerate(steps) if (each := problem.transfer(i))]
    if not fetches:
        return steps
    uses = defaultdict(list)
    for at, index in enumerate(steps):
        operator = problem.step(index)
        for buffer in operator.inputs + operator.outputs:
            uses[buffer].append(at)
    spare = _spare(problem, steps, budget)
    before: dict[int, list[int]] = defaultdict(list)
    turn = steps.index(problem.turn)
    _place_stores(problem, steps, {b: uses[b] for _, b in fetches}, turn, spare, before)
    start = turn + 1
    for at, buffer in fetches:  # in order, so that none holds up one that is needed sooner
        size, own = problem.sizes[buffer], uses[buffer]
        start = max(start, own[own.index(at) - 1] + 1)
        tight = np.flatnonzero(spare[start:at] < size)
        start += int(tight[-1]) + 1 if len(tight) else 0
        spare[start:at] -= size
        before[start].append(steps[at])
    schedule: list[int] = []
    for at, index in enumerate(steps):
        schedule += before.get(at, ())
        schedule.append(index if index < count else index - FETCH + WAIT)
    return tuple(schedule)


def _spare(problem: Problem, steps: Schedule, budget: int) -> np.ndarray:
    """What the budget leaves at each step of an outline, both during it and just before."""
    live, needs = set(problem.results), []
    held = sum(problem.sizes[buffer] for buffer in live)
    for index in reversed(steps):
        operator, reused = problem.step(index), 0
        for buffer in operator.inputs + operator.outputs:
            if buffer not in live:
                live.add(buffer)
                held += problem.sizes[buffer]
                reused += problem.sizes[buffer] * (buffer in operator.overwrites)
        during = held - reused + operator.workspace
        live.difference_update(operator.outputs)
        held -= sum(problem.sizes[buffer] for buffer in operator.outputs)
        needs.append(max(during, held))
    limit = max(budget, *needs)
    return np.array(
        [limit - each for each in reversed(needs)], np.int64 if limit < 2**62 else object
    )


def _place_stores(
    problem: Problem,
    steps: Schedule,
    uses: dict[int, list[int]],
    turn: int,
    spare: np.ndarray,
    before: dict[int, list[int]],
) -> None:
    """The last to start get the memory first, since they are the last to end."""
    assert problem.host is not None
    stores = []
    for buffer, (made, *later) in uses.items():
        remade = next(at for at in later if buffer in problem.step(steps[at]).outputs)
        last = max(at for at in (made, *later) if at < remade)
        idle = min(last + (buffer not in problem.step(steps[last]).overwrites), turn)
        start = idle if problem.host.stores_late else made + 1
        stores.append((start, idle, min(remade, turn), buffer))
    stores.sort()
    for start, _, _, buffer in stores:
        before[start].append(problem.index_of(STORE, buffer))
    ends, end = [], turn
    for _, idle, latest, buffer in reversed(stores):
        size = problem.sizes[buffer]
        stop = max(min(end, latest), idle)
        tight = np.flatnonzero(spare[idle:stop] < size)
        stop = idle + int(tight[0]) if len(tight) else stop
        spare[idle:stop] -= size
        ends.append((stop, buffer))
        end = min(end, stop)
    for stop, buffer in reversed(ends):
        before[stop].append(problem.index_of(WAIT, buffer))


def fitted(problem: Problem, schedule: Schedule, budget: int) -> Schedule:
    """A schedule for other sizes or another budget, with its copies placed anew."""
    return place(problem, outline(problem, schedule), budget)


def trim(search: Search) -> None:
    """Keep on the device what costs no more there: as many of the last stores as will stay."""
    problem, best = search.problem, search.best
    steps = outline(problem, best.schedule)
    fetches = sorted({index for index in steps if problem.transfer(index)}, reverse=True)
    low, high = 0, len(fetches) if search.fits else 0
    while low < high:
        count = (low + high + 1) // 2
        kept = set(fetches[:count])
        schedule = place(problem, tuple(i for i in steps if i not in kept), search.budget)
        plan = search.offer(schedule, *best.methods)
        low, high = (count, high) if plan is search.best else (low, count - 1)
