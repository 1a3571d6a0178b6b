"""What a planned module costs beyond its kernels, and how well a plan's time is predicted."""

import argparse
import gc
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import nn

import checkmate_py
from checkmate_py.runtime.module import runner_of

from . import harness, measuring, models
from .harness import Log, Row
from .measuring import MIB

COLUMNS = ("check", "model", "value", "unit")
Figures = Iterator[tuple[str, float, str]]
_NO_LIMIT = "1000%"


def _seconds(modules: dict[str, Any], inputs: Any, rounds: int) -> dict[str, float]:
    steps = {name: partial(measuring.train_step, each, inputs) for name, each in modules.items()}
    return measuring.best_seconds(steps, rounds, inputs[0].device)


def _tax_and_prediction(name: str, args: argparse.Namespace) -> Figures:
    workload = models.build(name, "tiny" if args.quick else args.size or "suite", args.device)
    module, inputs, _ = workload
    modules: dict[str, Any] = {"eager": module}
    modules["plain"] = checkmate_py.solve(module, _NO_LIMIT, example_inputs=inputs)
    if not args.quick:
        modules["by hand"] = models.with_block_checkpoints(workload).module
        budget = measuring.step_peak_bytes(modules["by hand"], inputs, False)
        modules["ours"] = checkmate_py.solve(module, budget, example_inputs=inputs, time_limit=10)
    rounds = [_seconds(modules, inputs, 1) for _ in range(2 if args.quick else 11)]

    def ratio(key: str, base: str) -> float:
        """The median over rounds, which wavers less on a shared machine than a best time does."""
        return statistics.median(each[key] / each[base] for each in rounds)

    peaks = [measuring.step_peak_bytes(modules[key], inputs, False) for key in ("plain", "eager")]
    yield "step time with no reruns", ratio("plain", "eager"), "of eager's"
    yield "peak with no reruns", peaks[0] / peaks[1], "of eager's"
    if not args.quick:
        yield "step time at checkpointing's peak", ratio("ours", "by hand"), "of checkpointing's"
        yield "predicted overhead there", 100 * modules["ours"].plan.overhead, "%"
        yield "measured overhead there", 100 * (ratio("ours", "plain") - 1), "%"


def _dispatch(name: str, args: argparse.Namespace) -> Figures:
    module, inputs, _ = models.build(name, "tiny", args.device)
    planned = checkmate_py.solve(module, _NO_LIMIT, example_inputs=inputs, costs="estimate")
    best = _seconds({"eager": module, "planned": planned}, inputs, 3 if args.quick else 60)
    yield "step time at tiny shapes", best["planned"] / best["eager"], "of eager's"


class _SmallNetwork(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(*(layer for _ in range(4) for layer in (nn.Linear(8, 8), nn.GELU())))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x).sum()


def _per_call(_: str, args: argparse.Namespace) -> Figures:
    module, inputs = _SmallNetwork().to(args.device), (torch.randn(4, 8, device=args.device),)
    planned = checkmate_py.solve(module, _NO_LIMIT, example_inputs=inputs)
    best = _seconds({"eager": module, "planned": planned}, inputs, 20 if args.quick else 3000)
    yield "extra time of a call", 1000 * (best["planned"] - best["eager"]), "ms"
    steps = 20 if args.quick else 1000
    grown = _growth(lambda _: measuring.train_step(planned, inputs), range(steps))
    yield f"growth over {steps} steps", grown, "objects"


def _growth(step: Callable[[int], object], arguments: range) -> int:
    gc.collect()
    before = len(gc.get_objects())
    for argument in arguments:
        step(argument)
    gc.collect()
    return len(gc.get_objects()) - before


def _new_lengths(name: str, args: argparse.Namespace) -> Figures:
    """Two planned modules meet each length in turn. The second finds the operators measured."""
    module = models.build(name, "tiny", args.device).module
    longest, budget = (12, "90%") if args.quick else (204, "50%")
    tokens = torch.randint(32, (16, longest), device=args.device)
    pair = [checkmate_py.solve(module, budget, "anneal", costs="estimate") for _ in range(2)]

    def extra_ms(planned: Any, length: int) -> float:
        inputs = (tokens[:, :length].contiguous(),)
        start = time.perf_counter()
        runner_of(planned).prepare(inputs, {})  # type: ignore[union-attr]
        seconds = time.perf_counter() - start
        measuring.train_step(planned, inputs)
        return 1000 * seconds

    for planned, length in itertools.product(pair, (longest, longest - 1, longest - 2)):
        extra_ms(planned, length)
    before, lengths = _resident_bytes(), range(longest - 3, 1, -1)
    first, second = zip(*([extra_ms(each, n) for each in pair] for n in lengths), strict=True)
    yield "a new length (median)", statistics.median(second), "ms"
    yield "a new length, with its measuring (median)", statistics.median(first), "ms"
    yield f"resident growth over {len(lengths)} lengths", (_resident_bytes() - before) / MIB, "MiB"


def _floor(name: str, args: argparse.Namespace) -> Figures:
    module, inputs, _ = models.build(
        name, "tiny" if args.quick else args.size or "suite", args.device
    )
    limit = 2 if args.quick else 30
    planned = checkmate_py.solve(
        module, "min", example_inputs=inputs, costs="estimate", time_limit=limit
    )
    lowest, eager = (measuring.step_peak_bytes(each, inputs, False) for each in (planned, module))
    yield "lowest peak", lowest / eager, "of eager's"


def _resident_bytes() -> int:
    import psutil

    gc.collect()
    return psutil.Process().memory_info().rss


_CHECKS = {
    "call": (_per_call, ("4-layer MLP",)),
    "dispatch": (_dispatch, ("gpt2", "densenet121")),
    "lengths": (_new_lengths, ("gpt2",)),
    "floor": (_floor, models.NAMES),
    "tax": (_tax_and_prediction, models.NAMES),
}


def measure(args: argparse.Namespace, log: Log) -> None:
    for key in args.checks or _CHECKS:
        check, names = _CHECKS[key]
        for name in names[:1] if args.quick else (names is models.NAMES and args.models) or names:
            with log.attempt(check=key, model=name):
                for label, value, unit in check(name, args):
                    log.add(check=label, model=name, value=value, unit=unit)


def draw(figure: Figure, rows: list[Row]) -> None:
    ratios = [row for row in rows if row["unit"] == "of eager's"]
    figure.set_size_inches(7, 1.5 + len(ratios) / 4)
    axes = figure.subplots()
    axes.barh(
        [f"{row['model']}: {row['check']}" for row in ratios], [row["value"] for row in ratios]
    )
    axes.axvline(1, color="black")
    axes.set(xlabel="planned over eager")


def main() -> int:
    parser = harness.parser("overhead", __doc__)
    harness.add_model_arguments(parser, models.NAMES)
    parser.add_argument("--checks", nargs="+", choices=_CHECKS, help="default: all")
    return harness.run(parser.parse_args(), COLUMNS, measure, draw, harness.checks_table)


if __name__ == "__main__":
    sys.exit(main())
