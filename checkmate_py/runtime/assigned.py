"""A `forward` that is assigned to a planned module, as a module that can be planned in its place.

It may wrap the earlier forward, as Accelerate's autocast does, or replace it, as TRL's may. Either
way all of it is inside the budget, as one graph or live, and the earlier forward is a plain call.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from ..tracing.results import Wanted, only

_running: ContextVar[dict[int, bool] | None] = ContextVar("running", default=None)


def is_running(module: nn.Module) -> bool:
    """Whether a forward that was assigned to it is running, of which any other is then a part."""
    return id(vars(module)) in (_running.get() or ())


def note_delegation(module: nn.Module) -> None:
    """That one calls the module's own forward."""
    (_running.get() or {})[id(vars(module))] = True


class Assigned(nn.Module):
    """The function, with the weights and the names of the real module. Of its result it keeps what
    is `wanted`, unless the module's own forward has done so: a wrapper's result is its own."""

    def __init__(
        self, module: nn.Module, function: Callable[..., Any], wanted: Wanted | None
    ) -> None:
        super().__init__()
        vars(self).update(module=module, function=function, wanted=wanted)  # none is a submodule

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.named_modules(*args, **kwargs)  # type: ignore[union-attr]

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        token = _running.set(has_delegated := {id(vars(self.module)): False})
        try:
            result = self.function(*args, **kwargs)  # type: ignore[operator]
        finally:
            _running.reset(token)
        if any(has_delegated.values()) or not torch.is_grad_enabled():
            return result
        return only(result, self.wanted)  # type: ignore[arg-type]
