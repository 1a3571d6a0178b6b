"""Follow a plan through its step: what runs when, and how long each buffer lives."""

from functools import cached_property
from typing import NamedTuple

from ..costs import allocator
from ..ir import Call
from ..offload.calls import calls_of, is_transfer
from ..solvers import simulate
from .solution import Solution


class Run(NamedTuple):
    """One entry of a schedule: an operator that runs, or a transfer.

    `origin` is the operator's index, and `stage` that of the first run that it leads up to.
    A transfer has its buffer's maker as `origin`, and the time that it waits as its cost.
    """

    call: Call
    origin: int
    stage: int
    is_rerun: bool
    cost_ns: int
    workspace_bytes: int


class Life(NamedTuple):
    """A buffer from one run that makes it to its last reader, as positions in the schedule."""

    buffer: int
    first: int
    last: int
    nbytes: int
    is_overwritten: bool = False
    is_parameter_gradient: bool = False

    def counts_at(self, position: int) -> bool:
        """During the run that overwrites it, its storage counts as the result's."""
        return self.first <= position <= self.last - self.is_overwritten


class History:
    """A plan, run by run, for reports and advice.

    `turn` is the position at which forward has ended and backward has not begun.
    """

    def __init__(self, plan: Solution) -> None:
        self._step, self._table = plan.prepared.step, plan.prepared.table
        self._problem, self._schedule = self._table.problem(plan.prices), plan.result.schedule
        self._simulation = simulate(self._problem, self._schedule)
        self.memory = self._simulation.memory
        self.peak_position = self.memory.index(self._simulation.peak)
        self.forward_operators, self.operators = len(self._step.forward), len(self._step.calls)
        self.turn = self._schedule.index(self.forward_operators)

    @cached_property
    def runs(self) -> list[Run]:
        indices = {call: index for index, call in enumerate(self._step.calls)}
        runs, stage = [], 0
        calls, stalls = calls_of(self._table, self._schedule), dict(self._simulation.stalls)
        for position, (index, call) in enumerate(zip(self._schedule, calls, strict=True)):
            if transfer := self._problem.transfer(index):
                maker = self._problem.producers[transfer.buffer]
                now = min(stage, self.operators - 1)
                runs.append(Run(call, maker, now, False, stalls.get(position, 0), 0))
                continue
            operator = self._problem.operators[index]
            origin = indices.get(call.repeats or call, index)
            is_rerun = index < stage or call.repeats is not None
            now = min(stage, self.operators - 1)
            runs.append(Run(call, origin, now, is_rerun, operator.cost, operator.workspace))
            stage += index == stage
        return runs

    @property
    def peak_run(self) -> Run:
        """The run that holds the peak or, where that only announces the next, the next."""
        run, later = self.runs[self.peak_position], self.runs[self.peak_position + 1 :]
        return next(r for r in later if not is_transfer(r.call)) if run.call.announces else run

    @property
    def allowance_bytes(self) -> int:
        """How much of the peak is there in case CUDA's allocator hands out larger blocks."""
        requested = allocator.current().request_behind if self._table.cards else int
        sizes = (life.nbytes for life in self.lives if life.counts_at(self.peak_position))
        return sum(size - requested(size) for size in sizes)

    @cached_property
    def lives(self) -> list[Life]:
        step, sizes = self._step, self._problem.sizes
        gradients = {self._table.index.get(step.gradients[each].buffer) for each in step.trained}
        lives, born = [], {}
        for position, index in enumerate(self._schedule):
            operator = self._problem.step(index)
            born.update(dict.fromkeys(operator.outputs, position))
            for buffer in self._simulation.frees[position]:
                is_overwritten = buffer in operator.overwrites
                lives.append(
                    Life(buffer, born.pop(buffer), position, sizes[buffer], is_overwritten)
                )
        end = len(self._schedule) - 1
        return lives + [
            Life(b, first, end, sizes[b], False, b in gradients) for b, first in born.items()
        ]
