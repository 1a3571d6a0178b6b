"""`Plan`: a schedule for one training step, and what it costs."""

from __future__ import annotations

import os
from collections import Counter
from functools import cached_property
from typing import Literal

import torch

from . import planfile
from .budget import format_bytes
from .capture.shapes import Sizes
from .costs.table import Costs, Prices
from .ir import Call, announce
from .lowering.codegen import Program
from .lowering.graph import lower
from .prepared import Prepared
from .solvers import Result

_KINDS_SHOWN = 4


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
        graph = lower(self._prepared.table, self._result.schedule, self._restrided).graph
        return torch.fx.GraphModule(torch.nn.Module(), graph, "PlannedStep")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON, for `solve(..., plan=path)`. The file is whole or untouched."""
        planfile.write(self._stored(), path)

    @property
    def _prices(self) -> Prices:
        return self._kept_prices or self._prepared.table.price(self._sizes, self._costs)

    @property
    def _program(self) -> Program:
        return self._prepared.program(self._result.schedule, self._restrided)

    def _stored(self) -> planfile.StoredPlan:
        return planfile.StoredPlan(
            self._prepared.fingerprint(self._sizes),
            self._prepared.environment,
            self._costs,
            self._prices,
            self._result,
            self.budget_bytes,
            self.baseline_peak_bytes,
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
        step, baseline = self._prepared.step, self.baseline_peak_bytes
        timed = "measured" if self._costs == "profile" else "estimated"
        rows = {
            "Peak": f"{format_bytes(baseline)} in eager, {format_bytes(self.peak_bytes)} planned"
            f" ({self.peak_bytes / max(baseline, 1):.0%}); budget {format_bytes(self.budget_bytes)}",
            "Extra time": f"{self.overhead:+.1%}, from {timed} operator times",
            "Gap": f"{self.gap:.2%} to the proved lower bound ({self.status})",
            "Solver": "none: no search was needed" if self.solver == "none" else self.solver,
            "Recomputed": self._describe_reruns(),
            "Counted": "activations, kernel workspace, outputs and new gradients",
            "Not counted": "weights, inputs and optimizer state",
        }
        if self._prepared.abstract:
            rows["Counted"] = "activations, outputs and new gradients"
            rows["Not counted"] += "; nor kernel workspace, which needs a real device"
        if not step.results.issuperset(step.tangents.values()):
            rows["Note"] = "a loss computed outside the module is not counted; on large logits it"
            rows[""] = "can double the peak, so compute it in forward"
        return "\n".join(f"{name:<13}{text}" for name, text in rows.items())

    def _describe_reruns(self) -> str:
        reruns = self._reruns()
        if not reruns:
            return "nothing"
        kinds = Counter((call.first or call).name.strip("_") for call in reruns)
        named = [f"{count} {name}" for name, count in kinds.most_common(_KINDS_SHOWN)]
        total = sum(call.op is not announce for call in self._prepared.step.forward)
        more = ", ..." if len(kinds) > _KINDS_SHOWN else ""
        return f"{len(reruns)} of {total} forward operators ({', '.join(named)}{more})"
