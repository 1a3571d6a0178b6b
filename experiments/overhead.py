"""What a planned module costs beyond its kernels, and how well a plan's time is predicted."""

import argparse
import gc
import itertools
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import checkmate_py
from checkmate_py.runtime.planned import runner_of

from . import harness, measuring, models, showing
from .harness import Figures, Log
from .measuring import MIB

COLUMNS = harness.CHECK_COLUMNS
AT_CHECKPOINTINGS_PEAK = "time at checkpointing's peak"
_NO_LIMIT = "1000%"
draw, summarize = showing.draw_checks, showing.checks_table


def _tax_and_prediction(name: str, args: argparse.Namespace) -> Figures:
    workload = models.build(name, "tiny" if args.quick else args.size or "suite", args.device)
    module, inputs, _ = workload
    modules: dict[str, Any] = {"eager": module}
    modules["plain"] = checkmate_py.solve(module, _NO_LIMIT, example_inputs=inputs)
    if not args.quick:
        modules["by hand"] = models.with_block_checkpoints(workload).module
        budget = measuring.step_peak_bytes(modules["by hand"], inputs, False)
        modules["ours"] = checkmate_py.solve(module, budget, example_inputs=inputs, time_limit=10)
    peaks = {key: measuring.step_peak_bytes(each, inputs) for key, each in modules.items()}
    rounds = measuring.Rounds(modules, inputs, 2 if args.quick else 11)
    if not args.quick:
        if peaks["ours"] > budget:
            raise AssertionError(f"it peaks at {peaks['ours']} bytes, over its budget of {budget}")
        yield AT_CHECKPOINTINGS_PEAK, rounds.ratio("ours", "by hand"), "over checkpointing's"
        yield "predicted overhead there", 100 * modules["ours"].plan.overhead, "%"
        yield "measured overhead there", rounds.ratio("ours", "plain").scaled(100, 1), "%"
    yield "time with no reruns", rounds.ratio("plain", "eager"), "over eager's"
    yield "peak with no reruns", peaks["plain"] / peaks["eager"], "over eager's"


def _dispatch(name: str, args: argparse.Namespace) -> Figures:
    module, inputs, _ = models.build(name, "tiny", args.device)
    planned = checkmate_py.solve(module, _NO_LIMIT, example_inputs=inputs, costs="estimate")
    rounds = measuring.Rounds(
        {"eager": module, "planned": planned}, inputs, 3 if args.quick else 60
    )
    yield "time at tiny shapes", rounds.ratio("planned", "eager"), "over eager's"


class _SmallNetwork(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(*(layer for _ in range(4) for layer in (nn.Linear(8, 8), nn.GELU())))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x).sum()


def _per_call(_: str, args: argparse.Namespace) -> Figures:
    module, inputs = _SmallNetwork().to(args.device), (torch.randn(4, 8, device=args.device),)
    planned = checkmate_py.solve(module, _NO_LIMIT, example_inputs=inputs)
    modules = {"eager": module, "planned": planned}
    rounds = measuring.Rounds(modules, inputs, 20 if args.quick else 3000)
    yield "extra time of a step", rounds.extra_seconds("planned", "eager").scaled(1000), "ms"
    steps = 20 if args.quick else 1000
    grown = _growth(lambda _: measuring.train_step(planned, inputs), range(steps))
    yield f"growth over {steps:,} steps", grown, "objects"


def _growth(step: Callable[[int], object], arguments: range) -> int:
    gc.collect()
    before = len(gc.get_objects())
    for argument in arguments:
        step(argument)
    gc.collect()
    return len(gc.get_objects()) - before


def _new_lengths(name: str, args: argparse.Namespace) -> Figures:
    """Two planned modules meet each length in turn. The second finds the operators measured."""
    module, (tokens,), _ = models.build(name, "tiny" if args.quick else "suite", args.device)
    longest, count, budget = (tokens.shape[1], 3, "90%") if args.quick else (256, 24, "50%")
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
    lengths = range(longest - 3, 1, -1 if args.quick else -8)[:count]
    first, second = zip(*([extra_ms(each, n) for each in pair] for n in lengths), strict=True)
    yield "planning for a new length", measuring.spread(second), "ms"
    yield "the same, with measuring its workspace", measuring.spread(first), "ms"


def _many_lengths(_: str, args: argparse.Namespace) -> Figures:
    module = models.build("gpt2", "tiny", args.device).module
    longest, budget = (12, "90%") if args.quick else (204, "50%")
    tokens = torch.randint(32, (16, longest), device=args.device)
    planned = checkmate_py.solve(module, budget, "anneal", costs="estimate")
    resident = []
    for lengths in range(longest, longest - 3, -1), range(longest - 3, 1, -1):
        for length in lengths:
            measuring.train_step(planned, (tokens[:, :length].contiguous(),))
        resident.append(_resident_bytes())
    yield f"resident growth over {len(lengths)} lengths", (resident[1] - resident[0]) / MIB, "MiB"


def _floor(name: str, args: argparse.Namespace) -> Figures:
    module, inputs, _ = models.build(
        name, "tiny" if args.quick else args.size or "suite", args.device
    )
    limit = 2 if args.quick else 30
    planned = checkmate_py.solve(
        module, "min", example_inputs=inputs, costs="estimate", time_limit=limit
    )
    lowest, eager = (measuring.step_peak_bytes(each, inputs, False) for each in (planned, module))
    yield "lowest peak", lowest / eager, "over eager's"


def _resident_bytes() -> int:
    import psutil

    gc.collect()
    return psutil.Process().memory_info().rss


_CHECKS = {
    "tax": (_tax_and_prediction, models.NAMES),
    "dispatch": (_dispatch, ("gpt2", "densenet121")),
    "call": (_per_call, ("4-layer MLP",)),
    "lengths": (_new_lengths, ("gpt2",)),
    "growth": (_many_lengths, ("gpt2 of width 16",)),
    "floor": (_floor, models.NAMES),
}


def measure(args: argparse.Namespace, log: Log) -> None:
    for key in args.checks or _CHECKS:
        check, names = _CHECKS[key]
        for name in names[:1] if args.quick else (names is models.NAMES and args.models) or names:
            with log.attempt(check=key, model=name):
                log.add_figures(name, check(name, args))


def main() -> int:
    parser = harness.parser("overhead", __doc__)
    harness.add_model_arguments(parser, models.NAMES)
    parser.add_argument("--checks", nargs="+", choices=_CHECKS, help="default: all")
    return harness.run(parser.parse_args(), COLUMNS, measure, draw, summarize)


if __name__ == "__main__":
    sys.exit(main())
