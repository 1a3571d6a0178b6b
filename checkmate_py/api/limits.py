"""`within`: a budget for any code at all."""

import contextlib
import functools
import inspect
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import torch
from torch import nn

from .. import _torch
from ..budget import Budget
from ..costs import threads
from ..costs.table import Costs
from ..errors import InputError
from ..planning.request import Request
from ..runtime.methods import accounted
from ..runtime.plan import Plan, Shown
from ..stored import pickles
from ..tracing.cleanup import call_inside
from .control import Control
from .solving import measure_cards, read_request

P = ParamSpec("P")
T = TypeVar("T")


class Within:
    """What `within` returns: a context manager and a decorator, to be used at every step."""

    def __init__(self, request: Request, optimizer: torch.optim.Optimizer | None = None) -> None:
        self.control, self._shown = Control(request, optimizer), Shown()
        self._thread = threading.local()

    @property
    def plan(self) -> Plan | None:
        """The plan last made or followed. It is None until a first backward has ended."""
        return self._shown.plan(self.control.limit.adviser, "it is under within")

    @torch.compiler.disable(recursive=False)
    def __enter__(self) -> "Within":
        callback = _torch.swap_dynamo_callback(None)  # compiled code round it would trace the tape
        entered = vars(self._thread).setdefault("entered", [])
        context: Any = self._applied()
        try:
            context.__enter__()
            entered.append((context, callback))
        except BaseException:
            context.gen.close()
            _torch.swap_dynamo_callback(callback)
            raise
        return self

    @torch.compiler.disable(recursive=False)
    def __exit__(self, *error: Any) -> None:
        context, callback = self._thread.entered.pop()
        try:
            context.__exit__(*error)
        finally:
            context.gen.close()  # Ctrl-C may have kept it from ending
            _torch.swap_dynamo_callback(callback)

    @contextlib.contextmanager
    def _applied(self) -> Iterator[None]:
        applied: Any = self.control.prepared().applied()
        try:
            with accounted(), applied:
                yield
        finally:
            applied.gen.close()

    def __call__(self, function: Callable[P, T]) -> Callable[P, T]:
        if isinstance(function, nn.Module) or not callable(function):
            raise InputError(
                f"within decorates a function or a method, not a {type(function).__name__}: give a"
                " module to solve, or call it under `with`"
            )
        if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
            raise InputError(
                "within cannot decorate a generator or a coroutine, whose body runs after the call"
                " has returned: use `with` inside it"
            )

        @functools.wraps(function)
        def limited(*args: P.args, **kwargs: P.kwargs) -> T:
            with accounted():
                return call_inside(self.control.prepared().applied(), function, *args, **kwargs)

        return torch.compiler.disable(limited)

    def __reduce__(self) -> tuple[Any, ...]:
        """A model that holds one can be copied and pickled. The copy plans anew."""
        return pickles.reduced("limit", self.control.planner.request.as_fields())


def restored(fields: dict[str, Any]) -> Within:
    """A limit from what was pickled or copied."""
    return Within(Request.from_fields(fields))


def within(
    budget: int | float | str | Budget,
    solver: str = "cpsat",
    *,
    exact: bool | None = None,
    fuse: bool = False,
    offload: bool | int | str = False,
    costs: Costs = "profile",
    time_limit: float = 30,
    seed: int = 0,
    plan: Plan | str | os.PathLike[str] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    optimizer: torch.optim.Optimizer | None = None,
) -> Within:
    """Return a context manager and decorator under which any training code stays within `budget`.

    The code runs for real, and gives eager's bits unless a layer has tiles or is fused. The budget
    covers all that is allocated inside, and the backward that follows, inside or outside. Make one
    and use it at every step, since it plans from the steps that it has seen. The arguments are
    those of `solve`. The result is a `Within`, whose `.plan` is the plan in use.

    Raises:
        BudgetError: From the code inside, as soon as it is known that the step cannot fit. If that
            is learnt only in backward, there is a warning instead.
    """
    options: dict[str, Any] = {
        "solver": solver,
        "costs": costs,
        "time_limit": time_limit,
        "seed": seed,
    }
    options |= {"mode": "live", "exact": exact, "fuse": fuse}
    request = read_request(budget, None, plan, cache_dir, offload, **options)
    if torch.cuda.is_initialized():
        present = (torch.device("cuda", index) for index in range(torch.cuda.device_count()))
        cards = list(filter(torch.cuda.memory_allocated, present))  # any other is left alone
        threads.warm_up(cards)
        measure_cards(request, cards)
    return Within(request, optimizer)
