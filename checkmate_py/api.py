"""`solve`, the entry point."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from . import planfile
from .budget import Budget, parse_budget
from .capture import examples
from .capture.trace import check_module
from .costs import optimizer as optimizers
from .costs.table import Costs
from .errors import InputError
from .plan import Plan
from .planner import Options, Planner
from .runtime.cards import warm_up_for
from .runtime.module import runner_of, wrap
from .runtime.runner import NothingToDifferentiateError

M = TypeVar("M", bound=nn.Module)


def solve(
    module: M,
    budget: int | float | str | Budget,
    solver: str = "cpsat",
    *,
    example_inputs: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    costs: Costs = "profile",
    time_limit: float = 30,
    seed: int = 0,
    plan: Plan | str | os.PathLike[str] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    optimizer: torch.optim.Optimizer | None = None,
) -> M:
    """Return `module` with a training step that stays within `budget`.

    The result is an instance of the module's class that shares its parameters and buffers and
    gives its results. Its `.plan` is the plan last used. Planning never runs the unplanned step,
    and leaves weights, buffers, gradients and the random state as they were.

    Args:
        module: A `torch.fx.GraphModule`, or any other `nn.Module`.
        budget: Bytes (`2**30`), a size ("6GiB"), a share of eager's peak ("50%", 0.5), or "min".
            It counts all that one forward and backward allocate, new gradients included, but not
            weights, inputs or optimizer state. A share becomes bytes at the first plan.
            "auto" is what the device has free, less what the rest of training will take.
        solver: "cpsat", "cbc", "lp_rounding", "chen_sqrt", "chen_greedy", "anneal" or "marks".
        example_inputs: The arguments of one call, as a tuple or a lone tensor. With no examples,
            the plan is made from the graph's own shapes, or else on the first call.
        example_kwargs: The keyword arguments of that call.
        costs: "profile" times each distinct operator; "estimate" is a repeatable roofline.
        time_limit: Seconds for each search.
        seed: For the search.
        plan: A `Plan`, or the path of a saved one, to use with no profiling and no search.
        cache_dir: A folder in which plans are saved and looked for. Ranks may share it.
        optimizer: The one that "auto" leaves room for; by default, Adam. It is only read.

    Raises:
        BudgetError: No plan within the budget was found.
        UnsupportedError: The module does something that a plan could not repeat.
        CheckmateError: An argument is not one that is accepted.
    """
    module = plain_module(module)
    wanted = parse_budget(budget)
    options = Options(solver, costs, time_limit, seed, _folder(cache_dir))
    warm_up_for(module)
    planner = Planner(wanted, options, _stored(plan))
    planner.optimizer = optimizer_needs(optimizer, wanted)
    planned = wrap(module, planner)
    runner = runner_of(planned)
    assert runner is not None
    if example_inputs is not None or example_kwargs is not None:
        runner.prepare(*example_call(example_inputs, example_kwargs))
    elif call := examples.from_graph(module):
        try:
            runner.prepare(*call)
        except NothingToDifferentiateError:
            if list(module.parameters()):
                raise
            # Its weights are arguments, and a graph does not always say which require grad.
    return planned


def plain_module(module: M) -> M:
    """The module to capture: `module` itself, or its original if it is a planned one."""
    if isinstance(module, torch.export.ExportedProgram):
        raise InputError("cannot plan an ExportedProgram itself: pass its .module()")
    if not isinstance(module, nn.Module):
        raise InputError(f"cannot plan a {type(module).__name__}: give a torch.nn.Module")
    if runner := runner_of(module):
        return runner.module  # type: ignore[return-value]
    check_module(module)
    return module


def example_call(inputs: Any, keywords: Any = None) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(inputs, torch.Tensor):
        inputs = (inputs,)
    if not isinstance(inputs, tuple | list | None):
        raise InputError(
            f"example_inputs cannot be a {type(inputs).__name__}: give forward's arguments as a"
            " tuple, and its keyword arguments as example_kwargs"
        )
    if not isinstance(keywords, Mapping | None):
        raise InputError(f"example_kwargs cannot be a {type(keywords).__name__}: give a dict")
    return tuple(inputs or ()), dict(keywords or {})


def optimizer_needs(optimizer: object, budget: Budget) -> optimizers.Needs | None:
    """Only an "auto" budget depends on the optimizer."""
    return optimizers.of(optimizer) if optimizer is not None and budget.auto else None


def _stored(plan: object) -> planfile.StoredPlan | None:
    if isinstance(plan, Plan):
        return plan._stored()
    if not isinstance(plan, str | os.PathLike | None):
        raise InputError(f"plan cannot be a {type(plan).__name__}: give a Plan or a file's path")
    return None if plan is None else planfile.read(plan)


def _folder(cache_dir: object) -> Path | None:
    if cache_dir is None:
        return None
    if not isinstance(cache_dir, str | os.PathLike):
        raise InputError(f"cache_dir cannot be a {type(cache_dir).__name__}: give a folder's path")
    folder = Path(cache_dir).expanduser().absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot use {cache_dir} as cache_dir: {error.strerror}") from error
    return folder
