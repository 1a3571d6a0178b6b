"""Find the Python state that a trainer's step could change, and note how to put it back.

The walk enters containers, modules, the user's objects and those of the trainer's own libraries,
and whatever the user's code names. Another library's objects are left to go on: they set themselves
up at their first use, partly where no walk could undo it. Callbacks and the trainer's optimizer are
no part of a step.
"""

import argparse
import io
import random
import threading
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..costs.optimizer import innermost
from ..guards.probes import MISSING
from ..guards.undoing import changes_in, differs, put, refill, revert
from ..tracing.code import is_users, names_in

_MOST_ITEMS = 2**12  # a longer container is data, so its items are not entered
_MOST_ARRAY_BYTES = 2**28
_ATOMS = {int, float, bool, str, bytes, type(None)}
_OPEN = types.SimpleNamespace, argparse.Namespace, torch.optim.Optimizer


class Reachable:
    """All that a trainer and some `others` reach, as it is now, but for the trainer's data sets.

    Attributes:
        restores: Each puts one thing back. The contents of tensors are left to the caller.
        obstacle: Something among it that could not be put back, in words.
    """

    def __init__(self, trainer: Any, others: Iterable[object] = ()) -> None:
        self.modules: list[nn.Module] = []
        self.tensors: list[Tensor] = []
        self.generators: list[torch.Generator] = []
        self.restores: list[Callable[[], Any]] = []
        self.obstacle: str | None = None
        self._libraries = set(map(_package, type(trainer).__mro__[:-1]))
        pending = [trainer, *others]
        self._roots = set(map(id, pending))
        apart = [trainer.train_dataset, trainer.eval_dataset, trainer.callback_handler]
        if isinstance(trainer.optimizer, torch.optim.Optimizer):
            apart += trainer.optimizer, innermost(trainer.optimizer)
        seen = {id(each): each for each in apart}
        while pending:
            if id(value := pending.pop()) not in seen:
                seen[id(value)] = value
                pending += (each for each in self._visit(value) if type(each) not in _ATOMS)

    def _visit(self, value: Any) -> Iterable[Any]:
        """Gives what it holds."""
        if isinstance(value, Tensor):
            self.tensors.append(value)
        elif isinstance(value, torch.Generator):
            self.generators.append(value)
        elif isinstance(value, random.Random | np.random.RandomState | np.random.Generator):
            self._note_position(value)
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and value.nbytes > _MOST_ARRAY_BYTES:
                self.obstacle = "a large NumPy array"
            elif value.flags.writeable:
                self.restores.append(partial(_refill, value, value.copy()))
        elif isinstance(value, threading.Thread | futures.Executor):
            self.obstacle = "a thread"  # what that does meanwhile would be undone too
        elif isinstance(value, dict | list | set | deque | tuple):
            own = self._of_object(value) if is_users(type(value)) else ()
            return *self._contents(value), *own
        elif isinstance(value, types.MethodType):
            return value.__self__, value.__func__
        elif isinstance(value, partial):
            return value.func, value.args, value.keywords
        elif isinstance(value, property):
            return value.fget, value.fset
        elif isinstance(value, staticmethod | classmethod):
            return (value.__func__,)
        elif isinstance(value, types.FunctionType):
            return self._named_by(value) if is_users(value.__code__) else vars(value).values()
        elif isinstance(value, type):
            return self._of_class(value) if is_users(value) else ()
        elif isinstance(value, nn.parallel.DistributedDataParallel):
            return (value.module,)  # its own attributes must go on with its reducer
        else:
            return self._of_object(value)
        return ()

    def _note_position(self, generator: Any) -> None:
        if isinstance(generator, np.random.Generator):
            bits = generator.bit_generator
            self.restores.append(partial(setattr, bits, "state", bits.state))
        elif isinstance(generator, np.random.RandomState):
            self.restores.append(partial(generator.set_state, generator.get_state(legacy=False)))
        elif not isinstance(generator, random.SystemRandom):
            self.restores.append(partial(generator.setstate, generator.getstate()))

    def _contents(self, container: Any) -> Iterable[Any]:
        if isinstance(container, dict):
            self.restores.append(partial(_revert, container, before := dict(container)))
            container = before.values()
        elif not isinstance(container, tuple):
            self.restores.append(partial(_refill, container, list(container)))
        return container if len(container) <= _MOST_ITEMS else ()

    def _named_by(self, function: types.FunctionType) -> Iterator[Any]:
        yield from (vars(function), function.__defaults__, function.__kwdefaults__)
        for cell in function.__closure__ or ():
            yield from self._attribute(cell, "cell_contents")
        for name in names_in(function.__code__, "GLOBAL"):
            yield (value := self._entry(function.__globals__, name))
            if isinstance(value, types.ModuleType) and is_users(value):
                names = names_in(function.__code__, "ATTR") & vars(value).keys()
                yield from (self._entry(vars(value), each) for each in names)

    def _entry(self, table: dict[str, Any], name: str) -> Any:
        self.restores.append(partial(put, table, name, value := table.get(name, MISSING)))
        return value

    def _attribute(self, holder: object, name: str) -> Iterator[Any]:
        self.restores.append(partial(_assign, holder, name, value := _read(holder, name)))
        yield value

    def _of_class(self, kind: type) -> Iterator[Any]:
        yield from kind.__bases__
        self.restores.append(partial(_drop_others, kind, set(vars(kind))))
        for name in list(vars(kind)):
            yield from self._attribute(kind, name)

    def _of_object(self, value: Any) -> Iterator[Any]:
        kind, attributes = type(value), getattr(value, "__dict__", {})
        is_module = isinstance(value, nn.Module)
        is_open = isinstance(value, _OPEN) or is_users(kind) or _package(kind) in self._libraries
        if is_module:
            self.modules.append(value)
            yield from self._attribute(value, "__class__")  # a parametrization replaces it
        elif id(value) not in self._roots and (not is_open or isinstance(value, types.ModuleType)):
            if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
                self.obstacle = "an iterator"
            return
        yield from (attributes, kind)
        for each in kind.__mro__:
            for name, slot in vars(each).items() if "__slots__" in vars(each) else ():
                if isinstance(slot, types.MemberDescriptorType):
                    yield from self._attribute(value, name)


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _read(holder: object, name: str) -> Any:
    if isinstance(holder, type):
        return vars(holder).get(name, MISSING)
    try:
        return getattr(holder, name)
    except (AttributeError, ValueError):  # an empty slot, or an empty cell
        return MISSING


# These leave alone what has not changed, since it may forbid edits.
def _assign(holder: object, name: str, value: Any) -> None:
    if _read(holder, name) is value:
        return
    if value is MISSING:
        delattr(holder, name)
    else:
        setattr(holder, name, value)


def _drop_others(kind: type, names: set[str]) -> None:
    for name in vars(kind).keys() - names:
        if not name.startswith("__"):  # Python's own caches
            delattr(kind, name)


def _refill(container: Any, before: Any) -> None:
    if differs(container, before):
        refill(container, before)


def _revert(container: dict[Any, Any], before: dict[Any, Any]) -> None:
    revert(container, before, changes_in(container, before))
    if isinstance(container, OrderedDict) and list(container) != list(before):
        for key in before:
            container.move_to_end(key)
