"""What follows from a problem's graph alone."""

from itertools import accumulate

from .problem import Problem


def last_reads(problem: Problem) -> list[int]:
    """For each buffer, the last first run that needs it; past the end for a result."""
    last = last_reads_before(problem, len(problem.operators))
    for buffer in problem.results:
        last[buffer] = len(problem.operators)
    return last


def last_reads_before(problem: Problem, stop: int) -> list[int]:
    """For each buffer, the last operator before `stop` that reads it, or else its producer."""
    last = list(problem.producers)
    for index, operator in enumerate(problem.operators[:stop]):
        for buffer in operator.inputs:
            last[buffer] = index
    return last


def least_memory(problem: Problem) -> list[int]:
    """For each operator, what any schedule holds during its first run.

    That is its own buffers and workspace, and each buffer that is needed later and cannot be made
    again or fetched in time. With `reorder` there is no "later", and only the first part counts.
    """
    operators, sizes, last = problem.operators, problem.sizes, last_reads(problem)
    held_until = last_reads_before(problem, problem.rerun_start)
    in_forward = last_reads_before(problem, problem.turn + 1) if problem.movable else []
    changes = [0] * (len(operators) + 1)
    for buffer, producer in enumerate(problem.producers):
        if not problem.reorder and not operators[producer].rerunnable:
            held_until[buffer] = (in_forward if buffer in problem.movable else last)[buffer]
        changes[producer] += sizes[buffer]
        changes[held_until[buffer]] -= sizes[buffer]
    memory = []
    for index, (operator, kept) in enumerate(zip(operators, accumulate(changes), strict=False)):
        own = sum(
            sizes[buffer]
            for buffer in operator.inputs + operator.outputs
            if buffer not in operator.overwrites and held_until[buffer] <= index
        )
        memory.append(kept + own + operator.workspace)
    return memory


def least_peak(problem: Problem) -> int:
    """No schedule at all has a lower peak."""
    return max(least_memory(problem), default=0)
