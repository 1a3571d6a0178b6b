"""`checkmate-py plan`: plan a model's training step and print the summary."""

import argparse
from typing import Any

from ..api import solve
from ..budget import parse_budget
from ..planner import SOLVERS, Options
from .models import add_model_arguments, load_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--budget", required=True, help="bytes, a size (6GiB), a share (50%%) or min")
    add_search_arguments(parser)
    parser.add_argument("--save", metavar="FILE", help="write the plan, for solve(..., plan=FILE)")


def add_search_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--solver", choices=SOLVERS, default="cpsat")
    parser.add_argument("--costs", choices=("profile", "estimate"), default="profile")
    parser.add_argument("--time-limit", type=float, default=30, metavar="SECONDS")
    parser.add_argument("--seed", type=int, default=0)


def search_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords for `solve`, checked before the model is built."""
    options = {name: getattr(args, name) for name in ("solver", "costs", "time_limit", "seed")}
    Options(**options)
    return options


def run(args: argparse.Namespace) -> None:
    parse_budget(args.budget)
    options = search_options(args)
    model, inputs = load_model(args)
    plan: Any = solve(model, args.budget, example_inputs=inputs, **options).plan
    print(plan)
    if args.save:
        plan.save(args.save)
