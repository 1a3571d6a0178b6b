"""What a planned module costs beyond its kernels."""

import argparse
import gc
import itertools
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import checkmate_py
from checkmate_py.runtime.planned import runner_of

from . import harness, measuring, models, showing, work
from .harness import Figures, Log
from .measuring import MIB
from .peers import keep_costly

COLUMNS = harness.CHECK_COLUMNS
_NO_LIMIT = "1000%"
draw, summarize = showing.draw_checks, showing.checks_table


def _dispatch(name: str, args: argparse.Namespace) -> Figures:
    module, inputs, _ = models.build(name, "tiny", args.device)
    planned = checkmate_py.solve(module, _NO_LIMIT, example_inputs=inputs, costs="estimate")
    rounds = measuring.Rounds(
        {"eager": module, "planned": planned}, inputs, 3 if args.quick else 60
    )
    yield "time at tiny shapes", rounds.ratio("planned", "eager"), "over eager's"


def _per_operator(name: str, args: argparse.Namespace) -> Figures:
    """At tiny shapes the time is all overhead."""
    module, inputs, _ = models.build(name, "tiny", args.device)
    contexts = partial(create_selective_checkpoint_contexts, keep_costly)

    class Selective(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.inner = module

        def forward(self, *given: Any) -> Any:
            return checkpoint(module, *given, use_reentrant=False, context_fn=contexts)

    options: Any = {"mode": "live", "costs": "estimate", "time_limit": 1 if args.quick else 5}
    modules = {
        "eager": module,
        "selective checkpointing": Selective(),
        "the tape, keeping all": checkmate_py.solve(module, "1000GiB", **options),
        "the tape, at its lowest peak": checkmate_py.solve(module, "min", "anneal", **options),
    }
    for each in 3 * list(modules.values()):  # a live step is planned from those before it
        measuring.train_step(each, inputs)
    rounds = measuring.Rounds(modules, inputs, 3 if args.quick else 40)
    operators = work.counted(module, inputs).operators
    for key in list(modules)[1:]:
        yield key, rounds.extra_seconds(key, "eager").scaled(1e6 / operators), "µs"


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


def _resident_bytes() -> int:
    import psutil

    gc.collect()
    return psutil.Process().memory_info().rss


_CHECKS = {
    "dispatch": (_dispatch, ("gpt2", "densenet121")),
    "operator": (_per_operator, ("llama", "gpt2", "resnet50")),
    "call": (_per_call, ("4-layer MLP",)),
    "lengths": (_new_lengths, ("gpt2",)),
    "growth": (_many_lengths, ("gpt2 of width 16",)),
}


def measure(args: argparse.Namespace, log: Log) -> None:
    for key in args.checks or _CHECKS:
        check, names = _CHECKS[key]
        for name in names[:1] if args.quick else names:
            with log.attempt(check=key, model=name):
                log.add_figures(name, check(name, args))


def main() -> int:
    parser = harness.parser("overhead", __doc__)
    harness.add_device_argument(parser)
    parser.add_argument("--checks", nargs="+", choices=_CHECKS, help="default: all")
    return harness.run(parser.parse_args(), COLUMNS, measure, draw, summarize)


if __name__ == "__main__":
    sys.exit(main())
