"""The largest batch at a fixed budget, confirmed by real steps (Checkmate's Figure 6)."""

import argparse
import sys
from functools import partial
from typing import Any

from matplotlib.figure import Figure

import checkmate_py
from checkmate_py.api.batch import absolute_budget
from checkmate_py.api.steps import prepare
from checkmate_py.budget import format_bytes
from checkmate_py.planning.search import Priced

from . import harness, measuring, models
from .harness import Log
from .measuring import MIB
from .showing import Row, grouped

MODELS = ("mobilenet_v2", "unet")
COLUMNS = (
    "model", "budget_bytes", "limit", "max_overhead", "batch_size", "baseline_batch_size",
    "overhead", "peak_bytes", "baseline_peak_bytes", "baseline_next_peak_bytes",
)  # fmt: skip
PUBLISHED = {"mobilenet_v2": 5.1, "unet": 3.8}  # Jain et al., MLSys 2020; simulated
ONE_FORWARD, UNLIMITED = "one forward pass", "none"
_BUDGETS = {"suite": 600 * MIB, "tiny": MIB, "gpu": 8192 * MIB}


def _forward_share(workload: models.Workload) -> float:
    problem = Priced.of(*prepare(workload.module, workload.inputs, {}), "estimate").problem
    return (
        sum(each.cost for each in problem.operators[: problem.backward_start]) / problem.base_cost
    )


def _search(name: str, limit: str, args: argparse.Namespace) -> Row:
    size = harness.model_size(args)
    workload, budget = models.build(name, size, args.device), args.budget or _BUDGETS[size]
    module, make_inputs = workload.module, partial(models.inputs, name, size, args.device)
    max_overhead = _forward_share(workload) if limit == ONE_FORWARD else None
    found = checkmate_py.max_batch_size(
        module,
        make_inputs,
        budget,
        max_overhead,
        costs="estimate",
        time_limit=3 if args.quick else 30,
    )
    eager = found.baseline_batch_size
    planned = checkmate_py.solve(module, budget, plan=found.plan)
    peak = measuring.step_peak_bytes(planned, make_inputs(found.batch_size))
    fits = measuring.step_peak_bytes(module, make_inputs(eager)) if eager else 0
    one_more = measuring.step_peak_bytes(module, make_inputs(eager + 1))
    confirmed = max(peak, fits) <= budget < one_more
    return {
        "budget_bytes": budget,
        "max_overhead": max_overhead,
        "batch_size": found.batch_size,
        "baseline_batch_size": eager,
        "overhead": found.plan.overhead,
        "peak_bytes": peak,
        "baseline_peak_bytes": fits,
        "baseline_next_peak_bytes": one_more,
    } | ({} if confirmed else {"status": "failed", "error": "real steps do not confirm it"})


def measure(args: argparse.Namespace, log: Log) -> None:
    for name in args.models or (("unet",) if args.quick else MODELS):
        for limit in (ONE_FORWARD,) if args.quick else (ONE_FORWARD, UNLIMITED):
            with log.attempt(model=name, limit=limit):
                log.add(model=name, limit=limit, **_search(name, limit, args))


def _gain(row: Row) -> str:
    eager = row["baseline_batch_size"]
    return f"{row['batch_size'] / eager:.1f}×" if eager else "-"


def draw(figure: Figure, rows: list[Row]) -> None:
    figure.set_size_inches(7, 4)
    axes, by_model = figure.subplots(), grouped(rows, "model")
    for place, found in enumerate(by_model.values()):
        bars = [("eager", found[0]["baseline_batch_size"], "", "grey")]
        for row in found:
            colour = "C0" if row["limit"] == ONE_FORWARD else "C9"
            label = f"planned; limit on extra time: {row['limit']}"
            bars.append((label, row["batch_size"], f" ({_gain(row)})", colour))
        for index, (label, batch, note, colour) in enumerate(bars):
            x = place + (index - 1) / 4
            bar = axes.bar(x, batch, 0.23, color=colour, label=None if place else label)
            axes.bar_label(bar, [f"{batch}{note}"])
    axes.set_xticks(range(len(by_model)), list(by_model))
    axes.set(ylabel=f"largest batch in {format_bytes(rows[0]['budget_bytes'])}")
    axes.margins(y=0.1)
    figure.legend(loc="outside upper center", frameon=False)


def summarize(rows: list[Row]) -> list[Any]:
    header = "Model", "Limit on extra time", "Eager", "Ours", "Gain", "Checkmate's", "Extra cost"
    return [(*header, "Real peak (MiB)")] + [
        (
            row["model"],
            row["limit"],
            row["baseline_batch_size"],
            row["batch_size"],
            _gain(row),
            f"{PUBLISHED[row['model']]}×"
            if row["limit"] == ONE_FORWARD and row["model"] in PUBLISHED
            else "",
            f"{row['overhead']:+.0%}",
            f"{row['peak_bytes'] / MIB:.1f}",
        )
        for row in rows
    ]


def main() -> int:
    parser = harness.parser("batch_size", __doc__)
    harness.add_model_arguments(parser, MODELS)
    parser.add_argument("--budget", type=absolute_budget, help="default: 600MiB for the suite")
    return harness.run(parser.parse_args(), COLUMNS, measure, draw, summarize)


if __name__ == "__main__":
    sys.exit(main())
