"""Say whether a live step can fit, going by a capture. Routing asks before it gives up a graph."""

import math
from collections.abc import Container
from dataclasses import replace
from itertools import accumulate

from ..budget import format_bytes
from ..costs.table import Prices, Table
from ..ir import Buffer, Call, Ref
from ..ir.sizes import Sizes
from ..passes import pipeline, rewrite
from ..solvers import Problem
from ..solvers.bounds import least_memory
from .footprint import is_in_reach
from .plans import plan
from .prepared import Prepared
from .request import Request
from .search import tighter
from .solution import Miss

_NEARLY = 0.9
_PRODUCTS = "mm", "addmm", "bmm"


class _BackwardReruns(Table):
    """A live plan reruns only in backward."""

    def problem(self, prices: Prices) -> Problem:
        return replace(super().problem(prices), rerun_start=len(self.step.forward) + 1)


def could_get_tiles(graph: Prepared, sizes: Sizes, budget: int, layers: Container[str]) -> bool:
    """Whether each call that nearly fills the budget is in one of the `layers`, which are named by
    their scopes, or works on a tensor of the size of a product's result that can be deferred."""
    table = Table(pipeline.run(graph.eager, (rewrite.limit_reruns,)), abstract=True)
    floors = least_memory(table.unmeasured(sizes))
    least = min(budget, _NEARLY * max(floors))

    def is_in_a_layer(call: Call) -> bool:
        return any(map(layers.__contains__, accumulate(["", *call.scope.split(".")], _joined)))

    def count(each: Buffer | Ref) -> int:
        return int(sizes(math.prod(each.layout.shape)))

    products = (call for call in table.step.forward if call.name in _PRODUCTS)
    widths = [count(c.made[0]) for c in products if count(c.made[0]) > 2 * count(c.refs[-2])]

    def is_wide(call: Call) -> bool:
        largest = max([*map(count, call.made), *map(count, call.refs)], default=0)
        return any(each / 2 < largest < 2 * each for each in widths)

    full = (call for call, floor in zip(table.step.calls, floors, strict=True) if floor > least)
    return all(is_in_a_layer(call) or is_wide(call) for call in full)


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
