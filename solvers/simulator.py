"""The one judge of schedules: no solver reports its own peak or cost."""

from dataclasses import dataclass

from ..errors import InputError
from .problem import FETCH, STORE, WAIT, Problem, Schedule


@dataclass(frozen=True)
class Simulation:
    """The memory and the cost of a schedule, as `simulate` works them out.

    Attributes:
        peak: The most that the schedule holds at once.
        cost: That of all its runs, and the `stalls`.
        memory: For each step, what is held while it runs.
        frees: For each step, the buffers that die with it.
        host_peak: What it stores in the host pool.
        stalls: The position of each step that waits for the link, and how long it waits.
    """

    peak: int
    cost: int
    memory: tuple[int, ...]
    frees: tuple[tuple[int, ...], ...]
    host_peak: int = 0
    stalls: tuple[tuple[int, int], ...] = ()


def simulate(problem: Problem, schedule: Schedule) -> Simulation:
    """Work out the peak and the cost of `schedule`, or raise `InputError` if it is not valid.

    A buffer lives from the run that makes it to its last reader before the next such run.
    """
    _check_first_runs(problem, schedule)
    sizes = problem.sizes
    host_peak, stalls = _follow_link(problem, schedule) if problem.host else (0, ())
    live = set(problem.results)
    held = sum(sizes[buffer] for buffer in live)
    memory, frees, cost = [], [], sum(stall for _, stall in stalls)
    for index in reversed(schedule):
        operator = problem.step(index)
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
    peak = max(memory, default=0)
    return Simulation(peak, cost, tuple(memory[::-1]), tuple(frees[::-1]), host_peak, stalls)


def _follow_link(problem: Problem, schedule: Schedule) -> tuple[int, tuple[tuple[int, int], ...]]:
    """Validate the transfers, and give the host's peak and the stalls."""
    assert problem.host is not None
    ends: dict[int, int] = {}  # of the copies under way
    stored: set[int] = set()
    stalls, now, link_free, has_turned = [], 0, 0, False
    for position, index in enumerate(schedule):
        if (transfer := problem.transfer(index)) is None:
            operator = problem.operators[index]
            unusable = operator.outputs + operator.inputs if has_turned else operator.outputs
            if ends and any(each in ends for each in unusable):
                raise InputError(f"the schedule runs {operator.name!r} on a buffer in transit")
            if index == problem.turn and not has_turned:
                if ends:
                    raise InputError("the schedule ends forward with a store under way")
                has_turned = True
            now += operator.cost
            continue
        kind, buffer = transfer
        cost = problem.host.copy_costs[buffer]
        if kind == WAIT and buffer in ends:
            if (stall := ends.pop(buffer) - now) > 0:
                stalls.append((position, stall))
                now += stall
            continue
        may_store = kind == STORE and not has_turned and buffer not in stored
        may_fetch = kind == FETCH and has_turned and buffer in stored and buffer not in ends
        if cost is None or not (may_store or may_fetch):
            name = problem.step(index).name
            raise InputError(f"the schedule has a {name} of buffer {buffer} where none can be")
        stored.add(buffer)
        ends[buffer] = link_free = max(link_free, now) + cost
    if ends:
        raise InputError("the schedule never waits for a copy that it starts")
    return sum(problem.sizes[buffer] for buffer in stored), tuple(stalls)


def _check_first_runs(problem: Problem, schedule: Schedule) -> None:
    seen: set[int] = set()
    transfers = 3 * len(problem.sizes) if problem.host else 0
    for index in schedule:
        if not 0 <= index < len(problem.operators):
            if 0 <= index - len(problem.operators) < transfers:
                continue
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
