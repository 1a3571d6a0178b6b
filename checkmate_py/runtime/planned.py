"""The planned module: the original's class and attributes, with another `forward`.

It is an instance of a subclass that shares the original's `__dict__`, so parameters, buffers,
hooks and `training` read and write through. Only `forward` and `plan` are its own.
"""

import copy
import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

import torch
from torch import nn

from .. import _torch
from ..errors import BehaviorWarning, UnsupportedError
from ..notices import Notice
from ..planning.request import Request
from ..stored import pickles
from . import fusing
from .assigned import Assigned, is_running, note_delegation
from .graphs import Graphs
from .methods import watched_methods
from .routing import Way, why_plain
from .runner import Runner

M = TypeVar("M", bound=nn.Module)

_RUNNER, _OVERRIDE, _GRAPHS = "_checkmate_runner", "_checkmate_forward", "_checkmate_graphs"
_DESCRIPTIVE = ("__name__", "__qualname__", "__code__", "__annotations__", "__defaults__")
# Not an attribute of each function, which `functools.wraps` would copy to its wrappers.
_ASSIGNMENTS: "weakref.WeakKeyDictionary[Any, weakref.ref[Assignment]]" = (
    weakref.WeakKeyDictionary()
)


def wrap(module: M, request: Request) -> M:
    planned: Any = object.__new__(_subclass(type(module)))
    object.__setattr__(planned, "__dict__", vars(module))
    object.__setattr__(planned, _RUNNER, Runner(module, request))
    object.__setattr__(planned, _OVERRIDE, None)
    object.__setattr__(planned, _GRAPHS, weakref.WeakKeyDictionary())
    return cast(M, planned)


def restored(module: M, fields: dict[str, Any]) -> M:
    """A planned module from what was pickled or copied."""
    return wrap(module, Request.from_fields(fields))


def runner_of(module: object) -> Runner | None:
    """The runner of a planned module, and None for anything else."""
    return getattr(module, _RUNNER) if hasattr(type(module), _RUNNER) else None


def graphs_for(planned: nn.Module) -> Graphs:
    """Those of the forward that a call would plan: an assigned one, or the module's own."""
    forward = _assignment(getattr(planned, _OVERRIDE))
    return getattr(planned, _RUNNER).graphs if forward is None else forward.graphs(planned)


def warn_of_dropped_forward(planned: nn.Module) -> None:
    """An assigned forward belongs to one planned module, whose earlier forward it may call."""
    if getattr(planned, _OVERRIDE) is not None:
        message = (
            "checkmate_py: the forward that was assigned to the planned module is left behind, and"
            " the result runs its class's own. Assign it again there"
        )
        getattr(planned, _RUNNER).planner.warner.warn(
            Notice(BehaviorWarning, "left behind", message)
        )


class Assignment:
    """What `planned.forward` gives for an assigned function: that function, under the plan.

    With no `owner` it is a method's function and takes the module first, since Accelerate takes
    methods apart and a copy of the module binds them anew.
    """

    __slots__ = ("__weakref__", "_holder", "owner")

    def __init__(self, function: Callable[..., Any], owner: nn.Module | None) -> None:
        # Capture hears each read of a module, so an outer plan comes to watch the function too.
        self._holder, self.owner = nn.Module(), owner
        vars(self._holder)["forward"] = function

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._holder.forward

    def graphs(self, planned: Any) -> Graphs:
        known, function = getattr(planned, _GRAPHS), self.__wrapped__
        if self not in known:
            runner = getattr(planned, _RUNNER)
            bound = types.MethodType(function, planned) if self.owner is None else function
            module = Assigned(runner.module, bound, runner.planner.request.outputs)
            known[self] = Graphs(module, runner.planner, None)
        return known[self]

    @torch.compiler.disable
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        planned, rest = (args[0], args[1:]) if self.owner is None else (self.owner, args)
        if (runner := runner_of(planned)) and not (is_running(planned) or why_plain(rest)):
            runner.router.audit_from_now_on()
            return runner(rest, kwargs, self.graphs(planned))
        return self.__wrapped__(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        # With `__func__` and its kind, Accelerate and torch.compile would go round the plan.
        if name.startswith(("__", "_torch")) and name not in _DESCRIPTIVE:
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickles.reduced("assigned forward", None, self.__wrapped__, self.owner)


def _as_function(assignment: Assignment) -> Callable[..., Any]:
    """torch.compile takes a method only if a true function is behind it."""

    @torch.compiler.disable
    def forward(*args: Any, **kwargs: Any) -> Any:
        return assignment(*args, **kwargs)

    _ASSIGNMENTS[forward] = weakref.ref(assignment)
    return functools.update_wrapper(forward, assignment.__wrapped__, updated=())


def _assignment(forward: Any) -> Assignment | None:
    if isinstance(forward, types.MethodType) and inspect.isfunction(forward.__func__):
        known = _ASSIGNMENTS.get(forward.__func__)
        return None if known is None else known()
    return forward if isinstance(forward, Assignment) else None


class _Forward:
    """A `forward` set on the planned module is planned, and must not reach the original."""

    def __init__(self, base: type[nn.Module]) -> None:
        @torch.compiler.disable
        def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            runner = getattr(self, _RUNNER)
            if is_running(self):
                note_delegation(self)
                return runner.forward(runner.graphs, args, kwargs)
            return runner(args, kwargs, runner.graphs)

        self._function = functools.update_wrapper(forward, base.forward, updated=())

    def __get__(self, planned: nn.Module | None, owner: type | None = None) -> Any:
        if planned is None:
            return self._function
        assigned = getattr(planned, _OVERRIDE)
        return types.MethodType(self._function, planned) if assigned is None else assigned

    def __set__(self, planned: nn.Module, value: Any) -> None:
        if getattr(value, "__module__", None) == torch.cuda.graphs.__name__:
            pass  # `make_graphed_callables` has recorded the planned step, and this replays it
        elif not isinstance(value, types.MethodType) or value.__self__ is not planned:
            if not (isinstance(value, Assignment) and value.owner is planned):
                value = Assignment(value, planned)
        elif value.__func__ is self._function:
            value = None
        elif _assignment(value) is None:
            function = _as_function(Assignment(value.__func__, None))
            value = types.MethodType(function, planned)
        object.__setattr__(planned, _OVERRIDE, value)

    def __delete__(self, planned: nn.Module) -> None:
        object.__setattr__(planned, _OVERRIDE, None)


def _compiled_call(planned: nn.Module) -> Any:
    """`module.compile()` stores a call of the original, which may serve only where that runs."""
    runs_original = not torch.is_grad_enabled() and getattr(planned, _OVERRIDE) is None
    return vars(planned).get(_torch.COMPILED_CALL) if runs_original else None


def _subclass(base: type[nn.Module]) -> type:
    def reduce(self: nn.Module, protocol: object = None) -> tuple[Any, ...]:
        runner = getattr(self, _RUNNER)
        warn_of_dropped_forward(self)
        return pickles.reduced("planned module", runner.planner.request.as_fields(), runner.module)

    def deepcopy(self: nn.Module, memo: dict[int, Any]) -> nn.Module:
        runner = getattr(self, _RUNNER)
        module, request = copy.deepcopy(runner.module, memo), runner.planner.request
        parts = module, pickles.loads(pickles.dumps(request.as_fields()))
        # An attribute may lead back here, and then the copy is already made.
        twin = memo[id(self)] if id(self) in memo else memo.setdefault(id(self), restored(*parts))
        assigned = getattr(self, _OVERRIDE)
        # A bare function cannot be copied, and would go on calling this module, not its twin.
        is_bare = isinstance(assigned, Assignment) and inspect.isfunction(assigned.__wrapped__)
        if not is_bare:
            object.__setattr__(twin, _OVERRIDE, copy.deepcopy(assigned, memo))
        else:
            warn_of_dropped_forward(self)
        return twin

    def replicate(self: nn.Module) -> NoReturn:
        raise UnsupportedError(
            "a planned module cannot be replicated by DataParallel. Use DistributedDataParallel."
        )

    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """A live step takes in the module's own hooks, in which FSDP gathers its weights."""
        plain_call = _torch.attribute(base, _torch.MODULE_CALL)
        if not torch.compiler.is_dynamo_compiling() and vars(self)[_torch.FORWARD_PRE_HOOKS]:
            runner = getattr(self, _RUNNER)
            if (route := runner.router.without_capture(args)) and route.way is Way.LIVE:
                return runner.run_live(route.reason, plain_call, (self, *args), kwargs)
        return plain_call(self, *args, **kwargs)

    def fuse(self: nn.Module, *args: Any, backend: Any = "inductor", **kwargs: Any) -> None:
        """Plan again as with `fuse=True`, unless another backend than Inductor is named."""
        runner = getattr(self, _RUNNER)
        if backend == "inductor" and not kwargs.get("disable"):
            fusing.by_compile(runner.planner, runner.module)

    members = {
        **watched_methods(base, lambda self: getattr(self, _RUNNER).module),
        _torch.MODULE_CALL: call,
        "__slots__": (_RUNNER, _OVERRIDE, _GRAPHS),
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        # `type(self)(...)`, as in slicing a Sequential, makes a plain module.
        "__new__": lambda kind, *args, **kwargs: base(*args, **kwargs),
        "__reduce_ex__": reduce,
        "__deepcopy__": deepcopy,
        "_replicate_for_data_parallel": replicate,
        "forward": _Forward(base),
        # Dynamo has nothing to trace in a plan.
        _torch.COMPILED_CALL: property(_compiled_call, lambda self, value: None),
        "plan": property(lambda self: getattr(self, _RUNNER).plan, doc="The plan last used."),
    }
    if base.compile is nn.Module.compile:
        members["compile"] = fuse
    if issubclass(base, torch.fx.GraphModule):
        # Its code lives on its class, and its `__call__` goes round a subclass.
        members["recompile"] = lambda self: getattr(self, _RUNNER).module.recompile()
        members["__call__"] = nn.Module.__call__
    return types.new_class(base.__name__, (base,), exec_body=lambda body: body.update(members))
