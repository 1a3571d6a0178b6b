"""Each heuristic's cost over the optimum, beside Table 2 of the Checkmate paper."""

import argparse
import random
import statistics
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from checkmate_py import solvers

from . import harness
from .harness import Log
from .showing import Row, grouped
from .solvers import solve

COLUMNS = (
    "graph", "budget", "solver", "over_best", "over_bound", "best_is_optimal", "seconds",
)  # fmt: skip
HEURISTICS = ("chen_sqrt", "chen_greedy", "lp_rounding", "anneal")
# Jain et al., MLSys 2020, Table 2, for the first three heuristics. Its costs are FLOPs.
PUBLISHED = {
    "mobilenet": (1.14, 1.07, 1.06),
    "vgg16": (1.28, 1.06, 1.01),
    "vgg19": (1.54, 1.39, 1.00),
    "unet": (1.27, 1.23, 1.03),
    "resnet50": (1.20, 1.25, 1.05),
}
_BUDGETS = 5


def _chain(layers: int = 10) -> solvers.Problem:
    """A made-up training step, so that the quick mode needs no files."""
    draw = random.Random(0).randint
    reads: list[tuple[int, ...]] = [(layer - 1,) if layer else () for layer in range(layers)]
    reads += [(layers + back - 1, layers - back - 2) for back in range(layers - 1)]
    operators = (solvers.Operator(str(i), draw(1, 9), each, (i,)) for i, each in enumerate(reads))
    return solvers.Problem(tuple(operators), tuple(draw(10, 20) for _ in reads))


def _compare(name: str, problem: solvers.Problem, time_limit: float, count: int, log: Log) -> None:
    """Budgets are evenly spaced from the lowest peak found to just below the plain one."""
    floor = solvers.solve(problem, "min", "anneal", time_limit=time_limit).peak
    plain = solvers.simulate(problem, problem.plain_schedule).peak
    for budget in dict.fromkeys(floor + (plain - floor) * step // count for step in range(count)):
        with log.attempt(graph=name, budget=budget):
            found = {
                each: solve(problem, budget, each, time_limit) for each in ("cpsat", *HEURISTICS)
            }
            fitted = [row for row in found.values() if "overhead" in row]
            best = 1 + min(row["overhead"] for row in fitted)
            bound = min(1 + max(row["overhead_lower_bound"] for row in fitted), best)
            for solver, row in found.items():
                kept: Row = {key: row[key] for key in ("seconds", "status") if key in row}
                if "overhead" in row:
                    cost = 1 + row["overhead"]
                    kept |= {"over_best": cost / best, "over_bound": cost / bound}
                log.add(
                    graph=name, budget=budget, solver=solver, best_is_optimal=best == bound, **kept
                )


def measure(args: argparse.Namespace, log: Log) -> None:
    time_limit, count = args.time_limit or (2 if args.quick else 10), 3 if args.quick else _BUDGETS
    names = ["vgg16"] if args.quick else list(PUBLISHED)
    for name in names if args.graphs else ["chain"]:
        with log.attempt(graph=name):
            path = args.graphs and args.graphs / f"{name}.json"
            problem = solvers.read_graph(path).problem if path else _chain()
            _compare(name, problem, time_limit, count, log)


def _ratios(rows: list[Row], solver: str, column: str = "over_best") -> list[float]:
    return [row[column] for row in rows if row["solver"] == solver and column in row]


def draw(figure: Figure, rows: list[Row]) -> None:
    figure.set_size_inches(8, 4)
    axes, by_graph = figure.subplots(), grouped(rows, "graph")
    for index, solver in enumerate(HEURISTICS):
        for place, (name, found) in enumerate(by_graph.items()):
            x = place + (index - 1.5) / 5
            if ratios := _ratios(found, solver):
                height = statistics.geometric_mean(ratios) - 1
                axes.bar(x, height, 0.18, 1, color=f"C{index}")
                axes.annotate(str(len(ratios)), (x, 1 + height), ha="center", va="bottom")
            axes.plot(
                x, (*PUBLISHED.get(name, ()), *[float("nan")] * 4)[index], "k_", markersize=12
            )
        axes.plot([], [], "s", color=f"C{index}", label=solver)
    axes.plot([], [], "k_", markersize=12, label="Checkmate's Table 2")
    axes.set_xticks(range(len(by_graph)), list(by_graph))
    axes.set(ylabel="cost over the best plan's", title="Geometric mean, and the budgets met")
    axes.legend()


def summarize(rows: list[Row]) -> list[Any]:
    lines: list[Any] = [("Graph", "Best proved optimal", "Best over bound", *HEURISTICS)]
    for name, found in grouped(rows, "graph").items():
        budgets = grouped(found, "budget").values()
        proved = sum(each[0]["best_is_optimal"] for each in budgets)
        slack = max(row["over_bound"] / row["over_best"] for row in found if "over_best" in row)
        cells, published = [], dict(zip(HEURISTICS, PUBLISHED.get(name, ()), strict=False))
        for solver in HEURISTICS:
            ratios = _ratios(found, solver)
            ours = f"{statistics.geometric_mean(ratios):.3f} at {len(ratios)}" if ratios else "-"
            cells.append(f"{ours} ({published[solver]:.2f})" if solver in published else ours)
        lines.append((name, f"{proved} of {len(budgets)}", f"≤ {slack:.3f}", *cells))
    return lines


def main() -> int:
    parser = harness.parser("approximation", __doc__)
    files = ", ".join(f"{name}.json" for name in PUBLISHED)
    parser.add_argument("graphs", nargs="?", type=Path, help=f"a folder with {files}")
    parser.add_argument("--time-limit", type=harness.positive(float), help="default: 10 seconds")
    args = parser.parse_args()
    if not (args.graphs.is_dir() if args.graphs else args.quick):
        parser.error(f"give a folder with {files}")
    return harness.run(args, COLUMNS, measure, draw, summarize)


if __name__ == "__main__":
    sys.exit(main())
