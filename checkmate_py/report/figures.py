"""Figures, on matplotlib, which is an extra. None of them touches pyplot's global state."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import CheckmateError, InputError
from ..offload.calls import is_transfer
from ..planning.history import History
from ..planning.solution import Solution
from . import hosted, offload

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_PLANNED, _EAGER, _RERUN, _BUDGET = "#1f66b3", "#9aa0a6", "#e8710a", "#c5221f"
_HOST = "#188038"
_MOST_CELLS = 240  # along a matrix's side; a larger step has several operators to a cell


def new_figure(width: float = 8, height: float = 5) -> Figure:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise CheckmateError("plots need matplotlib: pip install matplotlib") from error
    return Figure(figsize=(width, height), dpi=120, layout="constrained")


def saved(figure: Figure, path: str | os.PathLike[str] | None) -> Figure:
    if path is not None:
        try:
            figure.savefig(os.fspath(path))
        except OSError as error:
            raise InputError(f"cannot write the plot {path}: {error.strerror}") from error
        except ValueError as error:  # an unknown format
            raise InputError(f"cannot write the plot {path}: {error}") from error
    return figure


def plan_figure(plan: Solution) -> Figure:
    figure, history = new_figure(10, 8.6), History(plan)
    axes = figure.subplot_mosaic("MM;RK", height_ratios=(3, 4))
    _draw_memory(axes["M"], plan, history)
    recompute, keep = matrices(history)
    _draw_matrix(axes["R"], recompute, history, "Recompute (R): what runs in each stage")
    _draw_matrix(axes["K"], keep, history, "Keep (S): what each stage inherits, shaded by size")
    return figure


def matrices(history: History) -> tuple[np.ndarray, np.ndarray]:
    """Checkmate's R and S, each by first run or rerun, stage and operator. S holds bytes."""
    cells, runs = min(history.operators, _MOST_CELLS), history.runs
    cell = np.arange(history.operators) * cells // history.operators
    recompute, keep = np.zeros((2, 2, cells, cells))
    for run in (each for each in runs if not is_transfer(each.call)):
        recompute[int(run.is_rerun), cell[run.stage], cell[run.origin]] = 1
    for life in history.lives:
        maker, last = runs[life.first], runs[life.last].stage
        if last > maker.stage:
            stages = slice(cell[maker.stage + 1], cell[last] + 1)
            keep[int(maker.is_rerun), stages, cell[maker.origin]] += life.nbytes
    return recompute, keep


def _draw_memory(axes: Axes, plan: Solution, history: History) -> None:
    eager = plan.prepared.baseline_memory(plan.sizes)
    unit, name = _unit(max(*eager, plan.peak_bytes))
    for memory, turn, colour, label in (
        (eager, len(plan.prepared.eager.forward), _EAGER, "eager"),
        (history.memory, history.turn, _PLANNED, "planned"),
    ):
        edges = np.interp(range(len(memory) + 1), (0, turn, len(memory)), (0, 1, 2))
        heights = np.array(memory) / unit
        axes.stairs(heights, edges, fill=True, color=colour, alpha=0.25, linewidth=0)
        axes.stairs(heights, edges, color=colour, label=f"{label}: {heights.max():.1f} {name}")
    if plan.result.host_peak:
        heights, waits = np.array(offload.host_memory(plan, history)) / unit, offload.waits(history)
        axes.stairs(heights, edges, color=_HOST, label=f"on the host: {heights.max():.1f} {name}")
        label = f"waits for a copy: {offload.unhidden(sum(waits.values()))}"
        axes.plot(edges[list(waits)], [0] * len(waits), "^", color=_HOST, label=label)
    if plan.hosted is not None and plan.hosted.host_bytes:
        axes.plot([], [], " ", label=f"on the host throughout: {hosted.in_brief(plan.hosted)}")
    budget = plan.budget_bytes / unit
    axes.axhline(budget, color=_BUDGET, linestyle="--", label=f"budget: {budget:.1f} {name}")
    axes.axvline(1, color="black", linewidth=0.6)
    axes.set_xticks((0.5, 1.5), ("forward", "backward"))
    axes.tick_params(axis="x", length=0)
    axes.set(xlim=(0, 2), ylabel=name, title="Memory over the step, operator by operator")
    entries = len(axes.get_legend_handles_labels()[0])
    below, columns = (0.5, -0.08), entries if entries <= 3 else 2  # where no line can cross it
    axes.legend(loc="upper center", bbox_to_anchor=below, ncols=columns, frameon=False)


def _draw_matrix(axes: Axes, matrix: np.ndarray, history: History, title: str) -> None:
    from matplotlib.colors import to_rgb
    from matplotlib.patches import Patch

    side, total = history.operators, matrix.sum(axis=0)
    full = np.percentile(total[total > 0], 90) if total.any() else 1
    colours = np.where((matrix[1] >= matrix[0])[..., None], to_rgb(_RERUN), to_rgb(_PLANNED))
    image = np.dstack([colours, np.sqrt(np.minimum(total / full, 1))])
    axes.imshow(image, extent=(0, side, side, 0), interpolation="nearest")
    line: dict[str, Any] = {"color": _EAGER, "linewidth": 0.6}
    axes.axhline(history.forward_operators, **line)
    axes.axvline(history.forward_operators, **line)
    axes.set(xlabel="operator", ylabel="stage", title=title)
    axes.legend(
        handles=[Patch(color=_PLANNED, label="first run"), Patch(color=_RERUN, label="rerun")]
    )


def frontier_figure(plans: Sequence[Solution]) -> Figure:
    figure, baseline = new_figure(), plans[-1].baseline_peak_bytes
    axes, (unit, name) = figure.subplots(), _unit(baseline)
    peaks = [plan.peak_bytes / unit for plan in plans]
    overheads = [100 * plan.overhead for plan in plans]
    # A plan serves every larger budget, and a bound holds for every smaller one.
    bounds = np.maximum.accumulate([100 * plan.least_overhead for plan in plans][::-1])[::-1]
    axes.step(peaks, overheads, "o-", where="post", color=_PLANNED, label="plans")
    axes.step(peaks, bounds, ".--", where="pre", color=_RERUN, label="proved lower bound")
    axes.plot(baseline / unit, 0, "s", color=_EAGER, label="eager")
    axes.set(xlabel=f"peak ({name})", ylabel="extra time (%)", xlim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def _unit(nbytes: int) -> tuple[int, str]:
    power = min(max(nbytes.bit_length() - 2, 0) // 10, 3)
    return 1024**power, ("B", "KiB", "MiB", "GiB")[power]
