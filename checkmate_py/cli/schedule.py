"""`checkmate-py schedule`: the solvers on a graph from a JSON file, without torch."""

import argparse
import json
import sys
import warnings

from ..solvers import SOLVERS, Result, read_graph, simulate, solve
from ..solvers.graphs import Graph


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("graph", help="node-link JSON, with a cost and a size on each node")
    parser.add_argument(
        "--budget",
        required=True,
        help='a whole number in the file\'s own units, a size ("6GiB"), a share ("80%%") or "min"',
    )
    parser.add_argument("--solver", default="cpsat", choices=SOLVERS, help="default: cpsat")
    parser.add_argument(
        "--time-limit", type=float, default=30.0, metavar="SECONDS", help="default: 30"
    )
    parser.add_argument("--seed", type=int, default=0, help="default: 0")
    parser.add_argument("--reorder", action="store_true", help="let first runs leave their order")
    parser.add_argument("--json", action="store_true", help="print one object, with the schedule")


def run(args: argparse.Namespace) -> None:
    graph, on_terminal = read_graph(args.graph), sys.stderr.isatty()
    with warnings.catch_warnings(record=True) as caught:
        try:
            result = solve(
                graph,
                args.budget,
                args.solver,
                time_limit=args.time_limit,
                seed=args.seed,
                reorder=args.reorder,
                progress=_show if on_terminal else None,
            )
        finally:
            if on_terminal:
                _show("")
            for warning in caught:
                print(f"checkmate-py: warning: {warning.message}", file=sys.stderr)
    if args.json:
        keys = ("schedule", "peak", "cost", "lower_bound", "gap", "status", "solver")
        print(json.dumps({key: getattr(result, key) for key in keys}))
    else:
        print(_summary(graph, result))


def _show(line: str) -> None:
    print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)


def _summary(graph: Graph, result: Result) -> str:
    plain = simulate(graph.problem, graph.problem.plain_schedule)
    share = result.peak / plain.peak if plain.peak else 1
    extra = result.cost * graph.cost_scale / plain.cost - 1 if plain.cost else 0
    return "\n".join(
        [
            f"peak    {result.peak:,} ({share:.1%} of {plain.peak:,})",
            f"cost    {result.cost:,} (+{max(0, extra):.2%})",
            f"bound   {result.lower_bound:,} (gap {result.gap:.2%}, {result.status})",
            f"reruns  {len(result.schedule) - len(graph.ids):,} among {len(graph.ids):,} nodes",
            f"solver  {result.solver}",
            "Add --json for the schedule itself.",
        ]
    )
