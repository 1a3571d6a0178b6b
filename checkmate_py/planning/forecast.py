"""What a live step is likely to come to, going by a capture of it."""

from dataclasses import replace

from ..costs.table import Prices, Table
from ..ir.sizes import Sizes
from ..passes import pipeline, rewrite
from ..solvers import Problem
from ..stored.planfile import FORECAST
from .prepared import Prepared


class _BackwardReruns(Table):
    def problem(self, prices: Prices) -> Problem:
        problem = super().problem(prices)
        return replace(problem, rerun_start=len(self.step.forward) + 1)


class Forecast(Prepared):
    """The step as eager runs it, with none of the rewrites that only a graph can have."""

    mode = "live"

    def __init__(self, graph: Prepared) -> None:
        self.eager, self.eager_table = graph.eager, graph.eager_table
        self.step = pipeline.run(graph.eager, (rewrite.limit_reruns,))
        self.volatile, self.abstract, self.weights = graph.volatile, graph.abstract, graph.weights
        self.environment, self.offload = graph.environment, graph.offload
        self.table = _BackwardReruns(self.step, self.abstract, weights=self.weights)

    def margin_bytes(self, sizes: Sizes) -> int:
        """Python's variables hold tensors past their last use, and a capture does not show that."""
        prices, index = self.table.price(sizes, "estimate"), self.table.index
        made = (index[b] for call in self.step.forward for b in call.made if b in index)
        return max((prices.buffer_bytes[each] for each in made), default=0)

    def fingerprint(self, sizes: Sizes) -> str:
        return FORECAST + super().fingerprint(sizes)
