"""The planned module: the original's class and attributes, with another `forward`.

It is an instance of a subclass that shares the original's `__dict__`, so parameters, buffers,
hooks and `training` read and write through. Only `forward` and `plan` are its own.
"""

import copy
import functools
import types
from typing import Any, NoReturn, TypeVar, cast

import torch
from torch import nn

from ..errors import UnsupportedError
from ..planner import Planner
from .runner import Runner

M = TypeVar("M", bound=nn.Module)

_RUNNER, _OVERRIDE = "_checkmate_runner", "_checkmate_forward"


def wrap(module: M, planner: Planner) -> M:
    planned: Any = object.__new__(_subclass(type(module)))
    object.__setattr__(planned, "__dict__", vars(module))
    object.__setattr__(planned, _RUNNER, Runner(module, planner))
    object.__setattr__(planned, _OVERRIDE, None)
    return cast(M, planned)


def runner_of(module: object) -> Runner | None:
    """The runner of a planned module, and None for anything else."""
    return getattr(module, _RUNNER) if hasattr(type(module), _RUNNER) else None


class _Forward:
    """A `forward` set on the planned module, as Accelerate does, must not reach the original."""

    def __init__(self, base: type[nn.Module]) -> None:
        @torch.compiler.disable
        def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return getattr(self, _RUNNER)(args, kwargs)

        self._function = functools.update_wrapper(forward, base.forward, updated=())

    def __get__(self, planned: nn.Module | None, owner: type | None = None) -> Any:
        if planned is None:
            return self._function
        return getattr(planned, _OVERRIDE) or types.MethodType(self._function, planned)

    def __set__(self, planned: nn.Module, value: Any) -> None:
        object.__setattr__(planned, _OVERRIDE, value)

    def __delete__(self, planned: nn.Module) -> None:
        self.__set__(planned, None)


def _subclass(base: type[nn.Module]) -> type:
    def reduce(self: nn.Module, protocol: object = None) -> tuple[Any, ...]:
        runner = getattr(self, _RUNNER)
        return wrap, (runner.module, runner.planner)

    def deepcopy(self: nn.Module, memo: dict[int, Any]) -> nn.Module:
        return wrap(*copy.deepcopy(reduce(self)[1], memo))

    def replicate(self: nn.Module) -> NoReturn:
        raise UnsupportedError(
            "a planned module cannot be replicated by DataParallel. Use DistributedDataParallel."
        )

    members = {
        "__slots__": (_RUNNER, _OVERRIDE),
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        # `type(self)(...)`, as in slicing a Sequential, makes a plain module.
        "__new__": lambda kind, *args, **kwargs: base(*args, **kwargs),
        "__reduce_ex__": reduce,
        "__deepcopy__": deepcopy,
        "_replicate_for_data_parallel": replicate,
        "forward": _Forward(base),
        "plan": property(lambda self: getattr(self, _RUNNER).plan, doc="The plan last used."),
    }
    if issubclass(base, torch.fx.GraphModule):
        # Its code lives on its class, and its `__call__` goes round a subclass.
        members["recompile"] = lambda self: getattr(self, _RUNNER).module.recompile()
        members["__call__"] = nn.Module.__call__
    return types.new_class(base.__name__, (base,), exec_body=lambda body: body.update(members))
