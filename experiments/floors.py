"""The lowest peak of each model with and without tiles, and how far each is from float64."""

import argparse
import copy
import statistics
import sys
from typing import Any

from matplotlib.figure import Figure

import checkmate_py

from . import harness, measuring, models
from .harness import Log
from .measuring import MIB
from .showing import Row

COLUMNS = (
    "model", "eager_bytes", "exact_bytes", "tiled_bytes", "exact_overhead", "tiled_overhead",
    "distance",
)  # fmt: skip


def _distance(true: measuring.Results, got: measuring.Results) -> float:
    """The median, over the gradients, of the distance from `true` relative to its size."""
    pairs = ((each, got[name]) for name, each in true.items() if name.startswith("gradient"))
    known = ((a, b) for a, b in pairs if a is not None and b is not None and a.any())
    return statistics.median(float((a - b).norm() / a.norm()) for a, b in known)


def _lowest(name: str, args: argparse.Namespace, log: Log) -> None:
    size = harness.model_size(args)
    module, inputs, _ = models.build(name, size, args.device, batch=32 if size == "tiny" else None)
    wide = [each.double() if each.is_floating_point() else each for each in inputs]
    true, row = measuring.results(copy.deepcopy(module).double(), wide), Row(model=name)
    row["eager_bytes"] = measuring.step_peak_bytes(module, inputs, warm_up=False)
    options: Row = {"costs": "estimate", "time_limit": 2 if args.quick else 10}
    distances = []
    for kind, exact in ("exact", True), ("tiled", False):
        twin = copy.deepcopy(module)
        planned: Any = checkmate_py.solve(
            twin, "min", exact=exact, example_inputs=inputs, **options
        )
        distances.append(_distance(true, measuring.results(planned, inputs)))
        peak = measuring.step_peak_bytes(planned, inputs, warm_up=False)
        row |= {f"{kind}_bytes": peak, f"{kind}_overhead": planned.plan.overhead}
        if peak > planned.plan.peak_bytes:
            row |= {"status": "failed", "error": "over its stated peak"}
    log.add(**row, distance=distances[1] / distances[0])


def measure(args: argparse.Namespace, log: Log) -> None:
    for name in args.models or (("unet",) if args.quick else models.NAMES):
        with log.attempt(model=name):
            _lowest(name, args, log)


def draw(figure: Figure, rows: list[Row]) -> None:
    figure.set_size_inches(7, 3.4)
    axes, names = figure.add_subplot(), [row["model"] for row in rows]
    for kind, label in ("exact", "exact"), ("tiled", "with tiles"):
        axes.barh(names, [row[f"{kind}_bytes"] / row["eager_bytes"] for row in rows], label=label)
    axes.set(xlabel="lowest peak over eager's")
    axes.invert_yaxis()
    axes.legend()


def summarize(rows: list[Row]) -> list[Any]:
    def cells(row: Row, kind: str) -> tuple[str, str]:
        size, overhead = row[f"{kind}_bytes"], row[f"{kind}_overhead"]
        return f"{size / MIB:.1f} ({size / row['eager_bytes']:.0%})", f"{overhead:+.0%}"

    header = "Model", "Eager (MiB)", "Exact (MiB)", "Extra cost", "With tiles (MiB)", "Extra cost"
    return [(*header, "From float64, over eager's")] + [
        (
            row["model"],
            f"{row['eager_bytes'] / MIB:.1f}",
            *cells(row, "exact"),
            *cells(row, "tiled"),
            f"{row['distance']:.2f}",
        )
        for row in rows
    ]


def main() -> int:
    parser = harness.parser("floors", __doc__)
    harness.add_model_arguments(parser, models.NAMES)
    return harness.run(parser.parse_args(), COLUMNS, measure, draw, summarize)


if __name__ == "__main__":
    sys.exit(main())
