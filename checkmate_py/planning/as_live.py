"""Say whether a live step can fit, going by a capture. Routing asks before it gives up a graph."""

import math
from collections.abc import Container
from dataclasses import replace
from itertools import accumulate

from ..budget import format_bytes
from ..costs.table import Prices, Table
from ..ir import Buffer, Call, Ref, Step
from ..ir.sizes import Sizes
from ..passes import pipeline, rewrite
from ..passes.shrink import drop_unused
from ..solvers import Problem
from ..solvers.bounds import least_memory
from .footprint import is_in_reach
from .plans import plan
from .prepared import Prepared
from .request import Request
from .search import tighter
from .solution import Miss
from .tile_search import TileSearch

_NEARLY, _GOOD_PART = 0.9, 0.25
_PRODUCTS = "mm", "addmm", "bmm"


class _BackwardReruns(Table):
    """A live plan reruns only in backward."""

    def problem(self, prices: Prices) -> Problem:
        return replace(super().problem(prices), rerun_start=len(self.step.forward) + 1)


class _Widths:
    """Knows the tensors of a step that are about as large as a wide product's result."""

    def __init__(self, step: Step, sizes: Sizes) -> None:
        self._sizes = sizes
        products = (call for call in step.forward if call.name in _PRODUCTS)
        pairs = ((self._count(call.made[0]), self._count(call.refs[-2])) for call in products)
        self._counts = {made for made, given in pairs if made > 2 * given}

    def _count(self, tensor: Buffer | Ref) -> int:
        return int(self._sizes(math.prod(tensor.layout.shape)))

    def __contains__(self, tensor: Buffer | Ref) -> bool:
        return any(each / 2 < self._count(tensor) < 2 * each for each in self._counts)


def _wide_results(step: Step, sizes: Sizes) -> set[Buffer]:
    widths = _Widths(step, sizes)
    return {ref.buffer for ref in step.outputs if ref.buffer in widths}


def has_wide_results(graph: Prepared, sizes: Sizes, peak_bytes: int) -> bool:
    """Whether results that a live step could put off are a good part of this peak."""
    return sum(map(sizes.nbytes, _wide_results(graph.eager, sizes))) >= _GOOD_PART * peak_bytes


def could_get_tiles(
    graph: Prepared, sizes: Sizes, request: Request, budget: int, layers: Container[str]
) -> bool:
    """Whether tiles could meet the budget, and a live step can have them wherever a call nearly
    fills it: in the `layers`, which are named by their scopes, and behind a wide product."""
    step, widths = graph.eager, _Widths(graph.eager, sizes)
    deferred = _wide_results(step, sizes)
    if any(step.outputs[each].buffer in deferred for each in step.tangents):
        return True  # its loss is yet to come
    outputs = tuple(ref for ref in step.outputs if ref.buffer not in deferred)
    step = drop_unused(replace(step, outputs=outputs))
    table = Table(pipeline.run(step, (rewrite.limit_reruns,)), abstract=True)
    floors = least_memory(table.unmeasured(sizes))
    least = min(budget, _NEARLY * max(floors))

    def has_tiles(call: Call) -> bool:
        scopes = accumulate(["", *call.scope.split(".")], _joined)
        is_wide = any(map(widths.__contains__, [*call.made, *(ref.buffer for ref in call.refs)]))
        return is_wide or any(map(layers.__contains__, scopes))

    if not all(
        has_tiles(c) for c, floor in zip(table.step.calls, floors, strict=True) if floor > least
    ):
        return False
    whole = replace(graph, eager=step, table=graph.table_for(pipeline.run(step, pipeline.PASSES)))
    floor_bytes = TileSearch(whole, sizes, request).least_floor(budget)
    return floor_bytes is not None and floor_bytes <= budget


def _joined(outer: str, name: str) -> str:
    return f"{outer}.{name}" if outer else name


def miss_if_live(graph: Prepared, sizes: Sizes, request: Request, surely: bool) -> Miss | None:
    """To fit `surely`, it must have room for one more tensor: Python's variables hold tensors past
    their last use, and a capture does not show that."""
    if request.budget.auto or request.budget.is_min or request.given:
        return None
    step = pipeline.run(graph.eager, (rewrite.limit_reruns,))  # none of a graph's rewrites
    table = _BackwardReruns(step, graph.abstract, weights=graph.weights)
    live = replace(graph, table=table, mode="live")
    if (size := request.wanted.size) is not None and not is_in_reach(live, sizes, size):
        floor = live.floor_bytes(sizes)
        return Miss(
            f"the budget of {format_bytes(size)} is proved impossible for a live step, which"
            f" needs at least {format_bytes(floor)} ({floor} bytes).",
            floor,
            is_proved=True,
        )
    solver = "marks" if request.solver == "marks" else "anneal"
    quick = replace(request, solver=solver, costs="estimate", cache_dir=None)
    found = plan(live, sizes, quick)
    if surely and not isinstance(found, Miss):
        made = (table.index[b] for call in step.forward for b in call.made if b in table.index)
        spare = max(map(found.prices.buffer_bytes.__getitem__, made), default=0)
        if found.peak_bytes + spare > found.budget_bytes:
            found = tighter(found, spare, quick.effort)
    return found if isinstance(found, Miss) else None
