"""`checkmate-py plan`: plan a model's training step and print the summary."""

import argparse
import dataclasses
import json
import re
from pathlib import Path
from typing import Any

import torch

from ..api.solving import solve
from ..budget import Budget, parse_budget
from ..capture.trial import tracked_outputs
from ..costs import rates
from ..errors import InputError, UnsupportedError
from ..planning.request import SOLVERS, Request
from ..report.figures import new_figure
from ..report.page import write_page
from ..runtime.graphs import NothingToDifferentiateError
from ..runtime.plan import Plan
from .models import add_model_arguments, load_model

_CARDS = ", ".join(str(each.card) for each in rates.CARDS)
_FIGURES = (
    "peak_bytes",
    "baseline_peak_bytes",
    "budget_bytes",
    "overhead",
    "gap",
    "status",
    "solver",
    "exact",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_budget_arguments(parser, "bytes, a size (6GiB), a share (50%%), min or auto")
    add_search_arguments(parser)
    parser.add_argument("--explain", action="store_true", help="add a table by submodule")
    add_output_arguments(parser)


def run(args: argparse.Namespace) -> None:
    budget = budget_of(args)
    options = search_options(args)
    check_outputs(args)
    model, inputs = load_model(args)
    planned: Any = solve(model, budget, example_inputs=inputs, **options)
    plan = planned.plan or _after_a_step(planned, inputs)
    if args.json:
        more = {"explanation": dataclasses.asdict(plan.explain())} if args.explain else {}
        print(json.dumps(describe(plan) | more))
    else:
        print(f"{plan}\n\n{plan.explain()}" if args.explain else plan)
    write_outputs(plan, args)


def _after_a_step(planned: Any, inputs: tuple[torch.Tensor, ...]) -> Plan:
    """`solve` tries no forward that it could not undo. This model is the command's own."""
    result = planned(*inputs)
    outputs = tracked_outputs(result)
    del result
    if not outputs:
        raise NothingToDifferentiateError
    torch.autograd.backward(outputs, list(map(torch.ones_like, outputs)))
    if planned.plan is None:
        raise UnsupportedError("a step of this model ran, but left no plan to show")
    return planned.plan


def add_budget_arguments(parser: argparse.ArgumentParser, forms: str) -> None:
    parser.add_argument("--budget", help=forms)
    parser.add_argument(
        "--card",
        metavar="SIZE",
        help="plan with the budget that auto would pick on a card of this size, such as 24GiB;"
        " --costs can name the card for its speed",
    )


def budget_of(args: argparse.Namespace) -> Budget:
    if args.card is None:
        if args.budget is None:
            raise InputError("give --budget, such as 6GiB or auto, or --card, such as 24GiB")
        return parse_budget(args.budget)
    if args.budget is not None and not parse_budget(args.budget).auto:
        raise InputError(f"--card chooses the budget: leave out --budget {args.budget}")
    try:
        card = parse_budget(args.card)
    except InputError:
        card = Budget()
    if not card.unit:
        raise InputError(f"cannot read --card {args.card!r}: give its memory, such as 24GiB")
    return Budget(auto=True, card=card.size)


def add_search_arguments(
    parser: argparse.ArgumentParser, time_limit: float = 30, scope: str = "the search"
) -> None:
    parser.add_argument("--solver", choices=SOLVERS, default="cpsat", help="default: cpsat")
    parser.add_argument(
        "--costs", default="profile", help=f"profile (the default), estimate, or a card: {_CARDS}"
    )
    parser.add_argument(
        "--time-limit",
        type=float,
        default=time_limit,
        metavar="SECONDS",
        help=f"for {scope}; default: {time_limit}",
    )
    parser.add_argument("--seed", type=int, default=0, help="default: 0")
    parser.add_argument(
        "--exact",
        action=argparse.BooleanOptionalAction,
        help="never use tiles, or use them wherever they help; default: as a last resort",
    )
    parser.add_argument(
        "--outputs", metavar="NAMES", help="the results to make, by name or position: loss or 0,2"
    )


def search_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords for `solve`, checked before the model is built."""
    options = {name: getattr(args, name) for name in ("solver", "costs", "time_limit", "seed")}
    Request(Budget(), **options)
    names = None if args.outputs is None else map(str.strip, args.outputs.split(","))
    outputs = names and [int(each) if re.fullmatch("-?[0-9]+", each) else each for each in names]
    return options | {"exact": args.exact, "outputs": outputs}


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--save", metavar="FILE", help="write the plan, for solve(..., plan=FILE)")
    parser.add_argument("--report", metavar="FILE", help="write one HTML page that shows the plan")
    parser.add_argument("--json", action="store_true", help="print one object")


def check_outputs(args: argparse.Namespace) -> None:
    """Before the search, so that no one waits for a plan that cannot be written."""
    check_output(args.save)
    check_output(args.report)
    if args.save and args.report and Path(args.save).resolve() == Path(args.report).resolve():
        raise InputError(f"--save and --report both name {args.save}: give each its own file")
    if args.report:
        new_figure()


def check_output(path: str | None) -> None:
    if path is not None and Path(path).is_dir():
        raise InputError(f"cannot write {path!r}: it is a folder, so add a file's name")
    if path is not None and not Path(path).parent.is_dir():
        raise InputError(f"cannot write {path!r}: there is no folder {Path(path).parent}")


def write_outputs(plan: Plan, args: argparse.Namespace) -> None:
    if args.save:
        plan.save(args.save)
    if args.report:
        write_page(plan.solution, args.model, args.report)


def describe(plan: Plan) -> dict[str, Any]:
    """A plan's figures, for JSON."""
    return {name: getattr(plan, name) for name in _FIGURES} | {
        "overhead_lower_bound": plan.solution.least_overhead,
        "predicted_step_seconds": plan.solution.result.cost / 10**9,
        "workspace_counted": not plan.solution.prepared.abstract,
        **plan.solution.besides._asdict(),
    }
