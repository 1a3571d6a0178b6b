"""Hold the solvers against the published records on Moccasin's benchmark graphs.

    python -m experiments.records FOLDER [--time-limit SECONDS]

FOLDER holds the graphs of github.com/haoming-codes/moccasin as rl1.json to rl4.json, fcn8.json and
resnet50.json. They are under the GPL, so they are not part of this project.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from checkmate_py.solvers import read_graph, solve

from . import harness
from .harness import Log
from .showing import Row

COLUMNS = "graph", "budget", "extra_percent", "record_percent"

# The graph, a budget at 90% or 80% of its peak, and the lowest extra cost in percent of Checkmate,
# Moccasin and FastSA (Imanishi et al., NeurIPS 2023, Table 1).
RECORDS = (
    ("rl1", 41688, 0.0),
    ("rl1", 37056, 0.3),
    ("rl2", 132156, 0.0),
    ("rl2", 117472, 0.0),
    ("rl3", 255996, 0.03),
    ("rl3", 227552, 2.3),
    ("rl4", 547758, 0.4),
    ("rl4", 486896, 2.5),
    ("fcn8", 12136315968, 0.0),
    ("fcn8", 10787836416, 0.1),
    ("resnet50", 34253420544, 0.1),
    ("resnet50", 30447484928, 0.3),
)
_ROUNDING = 0.05  # the records have one decimal


def measure(args: argparse.Namespace, log: Log) -> None:
    for name, budget, record in RECORDS[: 1 if args.quick else None]:
        with log.attempt(graph=name, budget=budget):
            graph = read_graph(args.folder / f"{name}.json")
            result = solve(graph, budget, time_limit=args.time_limit, reorder=True)
            extra = 100 * (result.cost * graph.cost_scale / graph.problem.base_cost - 1)
            log.add(graph=name, budget=budget, extra_percent=extra, record_percent=record)


def draw(figure: Figure, rows: list[Row]) -> None:
    axes, labels = figure.subplots(), [f"{row['graph']} in {row['budget']:,}" for row in rows]
    axes.barh(labels, [row["extra_percent"] for row in rows], label="checkmate_py")
    axes.plot([row["record_percent"] for row in rows], labels, "k|", label="published record")
    axes.set(xlabel="extra cost (%)")
    axes.legend()


def summarize(rows: list[Row]) -> list[Any]:
    return [("Graph", "Budget", "Extra cost", "Record", "Matched")] + [
        (
            row["graph"],
            f"{row['budget']:,}",
            f"{row['extra_percent']:.2f}%",
            f"{row['record_percent']}%",
            "yes" if row["extra_percent"] <= row["record_percent"] + _ROUNDING else "no",
        )
        for row in rows
    ]


def main() -> int:
    parser = harness.parser("records", "Compare with the published records.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--time-limit", type=harness.positive(float), default=60.0)
    return harness.run(parser.parse_args(), COLUMNS, measure, draw, summarize)


if __name__ == "__main__":
    sys.exit(main())
