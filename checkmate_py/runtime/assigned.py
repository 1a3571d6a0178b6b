"""A `forward` that is assigned to a planned module.

It may wrap the earlier forward, as Accelerate's autocast does, or replace it and go straight to
the submodules. TRL's does either, as its arguments say. A wrapper runs outside the plan, at every
call, and a replacement is planned itself. Capture tells which is which: it stops as soon as the
function calls an earlier forward.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..capture.sandbox import capturing
from ..capture.trace import capture
from ..errors import InputError, UnsupportedError
from ..guards.guard import Invocation
from ..tracing.tree import flatten
from .runner import Runner


class _IsWrapper(BaseException):
    """Ends a capture. It is no `Exception`, so that the wrapper does not catch it."""


@dataclass
class _Visit:
    """What has happened so far in one call of an assigned forward."""

    base: Runner
    is_trial: bool
    has_delegated: bool = False
    has_returned: bool = False


_visit: ContextVar[_Visit | None] = ContextVar("visit", default=None)


@contextmanager
def _visiting(base: Runner, is_trial: bool) -> Iterator[_Visit]:
    visit = _Visit(base, is_trial)
    token = _visit.set(visit)
    try:
        yield visit
    finally:
        _visit.reset(token)


def note_call(base: Runner) -> None:
    """Each planned forward says here that it was called. `base` is its module's own runner."""
    visit = _visit.get()
    if visit is None or visit.base is not base:
        return
    if not visit.is_trial:
        visit.has_delegated = True
    elif capturing() and torch.is_grad_enabled():
        raise _IsWrapper


class Assigned(nn.Module):
    """The function as a module for capture, with the weights and the names of the real one."""

    def __init__(self, module: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        vars(self).update(module=module, function=function)  # neither becomes a submodule

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.named_modules(*args, **kwargs)  # type: ignore[union-attr]

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        result = self.function(*args, **kwargs)  # type: ignore[operator]
        visit = _visit.get()
        if visit is not None and visit.is_trial:
            visit.has_returned = True
        return result


class _SharingRunner(Runner):
    """It plans within the budget of `base`, and shows its plans there."""

    def __init__(self, module: nn.Module, base: Runner) -> None:
        self._base, last = base, base.plan
        super().__init__(module, base.planner)
        base.plan = last

    plan = property(
        lambda self: self._base.plan, lambda self, plan: setattr(self._base, "plan", plan)
    )


class Route:
    """Sends each call of one assigned function through a plan: its own, or an earlier one."""

    def __init__(self, base: Runner, function: Callable[..., Any]) -> None:
        self._base = base
        self.runner = _SharingRunner(Assigned(base.module, function), base)
        self._only_wraps: dict[tuple[Any, ...], bool] = {}  # by the kind of call

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kind, failure = self._kind(args, kwargs), None
        if not self._only_wraps.get(kind):
            try:
                with _visiting(self._base, is_trial=True) as trial:
                    result = self.runner(args, kwargs)
                self._only_wraps[kind] = False
                return result
            except _IsWrapper:
                pass
            except (UnsupportedError, InputError) as error:
                if trial.has_returned or kind in self._only_wraps:
                    raise
                failure = error  # a wrapper may do anything before it delegates
        with _visiting(self._base, is_trial=False) as visit:
            result = self.runner.module.forward(*args, **kwargs)
        if visit.has_delegated:
            self._only_wraps.setdefault(kind, True)
        elif any(getattr(leaf, "requires_grad", False) for leaf in flatten(result)[0]):
            self._went_round(kind, failure)
        return result

    def _kind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """Only the switches, since a wrapper may take text or a step count that never repeats."""
        named = (*enumerate(args), *kwargs.items(), (None, self._base.module.training))
        return tuple((name, each if type(each) is bool else each is None) for name, each in named)

    def _went_round(self, kind: tuple[Any, ...], failure: Exception | None) -> None:
        self._only_wraps[kind] = False
        if failure is not None:
            raise failure
        warnings.warn(
            "checkmate_py: the forward that was assigned to this module has stopped calling the"
            " planned one, so this step may be over the budget. Later steps are planned",
            stacklevel=2,
        )

    def plans_itself(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether the function replaces the earlier forward for this call. It is not run."""
        if self._only_wraps.get(self._kind(args, kwargs)):
            return False
        if self.runner.has_captured(args, kwargs):
            return True
        try:
            with _visiting(self._base, is_trial=True) as trial:
                capture(self.runner.module, Invocation.of(args, kwargs))
        except _IsWrapper:
            return False
        except (UnsupportedError, InputError):
            return trial.has_returned
        return True
