"""`Plan`: a schedule for one training step, and what it costs."""

from __future__ import annotations

import os
from collections import Counter
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple

import torch

from . import planfile
from .automatic import EXPANDABLE, Room
from .budget import format_bytes
from .capture.shapes import Sizes
from .costs import allocator
from .costs.table import Costs, Prices
from .ir import Call, announce
from .lowering.codegen import Program
from .lowering.graph import lower
from .prepared import Prepared
from .report import figures
from .report.explanation import Explanation, explain
from .report.history import History
from .solvers import Result, simulate

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_KINDS_SHOWN = 4
_WORTH_A_HINT = 0.05  # of the budget


class _Besides(NamedTuple):
    """What exists before the step, and so is outside its budget."""

    weight_bytes: int
    input_bytes: int
    adam_bytes: int


class Plan:
    """What `solve` chose. Print it for a summary; it is not made by hand.

    Attributes:
        peak_bytes: The most that the planned forward and backward hold at once.
        budget_bytes: The budget that it was planned for.
        overhead: The time spent on recomputation, over that of the step without any.
        gap: (cost - lower bound) / cost.
        status: "optimal" if no schedule of Checkmate's form is cheaper, else "feasible".
        solver: The methods that found or bounded it, or "none" if no search was needed.
    """

    def __init__(
        self,
        prepared: Prepared,
        sizes: Sizes,
        costs: Costs,
        prices: Prices,
        result: Result,
        budget_bytes: int,
    ) -> None:
        self._prepared, self._sizes, self._costs, self._result = prepared, sizes, costs, result
        self._room: Room | None = None  # what an "auto" budget was taken from
        self._restrided = prices.restrided
        # A capture at free sizes has a plan for each, too many to keep all their prices.
        self._kept_prices = None if sizes.symbols else prices
        once = zip(prepared.step.calls, prices.cost_ns, strict=True)
        self.peak_bytes: int = result.peak
        self.budget_bytes: int = budget_bytes
        self.overhead: float = result.cost / max(sum(ns for c, ns in once if not c.repeats), 1) - 1
        self.gap: float = result.gap
        self.status: Literal["optimal", "feasible"] = result.status
        self.solver: str = result.solver

    @cached_property
    def baseline_peak_bytes(self) -> int:
        """Eager's peak, simulated from the step as it was captured."""
        return max(self._prepared.baseline_memory(self._sizes))

    @cached_property
    def graph_module(self) -> torch.fx.GraphModule:
        """Forward and backward as one graph. A recompute node has `meta["recompute_of"]`."""
        graph = lower(
            self._prepared.table, self._result.schedule, self._restrided, self._roomy
        ).graph
        return torch.fx.GraphModule(torch.nn.Module(), graph, "PlannedStep")

    def explain(self, depth: int | None = None) -> Explanation:
        """What is kept, recomputed and alive at the peak, by submodule. Print it for a table.

        Submodules are summed `depth` levels down; by default, as far as fits a screen.
        """
        return explain(self, depth)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Memory over the step, before and after, and the recompute and keep matrices.

        It needs matplotlib. With `path`, the figure is also saved there.
        """
        return figures.saved(figures.plan_figure(self), path)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON, for `solve(..., plan=path)`. The file is whole or untouched."""
        planfile.write(self._stored(), path)

    @property
    def _least_overhead(self) -> float:
        """The lower bound, in the units of `overhead`."""
        return max((1 + self.overhead) * (1 - self.gap) - 1, 0.0) if self.gap else self.overhead

    @property
    def _besides(self) -> _Besides:
        step = self._prepared.step
        sizes = [self._sizes(source.layout.nbytes) for source in step.sources]
        trained = sum(sizes[source] for source in step.gradients if source >= step.inputs)
        return _Besides(sum(sizes[step.inputs :]), sum(sizes[: step.inputs]), 2 * trained)

    @property
    def _prices(self) -> Prices:
        return self._kept_prices or self._prepared.table.price(self._sizes, self._costs)

    @cached_property
    def _roomy(self) -> frozenset[int]:
        """The runs that stay under the peak without overwriting an input.

        None are counted on at free sizes, where one program serves them all.
        """
        if self._kept_prices is None:
            return frozenset()
        problem, schedule = self._prepared.table.problem(self._kept_prices), self._result.schedule
        memory = simulate(problem, schedule).memory
        reused = [sum(problem.sizes[b] for b in each.overwrites) for each in problem.operators]
        fits = (
            held + reused[i] <= self.peak_bytes for held, i in zip(memory, schedule, strict=True)
        )
        return frozenset(position for position, fit in enumerate(fits) if fit)

    @property
    def _program(self) -> Program:
        return self._prepared.program(self._result.schedule, self._restrided, self._roomy)

    def _stored(self) -> planfile.StoredPlan:
        return planfile.StoredPlan(
            self._prepared.fingerprint(self._sizes),
            self._prepared.environment,
            self._costs,
            self._prices,
            self._result,
            self.budget_bytes,
            self.baseline_peak_bytes,
            kernels=self._prepared.table.kernels_hash(self._sizes),
        )

    def _reruns(self) -> Counter[Call]:
        """How often each forward call runs again."""
        calls = (self._prepared.step.calls[index] for index in self._result.schedule)
        runs = Counter(call.repeats or call for call in calls)
        return Counter({call: count - 1 for call, count in runs.items() if count > 1})

    def __deepcopy__(self, memo: object) -> Plan:
        return self

    def __repr__(self) -> str:
        return f"<Plan: peak {format_bytes(self.peak_bytes)}, {self.overhead:+.1%} time>"

    def __str__(self) -> str:
        lines = (f"{name:<13}{text}" for name, text in self._summary().items())
        return "\n".join(line.replace("\n", "\n" + " " * 13) for line in lines)

    def _summary(self) -> dict[str, str]:
        step, baseline = self._prepared.step, self.baseline_peak_bytes
        peak, budget = format_bytes(self.peak_bytes), format_bytes(self.budget_bytes)
        weights, inputs, adam = map(format_bytes, self._besides)
        timed = "measured" if self._costs == "profile" else "estimated"
        rows = {
            "Peak": f"{format_bytes(baseline)} in eager, {peak} planned"
            f" ({self.peak_bytes / max(baseline, 1):.0%}); budget {budget}",
            "Extra time": f"{self.overhead:+.1%}, from {timed} operator times",
            "Gap": f"{self.gap:.2%} to the proved lower bound ({self.status})",
            "Solver": "none: no search was needed" if self.solver == "none" else self.solver,
            "Recomputed": self._describe_reruns(),
            "Counted": "activations, kernel workspace, outputs and new gradients",
            "Not counted": f"weights ({weights}), inputs ({inputs}), optimizer state"
            f" ({adam} for Adam)",
            "In all": f"{format_bytes(self.budget_bytes + sum(self._besides))}: the budget,"
            " weights, inputs and Adam's state",
        }
        if self._room is not None:
            del rows["In all"]
            rows["Budget"] = self._room.describe(self.budget_bytes)
        if (lost := self._lost_to_blocks()) > _WORTH_A_HINT * self.budget_bytes:
            rows["Hint"] = (
                f"{format_bytes(lost)} is set aside for the allocator's fragments;\n{EXPANDABLE}"
                " would let the plan use most of it"
            )
        if self._prepared.abstract:
            rows["Counted"] = "activations, outputs and new gradients"
            rows["Budget" if self._room else "In all"] += (
                "\nkernel workspace is not counted" if self._room else ", but not kernel workspace"
            )
        if not step.results.issuperset(step.tangents.values()):
            rows["Note"] = (
                "a loss computed outside the module is not counted; on large logits it\n"
                "can double the peak, so compute it in forward"
            )
        return rows

    @cached_property
    def _allowance_bytes(self) -> int:
        """How much of the peak is there in case CUDA's allocator hands out larger blocks."""
        if not self._prepared.table.cards:
            return 0
        history, rules = History(self), allocator.current()
        sizes = (life.nbytes for life in history.lives if life.counts_at(history.peak_position))
        return sum(size - rules.request_behind(size) for size in sizes)

    def _lost_to_blocks(self) -> int:
        """What a plan with reruns cannot use, for want of expandable segments."""
        if allocator.current().expandable or not self.overhead:
            return 0
        room = self._room
        headroom = room.first_budget - self.budget_bytes if room and room.rules else 0
        return headroom + self._allowance_bytes

    def _describe_reruns(self) -> str:
        reruns = self._reruns()
        if not reruns:
            return "nothing"
        kinds = Counter((call.first or call).name.strip("_") for call in reruns)
        named = [f"{count} {name}" for name, count in kinds.most_common(_KINDS_SHOWN)]
        total = sum(call.op is not announce for call in self._prepared.step.forward)
        more = ", ..." if len(kinds) > _KINDS_SHOWN else ""
        return f"{len(reruns)} of {total} forward operators ({', '.join(named)}{more})"
