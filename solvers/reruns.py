"""Turn a choice of what to keep into a schedule. Every method but annealing ends here."""

from collections.abc import Iterable, Mapping, Set

from .problem import FETCH, Problem, Schedule
from .simulator import simulate


def forward_length(problem: Problem) -> int:
    """Where backward starts or, if the problem does not say, just after the plain peak.

    Forward takes in at least the operators before `rerun_start`.
    """
    if problem.backward_start is not None:
        return max(problem.backward_start, problem.rerun_start)
    memory = simulate(problem, problem.plain_schedule).memory
    return max(memory.index(max(memory)) + 1, problem.rerun_start) if memory else 0


def complete(problem: Problem, kept_buffers: Iterable[int]) -> Schedule:
    """The schedule whose forward hands backward only `kept_buffers`.

    Backward makes any other buffer again just before it first needs it, and holds it to its last
    use. Results, and buffers that cannot be made again, are kept in any case.
    """
    last = forward_length(problem) - 1
    made = {buffer for operator in problem.operators[: last + 1] for buffer in operator.outputs}
    return complete_cuts(problem, {last: made & {*kept_buffers, *problem.results}})


def complete_cuts(
    problem: Problem, kept: Mapping[int, Set[int]], fetched: Mapping[int, Set[int]] | None = None
) -> Schedule:
    """The schedule that holds only `kept[i]` after the first run of each operator i listed.

    Anything else is made again just before it is needed, and is then held up to the next such
    point. What cannot be made again, or takes no room, is held in any case. A point is ignored
    if the operator after it comes before `rerun_start`. With buffers that are `fetched` at such
    points, the result is an outline, as in `transfers.py`.
    """
    operators, producers = problem.operators, problem.producers
    always = [
        not size or not operators[producer].rerunnable
        for size, producer in zip(problem.sizes, producers, strict=True)
    ]
    schedule: list[int] = []
    present: set[int] = set()

    def provide(buffers: Iterable[int], before: int) -> None:
        missing, reruns = list(buffers), []
        while missing:
            buffer = missing.pop()
            if buffer not in present and not always[buffer] and producers[buffer] < before:
                reruns.append(producers[buffer])
                present.update(operators[reruns[-1]].outputs)
                missing += operators[reruns[-1]].inputs
        schedule.extend(sorted(reruns))

    for index, operator in enumerate(operators):
        results = problem.results if index + 1 == len(operators) else ()
        provide([*operator.inputs, *kept.get(index, ()), *results], index)
        schedule.append(index)
        present.update(operator.outputs)
        if index in kept and index + 1 >= problem.rerun_start:
            present.intersection_update(kept[index])
        for buffer in sorted(fetched.get(index, ())) if fetched else ():
            schedule.append(problem.index_of(FETCH, buffer))
            present.add(buffer)
    return without_unread_reruns(problem, schedule)


def without_unread_reruns(problem: Problem, schedule: list[int]) -> Schedule:
    first_steps: dict[int, int] = {}
    for step, index in enumerate(schedule):
        first_steps.setdefault(index, step)
    live, useful = set(problem.results), []
    for step in reversed(range(len(schedule))):
        operator = problem.step(schedule[step])
        if first_steps[schedule[step]] == step or not live.isdisjoint(operator.outputs):
            useful.append(schedule[step])
            live.difference_update(operator.outputs)
            live.update(operator.inputs)
    return tuple(reversed(useful))
