"""The Python state that forward reads and writes: module attributes and all that they reach.

While forward runs, a `Watcher` hears of each attribute read on a module. It notes what a later
call must find unchanged, and keeps copies from which to undo whatever forward changed.
"""

import dis
import logging
import random
import sysconfig
import types
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial
from operator import call, is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .. import _torch
from .refusal import MOVE_IT_OUT, refusal

MISSING = object()
_PLAIN = (bool, int, float, complex, str, bytes, torch.dtype, torch.device)
_OPAQUE = (type, types.ModuleType, logging.Logger, torch.fx.Graph, torch.Generator)
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_MAX_DEPTH = 6
# These libraries use hooks to compute, and keep what their hooks store where we watch it.
_TRUSTED_HOOKS = ("torch.nn.utils.", "torch.export.", "transformers.", "peft.")


class Probe(NamedTuple):
    read: Callable[[], Any]
    expected: Any
    label: str


class Effect(NamedTuple):
    """Forward sets `container[key]`, or deletes it if `value` is MISSING."""

    container: dict[Any, Any]
    key: Any
    value: Any


@dataclass
class Probes:
    """Values that must not have changed, in columns so that checking them is a loop in C."""

    reads: list[Callable[[], Any]] = field(default_factory=list)
    expected: list[Any] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)

    def add(self, read: Callable[[], Any], label: str) -> None:
        self.reads.append(read)
        self.expected.append(read())
        self.labels.append(label)

    def first_change(self) -> str | None:
        rows = zip(self.reads, self.expected, self.labels, strict=True)
        return next((label for read, expected, label in rows if not _same(read(), expected)), None)


@dataclass
class Watched:
    """`summaries` (lengths, keys, contents) are compared by value, `entries` by identity first."""

    summaries: Probes = field(default_factory=Probes)
    entries: Probes = field(default_factory=Probes)

    def change(self) -> str | None:
        summaries, entries = self.summaries, self.entries
        if list(map(call, summaries.reads)) != summaries.expected:
            return summaries.first_change()
        if all(map(is_, map(call, entries.reads), entries.expected)):
            return None
        return entries.first_change()


@dataclass
class StateGuard:
    """Nearly all state is in `dicts`, whose entries need no look while their versions stand."""

    dicts: list[dict[Any, Any]] = field(default_factory=list)
    in_dicts: Watched = field(default_factory=Watched)
    elsewhere: Watched = field(default_factory=Watched)
    _versions: list[int] | None = None

    def change(self) -> str | None:
        """The name of something that forward read and that has since changed."""
        versions = list(map(_torch.dict_version, self.dicts))
        if versions != self._versions:
            if change := self.in_dicts.change():
                return change
            self._versions = versions
        return self.elsewhere.change()


def _same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, (tuple, list)):
        return len(a) == len(b) and all(map(_same, a, b))
    return isinstance(a, (*_PLAIN, frozenset)) and a == b


class Watcher:
    def __init__(self, root: nn.Module, on_generator: Callable[[torch.Generator], None]) -> None:
        self._on_generator = on_generator
        self.guard = StateGuard()
        self.slots: list[Probe] = []  # places that hold tensors: fetched anew for each call
        self.names = {id(vars(module)): name for name, module in root.named_modules()}
        self._seen: dict[Any, Any] = {}
        self._copies: dict[int, tuple[Any, Any, str]] = {}
        self._variables: list[tuple[Probe, Callable[[Any], None]]] = []
        self._generators: list[tuple[Probe, Callable[[Any], None]]] = []
        self._watch_generator(random, "Python's random module")
        self._watch_generator(np.random, "NumPy's global generator")

    def on_read(self, module: nn.Module, name: str) -> None:
        attributes = object.__getattribute__(module, "__dict__")
        if (id(attributes), name) in self._seen:
            return
        self._seen[id(attributes), name] = module
        owner = self.names.get(id(attributes)) or type(module).__name__
        if id(attributes) not in self._copies:
            self._copies[id(attributes)] = attributes, dict(attributes), owner
            self.guard.dicts.append(attributes)
            for registry in _torch.MODULE_REGISTRIES:
                self._watch(attributes.get(registry), owner, _MAX_DEPTH)
        value = attributes.get(name, MISSING)
        if name.startswith("__") or value is not self._copies[id(attributes)][1].get(name, MISSING):
            return  # forward wrote this itself before reading it
        if name in _torch.MODULE_HOOKS:
            check_hooks(list(value.values()), f"submodule {owner!r}")
        read = partial(attributes.get, name, MISSING)
        self._watch_entry(read, f"{owner}.{name}", _MAX_DEPTH, self.guard.in_dicts)
        if value is MISSING and (type(module), name) not in self._seen:
            self._seen[type(module), name] = None
            self._watch_class_attribute(type(module), name)

    def on_class(self, kind: type) -> None:
        """Watch the attributes of an `autograd.Function`, and what its methods reach."""
        if id(kind) not in self._seen:
            self._seen[id(kind)] = kind
            for name in vars(kind):
                if not name.startswith("_"):
                    self._watch_class_attribute(kind, name)

    def _watch_class_attribute(self, kind: type, name: str) -> None:
        holder = next((base for base in kind.__mro__ if name in vars(base)), nn.Module)
        if holder is not nn.Module:
            self._watch_variable(
                partial(vars(holder).get, name, MISSING),
                partial(setattr, holder, name),
                f"{holder.__name__}.{name}",
                _MAX_DEPTH,
            )

    def _watch_entry(
        self, read: Callable[[], Any], label: str, depth: int, group: Watched | None = None
    ) -> None:
        value = read()
        if isinstance(value, Tensor):
            self.slots.append(Probe(read, value, label))
        else:
            (group or self.guard.elsewhere).entries.add(read, label)
            self._watch(value, label, depth)

    def _watch_variable(
        self, read: Callable[[], Any], write: Callable[[Any], None], label: str, depth: int
    ) -> None:
        self._variables.append((Probe(read, read(), label), write))
        self._watch_entry(read, label, depth)

    def _watch(self, value: Any, label: str, depth: int) -> None:
        """Watch what is inside `value`. A module's insides are watched as they are read."""
        if isinstance(value, torch.Generator):
            self._on_generator(value)
        ignored = value is None or isinstance(value, (*_PLAIN, *_OPAQUE, nn.Module, Tensor))
        if ignored or not depth or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        depth -= 1
        summaries = self.guard.elsewhere.summaries
        if isinstance(value, dict):
            self._copies[id(value)] = value, dict(value), label
            # An OrderedDict can be reordered without a new version.
            reorderable = type(value) is not dict and len(value) > 1
            group = self.guard.elsewhere if reorderable else self.guard.in_dicts
            self.guard.dicts.append(value)
            group.summaries.add(partial(tuple, value), label)
            for key in value:
                self._seen[id(value), key] = None
                read = partial(dict.get, value, key, MISSING)
                self._watch_entry(read, f"{label}.{key}", depth, group)
        elif isinstance(value, (list, deque)):
            self._copies[id(value)] = value, list(value), label
            summaries.add(value.__len__, label)
            for index in range(len(value)):
                self._watch_entry(partial(value.__getitem__, index), f"{label}[{index}]", depth)
        elif isinstance(value, tuple):
            for index, item in enumerate(value):
                self._watch(item, f"{label}[{index}]", depth)
        elif isinstance(value, set):
            self._copies[id(value)] = value, list(value), label
            summaries.add(partial(frozenset, value), label)
        elif isinstance(value, np.ndarray):
            self._copies[id(value)] = value, value.copy(), label
            summaries.add(value.tobytes, label)
        elif isinstance(value, (random.Random, np.random.RandomState, np.random.Generator)):
            self._watch_generator(value, label)
        elif isinstance(value, types.FunctionType):
            self._watch_function(value, depth)
        elif isinstance(value, types.MethodType):
            self._watch((value.__self__, value.__func__), label, depth + 1)
        elif isinstance(value, (staticmethod, classmethod)):
            self._watch(value.__func__, label, depth + 1)
        elif isinstance(value, property):
            self._watch(value.fget, label, depth + 1)
        elif isinstance(value, partial):
            self._watch((value.func, value.args, value.keywords), label, depth + 1)
        elif isinstance(getattr(value, "__dict__", None), dict):
            self._watch(vars(value), label, depth + 1)

    def _watch_function(self, function: Any, depth: int) -> None:
        """Watch the closure and the globals of the user's own functions."""
        code = function.__code__
        if code.co_filename.startswith(_LIBRARIES):
            self._watch(getattr(function, "__wrapped__", None), code.co_name, depth)
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            write = partial(setattr, cell, "cell_contents")
            self._watch_variable(partial(_contents, cell), write, name, depth)
        scope = function.__globals__
        for name in _global_names(code):
            if name in scope and (id(scope), name) not in self._seen:
                self._seen[id(scope), name] = scope
                read, write = partial(scope.get, name, MISSING), partial(scope.__setitem__, name)
                self._watch_variable(read, write, name, depth)

    def _watch_generator(self, generator: Any, label: str) -> None:
        read: Callable[[], Any]
        if isinstance(generator, np.random.Generator):
            read = partial(getattr, generator.bit_generator, "state")
            write = partial(setattr, generator.bit_generator, "state")
        elif hasattr(generator, "get_state"):
            read, write = generator.get_state, generator.set_state
        else:
            read, write = generator.getstate, generator.setstate
        self._generators.append((Probe(read, read(), label), write))

    def undo(self) -> tuple[list[Effect], Exception | None]:
        """Put everything back. Return the writes that a call can repeat, and a refusal for any
        change that it cannot."""
        effects: list[Effect] = []
        faults = list(self._undo_variables())
        for container, before, label in self._copies.values():
            if isinstance(container, dict):
                changes = _changes(container, before)
                faults += [
                    f"forward changes {label}.{key}"
                    for _, key, value in changes
                    if not self._repeatable(container, key, before.get(key), value)
                ]
                effects += changes
            elif changes := _differs(container, before):  # type: ignore[assignment]
                faults.append(f"forward changes {label}")
            if changes:
                _refill(container, before)
        if faults:
            return [], refusal(f"{faults[0]}, which a plan cannot repeat", MOVE_IT_OUT)
        return effects, None

    def _undo_variables(self) -> Iterator[str]:
        for (read, before, label), write in self._variables:
            if read() is not before:
                write(before)
                yield f"forward changes {label}"
        for (read, before, label), write in self._generators:
            if _plain_state(read()) != _plain_state(before):
                write(before)
                yield f"forward draws random numbers from {label}, not from torch"

    def _repeatable(self, container: dict[Any, Any], key: Any, before: Any, after: Any) -> bool:
        """A counter would need a new plan for each call, and a new weight would be a fake one."""
        was_read = (id(container), key) in self._seen
        counts = was_read and type(before) in (int, float) and not _same(before, after)
        return not counts and not isinstance(after, (nn.Module, nn.Parameter))


def check_hooks(hooks: list[Any], where: str) -> None:
    for hook in hooks:
        if not f"{getattr(hook, '__module__', '')}.".startswith(_TRUSTED_HOOKS):
            name = getattr(hook, "__qualname__", type(hook).__name__)
            code = getattr(hook, "__code__", None)
            line = f" ({code.co_filename}, line {code.co_firstlineno})" if code else ""
            raise refusal(
                f"{where} has a hook, {name}{line}, which would run only once",
                "Return what the hook collects from forward, or put the hook on the planned"
                " module itself or on a parameter, where it works.",
            )


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable is not bound yet
        return MISSING


@lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> frozenset[str]:
    names = {each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")}
    nested = (_global_names(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return frozenset(names.union(*nested))


def _plain_state(state: Any) -> Any:
    if isinstance(state, dict):
        state = tuple(state.values())
    if isinstance(state, tuple):
        return [_plain_state(part) for part in state]
    return state.tobytes() if isinstance(state, np.ndarray) else state


def _changes(container: dict[Any, Any], before: dict[Any, Any]) -> list[Effect]:
    values = ((key, dict.get(container, key, MISSING)) for key in before | dict(container))
    return [
        Effect(container, key, new) for key, new in values if new is not before.get(key, MISSING)
    ]


def _differs(container: Any, before: Any) -> bool:
    if isinstance(container, np.ndarray):
        return container.tobytes() != before.tobytes()
    return len(container) != len(before) or not all(map(is_, container, before))


def _refill(container: Any, before: Any) -> None:
    if isinstance(container, np.ndarray):
        container[...] = before
    elif isinstance(container, dict):
        container.clear()
        for key, value in before.items():
            container[key] = value
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(before)
