"""A schedule that can be edited, priced and restored in well under a microsecond.

The runs form a linked list, ordered by sparse integer labels, so a chain of any length fits
between two neighbours. Each buffer has its own linked list of uses, and is alive after a use
exactly if the next use reads it: an edit changes only its neighbours in those lists. The runs are
grouped in blocks of about √n that know their own net change and peak, so pricing an edit walks the
blocks that it touched and then the list of blocks.

Everything is compiled by Numba, and works on arrays that `allocate` makes beforehand.
"""

from typing import Any, NamedTuple

import numba
import numpy as np

from ..problem import Problem

# Nothing compiled allocates, and counting references to the arrays would take most of the time.
compiled = numba.njit(_nrt=False, error_model="numpy")

STEP_BITS = 40
STEP = 1 << STEP_BITS  # the distance between the labels of freshly loaded neighbours
MAX_EDITS = 1024  # in one move
NONE = -1
SPANS = 32  # the parts of forward for which the link's load is kept

Records = Any  # a NumPy record array, whose fields Numba reads as attributes


def _record(**fields: str) -> np.dtype:
    return np.dtype(list(fields.items()), align=True)


# `change` and `rise` are relative to the memory held before a run: after it, and during it. An
# operator holds their values for the case that none of its buffers lives on. A fetch is an operator
# with no inputs. While it has a run, its buffer takes `host` room and loads the link in a `span`.
OPERATOR = _record(
    cost="f8", change="i8", rise="i8", first_label="i8",
    ports="i4", outputs="i4", end="i4", count="i4", rerunnable="?",
    host="i8", load="i8", span="i4",
)  # fmt: skip
PORT = _record(buffer="i4", overwrites="?")  # an operator's inputs, then its outputs
BUFFER = _record(size="i8", producer="i4", is_result="?", fetch="i4")
_SPAN = _record(load="i8", room="i8")  # `room` is the time from its start to the end of forward
_RUN = _record(
    label="i8", change="i8", rise="i8", previous="i4", next="i4",
    operator="i4", uses="i4", outputs="i4", end="i4", linked="?", pinned="?",
)  # fmt: skip
_USE = _record(
    size="i8", buffer="i4", run="i4", previous="i4", next="i4",
    reads="?", overwrites="?", lives_on="?",
)  # fmt: skip
_BLOCK = _record(change="i8", rise="i8", old_change="i8", old_rise="i8", stale="?")
_EDIT = _record(label="i8", run="i4", previous="i4", linked="?")
# A rerun needs a label above `start_label`. The runs up to there own the uses below `start_use`.
_STATE = _record(
    cost="f8", random="u8", blocks="i8", block_bits="i8", runs="i8", uses="i8",
    edits="i8", stale="i8", unmade="i8", old_cost="f8", old_runs="i8", old_uses="i8", reorder="?",
    rerun_start="i8", start_label="i8", start_use="i8",
    turn="i8", turn_label="i8", host="i8", capacity="i8", stall="i8", rent="f8",
)  # fmt: skip


class Timeline(NamedTuple):
    """The schedule that the annealer edits. Run k heads block k, and use b heads the circular list
    of buffer b."""

    operators: Records
    ports: Records
    buffers: Records
    runs: Records
    uses: Records
    blocks: Records
    stale: np.ndarray
    edits: Records
    pending: np.ndarray
    spans: Records
    state: Records


def allocate(
    operators: Records, ports: Records, buffers: Records, schedule: np.ndarray, problem: Problem
) -> Timeline:
    """An empty timeline with room for `schedule` to grow to twice its length."""
    uses = int((operators["end"] - operators["ports"])[schedule].sum())
    runs = 3 * len(schedule) + 2 * MAX_EDITS
    state = np.zeros(1, _STATE)
    state["reorder"], state["rerun_start"] = problem.reorder, problem.rerun_start
    state["turn"] = problem.turn
    return Timeline(
        operators, ports, buffers,
        runs=np.zeros(runs, _RUN),
        uses=np.zeros(len(buffers) + 3 * uses + 8 * MAX_EDITS, _USE),
        blocks=np.zeros(runs, _BLOCK),
        stale=np.zeros(runs, np.int32),
        edits=np.zeros(MAX_EDITS, _EDIT),
        pending=np.zeros(4 * MAX_EDITS, np.int32),
        spans=np.zeros(SPANS, _SPAN),
        state=state,
    )  # fmt: skip


@compiled
def load(line: Timeline, schedule: np.ndarray) -> None:
    state, runs = line.state[0], line.runs
    bits = 1
    while 8 << (2 * bits) < len(schedule):
        bits += 1
    state.block_bits = STEP_BITS + bits
    state.blocks = ((len(schedule) - 1) >> bits) + 1
    state.runs, state.uses = state.blocks + 1, len(line.buffers)
    state.cost, state.stale, state.unmade = 0.0, 0, 0
    state.start_label, state.start_use = 0, state.uses
    for block in range(state.blocks + 1):
        head = runs[block]
        head.label, head.previous, head.next = block << state.block_bits, block - 1, block + 1
        head.linked, line.blocks[block].stale = False, False
    for buffer in range(len(line.buffers)):
        use = line.uses[buffer]
        use.run, use.previous, use.next = 0, buffer, buffer
        use.reads = use.lives_on = line.buffers[buffer].is_result
        state.unmade += use.reads
    state.host = state.stall = 0
    for span in line.spans:
        span.load = 0
    for operator in line.operators:
        operator.count = 1 if operator.host else 0  # so that any run of a fetch is spare
    for step in range(len(schedule)):
        operator, label = line.operators[schedule[step]], step * STEP + STEP // 2
        run = new_run(line, schedule[step])
        if operator.count == 0 and not state.reorder:
            operator.first_label, runs[run].pinned = label, True
            if schedule[step] == state.turn:
                state.turn_label = label
        _link(line, run, runs[(step >> bits) + 1].previous, label)
        if step < state.rerun_start:
            state.start_label, state.start_use = label, state.uses
    refresh(line)
    commit(line)


@compiled
def store(line: Timeline, schedule: np.ndarray) -> int:
    """Write the schedule out, and return its length."""
    heads, run, length = line.state[0].blocks, 0, 0
    while run != heads:
        if run > heads:
            schedule[length] = line.runs[run].operator
            length += 1
        run = line.runs[run].next
    return length


@compiled
def has_room(line: Timeline, index: int) -> bool:
    """Whether the current move may add a run of an operator."""
    state, operator = line.state[0], line.operators[index]
    return (
        state.edits < MAX_EDITS
        and state.runs < len(line.runs)
        and state.uses + operator.end - operator.ports <= len(line.uses)
    )


@compiled
def new_run(line: Timeline, index: int) -> int:
    state, operator = line.state[0], line.operators[index]
    run = line.runs[state.runs]
    run.operator, run.change, run.rise, run.pinned = index, operator.change, operator.rise, False
    run.uses, run.outputs = state.uses, state.uses + operator.outputs - operator.ports
    for port in range(operator.ports, operator.end):
        use = line.uses[state.uses]
        use.buffer, use.overwrites = line.ports[port].buffer, line.ports[port].overwrites
        use.size, use.run = line.buffers[use.buffer].size, state.runs
        use.reads, use.lives_on = port < operator.outputs, False
        state.uses += 1
    run.end = state.uses
    state.runs += 1
    return state.runs - 1


@compiled
def insert(line: Timeline, run: int, previous: int, label: int) -> None:
    _note(line, run, True)
    _link(line, run, previous, label)


@compiled
def remove(line: Timeline, run: int) -> None:
    _note(line, run, False)
    _unlink(line, run)


@compiled
def refresh(line: Timeline) -> None:
    """Bring the blocks that the current move touched up to date."""
    state = line.state[0]
    for index in line.stale[: state.stale]:
        held, rise, following = 0, 0, line.runs[index].next
        while following > state.blocks:
            run = line.runs[following]
            rise = max(rise, held + run.rise)
            held += run.change
            following = run.next
        line.blocks[index].change, line.blocks[index].rise = held, rise


@compiled
def measure(line: Timeline, budget: int) -> tuple[int, float]:
    """The peak, and the sum over the blocks of their excess over `budget`."""
    held, peak, excess = 0, 0, 0.0
    for block in line.blocks[: line.state[0].blocks]:
        top = held + block.rise
        peak = max(peak, top)
        if top > budget:
            excess += top - budget
        held += block.change
    return peak, excess


@compiled
def commit(line: Timeline) -> None:
    state = line.state[0]
    for index in line.stale[: state.stale]:
        block = line.blocks[index]
        block.old_change, block.old_rise, block.stale = block.change, block.rise, False
    state.edits = state.stale = 0
    state.old_cost, state.old_runs, state.old_uses = state.cost, state.runs, state.uses


@compiled
def roll_back(line: Timeline) -> None:
    state = line.state[0]
    for index in range(state.edits - 1, -1, -1):
        edit = line.edits[index]
        if edit.linked:
            _unlink(line, edit.run)
        else:
            _link(line, edit.run, edit.previous, edit.label)
    for index in line.stale[: state.stale]:
        block = line.blocks[index]
        block.change, block.rise, block.stale = block.old_change, block.old_rise, False
    state.edits = state.stale = 0
    state.cost, state.runs, state.uses = state.old_cost, state.old_runs, state.old_uses


@compiled
def _note(line: Timeline, run: int, linked: bool) -> None:
    state = line.state[0]
    edit = line.edits[state.edits]
    edit.run, edit.linked = run, linked
    edit.previous, edit.label = line.runs[run].previous, line.runs[run].label
    state.edits += 1


@compiled
def _link(line: Timeline, index: int, previous: int, label: int) -> None:
    runs, uses, state = line.runs, line.uses, line.state[0]
    run = runs[index]
    run.label, run.previous, run.next, run.linked = label, previous, runs[previous].next, True
    runs[run.next].previous = runs[previous].next = index
    line.operators[run.operator].count += 1
    state.cost += line.operators[run.operator].cost
    if line.operators[run.operator].host and line.operators[run.operator].count == 2:
        _store(line, run.operator, 1)
    _touch(line, label)
    for use_index in range(run.uses, run.end):
        use = uses[use_index]
        before = uses[use.buffer].previous
        while runs[uses[before].run].label > label:
            before = uses[before].previous
        use.previous, use.next = before, uses[before].next
        uses[use.next].previous = uses[before].next = use_index
        _set_life(line, use_index, uses[use.next].reads)
        _set_life(line, before, use.reads)


@compiled
def _unlink(line: Timeline, index: int) -> None:
    runs, uses, state = line.runs, line.uses, line.state[0]
    run = runs[index]
    runs[run.previous].next, runs[run.next].previous, run.linked = run.next, run.previous, False
    line.operators[run.operator].count -= 1
    state.cost -= line.operators[run.operator].cost
    if line.operators[run.operator].host and line.operators[run.operator].count == 1:
        _store(line, run.operator, -1)
    _touch(line, run.label)
    for use_index in range(run.uses, run.end):
        use = uses[use_index]
        uses[use.previous].next, uses[use.next].previous = use.next, use.previous
        _set_life(line, use.previous, uses[use.next].reads)


@compiled
def _store(line: Timeline, fetch: int, sign: int) -> None:
    """Add or remove the store behind a fetch, and charge what the rest of forward cannot hide."""
    state, operator = line.state[0], line.operators[fetch]
    state.host += sign * operator.host
    line.spans[operator.span].load += sign * operator.load
    load, stall = 0, 0
    for span in range(SPANS - 1, -1, -1):
        load += line.spans[span].load
        stall = max(stall, load - line.spans[span].room)
    state.cost += stall - state.stall
    state.stall = stall


@compiled
def _set_life(line: Timeline, index: int, lives_on: bool) -> None:
    use = line.uses[index]
    if use.lives_on == lives_on:
        return
    use.lives_on = lives_on
    sign = 1 if lives_on else -1
    if index < len(line.buffers):  # alive from the very start: read before it is made
        line.state[0].unmade += sign
        return
    run = line.runs[use.run]
    run.change += sign * use.size
    if use.overwrites:
        run.rise += sign * use.size
    _touch(line, run.label)


@compiled
def _touch(line: Timeline, label: int) -> None:
    state = line.state[0]
    index = label >> state.block_bits
    if not line.blocks[index].stale:
        line.blocks[index].stale = True
        line.stale[state.stale] = index
        state.stale += 1
