"""An independent search over every schedule of Checkmate's form. It shares no code with solvers."""

from functools import cache
from itertools import chain, combinations


def price(problem, schedule):
    """Peak and cost, from each buffer's next use."""

    def read_later(buffer, step):
        for index in schedule[step + 1 :]:
            if buffer in problem.operators[index].inputs:
                return True
            if buffer in problem.operators[index].outputs:
                return False
        return buffer in problem.results

    peak = 0
    for step, index in enumerate(schedule):
        operator = problem.operators[index]
        held = {buffer for buffer in range(len(problem.sizes)) if read_later(buffer, step)}
        peak = max(peak, _memory(problem, operator, held))
    return peak, sum(problem.operators[index].cost for index in schedule)


def frontier(problem):
    """The (peak, cost) pairs that no schedule of the form beats on both, by rising peak."""
    operators = problem.operators

    @cache
    def prefixes(last, live):
        """The pairs for the steps up to the first run of `last`, after which `live` is needed."""
        if last < 0:
            return [] if live else [(0, 0)]
        found = []
        earlier = range(last) if last >= problem.rerun_start else ()
        for reruns in _subsets([i for i in earlier if operators[i].rerunnable]):
            needed, peak, cost = set(live), 0, 0
            for index in (last, *reversed(reruns)):
                peak = max(peak, _memory(problem, operators[index], needed))
                cost += operators[index].cost
                needed = needed - set(operators[index].outputs) | set(operators[index].inputs)
            found += [(max(p, peak), c + cost) for p, c in prefixes(last - 1, frozenset(needed))]
        best = []
        for peak, cost in sorted(found):
            if not best or cost < best[-1][1]:
                best.append((peak, cost))
        return best

    return prefixes(len(operators) - 1, frozenset(problem.results))


def _memory(problem, operator, needed_after):
    held = needed_after | set(operator.outputs) | (set(operator.inputs) - set(operator.overwrites))
    return sum(problem.sizes[buffer] for buffer in held) + operator.workspace


def _subsets(items):
    return chain.from_iterable(combinations(items, count) for count in range(len(items) + 1))
