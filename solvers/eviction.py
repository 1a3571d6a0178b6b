"""Run the operators in order, and drop a buffer whenever the next run would pass the budget.

The rule is that of Dynamic Tensor Rematerialization (Kirisame et al., ICLR 2021), with the time
until a buffer's next use in place of the time since its last. It reruns a chain within a rerun,
which the annealer's moves seldom come to, and so serves as a start there. It proves nothing.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable

from .bounds import last_reads
from .problem import Problem, Schedule
from .reruns import without_unread_reruns

_MOST_RUNS = 32  # for each operator, on average


def evicting(problem: Problem, budget: int, has_time: Callable[[], bool]) -> Schedule | None:
    """It may pass the budget. None if the time or the patience for reruns runs out."""
    run, operators = _Evictor(problem, budget), problem.operators
    for index in range(len(operators)):
        run.now, pending = index, [index]
        run.locks.update(operators[index].inputs)
        while pending:
            missing = (each for each in operators[pending[-1]].inputs if each not in run.held)
            if (buffer := min(missing, default=None)) is None:
                run.run(pending.pop())
            else:
                pending.append(problem.producers[buffer])
                run.locks.update(operators[pending[-1]].inputs)
            if len(run.schedule) > _MOST_RUNS * len(operators) or not has_time():
                return None
        run.free_the_spent()
    return without_unread_reruns(problem, run.schedule)


class _Evictor:
    """What is `held` while the first run of operator `now` is being prepared."""

    def __init__(self, problem: Problem, budget: int) -> None:
        self._problem, self._budget, self._held_size, self.now = problem, budget, 0, 0
        self.schedule, self.held, self.locks = list[int](), set[int](), Counter[int]()
        self._readers: list[list[int]] = [[] for _ in problem.sizes]
        for index, operator in enumerate(problem.operators):
            for buffer in operator.inputs:
                self._readers[buffer].append(index)
        self._last = last_reads(problem)
        self._until = list(self._last)  # the last first run for which a rerun could read it
        for operator in reversed(problem.operators):
            latest = max(map(self._until.__getitem__, operator.outputs), default=0)
            for buffer in operator.inputs if operator.rerunnable else ():
                self._until[buffer] = max(self._until[buffer], latest)

    def _can_be_remade(self, buffer: int) -> bool:
        return self._problem.operators[self._problem.producers[buffer]].rerunnable

    def run(self, index: int) -> None:
        problem, operator = self._problem, self._problem.operators[index]
        self._drop(self.held.intersection(operator.outputs))
        needed = operator.workspace + sum(problem.sizes[each] for each in operator.outputs)
        if index == self.now:
            needed -= sum(problem.sizes[b] for b in operator.overwrites if self._last[b] == index)
        while self._held_size + needed > self._budget:
            if (
                victim := min(filter(self._may_drop, self.held), key=self._price, default=None)
            ) is None:
                break
            self._drop([victim])
        self.schedule.append(index)
        self.held.update(operator.outputs)
        self._held_size += sum(problem.sizes[each] for each in operator.outputs)
        self.locks.subtract(operator.inputs)
        self._drop(b for b in operator.inputs if self._is_spent(b, self.now))

    def free_the_spent(self) -> None:
        self._drop(each for each in self.held if self._is_spent(each, self.now + 1))

    def _is_spent(self, buffer: int, now: int) -> bool:
        ends = self._last if self._can_be_remade(buffer) else self._until
        return ends[buffer] < now and not self.locks[buffer]

    def _drop(self, buffers: Iterable[int]) -> None:
        for buffer in list(buffers):
            self.held.remove(buffer)
            self._held_size -= self._problem.sizes[buffer]

    def _next_read(self, buffer: int) -> int:
        readers = self._readers[buffer]
        place = bisect_left(readers, self.now)
        return readers[place] if place < len(readers) else len(self._problem.operators)

    def _may_drop(self, buffer: int) -> bool:
        problem = self._problem
        is_free = not self.locks[buffer] and buffer not in problem.results and problem.sizes[buffer]
        return bool(is_free and self._can_be_remade(buffer)) and (
            self._next_read(buffer) >= problem.rerun_start
        )

    def _price(self, buffer: int) -> tuple[float, int]:
        """The time of all that would be missing around it, for its size and its idle time."""
        operators, producers = self._problem.operators, self._problem.producers
        before, after = [producers[buffer]], list(self._readers[buffer])
        found = {*before}
        for index in before:
            makers = {producers[b] for b in operators[index].inputs if b not in self.held} - found
            found |= makers
            before += makers
        for index in after:
            made = (b for b in operators[index].outputs if self._until[b] >= self.now)
            missing = [each for each in made if each not in self.held]
            if missing and index < self.now and index not in found and operators[index].rerunnable:
                found.add(index)
                after += (reader for each in missing for reader in self._readers[each])
        cost = sum(operators[index].cost for index in found)
        idle = (self._next_read(buffer) - self.now + 1) ** 0.5
        return cost / self._problem.sizes[buffer] / idle, buffer
