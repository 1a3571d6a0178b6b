"""The annealer's moves, and one compiled sweep of them at a fixed temperature."""

import math
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from . import timeline
from .compiling import CachedIfPossible
from .timeline import (
    MAX_EDITS,
    NONE,
    STEP,
    Timeline,
    commit,
    compiled,
    has_room,
    insert,
    load,
    measure,
    new_run,
    refresh,
    remove,
    roll_back,
    store,
)

_TRIES = 24  # random picks before a move gives up
_NEAR = 6 * STEP  # a buffer that waits less than this is seldom worth freeing


@compiled
def _uniform(line: Timeline) -> float:
    """A xorshift generator, so that no global random state is involved."""
    state = line.state[0]
    bits = state.random
    bits ^= bits << np.uint64(13)
    bits ^= bits >> np.uint64(7)
    bits ^= bits << np.uint64(17)
    state.random = bits
    return (np.int64(bits >> np.uint64(11)) + 1) / (2.0**53 + 2)  # type: ignore[return-value]


@compiled
def _between(line: Timeline, start: int, stop: int) -> int:
    return start + int(_uniform(line) * (stop - start))


@compiled
def _label(line: Timeline, use: int) -> int:
    return line.runs[line.uses[use].run].label


@compiled
def _is_spare(line: Timeline, index: int) -> bool:
    run = line.runs[index]
    return run.linked and not run.pinned and line.operators[run.operator].count > 1


@compiled
def _pick_run(line: Timeline, spare: bool) -> int:
    """A run that may move or, with `spare`, one that may go."""
    state = line.state[0]
    # Without reordering, reruns are few and `load` leaves them among the first runs.
    for _ in range(4 * _TRIES):
        index = _between(line, state.blocks + 1 + state.rerun_start, state.runs)
        if index == state.runs:
            break
        run = line.runs[index]
        if run.linked and not run.pinned and (not spare or _is_spare(line, index)):
            return index
    return NONE


@compiled
def _can_fetch(line: Timeline, index: int) -> bool:
    state, fetch = line.state[0], line.buffers[line.uses[index].buffer].fetch
    if fetch == NONE or _label(line, index) <= state.turn_label:
        return False
    operator = line.operators[fetch]
    return operator.count > 1 or state.host + operator.host <= state.capacity


@compiled
def _can_remake(line: Timeline, index: int) -> bool:
    use = line.uses[index]
    if _can_fetch(line, index):
        return True
    return use.size > 0 and line.operators[line.buffers[use.buffer].producer].rerunnable


@compiled
def _pick_read(line: Timeline) -> int:
    """A read whose buffer has been waiting for it, and could be made again instead."""
    shortest = _NEAR if _uniform(line) < 0.8 else STEP + 1
    for _ in range(_TRIES):
        index = _between(line, line.state[0].start_use, line.state[0].uses)
        if index == line.state[0].uses:
            break
        use = line.uses[index]
        if (
            use.reads
            and line.runs[use.run].linked
            and _label(line, index) - _label(line, use.previous) >= shortest
            and _can_remake(line, index)
        ):
            return index
    return NONE


@compiled
def _drop(line: Timeline, index: int) -> None:
    """Remove a rerun, and then the reruns that only served it."""
    state = line.state[0]
    if state.edits < MAX_EDITS:
        remove(line, index)
        _drop_unread(line, state.edits - 1)


@compiled
def _drop_if_unread(line: Timeline, use: int) -> None:
    """Remove the run behind `use`, if that is a write and nothing reads what the run makes."""
    index = line.uses[use].run
    if line.uses[use].reads or not _is_spare(line, index) or line.state[0].edits == MAX_EDITS:
        return
    for output in range(line.runs[index].outputs, line.runs[index].end):
        if line.uses[output].lives_on:
            return
    remove(line, index)


@compiled
def _drop_unread(line: Timeline, edit: int) -> None:
    """Remove the reruns that the edits from `edit` on have left without a reader."""
    while edit < line.state[0].edits:
        run = line.runs[line.edits[edit].run]
        for use in range(run.outputs if run.linked else run.uses, run.end):
            _drop_if_unread(line, line.uses[use].previous)
        edit += 1


@compiled
def _add_before(line: Timeline, operator: int, following: int) -> int:
    previous = line.runs[following].previous
    room = line.runs[following].label - line.runs[previous].label
    if room < 64 or not has_room(line, operator):
        return NONE
    run = new_run(line, operator)
    insert(line, run, previous, line.runs[following].label - room // 64)
    return run


@compiled
def _beside_an_input(line: Timeline, operator: int, read: int) -> int:
    """The run after the last use, before `read`, of one of the operator's inputs."""
    ports, uses = line.operators[operator], line.uses
    if ports.outputs > ports.ports:
        use = uses[line.ports[_between(line, ports.ports, ports.outputs)].buffer].previous
        while _label(line, use) >= _label(line, read):
            use = uses[use].previous
        if _label(line, use) > max(
            _label(line, uses[read].previous), line.state[0].start_label - 1
        ):
            following = line.runs[uses[use].run].next
            while following <= line.state[0].blocks:
                following = line.runs[following].next
            return following
    return uses[read].run


@compiled
def _remake(line: Timeline, read: int, cost_limit: float) -> None:
    """Free a buffer while it waits for `read`, and rerun its producer in time.

    Each input that is gone by then is either kept for longer or remade in its turn. Where such an
    input was going to be remade later anyway, the move may let one copy serve both readers.
    """
    state, uses = line.state[0], line.uses
    first_edit, freed = state.edits, uses[read].size
    depth = 1.0 - _uniform(line) ** 2  # the chance to remake an input rather than keep it
    small = freed * _uniform(line) if _uniform(line) < 0.7 else 0.0
    share = _uniform(line) < 0.5
    fetches = _uniform(line) if state.capacity else 0.0  # the chance to fetch rather than rerun
    line.pending[0], waiting = read, 1
    while waiting and (share or state.cost <= cost_limit):
        waiting -= 1
        use = line.pending[waiting]
        if use != read and _label(line, use) - _label(line, uses[use].previous) < STEP // 2:
            continue
        operator, following = line.buffers[uses[use].buffer].producer, uses[use].run
        is_rerunnable = line.operators[operator].rerunnable
        if _can_fetch(line, use) and (not is_rerunnable or _uniform(line) < fetches):
            operator = line.buffers[uses[use].buffer].fetch
        elif not is_rerunnable:
            continue
        if use == read and _uniform(line) < 0.3:
            following = _beside_an_input(line, operator, read)
        index = _add_before(line, operator, following)
        if index == NONE:
            break
        for source in range(line.runs[index].uses, line.runs[index].outputs):
            if (
                not uses[source].lives_on
                and uses[source].size >= small
                and _can_remake(line, source)
                and _uniform(line) < depth
                and waiting < len(line.pending)
            ):
                line.pending[waiting] = source
                waiting += 1
    last_edit = state.edits
    if share:
        for edit in range(first_edit, last_edit):
            run = line.runs[line.edits[edit].run]
            for use in range(run.uses, run.end):
                later = uses[uses[use].next]
                if run.linked and not later.reads and _is_spare(line, later.run):
                    _drop(line, later.run)
    _drop_unread(line, first_edit)


@compiled
def _exchange(line: Timeline, index: int, cost_limit: float) -> None:
    """Keep what a rerun made, and free something else: one of its inputs, or any buffer."""
    run, uses = line.runs[index], line.uses
    _drop(line, index)
    if line.state[0].unmade:
        return
    read = NONE
    if _uniform(line) < 0.4:
        gone = line.runs[line.edits[_between(line, 0, line.state[0].edits)].run]
        if gone.outputs > gone.uses:
            read = uses[_between(line, gone.uses, gone.outputs)].next
    elif _uniform(line) < 0.25 and run.end > run.outputs:  # the same buffer, by another route
        read = uses[_between(line, run.outputs, run.end)].next
        if uses[read].reads and _uniform(line) < 0.5:
            read = uses[read].next
    if read < line.state[0].start_use or not (
        uses[read].reads and line.runs[uses[read].run].linked and _can_remake(line, read)
    ):
        read = _pick_read(line)
    if read != NONE:
        _remake(line, read, cost_limit)


@compiled
def _reroute(line: Timeline, index: int, cost_limit: float) -> None:
    """Get what a rerun or a fetch made in another way."""
    run, uses = line.runs[index], line.uses
    if run.end > run.outputs:
        read = uses[_between(line, run.outputs, run.end)].next
        if read >= line.state[0].start_use and uses[read].reads:
            _drop(line, index)
            if line.runs[uses[read].run].linked and _can_remake(line, read):
                _remake(line, read, cost_limit)


@compiled
def _shift(line: Timeline, index: int) -> None:
    """Move a run to another place between the runs that it reads from and its first reader."""
    state, runs, uses = line.state[0], line.runs, line.uses
    run = runs[index]
    earliest = max(line.operators[run.operator].first_label, state.start_label)
    if line.operators[run.operator].host:
        earliest = state.turn_label
    latest = state.blocks << state.block_bits
    for use in range(run.uses, run.outputs):
        write = uses[use].previous
        while write >= len(line.buffers) and uses[write].reads:
            write = uses[write].previous
        earliest = max(earliest, _label(line, write))
    for use in range(run.outputs, run.end):
        if uses[use].next >= len(line.buffers):
            latest = min(latest, _label(line, uses[use].next))
    choice = _uniform(line)
    if choice < 0.2:
        earliest = max(earliest, latest - STEP // 2)
    elif choice < 0.3:
        latest = min(latest, earliest + STEP // 2)
    elif choice < 0.5:
        earliest, latest = max(earliest, run.label - _NEAR), min(latest, run.label + _NEAR)
    label = _between(line, earliest + 1, latest)
    if not earliest < label < latest:
        return
    remove(line, index)
    previous = label >> state.block_bits
    while runs[runs[previous].next].label <= label:
        previous = runs[previous].next
    is_last = runs[previous].next == state.blocks
    if runs[previous].label == label or (is_last and not state.reorder):
        roll_back(line)
    else:
        insert(line, index, previous, label)


@compiled
def _propose(line: Timeline, cost_limit: float) -> None:
    if line.state[0].capacity and _uniform(line) < 0.2:
        run = _pick_run(line, True)
        if run != NONE:
            _reroute(line, run, cost_limit)
        return
    choice = _uniform(line)
    if choice < (0.7 if line.state[0].reorder else 0.15):
        run = _pick_run(line, False)
        if run != NONE:
            _shift(line, run)
        return
    choice = _uniform(line)
    run = _pick_run(line, True) if choice < 0.6 else NONE
    if run == NONE:
        read = _pick_read(line)
        if read != NONE:
            _remake(line, read, cost_limit)
    elif choice < 0.2:
        _drop(line, run)
    else:
        _exchange(line, run, cost_limit)


@compiled
def _sweep(
    line: Timeline,
    schedule: np.ndarray,
    length: int,
    best: np.ndarray,
    best_peak: int,
    best_cost: float,
    budget: int,
    moves: int,
    temperature: float,
    price: float,
) -> tuple[int, int, int, float, float]:
    """Anneal `schedule[:length]` in place, on cost plus `price` times the excess over `budget`,
    plus the rent for what is in the host pool.

    A schedule that beats `best_peak` (counted as at least the budget) and then `best_cost` goes to
    `best`. Returns the new length, the best's length (0 if there is no new best), its peak and its
    cost, and the share of the moves made within the budget.
    """
    state = line.state[0]
    load(line, schedule[:length])
    peak, excess = measure(line, budget)
    best_length, fitting, next_store = 0, 0, 0
    for move in range(moves + 1):
        better = (max(peak, budget), state.cost * (1 + 1e-13)) < (max(best_peak, budget), best_cost)
        if better and (move >= next_store or move == moves):
            best_length, best_peak, best_cost = store(line, best), peak, state.cost
            next_store = move + length // 128  # storing takes time in proportion to the length
        if move == moves:
            break
        fitting += peak <= budget
        limit = state.cost + price * excess - temperature * math.log(_uniform(line))
        limit += state.rent * state.host
        _propose(line, limit)
        limit -= state.rent * state.host
        if state.edits and not state.unmade and state.cost <= limit:
            refresh(line)
            new_peak, new_excess = measure(line, budget)
            if state.cost + price * new_excess <= limit:
                peak, excess = new_peak, new_excess
                commit(line)
                continue
        roll_back(line)
    return store(line, schedule), best_length, best_peak, best_cost, fitting / max(moves, 1)


def _entry(sources: int) -> Callable[..., tuple[int, int, int, float, float]]:
    """Numba's cache watches only this file and the closure, so the closure covers the other."""

    def sweep(*arguments: object) -> tuple[int, int, int, float, float]:
        assert sources >= 0
        return _sweep(*arguments)

    return sweep


sweep = CachedIfPossible(_entry(zlib.crc32(Path(timeline.__file__).read_bytes())))
