"""The one judge of schedules: no solver reports its own peak or cost."""

from dataclasses import dataclass

from ..errors import InputError
from .problem import Problem, Schedule


@dataclass(frozen=True)
class Simulation:
    """`memory[t]` is what is held while step t runs. `frees[t]` lists what dies with that step."""

    peak: int
    cost: int
    memory: tuple[int, ...]
    frees: tuple[tuple[int, ...], ...]


def simulate(problem: Problem, schedule: Schedule) -> Simulation:
    """Validate and price `schedule`.

    A buffer lives from the run that makes it to its last reader before the next such run.
    """
    _check_first_runs(problem, schedule)
    sizes = problem.sizes
    live = set(problem.results)
    held = sum(sizes[buffer] for buffer in live)
    memory, frees, cost = [], [], 0
    for index in reversed(schedule):
        operator = problem.operators[index]
        dying, reused = [], 0
        for buffer in operator.inputs + operator.outputs:
            if buffer not in live:
                live.add(buffer)
                dying.append(buffer)
                held += sizes[buffer]
                if buffer in operator.overwrites:
                    reused += sizes[buffer]
        memory.append(held - reused + operator.workspace)
        frees.append(tuple(dying))
        cost += operator.cost
        for buffer in operator.outputs:
            live.remove(buffer)
            held -= sizes[buffer]
    if live:
        name = problem.operators[problem.producers[min(live)]].name
        raise InputError(f"the schedule reads a result of {name!r} before running it")
    return Simulation(max(memory, default=0), cost, tuple(memory[::-1]), tuple(frees[::-1]))


def _check_first_runs(problem: Problem, schedule: Schedule) -> None:
    seen: set[int] = set()
    for index in schedule:
        if not 0 <= index < len(problem.operators):
            raise InputError(f"the schedule names operator {index}, which does not exist")
        operator = problem.operators[index]
        if index in seen:
            if not operator.rerunnable:
                raise InputError(f"the schedule reruns {operator.name!r}, which may run only once")
            if len(seen) < problem.rerun_start:
                raise InputError(f"the schedule reruns {operator.name!r} before rerun_start")
        elif index != len(seen) and not problem.reorder:
            raise InputError(f"the schedule runs {operator.name!r} ahead of its turn")
        seen.add(index)
    if len(seen) != len(problem.operators):
        raise InputError("the schedule leaves out an operator")
