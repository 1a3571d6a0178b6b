"""Checkpointing by segments: keep what crosses a segment's end, and rerun the rest in backward.

From Chen et al., "Training deep nets with sublinear memory cost" (arXiv:1604.06174): segments of
√n, and Algorithm 3, which ends a segment once it holds enough, with a search over how much that
is. Both assume a chain. Checkmate (Jain et al., MLSys 2020) extends them to graphs with skips in
two ways: end segments only at articulation points, or anywhere in the linearized order.

The methods ignore costs and the budget, and prove nothing. They are as published, with no polish:
the simulator only picks the cheapest of their plans that fits.

A segmentation is the sorted list of the steps that end a segment. The functions that make one take
plain sequences, so that they serve any forward pass, not only a `Problem`'s.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise

from .problem import Problem
from .reruns import complete, forward_length
from .search import Search

Segmentation = tuple[int, ...]

# The paper's six sizes around its estimate, and then a wider net, since here there is a budget.
_SIZE_FACTORS = (
    *(2 ** (step / 5 - 0.5) for step in range(6)),
    *(2 ** (sign * step / 2) for step in range(2, 8) for sign in (1, -1)),
)


def articulation_points(steps: int, edges: Iterable[tuple[int, int]]) -> list[int]:
    """The steps whose removal splits the forward graph, taken as undirected."""
    import networkx

    graph = networkx.empty_graph(steps)
    graph.add_edges_from(edges)
    return sorted(networkx.articulation_points(graph))


def linearized(steps: int) -> list[int]:
    """Every step but the last, as if the forward graph were a chain."""
    return list(range(steps - 1))


def sqrt_segmentation(candidates: Sequence[int]) -> Segmentation:
    """End a segment at every √n-th of the n candidates."""
    stride = max(1, round(math.sqrt(len(candidates))))
    return tuple(candidates[stride - 1 :: stride])


def greedy_segmentation(
    candidates: Sequence[int], sizes: Sequence[int], segment_size: float
) -> Segmentation:
    """Algorithm 3: end a segment at the first candidate where it has made over `segment_size`.

    `sizes[i]` is the size of all that step i makes.
    """
    made, ends, start = list(accumulate(sizes)), [], 0
    for step in candidates:
        if made[step] - start > segment_size:
            ends.append(step)
            start = made[step]
    return tuple(ends)


def greedy_segmentations(candidates: Sequence[int], sizes: Sequence[int]) -> list[Segmentation]:
    """Algorithm 3 over a range of segment sizes. The first uses the paper's own estimate.

    That is the geometric mean of what the finest segmentation keeps, and of its largest segment.
    """
    finest = greedy_segmentation(candidates, sizes, 0)
    kept = sum(sizes[step] for step in finest)
    largest = max(sum(sizes[a + 1 : b + 1]) for a, b in pairwise((-1, *finest, len(sizes) - 1)))
    estimate = math.sqrt(kept * largest)
    found = (greedy_segmentation(candidates, sizes, estimate * f) for f in (1, *_SIZE_FACTORS))
    return list(dict.fromkeys(found))


def segmentations(problem: Problem, greedy: bool) -> Iterator[Segmentation]:
    """One method's segmentations of forward: by articulation points, then linearized."""
    forward = problem.operators[: forward_length(problem)]
    steps = [i for i in range(len(forward)) if not _is_marker(problem, i)]
    edges = ((problem.producers[b], i) for i in steps for b in forward[i].inputs)
    sizes = [sum(problem.sizes[buffer] for buffer in step.outputs) for step in forward]
    chain = [steps[place] for place in linearized(len(steps))]
    for candidates in (articulation_points(len(forward), edges), chain):
        if greedy:
            yield from greedy_segmentations(candidates, sizes)
        else:
            yield sqrt_segmentation(candidates)


def kept_buffers(problem: Problem, ends: Segmentation) -> set[int]:
    """What one segment hands to a later one, and all of the last, which backward needs at once."""
    kept: set[int] = set()
    for start, stop in pairwise((0, *(end + 1 for end in ends), forward_length(problem))):
        for index in range(start, stop):
            inputs = () if _is_marker(problem, index) else problem.operators[index].inputs
            kept.update(b for b in inputs if problem.producers[b] < start)
    kept.update(b for operator in problem.operators[start:stop] for b in operator.outputs)
    return kept


def _is_marker(problem: Problem, index: int) -> bool:
    """Whether an operator only holds its inputs, at a time when nothing could be rerun anyway."""
    return index < problem.rerun_start and not problem.operators[index].outputs


def solve_chen(search: Search, greedy: bool) -> None:
    problem, name = search.problem, "chen_greedy" if greedy else "chen_sqrt"
    for ends in segmentations(problem, greedy) if search.seconds_left else ():
        search.offer(complete(problem, kept_buffers(problem, ends)), name)
        search.report(name)
        if not search.seconds_left:
            return
