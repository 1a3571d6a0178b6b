"""Cost, bound and solve time against budget, for every solver (Checkmate's Figure 5)."""

import argparse
import sys
import time
import warnings
from typing import Any

from matplotlib.figure import Figure

from checkmate_py import BudgetError, solvers
from checkmate_py.api.steps import prepare
from checkmate_py.planning.search import Priced
from checkmate_py.solvers.annealing.anneal import warm_up

from . import harness, models
from .harness import Log
from .showing import Row, grouped

COLUMNS = (
    "model", "operators", "budget_share", "budget_bytes", "solver", "peak_bytes", "overhead",
    "overhead_lower_bound", "seconds", "found_by",
)  # fmt: skip
_SHARES = (0.7, 0.5, 0.35, 0.2)
_MARKERS = dict(zip(solvers.SOLVERS, "osD^vx", strict=True))


def solve(problem: solvers.Problem, budget: int, solver: str, time_limit: float) -> Row:
    """A budget that is not met is a finding. A solver that falls back on another has failed."""
    warm_up()
    start = time.perf_counter()
    try:
        with warnings.catch_warnings(action="error", category=RuntimeWarning):
            result = solvers.solve(problem, budget, solver, time_limit=time_limit)
    except BudgetError as error:
        status = "proved impossible" if error.proved_impossible else "not reached"
        row: Row = {"peak_bytes": error.smallest_found, "status": status}
    else:
        row = {
            "peak_bytes": result.peak,
            "overhead": result.cost / problem.base_cost - 1,
            "overhead_lower_bound": result.lower_bound / problem.base_cost - 1,
            "found_by": result.solver,
        }
    return row | {"seconds": time.perf_counter() - start}


def measure(args: argparse.Namespace, log: Log) -> None:
    size = harness.model_size(args)
    time_limit = args.time_limit or (1 if args.quick else 10)
    for name in args.models or (("unet",) if args.quick else models.NAMES):
        with log.attempt(model=name):
            module, inputs, _ = models.build(
                name, size, args.device, 32 if size == "tiny" else None
            )
            prepared, sizes = prepare(module, inputs, {})
            problem = Priced.of(prepared, sizes, "estimate").problem
            baseline = max(prepared.baseline_memory(sizes))
            for share in _SHARES[:2] if args.quick else _SHARES:
                budget = int(share * baseline)
                for solver in solvers.SOLVERS:
                    labels = {"model": name, "operators": len(problem.operators)}
                    labels |= {"budget_share": share, "budget_bytes": budget, "solver": solver}
                    with log.attempt(**labels):
                        log.add(**labels, **solve(problem, budget, solver, time_limit))


def _bound(rows: list[Row]) -> float | None:
    return max((row["overhead_lower_bound"] for row in rows if "overhead" in row), default=None)


def draw(figure: Figure, rows: list[Row]) -> None:
    by_model = grouped(rows, "model")
    across = min(len(by_model), 4)
    down = 2 * -(-len(by_model) // across)
    figure.set_size_inches(max(3.3 * across, 8), 2.4 * down + 0.8)
    grid = figure.add_gridspec(down, across, height_ratios=[2, 1] * (down // 2))
    for place, (name, found) in enumerate(by_model.items()):
        line, column = divmod(place, across)
        cost = figure.add_subplot(grid[2 * line, column], title=name, ylabel="extra cost (%)")
        seconds = figure.add_subplot(grid[2 * line + 1, column], sharex=cost, ylabel="seconds")
        seconds.set(xlabel="budget over eager's peak", yscale="log")
        for solver, tried in grouped(found, "solver").items():
            colour = f"C{solvers.SOLVERS.index(solver)}"
            style: Row = {"marker": _MARKERS[solver], "color": colour, "fillstyle": "none"}
            shares = [row["budget_share"] for row in tried]
            extra = [100 * row.get("overhead", float("nan")) for row in tried]
            cost.plot(shares, extra, label=solver, **style)
            seconds.plot(shares, [row["seconds"] for row in tried], **style)
        bounds = {k: _bound(v) for k, v in grouped(found, "budget_share").items()}
        known = {share: 100 * bound for share, bound in bounds.items() if bound is not None}
        cost.plot(list(known), list(known.values()), "k:", label="best lower bound")
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=4, frameon=False)


def summarize(rows: list[Row]) -> list[Any]:
    def cell(row: Row) -> str:
        extra = f"{100 * row['overhead']:.1f}" if "overhead" in row else "-"
        return f"{extra} ({row['seconds']:.0f} s)"

    lines: list[Any] = [("Model", "Budget", "Bound", *solvers.SOLVERS)]
    for name, found in grouped(rows, "model").items():
        for share, tried in grouped(found, "budget_share").items():
            if (bound := _bound(tried)) is not None:
                cells = {row["solver"]: cell(row) for row in tried}
                each = (cells.get(solver, "failed") for solver in solvers.SOLVERS)
                lines.append((name, f"{share:.0%}", f"{100 * bound:.1f}", *each))
    return lines


def main() -> int:
    parser = harness.parser("solvers", __doc__)
    harness.add_model_arguments(parser, models.NAMES)
    parser.add_argument("--time-limit", type=harness.positive(float), help="default: 10 seconds")
    return harness.run(parser.parse_args(), COLUMNS, measure, draw, summarize)


if __name__ == "__main__":
    sys.exit(main())
