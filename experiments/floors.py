"""The lowest peak of each model with and without tiles, and how far each is from float64."""

import argparse
import copy
import statistics
import sys
from typing import Any

from matplotlib.figure import Figure

import checkmate_py

from . import harness, measuring, models
from .harness import Log, Row
from .measuring import MIB

COLUMNS = "model", "exact_bytes", "tiled_bytes", "exact_overhead", "tiled_overhead", "distance"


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
    options: Row = {"costs": "estimate", "time_limit": 2 if args.quick else 30}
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
    axes = figure.add_subplot()
    axes.barh([r["model"] for r in rows], [r["tiled_bytes"] / r["exact_bytes"] for r in rows])
    axes.set(xlabel="lowest peak with tiles, over that without", xlim=(0, 1))


def summarize(rows: list[Row]) -> list[Any]:
    header = "Model", "Exact (MiB)", "With tiles (MiB)", "Ratio", "From float64, over eager's"
    return [header] + [
        (
            row["model"],
            f"{row['exact_bytes'] / MIB:.1f}",
            f"{row['tiled_bytes'] / MIB:.1f}",
            f"{row['tiled_bytes'] / row['exact_bytes']:.2f}",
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
