"""Long sequences: plans with tiles, each at the peak of a method that fine-tuners write by hand."""

import argparse
import copy
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import nn

import checkmate_py

from . import harness, long_models, measuring, models, showing
from .harness import Log
from .long_models import ChunkedLoss, LinearCrossEntropy
from .measuring import MIB
from .showing import Row, grouped

COLUMNS = (
    "job", "method", "at_the_peak_of", "peak_bytes", "step_seconds",
    *measuring.spread_columns("time_over_eager", "time_over_peer"),
)  # fmt: skip
OURS = "checkmate_py"
PEERS: dict[str, Callable[[long_models.AsWritten], nn.Module]] = {
    "chunked loss": ChunkedLoss,
    "chunked loss, tiled MLP": partial(ChunkedLoss, tiles_mlp=True),
    **({"linear_cross_entropy": LinearCrossEntropy} if LinearCrossEntropy.is_available else {}),
}
_MARKERS = dict(zip(("eager", OURS, *PEERS), "soD^v", strict=False))


def _compare(job: str, args: argparse.Namespace, log: Log) -> None:
    plain, inputs = long_models.build(job, harness.model_size(args), args.device)
    want, rows, modules = measuring.results(plain, inputs), [], {}

    def add(module: nn.Module, method: str, peer: str = "", budget: float = float("inf")) -> int:
        wrong = measuring.differences(want, measuring.results(module, inputs))
        peak = measuring.step_peak_bytes(module, inputs, warm_up=False)
        row: Row = {"job": job, "method": method, "at_the_peak_of": peer, "peak_bytes": peak}
        if method == OURS and (wrong or peak > budget):
            row |= {"status": "failed", "error": "over its budget, or unlike eager"}
        modules[method, peer] = module
        rows.append(row)
        return peak

    add(plain, "eager")
    options: Row = {"costs": "estimate", "time_limit": 2} if args.quick else {}
    for peer in args.peers or PEERS:
        with log.attempt(job=job, method=peer):
            budget = add(PEERS[peer](plain), peer)
            twin = copy.deepcopy(plain)
            add(
                checkmate_py.solve(twin, budget, example_inputs=inputs, **options),
                OURS,
                peer,
                budget,
            )
    rounds = measuring.Rounds(modules, inputs, args.rounds)
    for row in rows:
        own, peer = (row["method"], row["at_the_peak_of"]), row["at_the_peak_of"]
        bases = {"time_over_eager": "eager"} | ({"time_over_peer": peer} if peer else {})
        for column, base in bases.items():
            row |= rounds.ratio(own, (base, "")).columns(column)
        log.add(**row, step_seconds=rounds.seconds(own))


def measure(args: argparse.Namespace, log: Log) -> None:
    if not LinearCrossEntropy.is_available:
        print(f"torch {torch.__version__} has no linear_cross_entropy", file=sys.stderr)
    for job in args.jobs or long_models.JOBS[: 1 if args.quick else None]:
        with log.attempt(job=job):
            _compare(job, args, log)


def draw(figure: Figure, rows: list[Row]) -> None:
    by_job = grouped(rows, "job")
    figure.set_size_inches(max(4 * len(by_job), 8), 4.4)
    for place, (job, found) in enumerate(by_job.items(), start=1):
        axes = figure.add_subplot(1, len(by_job), place)
        for method, points in grouped(found, "method").items():
            xs = [row["peak_bytes"] / MIB for row in points]
            ys = [row["time_over_eager"] for row in points]
            errors = showing.whiskers(points, "time_over_eager")
            axes.errorbar(xs, ys, errors, fmt=_MARKERS[method], capsize=3, label=method)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set(title=job, xlabel="measured peak (MiB)", ylabel="time over eager's")
        axes.grid(alpha=0.3)
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=3, frameon=False)


def summarize(rows: list[Row]) -> list[Any]:
    header = "Job", "Method", "Peak (MiB)", "Time over eager's", "Time over the peer's"
    return [header] + [
        (
            row["job"],
            ", at the peak of ".join(filter(None, (row["method"], row["at_the_peak_of"]))),
            f"{row['peak_bytes'] / MIB:.1f}",
            showing.with_spread(row, "time_over_eager"),
            showing.with_spread(row, "time_over_peer"),
        )
        for row in rows
    ]


def main() -> int:
    parser = harness.parser("long", __doc__)
    parser.add_argument("--jobs", nargs="+", choices=long_models.JOBS, help="default: all")
    parser.add_argument("--peers", nargs="+", choices=PEERS, help="default: all")
    parser.add_argument("--size", choices=models.SIZES, help="default: suite")
    harness.add_device_argument(parser)
    parser.add_argument("--rounds", type=harness.positive(int), default=7, help="of timing")
    return harness.run(parser.parse_args(), COLUMNS, measure, draw, summarize)


if __name__ == "__main__":
    sys.exit(main())
