"""Step times of a whole graph and of `within`, beside eager's and checkpointing's."""

import argparse
import sys
from functools import partial
from typing import Any

from torch import nn

import checkmate_py

from . import harness, measuring, models, showing, work
from .harness import Figures, Log

COLUMNS = harness.CHECK_COLUMNS
draw, summarize = showing.draw_checks, showing.checks_table
GRAPH, WITHIN = "a graph", "within"
AT_CHECKPOINTINGS_PEAK = "{} at checkpointing's peak"
_NO_LIMIT = "1000GiB"


class _Limited(nn.Module):
    def __init__(self, module: nn.Module, budget: int | str, **options: Any) -> None:
        super().__init__()
        self.inner, self.limit = module, checkmate_py.within(budget, time_limit=5, **options)

    def forward(self, *inputs: Any) -> Any:
        with self.limit:
            return self.inner(*inputs)


def under_within(module: nn.Module, budget: int | str, inputs: Any, **options: Any) -> nn.Module:
    """A live step is planned from those before it."""
    limited = _Limited(module, budget, **options)
    for _ in range(3):
        measuring.train_step(limited, inputs)
    return limited


def check_peak(module: nn.Module, inputs: Any, budget: int) -> None:
    if (peak := measuring.step_peak_bytes(module, inputs, warm_up=False)) > budget:
        raise AssertionError(f"it peaks at {peak} bytes, over its budget of {budget}")


def _figures(name: str, args: argparse.Namespace) -> Figures:
    workload = models.build(name, harness.model_size(args), args.device)
    module, inputs, _ = workload
    by_hand = models.with_block_checkpoints(workload).module
    budget = measuring.step_peak_bytes(module if args.quick else by_hand, inputs)
    solve = partial(checkmate_py.solve, module, example_inputs=inputs, time_limit=5)
    tight = {GRAPH: solve(budget), WITHIN: under_within(module, budget, inputs)}
    roomy = {GRAPH: solve(_NO_LIMIT), WITHIN: under_within(module, _NO_LIMIT, inputs)}
    for each in tight.values():
        check_peak(each, inputs, budget)
    modules = {"eager": module, "by hand": by_hand}
    modules |= {f"{way}, tight": each for way, each in tight.items()} | roomy
    rounds = measuring.Rounds(modules, inputs, args.rounds)
    for way in tight:
        ratio = rounds.ratio(f"{way}, tight", "by hand")
        yield AT_CHECKPOINTINGS_PEAK.format(way), ratio, "over checkpointing's"
    eager = work.counted(module, inputs).total
    for way, each in tight.items():
        yield f"extra work there, {way}", 100 * (work.counted(each, inputs).total / eager - 1), "%"
    for way in roomy:
        yield f"{way} with nothing to drop", rounds.ratio(way, "eager"), "over eager's"


def measure(args: argparse.Namespace, log: Log) -> None:
    for name in args.models or (("llama",) if args.quick else models.NAMES):
        with log.attempt(model=name):
            log.add_figures(name, _figures(name, args))


def main() -> int:
    parser = harness.parser("times", __doc__)
    harness.add_model_arguments(parser, models.NAMES)
    parser.add_argument("--rounds", type=harness.positive(int), default=7, help="of timing")
    return harness.run(parser.parse_args(), COLUMNS, measure, draw, summarize)


if __name__ == "__main__":
    sys.exit(main())
