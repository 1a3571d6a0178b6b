"""Checkmate's integer program, written once for every back end.

From Jain et al., "Checkmate: breaking the memory wall with optimal tensor rematerialization"
(MLSys 2020). A cut is the moment just after an operator's first run, and a stage runs from one
cut to the next. `keep[k][b]` (the paper's S) says that buffer b is alive at cut k, and
`rerun[k][i]` (its R) that operator i is rerun in the stage after it.

The exact program cuts after every operator and bounds the memory of every step: its solutions are
the schedules of Checkmate's form. The merged program has a few cuts, and bounds memory only there
and between two that are neighbours. Every such schedule gives a solution of it at no more than its
cost, so its optimum is a lower bound, but its solutions may overshoot between the cuts.

A cut before `rerun_start` adds only a memory row. It holds what a first run before `rerun_start`
has yet to read, and what is kept at the cut where reruns begin.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable

import numpy as np

from ..bounds import last_reads, last_reads_before, least_memory
from ..problem import Problem, Schedule
from ..reruns import complete_cuts
from ..simulator import simulate
from .rows import FALSE, TRUE, RowBuilder


class Program:
    """Builds the integer program for one budget. With `cuts=None` it is exact.

    Building takes a while, so `proceed` is asked before each stage. If it says no, the rows so far
    are left in a program that is not `built`.
    """

    def __init__(
        self,
        problem: Problem,
        budget: int,
        cuts: Iterable[int] | None = None,
        proceed: Callable[[], object] = lambda: True,
    ) -> None:
        self.problem, self.budget = problem, budget
        asked = set(problem.plain_schedule if cuts is None else cuts)
        self.cuts = sorted({max(cut, problem.rerun_start - 1) for cut in asked})
        self.rows = RowBuilder()
        self.keep: list[dict[int, int]] = [{} for _ in self.cuts]
        self.rerun: list[dict[int, int]] = [{} for _ in self.cuts]
        self._last_read = last_reads(problem)
        self._unions: list[tuple[int, int, int]] = []  # a variable is the OR of two others
        self.built = False
        self.begin()
        later: dict[int, int] = {}
        for stage in reversed(range(len(self.cuts))):
            if not proceed():
                return
            self._add_variables(stage)
            self._add_dependencies(stage)
            self._bound_cut(self.cuts[stage], self.keep[stage])
            later = self._strengthen(stage, later)
            if self.bounds_reruns(stage):
                self._bound_reruns(stage)
        held_until = last_reads_before(problem, problem.rerun_start)
        for cut in sorted(asked.difference(self.cuts)):
            if not proceed():
                return
            keep = self.keep[0] | {b: TRUE for b, last in enumerate(held_until) if last > cut}
            self._bound_cut(cut, {b: keep[b] for b in keep if problem.producers[b] <= cut})
        self.built = True

    # What a program with a host pool adds to or changes.

    def begin(self) -> None:
        """Make the variables that the stages refer to."""

    def bounds_reruns(self, stage: int) -> bool:
        return self.cuts[stage + 1 : stage + 2] == [self.cuts[stage] + 1]

    def fetched(self, stage: int | None, buffer: int) -> int:
        """A literal for whether a buffer arrives from the host in a stage, or with None ever."""
        return FALSE

    def in_transit(self, cut: int) -> dict[int, int]:
        """The buffers that the link holds from a cut until the next first run has ended."""
        return {}

    def decode(self, values: np.ndarray, threshold: float = 0.5) -> Schedule:
        """Keep what `values` keep, and rerun whatever that makes necessary."""
        return complete_cuts(self.problem, self.kept((values > threshold).tolist()))

    def kept(self, chosen: list[bool]) -> dict[int, set[int]]:
        return {
            cut: {buffer for buffer, literal in keep.items() if literal == TRUE or chosen[literal]}
            for cut, keep in zip(self.cuts, self.keep, strict=True)
        }

    def encode(self, schedule: Schedule) -> np.ndarray | None:
        """The values that describe `schedule`, whose first runs are in order."""
        problem, values = self.problem, np.zeros(len(self.rows.costs), np.int64)
        first_steps: dict[int, int] = {}
        for step, index in enumerate(schedule):
            first_steps.setdefault(index, step)
        cut_steps = [first_steps[cut] for cut in self.cuts]
        live = set(problem.results)
        for step in reversed(range(len(schedule))):
            index, stage = schedule[step], bisect_left(cut_steps, step)
            if stage < len(cut_steps) and cut_steps[stage] == step:
                for buffer, literal in self.keep[stage].items():
                    if literal != TRUE and buffer in live:
                        values[literal] = 1
            elif stage and index in self.rerun[stage - 1]:
                values[self.rerun[stage - 1][index]] = 1
            live.difference_update(problem.operators[index].outputs)
            live.update(problem.operators[index].inputs)
        for union, first, second in self._unions:
            values[union] = values[first] | values[second]
        return values

    def _add_variables(self, stage: int) -> None:
        """Make variables only for what a later first run may need, directly or through reruns."""
        problem, cut = self.problem, self.cuts[stage]
        keep, rerun = self.keep[stage], self.rerun[stage]
        has_stage = cut + 1 < len(problem.operators)
        wanted: set[int] = set()
        for index in range(cut, -1, -1):
            operator, is_useful = problem.operators[index], False
            may_rerun = operator.rerunnable and has_stage
            for buffer in operator.outputs:
                needed = self._last_read[buffer] > cut
                if needed or buffer in wanted:
                    may_go = may_rerun or buffer in problem.movable
                    is_fixed = not problem.sizes[buffer] or (needed and not may_go)
                    keep[buffer] = TRUE if is_fixed else self.rows.variable()
                    is_useful = is_useful or not is_fixed
            if is_useful and may_rerun:
                rerun[index] = self.rows.variable(operator.cost)
                wanted.update(operator.inputs)

    def _add_dependencies(self, stage: int) -> None:
        """Whatever a stage reads or hands on was kept, or is rerun in it."""
        problem, keep, rerun = self.problem, self.keep[stage], self.rerun[stage]
        is_last = stage + 1 == len(self.cuts)
        stop = len(problem.operators) if is_last else self.cuts[stage + 1] + 1
        first_runs = problem.operators[self.cuts[stage] + 1 : stop]
        certain = {buffer for operator in first_runs for buffer in operator.inputs}
        if is_last:
            certain |= problem.results

        def require(premise: int, buffer: int) -> None:
            again = rerun.get(problem.producers[buffer], FALSE)
            self.rows.implies(premise, keep[buffer], again, self.fetched(stage, buffer))

        for buffer in keep:
            if buffer in certain:
                require(TRUE, buffer)
            elif not is_last:
                require(self.keep[stage + 1].get(buffer, FALSE), buffer)
        for index, literal in rerun.items():
            for buffer in problem.operators[index].inputs:
                if buffer not in certain:
                    require(literal, buffer)

    def _strengthen(self, stage: int, later: dict[int, int]) -> dict[int, int]:
        """Stop the LP from rerunning half an operator in each of two stages.

        `ever[i]` (A) says that operator i is rerun at some time after this cut, and `later` is the
        same for the next cut. The dependency rows hold for the whole future as for one stage.
        """
        problem, keep = self.problem, self.keep[stage]
        if not later:
            return self.rerun[stage]
        ever = {}
        for index, literal in self.rerun[stage].items():
            ever[index] = literal
            if index in later:
                ever[index] = self.rows.variable()
                self._unions.append((ever[index], literal, later[index]))
                self.rows.implies(ever[index], literal, later[index])

        def require(premise: int, buffer: int) -> None:
            again = ever.get(problem.producers[buffer], FALSE)
            self.rows.implies(premise, keep[buffer], again, self.fetched(None, buffer))

        for buffer in keep:
            if self._last_read[buffer] > self.cuts[stage]:
                require(TRUE, buffer)
        for index, literal in ever.items():
            for buffer in problem.operators[index].inputs:
                if self._last_read[buffer] <= self.cuts[stage]:
                    require(literal, buffer)
        return ever

    def _bound_cut(self, cut: int, keep: dict[int, int]) -> None:
        """Bound the memory of the first run that ends at a cut."""
        operator, sizes = self.problem.operators[cut], self.problem.sizes
        held = dict(keep)
        held.update((b, TRUE) for b in operator.inputs if b not in operator.overwrites)
        held.update((b, TRUE) for b in operator.outputs)
        held = self._with(held, self.in_transit(cut - 1))
        terms = [(literal, sizes[buffer]) for buffer, literal in held.items()]
        self.rows.at_most(terms, self.budget - operator.workspace)

    def _bound_reruns(self, stage: int) -> None:
        """Bound the memory of each rerun before one first run, from the last rerun to the first.

        `alive[b]` is at least as large as every later use of b in the stage. The row of a rerun
        that does not happen counts what is held between two steps, which is within the budget too.
        """
        problem, keep = self.problem, self.keep[stage]
        alive = {buffer: self.keep[stage + 1].get(buffer, FALSE) for buffer in keep}
        alive.update((buffer, TRUE) for buffer in problem.operators[self.cuts[stage + 1]].inputs)
        for index, literal in self.rerun[stage].items():
            operator = problem.operators[index]
            before = {buffer: self._either(literal, alive[buffer]) for buffer in operator.inputs}
            held = alive | {b: before[b] for b in before if b not in operator.overwrites}
            if len(operator.outputs) > 1:  # a lone output is alive, or the rerun is not decoded
                held |= {b: self._either(literal, alive.get(b, FALSE)) for b in operator.outputs}
            held = self._with(held, self.in_transit(self.cuts[stage]))
            terms = [(held[buffer], problem.sizes[buffer]) for buffer in held]
            self.rows.at_most([*terms, (literal, operator.workspace)], self.budget)
            alive |= before
            for buffer in filter(keep.__contains__, operator.outputs):
                alive[buffer] = keep[buffer]
                if (arrives := self.fetched(stage, buffer)) != FALSE:
                    alive[buffer] = self._either(arrives, keep[buffer])

    def _with(self, held: dict[int, int], more: dict[int, int]) -> dict[int, int]:
        return held | {b: self._either(literal, held.get(b, FALSE)) for b, literal in more.items()}

    def _either(self, variable: int, literal: int) -> int:
        """A literal that is at least as large as both."""
        if literal in (FALSE, TRUE):
            return variable if literal == FALSE else TRUE
        union = self.rows.variable()
        self._unions.append((union, variable, literal))
        self.rows.implies(variable, union)
        self.rows.implies(literal, union)
        return union


def affordable_cuts(problem: Problem, wanted: int) -> int:
    """Each cut adds about three variables for each operator."""
    return max(1, min(wanted, 16_000 // len(problem.operators)))


def first_cuts(problem: Problem, budget: int, count: int) -> list[int]:
    """Up to `count` cuts, from the peak on, where the plain schedule is over the budget.

    The stretch is divided evenly, and each part gives the step that leaves the least room: the one
    with the most memory in all, and the most that it cannot do without.
    """
    memory, own = simulate(problem, problem.plain_schedule).memory, least_memory(problem)
    peak = memory.index(max(memory))
    over = [step for step in range(peak + 1, len(memory)) if memory[step] > budget]
    if len(over) < count:
        return [peak, *over]
    parts = np.array_split(over, count)[1:]
    return [peak, *(max(part.tolist(), key=lambda t: memory[t] + own[t]) for part in parts)]


def overshooting_cuts(problem: Problem, schedule: Schedule, budget: int, count: int) -> set[int]:
    """The cuts that bound the worst step of `schedule` in each of `count` stretches.

    A first run needs the cut after it. A rerun needs the cuts on both sides.
    """
    over, first_runs = [], 0
    for index, held in zip(schedule, simulate(problem, schedule).memory, strict=True):
        if held > budget:
            last = min(first_runs, len(problem.operators) - 1)
            over.append((held, (index,) if index == first_runs else (last - 1, last)))
        first_runs += index == first_runs
    stride = max(1, -(-len(over) // count))
    return {cut for at in range(0, len(over), stride) for cut in max(over[at : at + stride])[1]}
