"""A `forward` that is assigned to a planned module.

It may wrap the earlier forward, as Accelerate's autocast does, or replace it and go straight to
the submodules. TRL's does either, as its arguments say. A wrapper runs outside the plan, at every
call, and a replacement is planned itself. The first call runs for real, so that a wrapper runs only
once, and is stopped if it comes to a trained weight before it has delegated. Capture then takes
over, and stops in turn if the function calls an earlier forward after all.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from .. import _torch
from ..capture.sandbox import capturing
from ..capture.trace import capture
from ..errors import BudgetWarning, InputError, UnsupportedError
from ..guards.guard import Invocation
from ..ir import leaves, operators
from ..notices import Notice
from ..tracing.tree import flatten
from .graphs import Graphs
from .methods import run_watched
from .routing import State
from .runner import Runner


class _IsWrapper(BaseException):
    """Ends a capture. It is no `Exception`, so that the wrapper does not catch it."""


class _IsReplacement(BaseException):
    """Ends a real run, before it has changed or drawn any tensor."""


@dataclass
class _Trial:
    """One capture of an assigned forward."""

    base: Runner
    has_returned: bool = False


_trial: ContextVar[_Trial | None] = ContextVar("trial", default=None)


@contextmanager
def _trying(base: Runner) -> Iterator[_Trial]:
    token = _trial.set(trial := _Trial(base))
    try:
        yield trial
    finally:
        _trial.reset(token)


def note_call(base: Runner) -> None:
    """Each planned forward says here that it was called. `base` is its module's own runner."""
    base.calls += 1
    trial = _trial.get()
    if trial is not None and trial.base is base and capturing() and torch.is_grad_enabled():
        raise _IsWrapper


class _Lookout(_torch.TorchDispatchMode):
    """Watches a real run for operators that read trained weights outside any plan."""

    supports_higher_order_operators = True

    def __init__(self, base: Runner, may_stop: bool) -> None:
        super().__init__()
        self._base, self._calls, self._may_stop = base, base.calls, may_stop
        self._trained = {id(each) for each in base.module.parameters() if each.requires_grad}
        self.has_trained_outside = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        reads = not self._trained.isdisjoint(map(id, leaves((args, kwargs))))
        # A graph runs its operators with gradients off.
        if reads and torch.is_grad_enabled() and not self._base.live_forwards:
            if self._may_stop and self._base.calls == self._calls:
                raise _IsReplacement
            self.has_trained_outside = True
        if not isinstance(op, _torch.OpOverload) or (
            operators.may_draw(op, args, kwargs) or operators.written_arguments(op, args, kwargs)
        ):
            self._may_stop = False  # a second run would do this again
        return op(*args, **kwargs)


class Assigned(nn.Module):
    """The function as a module for capture, with the weights and the names of the real one."""

    def __init__(self, module: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        vars(self).update(module=module, function=function)  # neither becomes a submodule

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.named_modules(*args, **kwargs)  # type: ignore[union-attr]

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        result = self.function(*args, **kwargs)  # type: ignore[operator]
        if trial := _trial.get():
            trial.has_returned = True
        return result


class Assignee:
    """Sends each call of one assigned function through a plan: its own, or an earlier one."""

    def __init__(self, base: Runner, function: Callable[..., Any]) -> None:
        self._base, self.graphs = base, Graphs(Assigned(base.module, function), base.planner)
        self._only_wraps: dict[tuple[Any, ...], bool] = {}  # by the kind of call

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kind, failure, state = self._kind(args, kwargs), None, self._base.router.state
        if state is State.LIVE:
            return self._base(args, kwargs, self.graphs)
        if kind not in self._only_wraps and state is State.GRAPH_ONLY:  # it may run a part twice
            with suppress(_IsReplacement):
                return self._run_outside(kind, args, kwargs, may_stop=True)
        if not self._only_wraps.get(kind):
            try:
                with _trying(self._base) as trial:
                    result = self._base(args, kwargs, self.graphs)
                self._only_wraps[kind] = False
                return result
            except _IsWrapper:
                pass
            except (UnsupportedError, InputError) as error:
                if trial.has_returned or kind in self._only_wraps:
                    raise
                failure = error  # a wrapper may do anything before it delegates
        return self._run_outside(kind, args, kwargs, failure=failure)

    def _run_outside(
        self,
        kind: tuple[Any, ...],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        may_stop: bool = False,
        failure: Exception | None = None,
    ) -> Any:
        calls = self._base.calls
        lookout = None if kind in self._only_wraps else _Lookout(self._base, may_stop)
        forward = partial(self.graphs.module.forward, *args, **kwargs)
        with lookout or nullcontext():  # later calls are judged by their results, which costs less
            result, is_outside = run_watched(self._base.module, forward)
        if self._base.calls != calls:
            self._only_wraps.setdefault(kind, True)
            if is_outside or (lookout and lookout.has_trained_outside):
                self._trained_outside()
        elif any(getattr(leaf, "requires_grad", False) for leaf in flatten(result)[0]):
            self._went_round(kind, failure)
        return result

    def _trained_outside(self) -> None:
        outcome = "steps may be over the budget. Put both parts in one module, and plan that"
        if self._base.router.state is not State.GRAPH_ONLY:
            self._base.router.go_live("the forward that was assigned uses weights outside the plan")
            outcome = (
                "this step may be over the budget. Later steps run live, and are counted whole"
            )
        self._warn(
            "calls the planned one, and also uses weights itself. That part is not planned or"
            f" counted, so {outcome}"
        )

    def _warn(self, what: str) -> None:
        message = f"checkmate_py: the forward that was assigned to this module {what}"
        self._base.planner.warner.warn(Notice(BudgetWarning, message, message))

    def _kind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """Only the switches, since a wrapper may take text or a step count that never repeats."""
        named = (*enumerate(args), *kwargs.items(), (None, self._base.module.training))
        return tuple((name, each if type(each) is bool else each is None) for name, each in named)

    def _went_round(self, kind: tuple[Any, ...], failure: Exception | None) -> None:
        self._only_wraps[kind] = False
        if failure is not None:
            raise failure
        self._warn(
            "did not call the planned one, so this step may be over the budget. Later steps are"
            " planned"
        )

    def plans_itself(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether the function replaces the earlier forward for this call. It is not run."""
        if self._base.router.state is State.LIVE:
            return True
        if self._only_wraps.get(self._kind(args, kwargs)):
            return False
        if self.graphs.has_captured(args, kwargs):
            return True
        try:
            with _trying(self._base) as trial:
                capture(self.graphs.module, Invocation.of(args, kwargs))
        except _IsWrapper:
            return False
        except (UnsupportedError, InputError):
            return trial.has_returned
        return True
