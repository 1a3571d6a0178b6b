"""`within(fuse=True)` against blocks that are each compiled and checkpointed."""

import argparse
import copy
import sys
from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from checkmate_py import BudgetError

from . import harness, measuring, models, showing, times
from .harness import Figures, Log

COLUMNS = harness.CHECK_COLUMNS
MODELS = "llama", "vit"
draw, summarize = showing.draw_checks, showing.checks_table


def _peer(workload: models.Workload, backend: str) -> nn.Module:
    peer = copy.deepcopy(workload.module)
    for block in (each for each in peer.modules() if type(each).__name__ in workload.blocks):
        compiled = torch.compile(block.forward, backend=backend, dynamic=False)
        block.forward = partial(checkpoint, compiled, use_reentrant=False)
    return peer


def _ours(workload: models.Workload, budget: int) -> nn.Module:
    ours = times.under_within(workload.module, budget, workload.inputs, fuse=True)
    times.check_peak(ours, workload.inputs, budget)
    return ours


def _figures(name: str, args: argparse.Namespace) -> Figures:
    """Where the peer's peak is refused, that is a finding, and the lowest budget is timed."""
    workload = models.build(name, harness.model_size(args), args.device)
    peer = _peer(workload, "aot_eager" if args.quick else "inductor")
    peak = measuring.step_peak_bytes(workload.module if args.quick else peer, workload.inputs)
    try:
        ours = _ours(workload, budget := peak)
    except BudgetError as error:
        ours = _ours(workload, budget := error.smallest_found)
    rounds = measuring.Rounds({"peer": peer, "ours": ours}, workload.inputs, args.rounds)
    yield "time", rounds.ratio("ours", "peer"), "over the peer's"
    yield "budget", budget / peak, "over the peer's peak"


def measure(args: argparse.Namespace, log: Log) -> None:
    for name in args.models or MODELS[: 1 if args.quick else None]:
        with log.attempt(model=name):
            log.add_figures(name, _figures(name, args))


def main() -> int:
    parser = harness.parser("fusion", __doc__)
    harness.add_model_arguments(parser, MODELS)
    parser.add_argument("--rounds", type=harness.positive(int), default=7, help="of timing")
    return harness.run(parser.parse_args(), COLUMNS, measure, draw, summarize)


if __name__ == "__main__":
    sys.exit(main())
