"""Hold the solvers against the published records on Moccasin's benchmark graphs.

    python -m experiments.records FOLDER [--time-limit SECONDS]

FOLDER holds the graphs of github.com/haoming-codes/moccasin as rl1.json to rl4.json, fcn8.json and
resnet50.json. They are under the GPL, so they are not part of this project.
"""

import argparse
import sys
import time
from pathlib import Path

from checkmate_py import BudgetError
from checkmate_py.solvers import read_graph, solve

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


def main() -> int:
    parser = argparse.ArgumentParser(description="Compare with the published records.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--time-limit", type=float, default=60.0)
    args = parser.parse_args()
    held = 0
    for name, budget, record in RECORDS:
        graph, start = read_graph(args.folder / f"{name}.json"), time.perf_counter()
        try:
            result = solve(graph, budget, time_limit=args.time_limit, reorder=True)
        except BudgetError as error:
            print(f"{name:9} FAILED: {error}")
            continue
        seconds = time.perf_counter() - start
        extra = 100 * (result.cost * graph.cost_scale / graph.problem.base_cost - 1)
        held += extra <= record + _ROUNDING
        print(f"{name:9} {budget:>12} +{extra:.2f}% (record +{record}%) {seconds:.1f} s")
    print(f"{held} of {len(RECORDS)} records matched or beaten")
    return int(held < len(RECORDS))


if __name__ == "__main__":
    sys.exit(main())
