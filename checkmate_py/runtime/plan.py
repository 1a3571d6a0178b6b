"""`Plan`: what users see of a `Solution`."""

import os
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import torch

from ..budget import format_bytes
from ..live.adviser import Adviser
from ..lowering.graph import lower
from ..lowering.loops import executable
from ..planning.hosted import Hosted
from ..planning.solution import Solution
from ..report import figures, summary
from ..report.explanation import Explanation, explain
from ..stored import planfile

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Plan:
    """What `solve` or `within` chose. Print it for a summary; it is not made by hand.

    Attributes:
        mode: "graph" if a captured graph runs in place of forward, and "live" if forward does.
        exact: Whether it gives eager's bits. With tiles or fusion it differs by rounding. A
            live plan also says so if only the last step had those.
        fused: Whether it is a plan for the fused step.
        peak_bytes: The most that the planned forward and backward hold at once.
        budget_bytes: The budget that it was planned for.
        host_peak_bytes: The most that it holds in host memory, training state included.
        overhead: The time spent on recomputation, tiles and waiting for copies, over that of the
            step without any: 0.07 is +7%. It is predicted from the operators' costs.
        gap: How far it can be from the fastest schedule, as (cost - lower bound) / cost. With tiles
            or fusion, the bound is for the step with those tiles or groups.
        status: "optimal" if no schedule of Checkmate's form is cheaper, else "feasible".
        solver: The methods that found or bounded it, or "none" if no search was needed.
    """

    def __init__(self, solution: Solution, reason: str | None = None) -> None:
        self.solution, self.mode, self._reason = solution, solution.prepared.mode, reason
        self.exact, self.fused = solution.prepared.is_exact, solution.prepared.is_fused
        self.peak_bytes, self.budget_bytes = solution.peak_bytes, solution.budget_bytes
        hosted_bytes = solution.hosted.host_bytes if solution.hosted else 0
        self.host_peak_bytes = solution.result.host_peak + hosted_bytes
        self.overhead, self.gap = solution.overhead, solution.result.gap
        self.status, self.solver = solution.result.status, solution.result.solver

    @property
    def baseline_peak_bytes(self) -> int:
        """Eager's peak, simulated from the step as it was captured or recorded."""
        return self.solution.baseline_peak_bytes

    @cached_property
    def graph_module(self) -> torch.fx.GraphModule:
        """Forward and backward as one graph. A recompute node has `meta["recompute_of"]`.

        That of a live plan is for reading, not for running: each stretch of autograd's own backward
        is a single node.
        """
        chosen, table = self.solution, self.solution.prepared.table
        lowered = lower(table, chosen.result.schedule, chosen.restrided, chosen.roomy, executable)
        return torch.fx.GraphModule(torch.nn.Module(), lowered.graph, "PlannedStep")

    def explain(self, depth: int | None = None) -> Explanation:
        """Say what is kept, recomputed and alive at the peak, for each submodule.

        Submodules are summed `depth` levels down; by default, as far as fits a screen.
        """
        return explain(self.solution, depth)

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draw memory over the step, in eager and as planned, and what is rerun and kept.

        It needs matplotlib. With `path`, the figure is also saved there.
        """
        return figures.saved(figures.plan_figure(self.solution), path)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON, for `solve(..., plan=path)`. The file is whole or untouched."""
        planfile.write(self.solution.stored(), path)

    def __deepcopy__(self, memo: object) -> "Plan":
        return self

    def __repr__(self) -> str:
        return f"<Plan: peak {format_bytes(self.peak_bytes)}, {self.overhead:+.1%} time>"

    def __str__(self) -> str:
        rows = summary.rows(self.solution, self._reason)
        lines = (f"{name:<13}{text}" for name, text in rows.items())
        return "\n".join(line.replace("\n", "\n" + " " * 13) for line in lines)


class Shown:
    """Gives the same `Plan` for as long as the solution is the same."""

    _last: Plan | None = None
    _of: tuple[Solution, Hosted | None] | None = None

    def plan(self, adviser: Adviser, reason: str | None) -> Plan | None:
        solution, hosted = adviser.solution, adviser.planner.request.hosted
        if solution is not None and self._of != (solution, hosted):
            shown = solution if hosted is None else replace(solution, hosted=hosted)
            self._last, self._of = Plan(shown, reason), (solution, hosted)
        if self._last is not None:
            self._last.exact = self._last.solution.prepared.is_exact and adviser.was_exact
        return self._last
