"""`solve`, the entry point."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
from torch import nn

from ..budget import Budget, parse_budget
from ..costs import timing
from ..costs.table import Costs
from ..errors import InputError
from ..offload.setting import Offload, read_offload
from ..planning.request import Request
from ..runtime import fusing
from ..runtime.cards import warm_up_for
from ..runtime.graphs import NothingToDifferentiateError
from ..runtime.plan import Plan
from ..runtime.planned import runner_of, wrap
from ..state import loading
from ..stored import planfile
from ..tracing.refusal import RejectedCallError
from ..tracing.results import read_outputs
from .arguments import given_or_recorded, plain_module

M = TypeVar("M", bound=nn.Module)


def solve(
    module: M,
    budget: int | float | str | Budget,
    solver: str = "cpsat",
    *,
    mode: Literal["auto", "graph", "live"] = "auto",
    exact: bool | None = None,
    outputs: Sequence[str | int] | None = None,
    fuse: bool = False,
    offload: bool | int | str = False,
    example_inputs: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    costs: Costs = "profile",
    time_limit: float = 30,
    seed: int = 0,
    plan: Plan | str | os.PathLike[str] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    device: torch.device | str | None = None,
) -> M:
    """Return `module` with a training step that stays within `budget`.

    The result is an instance of the module's class that shares its parameters, buffers and
    attributes. Its `.plan` is the `Plan` last used, or None before the first. Planning never runs
    the unplanned step, and leaves weights, buffers, gradients and the random state as they were.

    Args:
        module: Any `nn.Module`, or a `GraphModule` from `symbolic_trace`, `make_fx` or
            `torch.export` (its `.module()`).
        budget: Bytes (`2**30`, `6e9`), a size ("6GiB", "500 MB"), a share of eager's peak ("50%",
            0.5), "min" for the lowest peak found, or "auto" for what the device has free, less what
            the rest of training will take. It counts all that a backward and the forwards before it
            allocate, new gradients included, but not weights, inputs or optimizer state. A total
            ("20GiB total") counts those too, and is "auto" on a device of that size. A share
            becomes bytes at the first plan, and is for each forward. A bare number from 1 to 100 is
            refused as ambiguous.
        solver: "cpsat", "cbc", "lp_rounding", "chen_sqrt", "chen_greedy", "anneal" or "marks".
        mode: "graph" runs a captured graph in place of forward, and refuses what it cannot capture.
            "live" runs forward itself at every step. "auto" takes the graph where that is sure to
            be right, and otherwise runs live.
        exact: Whether the step must give eager's bits. A graph can also run a few rows at a time,
            in tiles, which reach lower peaks and differ by rounding. None takes tiles only where no
            exact plan meets the budget, False wherever they are faster or lower, and True never.
        outputs: The names or positions of the results to make. While gradients are on, the others
            come back as None, so that large logits need never exist.
        fuse: Compile runs of memory-bound operators with Inductor, and plan for that step. Its
            results differ from eager's by rounding. In live mode the layers are fused.
        offload: Let tensors wait in host memory between forward and backward, where that is faster
            than recomputing them. True allows most of what the host has available, and a size sets
            the limit. It needs the solver "cpsat", "cbc" or "anneal". Under "auto" or a total,
            frozen weights may wait there too, and with `optimizer` its state and the gradients.
        example_inputs: The arguments of one call, as a tuple or a lone tensor. With no examples,
            the plan is made from the graph's own shapes, or else on the first call, which then
            raises the errors of planning.
        example_kwargs: The keyword arguments of that call.
        costs: "profile" times each distinct operator on its device. "estimate" works the times out
            from FLOPs and bytes, at the device's published rates, so they are the same in every
            run. "H100", "A100" or "RTX 4090" estimates for that card, and "A100, 12GB/s" also gives
            the speed of its link to the host. All measure kernel workspace.
        time_limit: The most seconds for each search. One plan can take several searches.
        seed: For the search. One seed gives one plan from the same costs, unless time runs out.
        plan: A `Plan`, or the path of a saved one, to use with no timing and no search.
        cache_dir: A folder in which plans are saved and looked for. Ranks may share it.
        optimizer: The one that "auto" or a total leaves room for; by default, Adam. With
            `offload` its step runs on a few weights at a time, if its state has to move.
        device: Where to train a module that is still on the host, since it may not fit there.

    Raises:
        BudgetError: No plan within the budget was found.
        UnsupportedError: The module cannot be planned in this mode.
        InputError: An argument is not one that is accepted, or fusion lacks its compiler.
    """
    request = read_request(
        budget, optimizer, plan, cache_dir, offload, solver=solver, costs=costs,
        time_limit=time_limit, seed=seed, mode=mode, exact=exact, fuse=fuse,
        outputs=read_outputs(outputs),
    )  # fmt: skip
    given = request.given
    if exact and given is not None and given.tiling is not None:
        raise InputError("the given plan has tiles, so it is not exact: leave exact=True out")
    module = plain_module(module, may_be_live=mode != "graph")
    if request.budget.total is not None:
        tensors = *module.parameters(), *module.buffers()
        nbytes = sum(each.nbytes for each in tensors if not nn.parameter.is_lazy(each))
        request = replace(request, weight_bytes=max(request.weight_bytes, nbytes))
    planned = wrap(module, request)
    runner = runner_of(planned)
    assert runner is not None
    runner.planner.unread_optimizer = optimizer
    target = loading.read_device(device)
    runner.router.placement = loading.place(runner.limit.adviser, module, optimizer, target)
    if fuse or (given is not None and given.fused is not None):
        runner.planner.request = fusing.with_fusion(runner.planner.request, module)
    measure_cards(request, warm_up_for(module))
    has_example = example_inputs is not None or example_kwargs is not None
    if example := given_or_recorded(module, example_inputs, example_kwargs):
        try:
            runner.prepare(*example, are_made_up=not has_example)
        except NothingToDifferentiateError:
            # A graph whose weights are arguments does not always say which require grad.
            if has_example or list(module.parameters()):
                raise
        except RejectedCallError as error:
            if isinstance(example_inputs, Mapping):
                raise RejectedCallError(f"{error} Keywords go in example_kwargs.") from error
            raise
    return planned


def read_request(
    budget: object,
    optimizer: object,
    plan: object = None,
    cache_dir: object = None,
    offload: object = False,
    **rest: Any,
) -> Request:
    """The `rest` are arguments that a request takes as they are."""
    wanted, folder, given = parse_budget(budget), _folder(cache_dir), _stored(plan)
    pool = read_offload(offload)
    if pool is None and given is not None and (link := given.prices.link):
        pool = Offload(link.capacity_bytes)
    request = Request(wanted, cache_dir=folder, given=given, offload=pool, **rest)
    return request.with_optimizer(optimizer)


def measure_cards(request: Request, cards: Iterable[torch.device]) -> None:
    """Time them and their links before the first step, since a live one never waits for them."""
    if request.costs != "profile" or request.given is not None:
        return
    for card in cards:
        timing.measure_rates(card, request.budget.size)
        if request.offload is not None:
            request.offload.measure(card)


def _stored(plan: object) -> planfile.StoredPlan | None:
    if isinstance(plan, Plan):
        return plan.solution.stored()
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
