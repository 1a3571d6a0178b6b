"""`checkmate-py max-batch`: the largest batch that fits a budget."""

import argparse
import json
import re

import torch

from ..api.batch import absolute_budget, check_overhead, max_batch_size
from ..errors import InputError
from .models import add_model_arguments, load_model, make_input
from .plan import (
    add_budget_arguments,
    add_output_arguments,
    add_search_arguments,
    budget_of,
    check_outputs,
    describe,
    search_options,
    write_outputs,
)

_BATCH = re.compile(r"(?:^|(?<=[x×]))n(?=[x×:]|$)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "In each --input, N stands for the batch size, as in Nx3x224x224."
    add_model_arguments(parser)
    add_budget_arguments(parser, "bytes, a size (6GiB) or auto")
    parser.add_argument(
        "--max-overhead", metavar="SHARE", help="the most extra time to accept: 0.2 or 20%%"
    )
    add_search_arguments(parser, scope="each search")
    add_output_arguments(parser)


def run(args: argparse.Namespace) -> None:
    budget = budget_of(args)
    absolute_budget(budget if budget.auto else args.budget)
    options, max_overhead = search_options(args), _share(args.max_overhead)
    check_outputs(args)
    shapes = [text.strip().lower() for text in args.input]
    if not any(map(_BATCH.search, shapes)):
        raise InputError("no --input has a batch size: write N in its place, as in Nx3x224x224")

    def at(batch: int) -> list[str]:
        return [_BATCH.sub(str(batch), shape) for shape in shapes]

    def make_inputs(batch: int) -> list[torch.Tensor]:
        return [make_input(text, torch.device(args.device)) for text in at(batch)]

    model, _ = load_model(argparse.Namespace(**vars(args) | {"input": at(1)}))
    found = max_batch_size(model, make_inputs, budget, max_overhead, **options)
    print(json.dumps(vars(found) | {"plan": describe(found.plan)}) if args.json else found)
    write_outputs(found.plan, args)


def _share(text: str | None) -> float | None:
    if text is None:
        return None
    number, percent = re.subn("%$", "", text.strip())
    try:
        share = float(number) / (100 if percent else 1)
    except ValueError:
        raise InputError(f"cannot read --max-overhead {text!r}: write 0.2 or 20%") from None
    check_overhead(share)
    return share
