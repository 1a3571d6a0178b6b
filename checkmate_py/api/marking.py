"""`mark_regions`: choose regions by Chen's methods, and write them as labels.

The segmentations come from `solvers.chen`. A survey ranks them, and the few that matter are then
judged by running the applied graph itself on fake tensors. Nothing here proves a bound.
"""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch.fx import Graph, GraphModule

from ..budget import format_bytes, parse_budget
from ..errors import BudgetError, InputError
from ..regions.applying import require_graph_module, with_spans
from ..regions.peak import PeakCounter, random_state_bytes
from ..regions.survey import Survey
from ..solvers import chen
from ..solvers.chen import Segmentation
from ..tracing.labels import CHECKPOINT, OFFLOAD, computes, offload_label
from .arguments import read_example

_SOLVERS = ("chen_greedy", "chen_sqrt")
_LOWEST_TRIED = 3  # how many of the choices that look lowest are run
_CHEAPEST_TRIED = 6  # and how many of the cheapest that look as if they fit


def mark_regions(
    gm: GraphModule,
    example_inputs: Any,
    solver: str = "chen_greedy",
    budget: int | float | str | None = None,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
) -> GraphModule:
    """Choose regions by one of Chen's methods, label the nodes of `gm` with them, and return it.

    The labels replace any `"activation_checkpoint"` labels that it has. No real step is run, only
    each distinct operator, alone, to measure its workspace. Call this in the training mode and
    under the autocast that the steps will use, and add offload labels afterwards.

    Args:
        solver: "chen_greedy" or "chen_sqrt".
        budget: As for `solve`, but not "auto". The labels are the cheapest found under which
            `apply_regions(gm)` fits, and there are none if `gm` fits already. With no budget they
            aim for the lowest peak.

    Raises:
        BudgetError: No labels meet the budget. The old ones stay, and `smallest_found` is a budget
            that works.
    """
    require_graph_module(gm, "mark_regions")
    if solver not in _SOLVERS:
        raise InputError(f"unknown solver {solver!r}: mark_regions takes {' or '.join(_SOLVERS)}")
    wanted = parse_budget("min" if budget is None else budget)
    _refuse_offload(gm.graph)
    example = read_example(gm, example_inputs, example_kwargs, record_is_one=True)
    survey = Survey(gm, example)

    @functools.cache
    def judge(ends: Segmentation) -> int:
        if not ends:
            return survey.eager_peak_bytes
        graph = copy.deepcopy(gm.graph)
        _write_labels(graph, ends)
        applied = with_spans(gm, graph)
        return PeakCounter().run(applied, example, applied.forward) + random_state_bytes(len(ends))

    rough = {ends: survey.rough_peak_bytes(ends) for ends in _choices(survey, solver)}
    limit = wanted.resolve(survey.eager_peak_bytes)
    chosen = None if limit == "min" else _cheapest_within(limit, rough, survey, judge)
    if chosen is None:
        cheapest = {rough[ends]: ends for ends in sorted(rough, key=survey.cost_ns, reverse=True)}
        shortlist = [(), *(cheapest[peak] for peak in sorted(cheapest)[:_LOWEST_TRIED])]
        chosen = min(shortlist, key=lambda ends: (judge(ends), survey.cost_ns(ends)))
        if limit != "min" and judge(chosen) > limit:
            raise BudgetError(
                f"the budget of {format_bytes(limit)} was not reached: the lowest peak that"
                f" {solver} found is {format_bytes(judge(chosen))} ({judge(chosen):,} bytes)."
                " Raise the budget, or use solve(), which is not confined to whole regions",
                judge(chosen),
            )
    _write_labels(gm.graph, chosen)
    return gm


def _refuse_offload(graph: Graph) -> None:
    for node in filter(offload_label, graph.nodes):
        raise InputError(
            f"node {node.name!r} has an {OFFLOAD} label, which new regions could cross:"
            " call mark_regions first, and then add offload"
        )


def _choices(survey: Survey, solver: str) -> list[Segmentation]:
    """Each of the method's segmentations, and each with its last few regions left out."""
    steps, sizes = len(survey.steps), [step.made_bytes for step in survey.steps]
    found: list[Segmentation] = []
    if steps:
        for places in (chen.articulation_points(steps, survey.edges()), chen.linearized(steps)):
            if solver == "chen_greedy":
                found += chen.greedy_segmentations(places, sizes)
            else:
                found.append(chen.sqrt_segmentation(places))
    return list(dict.fromkeys(ends[: n + 1] for ends in found for n in range(len(ends))))


def _cheapest_within(
    limit: int, rough: dict[Segmentation, int], survey: Survey, judge: Callable[[Segmentation], int]
) -> Segmentation | None:
    if judge(()) <= limit:
        return ()
    tries, error = 0, 0
    for ends in sorted(rough, key=lambda ends: (survey.cost_ns(ends), rough[ends])):
        if rough[ends] + error <= limit and tries < _CHEAPEST_TRIED:
            if judge(ends) <= limit:
                return ends
            tries, error = tries + 1, judge(ends) - rough[ends]
    return None


def _write_labels(graph: Graph, ends: Segmentation) -> None:
    """What follows the last end gets no label: backward needs it at once."""
    for node in graph.nodes:
        node.meta.pop(CHECKPOINT, None)
    nodes = list(filter(computes, graph.nodes))
    for label, (before, end) in enumerate(zip((-1, *ends), ends, strict=False)):
        for node in nodes[before + 1 : end + 1]:
            node.meta[CHECKPOINT] = label
