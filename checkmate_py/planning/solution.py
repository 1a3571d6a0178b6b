"""`Solution`: a schedule for one step at one size, and what it costs."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ..costs.table import Costs, Prices
from ..ir.sizes import Sizes
from ..lowering.arrival import arrival
from ..lowering.codegen import Executable
from ..solvers import Result, simulate
from .planfile import StoredPlan
from .prepared import Prepared
from .room import Room


class Besides(NamedTuple):
    """What exists before the step, and so is outside its budget."""

    weight_bytes: int
    input_bytes: int
    adam_bytes: int


@dataclass(frozen=True, eq=False)
class Solution:
    """What the planner chose. `Plan` shows it to users.

    Attributes:
        restrided: The buffers that are copied to their captured strides, as in `Prices`.
        kept_prices: None at free sizes, where there are too many solutions to keep them for each.
        known_baseline: Eager's peak, if it need not be simulated.
        room: What an "auto" budget was taken from.
    """

    prepared: Prepared
    sizes: Sizes
    costs: Costs
    result: Result
    budget_bytes: int
    overhead: float
    restrided: frozenset[int]
    kept_prices: Prices | None
    known_baseline: int | None = None
    room: Room | None = None

    @property
    def peak_bytes(self) -> int:
        return self.result.peak

    @cached_property
    def baseline_peak_bytes(self) -> int:
        return self.known_baseline or max(self.prepared.baseline_memory(self.sizes))

    @property
    def least_overhead(self) -> float:
        """The lower bound, in the units of `overhead`."""
        gap = self.result.gap
        return max((1 + self.overhead) * (1 - gap) - 1, 0.0) if gap else self.overhead

    @property
    def besides(self) -> Besides:
        step = self.prepared.step
        sizes = [self.sizes(source.layout.nbytes) for source in step.sources]
        trained = sum(sizes[source] for source in step.trained)
        weights = sum(size for source, size in enumerate(sizes) if step.is_weight(source))
        return Besides(weights, sum(sizes) - weights, 2 * trained)

    @property
    def prices(self) -> Prices:
        return self.kept_prices or self.prepared.table.price(self.sizes, self.costs)

    @cached_property
    def roomy(self) -> frozenset[int]:
        """The runs that stay under the peak without overwriting an input.

        None are counted on at free sizes, where one executable serves them all.
        """
        if self.kept_prices is None:
            return frozenset()
        problem, schedule = self.prepared.table.problem(self.kept_prices), self.result.schedule
        reused = [sum(problem.sizes[b] for b in each.overwrites) for each in problem.operators]
        runs = enumerate(zip(simulate(problem, schedule).memory, schedule, strict=True))
        return frozenset(at for at, (held, i) in runs if held + reused[i] <= self.peak_bytes)

    @cached_property
    def has_room_for_other_strides(self) -> bool:
        """Whether the budget allows for the copies that kernels make of an incoming gradient which
        is not laid out as its output is. They are at most two, in float32."""
        step, schedule = self.prepared.step, self.result.schedule
        tangents, _, copying = arrival(step)
        layouts = [self.sizes.layout(each.layout) for each in tangents]
        extra = 2 * sum(math.prod(each.shape) * max(each.dtype.itemsize, 4) for each in layouts)
        memory = simulate(self.prepared.table.problem(self.prices), schedule).memory
        during = (
            held for held, i in zip(memory, schedule, strict=True) if step.calls[i] in copying
        )
        return all(held + extra <= self.budget_bytes for held in during)

    @property
    def executable(self) -> Executable:
        return self.prepared.executable(self.result.schedule, self.restrided, self.roomy)

    def stored(self) -> StoredPlan:
        prepared, sizes = self.prepared, self.sizes
        return StoredPlan(
            prepared.fingerprint(sizes), prepared.environment, self.costs, self.prices, self.result,
            self.budget_bytes, self.baseline_peak_bytes, kernels=prepared.table.kernels_hash(sizes),
            tiling=prepared.tiling, fused=prepared.fusion,
        )  # fmt: skip
