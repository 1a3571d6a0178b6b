"""An independent search over keeping, rerunning and offloading. It shares no code with solvers.

It covers every schedule of Checkmate's form in which copies start and end just after first runs,
and in which a store copies what a first run made.
"""

import math
from functools import cache
from itertools import chain, combinations, permutations


def optimum(problem, budget):
    """The least cost within `budget` and the host's capacity, or None."""
    operators, sizes, host = problem.operators, problem.sizes, problem.host
    turn, last = problem.backward_start - 1, len(operators) - 1
    maker = {b: i for i, operator in enumerate(operators) for b in operator.outputs}
    movable = {b for b, cost in enumerate(host.copy_costs) if cost is not None and sizes[b]}
    movable = {b for b in movable - problem.results if maker[b] < turn}

    def total(buffers):
        return sum(sizes[each] for each in buffers)

    @cache
    def at_cut(cut, held, fresh, stored, queue):
        """`queue` has each copy under way with its time to go. `fresh` buffers may be stored."""
        if cut == last:
            return 0
        moving = {buffer for buffer, _ in queue}
        candidates = fresh - stored if cut < turn else stored - held - moving
        best = math.inf
        for started in chain.from_iterable(map(permutations, _subsets(sorted(candidates)))):
            line = list(queue)
            for buffer in started:
                line.append((buffer, (line[-1][1] if line else 0) + host.copy_costs[buffer]))
            now_stored = stored.union(started)
            if total(now_stored) > host.capacity or total(held | moving | {*started}) > budget:
                continue
            for count in [len(line)] if cut == turn - 1 else range(len(line) + 1):
                stall = line[count - 1][1] if count else 0
                there = held.union(buffer for buffer, _ in line[:count])
                rest = tuple((buffer, time - stall) for buffer, time in line[count:])
                best = min(best, stall + in_stage(cut, there, fresh, now_stored, rest))
        return best

    @cache
    def in_stage(cut, there, fresh, stored, queue):
        moving, best = {buffer for buffer, _ in queue}, math.inf
        earlier = range(cut + 1) if cut + 1 >= problem.rerun_start else ()
        for reruns in _subsets([i for i in earlier if operators[i].rerunnable]):
            runs = [operators[i] for i in (*reruns, cut + 1)]
            made, time = {b for each in runs for b in each.outputs}, sum(r.cost for r in runs)
            if made & moving:
                continue
            rest = tuple((buffer, max(left - time, 0)) for buffer, left in queue)
            new = movable.intersection(runs[-1].outputs)
            for kept in [problem.results] if cut + 1 == last else _subsets(sorted(there | made)):
                needed, peak = set(kept), 0
                for each in reversed(runs):
                    own = set(each.outputs) | set(each.inputs) - set(each.overwrites)
                    peak = max(peak, total(needed | own | moving) + each.workspace)
                    needed = needed - set(each.outputs) | set(each.inputs)
                if peak <= budget and needed <= there and not (queue and cut + 1 == last):
                    held = frozenset(kept)
                    storable = frozenset((fresh - made) & held | new if cut + 1 < turn else ())
                    if cut + 1 < turn:  # what was just made, or is being stored, is still there
                        held |= new | moving
                    best = min(best, time + at_cut(cut + 1, held, storable, stored, rest))
        return best

    found = in_stage(-1, frozenset(), frozenset(), frozenset(), ())
    return None if found == math.inf else found


def _subsets(items):
    return chain.from_iterable(combinations(items, count) for count in range(len(items) + 1))
