"""The time of real training code under `within`, over its time with its own checkpointing.

Each job is given its own peak, and then half of the way to its peak with no checkpoints. On a card
the times are measured. On the stub they are a model of an H100:
python -m tests.cuda_stub.run -m experiments.pace
"""

import argparse
import gc
import os
import statistics
import sys
from collections.abc import Callable
from typing import Any

import torch
from matplotlib.figure import Figure

import checkmate_py

from . import harness, measuring, offload, showing
from .harness import Log
from .measuring import MIB
from .pace_jobs import JOBS, Step, Training
from .pace_meter import MODELLED, Meter, Reading
from .showing import Row, grouped

COLUMNS = (
    "job", "budget", "timing", "own_peak_bytes", "unchecked_peak_bytes", "budget_bytes",
    "peak_bytes", *measuring.spread_columns("over_own"), "own_seconds", "seconds",
    "own_host_seconds", "host_seconds", "own_device_seconds", "device_seconds",
    "first_step_seconds", "slowest_round_seconds", "first_step_launches_over_own",
)  # fmt: skip
_SAME_PEAK = 1.02  # the allocator's blocks, and so a job's own peak, vary a little between steps
# Each step's tokens beyond the job's usual length. As in real training, no two are alike.
_WARM_UP = 80, -160, 160
_ROUNDS = 8, -8, 16, -16, 24, -24, 32, -32, 40, -40, 48, -48


class _Comparison:
    """One job on one model, which runs as it is and under each budget."""

    def __init__(self, training: Training, meter: Meter, rounds: tuple[int, ...]) -> None:
        self._training, self._meter, self._rounds = training, meter, rounds
        self._own = training.step_under(lambda loss: loss)
        # At every length, so that neither side of a round is the one to fill torch's caches.
        readings = [self._read(self._own, each, is_timed=False) for each in _WARM_UP + rounds]
        self._own_first_launches = readings[0].launches
        self._own_device_seconds = self._device_seconds(self._own)
        self.own_peak_bytes = max(each.peak_bytes for each in readings)
        with training.without_checkpoints():
            longest = self._read(self._own, max(_WARM_UP), is_timed=False)
        self.unchecked_peak_bytes = longest.peak_bytes

    def _read(self, step: Step, extra_tokens: int, is_timed: bool = True) -> Reading:
        self._training.net.zero_grad()
        return self._meter.read(step(self._training.tokens + extra_tokens), is_timed)

    def _device_seconds(self, step: Step) -> float:
        self._training.net.zero_grad()
        return self._meter.device_seconds(step(self._training.tokens))

    def under(self, limit: Callable[..., Any]) -> Row:
        """A round runs both steps at one length, and they take turns to go first."""
        limited = self._training.step_under(limit)
        untimed = [self._read(limited, each, is_timed=False) for each in _WARM_UP]
        own: list[Reading] = []
        ours: list[Reading] = []
        for index, extra_tokens in enumerate(self._rounds):
            turns = [(self._own, own), (limited, ours)]
            for step, readings in reversed(turns) if index % 2 else turns:
                readings.append(self._read(step, extra_tokens))
        device_seconds = self._device_seconds(limited)
        untimed.append(self._read(limited, max(_WARM_UP), is_timed=False))
        own_times = [max(each.seconds, self._own_device_seconds) for each in own]
        times = [max(each.seconds, device_seconds) for each in ours]
        ratios = [each / base for each, base in zip(times, own_times, strict=True)]
        row = {
            "peak_bytes": max(each.peak_bytes for each in untimed + ours),
            **measuring.spread(ratios).columns("over_own"),
            "own_seconds": statistics.median(own_times),
            "seconds": statistics.median(times),
            "first_step_seconds": untimed[0].seconds,
            "slowest_round_seconds": max(times),  # the median hides a step that plans
        }
        if not self._meter.is_model:
            return row
        return row | {
            "own_host_seconds": statistics.median(each.seconds for each in own),
            "host_seconds": statistics.median(each.seconds for each in ours),
            "own_device_seconds": self._own_device_seconds,
            "device_seconds": device_seconds,
            "first_step_launches_over_own": untimed[0].launches / self._own_first_launches,
        }


def _compare(name: str, meter: Meter, args: argparse.Namespace, log: Log) -> None:
    costs = "estimate" if meter.is_model or args.quick else "profile"  # the stub's times all tie
    time_limit = args.time_limit or (0.5 if args.quick else 8)
    with JOBS[name].build(args.device, args.quick) as training:
        comparison = _Comparison(training, meter, _ROUNDS[:2] if args.quick else _ROUNDS)
        own, unchecked = comparison.own_peak_bytes, comparison.unchecked_peak_bytes
        budgets = {"same peak": int(_SAME_PEAK * own), "halfway": (own + unchecked) // 2}
        for budget, budget_bytes in budgets.items():
            labels = {
                "job": name, "budget": budget,
                "timing": "modelled" if meter.is_model else "measured", "own_peak_bytes": own,
                "unchecked_peak_bytes": unchecked, "budget_bytes": budget_bytes,
            }  # fmt: skip
            with log.attempt(**labels):
                row = comparison.under(
                    checkmate_py.within(budget_bytes, costs=costs, time_limit=time_limit)
                )
                if row["peak_bytes"] > budget_bytes:
                    row |= {"status": "failed", "error": "over budget"}
                log.add(**labels, **row)


def measure(args: argparse.Namespace, log: Log) -> None:
    meter = Meter(args.device)
    print(meter, end="\n\n", flush=True)
    # cuBLAS keeps a workspace for each thread, which would count towards the first job's peak.
    torch.mm(*torch.ones(2, 8, 8, device=args.device, requires_grad=True)).sum().backward()
    for name in args.jobs:
        if missing := JOBS[name].missing():
            log.add(job=name, status="skipped", error=f"not installed: {', '.join(missing)}")
            continue
        gc.collect()
        torch.cuda.empty_cache()
        torch.manual_seed(0)
        with log.attempt(job=name):
            _compare(name, meter, args, log)


def _finished(rows: list[Row]) -> list[Row]:
    return [row for row in rows if row["status"] == "ok"]


def _title(rows: list[Row]) -> str:
    return f"{rows[0]['timing'].capitalize()} time over the job's own"


def draw(figure: Figure, rows: list[Row]) -> None:
    if rows := _finished(rows):
        axes = figure.add_subplot(xlabel=_title(rows))
        labels = [f"{row['job']}, {row['budget']}" for row in rows]
        showing.draw_ratios(axes, labels, rows, "over_own")
        caveat = f"\n{MODELLED.partition('. ')[0]}." if rows[0]["timing"] == "modelled" else ""
        figure.suptitle(showing.SPREAD + caveat, fontsize=9)


def _ratios_table(rows: list[Row]) -> list[Any]:
    sizes = "own_peak_bytes", "budget_bytes", "peak_bytes"
    lines: list[Any] = [
        ("Job", "Budget", "Own peak (MiB)", "Budget (MiB)", "Our peak (MiB)", _title(rows))
    ]
    for row in rows:
        cells = (f"{row[column] / MIB:,.1f}" for column in sizes)
        lines.append((row["job"], row["budget"], *cells, showing.with_spread(row, "over_own")))
    for budget, found in grouped(rows, "budget").items():
        mean = statistics.geometric_mean(row["over_own"] for row in found)
        lines.append((f"Geometric mean of {len(found)}", budget, "", "", "", f"{mean:.2f}"))
    return lines


def _model_table(rows: list[Row]) -> list[Any]:
    times = {
        "own_host_seconds": "Own host", "host_seconds": "Our host",
        "own_device_seconds": "Own device", "device_seconds": "Our device",
    }  # fmt: skip
    titles = (f"{each}, modelled (ms)" for each in times.values())
    lines: list[Any] = [("Job", "Budget", *titles, "First step's launches over the job's own")]
    for row in rows:
        cells = (f"{1000 * row[column]:,.0f}" for column in times)
        launches = f"{row['first_step_launches_over_own']:.2f}"
        lines.append((row["job"], row["budget"], *cells, launches))
    return lines


def summarize(rows: list[Row]) -> list[Any]:
    lines: list[Any] = []
    if finished := _finished(rows):
        lines += [*_ratios_table(finished), ()]
        if finished[0]["timing"] == "modelled":
            lines += [*_model_table(finished), ()]
    if skipped := [(row["job"], row["error"]) for row in rows if row["status"] == "skipped"]:
        lines += [("Skipped", "Why"), *skipped]
    return lines


def main() -> int:
    parser = harness.parser("pace", __doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS), help="default: all")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="default: cuda")
    parser.add_argument(
        "--time-limit", type=harness.positive(float), metavar="SECONDS", help="default: 8"
    )
    args = parser.parse_args()
    os.environ.setdefault("HF_HUB_OFFLINE", "1")  # or bitsandbytes looks there for kernels
    if args.device == "cuda":
        offload.prepare_cuda(parser)
    elif not args.quick:
        parser.error("the full sizes are for a card or the stub: add --quick")
    return harness.run(args, COLUMNS, measure, draw, summarize)


if __name__ == "__main__":
    sys.exit(main())
