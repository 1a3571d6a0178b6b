"""The Python state that forward reads and writes: module attributes and all that they reach.

While forward runs, a `Watcher` is told of each attribute read on a module. It notes what a later
call must find unchanged, and keeps copies from which to undo whatever forward changed.
"""

import logging
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .. import _torch
from ..tracing.code import is_users, names_in
from ..tracing.patching import is_patch
from ..tracing.refusal import MOVE_IT_OUT, refusal
from . import caches, trusted, writers
from .generators import Generators, is_generator, is_global_draw, is_stand_in
from .probes import MISSING, PLAIN, StateGuard, Watched, contents, same
from .reach import LRU_CACHE, Place, Reach
from .undoing import Effect, changes_in, differs, refill, revert

_OPAQUE = (logging.Logger, torch.fx.Graph, torch.Generator, nn.Module, Tensor, *_torch.OPERATORS)
_MAX_DEPTH = 6
# These libraries use hooks to compute, and keep what their hooks store where we watch it.
_TRUSTED_HOOKS = ("torch.nn.utils.", "torch.export.", "transformers.", "peft.")


class Probe(NamedTuple):
    """One place that forward read: how to read it again, and what was there."""

    read: Callable[[], Any]
    expected: Any
    label: str


class Watcher:
    """Builds the guard from what forward reads, and undoes what it writes.

    Attributes:
        reach: What the code that has run can name. Whoever sees that code start adds it.
        is_transient: Tells the tensors that must not be left in a cache.
        emptied: The places from which `undo` has taken such tensors.
    """

    def __init__(self, root: nn.Module, on_generator: Callable[[torch.Generator], object]) -> None:
        self._on_generator = on_generator
        self.guard = StateGuard()
        self.slots: list[Probe] = []  # places that hold tensors: fetched anew for each call
        self.names = {id(vars(module)): name for name, module in root.named_modules()}
        self.reads: list[tuple[nn.Module, str]] = []
        self.functions: list[type] = []  # the user's own `autograd.Function`s that were applied
        self.lookups: set[str] = set()  # the attributes that may be asked of any tensor
        self.after_read: Callable[[], None] | None = None
        self.reach, self.generators = Reach(), Generators()
        self.reach.add_class(Tensor)
        self.is_transient: caches.IsTransient = lambda tensor: tensor.grad_fn is not None
        self.emptied: list[Place] = []
        self._was_alone = writers.is_alone()
        self._attribute_dicts: set[int] = set()
        self._seen: dict[Any, Any] = {}
        self._copies: dict[int, tuple[Any, Any, str]] = {}
        self._variables: list[tuple[Probe, Callable[[Any], None]]] = []
        self._assigned: list[tuple[dict[str, Any], str]] = []
        # Reads of the user's classes and Python modules cannot be observed, so we watch whichever
        # of their attributes the user's code names.
        self._namespaces: list[Any] = []
        self._attribute_names: set[str] = set()

    def on_read(self, module: nn.Module, name: str) -> None:
        attributes = object.__getattribute__(module, "__dict__")
        if (id(attributes), name) in self._seen:
            return
        self._seen[id(attributes), name] = module
        self.reads.append((module, name))
        self.reach.name([name])
        self._watch_read(module, attributes, name)
        if self.after_read:
            self.after_read()

    def _watch_read(self, module: nn.Module, attributes: dict[str, Any], name: str) -> None:
        owner = self.names.get(id(attributes)) or type(module).__name__
        if id(attributes) not in self._copies:
            self._copies[id(attributes)] = attributes, dict(attributes), owner
            self._attribute_dicts.add(id(attributes))
            self.guard.dicts.append(attributes)
            kind = partial(_class_of, weakref.ref(module), type(module))  # it keeps no root alive
            self.guard.elsewhere.entries.add(kind, f"the class of {owner}")
            self._watch_namespace(type(module), _MAX_DEPTH)
            for registry in _torch.MODULE_REGISTRIES:
                self._watch(attributes.get(registry), owner, _MAX_DEPTH)
        value = attributes.get(name, MISSING)
        if name.startswith("__") or value is not self._copies[id(attributes)][1].get(name, MISSING):
            return  # forward wrote this itself before reading it
        if name in _torch.MODULE_HOOKS and value is not MISSING:
            check_hooks(list(value.values()), f"submodule {owner!r}")
        read = partial(attributes.get, name, MISSING)
        self._watch_entry(read, f"{owner}.{name}", _MAX_DEPTH, self.guard.in_dicts)
        if value is MISSING:
            self._watch_class_attribute(type(module), name)
            if isinstance(vars(type(module)).get(name), types.MemberDescriptorType):
                # A slot, such as the one that holds the forward assigned to a planned module.
                self._watch_slot(module, name, f"{owner}.{name}", 0)

    def watched(self) -> list[Any]:
        """The objects that forward could reach, apart from its arguments."""
        variables = (probe.expected for probe, _ in self._variables)
        return [*variables, *(container for container, _, _ in self._copies.values())]

    def watches(self, holder: Any, name: str) -> bool:
        """Whether this global, closure variable, slot or class attribute is guarded."""
        return (id(holder), name) in self._seen

    def copied(self, container: Any) -> bool:
        """Whether the entries of this dict, list or set are guarded."""
        return id(container) in self._copies

    def before_forward(self, module: nn.Module) -> dict[str, Any]:
        """The attributes of a module that has been read, as forward found them."""
        return self._copies[id(vars(module))][1]

    def watch_lookups(self, names: set[str]) -> None:
        """Guard that no tensor which the module holds comes to have one of these attributes."""
        self.lookups = names
        if names:
            has_one = partial(_any_has, names, [slot.read for slot in self.slots])
            self.guard.elsewhere.summaries.add(has_one, "a tensor's attributes")

    def on_write(self, module: nn.Module, name: str) -> None:
        self._assigned.append((vars(module), name))

    def on_class(self, kind: type) -> None:
        """Watch the attributes of an `autograd.Function`, and what its methods reach."""
        if is_users(kind) and kind not in self.functions:
            self.functions.append(kind)
        self.reach.add_class(kind)
        for name in vars(kind):
            if not name.startswith("_"):
                self._watch_attribute(kind, name)

    def _watch_class_attribute(self, kind: type, name: str) -> None:
        """Watch where `name` is found, and the user's classes that could come to override it."""
        for base in kind.__mro__[: kind.__mro__.index(nn.Module)]:
            if name in vars(base) or is_users(base):
                self._watch_attribute(base, name)
            if name in vars(base):
                break

    def _watch_attribute(self, holder: Any, name: str, depth: int = _MAX_DEPTH) -> None:
        if (id(holder), name) not in self._seen and not name.startswith("__"):
            self._seen[id(holder), name] = holder
            label = f"{getattr(holder, '__name__', None) or type(holder).__name__}.{name}"
            read = partial(vars(holder).get, name, MISSING)
            self._watch_variable(read, partial(_assign, holder, name), label, depth)

    def _watch_namespace(self, value: Any, depth: int) -> None:
        if isinstance(value, type):
            self.reach.add_class(value)
        for holder in value.__mro__ if isinstance(value, type) else (value,):
            if (id(holder), None) not in self._seen and (
                torch.is_tensor(holder) or is_users(holder)
            ):
                self._seen[id(holder), None] = holder
                self._namespaces.append(holder)
                for name in self._attribute_names & vars(holder).keys():
                    self._watch_attribute(holder, name, depth)

    def _watch_entry(
        self, read: Callable[[], Any], label: str, depth: int, group: Watched | None = None
    ) -> None:
        value = read()
        if isinstance(value, Tensor):
            self.slots.append(Probe(read, value, label))
            if vars(value):
                self._watch_namespace(value, depth)
            if trusted.is_packed_weight(value):  # another weight would come with other scales
                self.guard.elsewhere.entries.add(read, label)
                self._watch_attribute(value, "quant_state")
        elif type(value) is tuple and any(map(torch.is_tensor, value)):
            # A recurrent state: a new tuple of like tensors for each call.
            self.guard.elsewhere.summaries.add(partial(_length, read), label)
            for index in range(len(value)):
                self._watch_entry(partial(_item, read, index), f"{label}[{index}]", depth)
        else:
            (group or self.guard.elsewhere).entries.add(read, label)
            self._watch(value, label, depth)

    def _watch_variable(
        self, read: Callable[[], Any], write: Callable[[Any], None], label: str, depth: int
    ) -> None:
        value = read()
        if is_patch(value) or is_stand_in(value):
            return  # one of the sandbox's own patches
        self._variables.append((Probe(read, value, label), write))
        self._watch_entry(read, label, depth)

    def _watch(self, value: Any, label: str, depth: int) -> None:
        """Watch what is inside `value`. A module's insides are watched as they are read."""
        if isinstance(value, torch.Generator):
            self._on_generator(value)
        ignored = value is None or isinstance(value, (*PLAIN, *_OPAQUE))
        if ignored or not depth or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        depth -= 1
        summaries = self.guard.elsewhere.summaries
        if type(value) in (types.FunctionType, LRU_CACHE):
            self.reach.add_value(value, label)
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
            if trusted.is_library(type(value).__module__):  # such as diffusers' configuration
                self._watch_object(value, label, depth)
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
        elif is_generator(value):
            self.generators.watch(value, label)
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
        elif isinstance(value, (type, types.ModuleType)):
            self._watch_namespace(value, depth)
        else:
            self._watch_object(value, label, depth)

    def _watch_object(self, value: Any, label: str, depth: int) -> None:
        self._watch_namespace(type(value), depth)
        if isinstance(getattr(value, "__dict__", None), dict):
            self._attribute_dicts.add(id(vars(value)))
            self._watch(vars(value), label, depth + 1)
        for base in (
            each for each in type(value).__mro__ if "__slots__" in vars(each) and is_users(each)
        ):
            for name, member in vars(base).items():
                if isinstance(member, types.MemberDescriptorType):  # one of its __slots__
                    self._watch_slot(value, name, f"{label}.{name}", depth)

    def _watch_slot(self, holder: Any, name: str, label: str, depth: int) -> None:
        self._seen[id(holder), name] = holder
        read = partial(getattr, holder, name, MISSING)
        self._watch_variable(read, partial(_assign, holder, name), label, depth)

    def _watch_function(self, function: Any, depth: int) -> None:
        """Watch the closure, the globals and the named attributes of the user's own functions."""
        code = function.__code__
        if not is_users(code):
            self._watch(getattr(function, "__wrapped__", None), code.co_name, depth)
            return
        new_names = names_in(code, "ATTR") - self._attribute_names
        self._attribute_names |= new_names
        for holder in list(self._namespaces):
            for name in new_names & vars(holder).keys():
                self._watch_attribute(holder, name, depth)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._seen[id(cell), name] = cell
            write = partial(setattr, cell, "cell_contents")
            self._watch_variable(partial(contents, cell), write, name, depth)
        scope = function.__globals__
        for name in names_in(code, "GLOBAL"):
            if name in scope and (id(scope), name) not in self._seen:
                self._seen[id(scope), name] = scope
                read, write = partial(scope.get, name, MISSING), partial(scope.__setitem__, name)
                is_diverted = is_global_draw(scope[name])
                self._watch_variable(read, write, name, 0 if is_diverted else depth)

    def undo(self) -> tuple[list[Effect], Exception | None]:
        """Put back all that forward has changed, but not what another thread has. Return the
        writes that a call can repeat, and a refusal for any change that it cannot."""
        is_alone = self._was_alone and writers.is_alone()
        writer = writers.Writer([] if is_alone else self.reach.started)
        assigned = ((each, name, each.get(name, MISSING)) for each, name in self._assigned)
        # Setting what is already there changes nothing now, but may at a later call.
        effects = [Effect(*each) for each in assigned if each[2] is not MISSING]
        reported = {(id(each), name) for each, name in self._assigned}
        self._assigned = []
        faults = list(self._undo_variables(writer))
        for label in self.generators.undo(is_alone, self.reach.attributes):
            faults.append(f"forward draws random numbers from {label}")
        for container, before, label in self._copies.values():
            if isinstance(container, dict):
                changes = [
                    each
                    for each in changes_in(container, before)
                    if (id(container), each.key) in reported
                    or self._is_forwards(each, label, writer)
                ]
                faults += [
                    f"forward changes {label}.{key}"
                    for _, key, value in changes
                    if not self._repeatable(container, key, before.get(key), value)
                ]
                effects += changes
                revert(container, before, changes)
            elif differs(container, before) and (
                isinstance(container, np.ndarray)  # any function may write into one
                or writer.may_edit(container, label)
                or caches.holds(container, self.is_transient)
            ):
                faults.append(f"forward changes {label}")
                refill(container, before)
        self._empty_caches()
        if faults:
            return [], refusal(f"{faults[0]}, which a plan cannot repeat", MOVE_IT_OUT)
        return effects, None

    def _is_forwards(self, change: Effect, label: str, writer: writers.Writer) -> bool:
        if id(change.container) in self._attribute_dicts:
            is_possible = writer.may_assign(change.key)
        else:
            is_possible = writer.may_edit(change.container, label)
        return is_possible or caches.holds(change.value, self.is_transient)

    def _undo_variables(self, writer: writers.Writer) -> Iterator[str]:
        for (read, before, label), write in self._variables:
            if read() is not before and writer.may_assign(label.rpartition(".")[2]):
                write(before)
                yield f"forward changes {label}"

    def _empty_caches(self) -> None:
        """These are the ones whose writes no call repeats, such as a library's."""
        caches.clear_lru_caches(self.reach.lru_caches, self.is_transient)
        places = reversed(self.reach.places.values())  # a container comes before its holder
        self.emptied += [place for place in places if caches.take_back(place, self.is_transient)]

    def _repeatable(self, container: dict[Any, Any], key: Any, before: Any, after: Any) -> bool:
        """A counter would need a new plan for each call, and a new weight would be a fake one."""
        was_read = (id(container), key) in self._seen
        drifts = type(before) is float and not same(before, after)
        steps = type(before) is type(after) is int and abs(after - before) == 1
        counts = was_read and (drifts or steps)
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


def _assign(holder: Any, name: str, value: Any) -> None:
    if value is MISSING:
        delattr(holder, name)
    else:
        setattr(holder, name, value)


def _class_of(known: weakref.ref[nn.Module], last: type) -> type:
    return last if (module := known()) is None else type(module)


def _any_has(names: set[str], reads: list[Callable[[], Any]]) -> bool:
    return not all(names.isdisjoint(getattr(read(), "__dict__", ())) for read in reads)


def _length(read: Callable[[], Any]) -> int | None:
    return len(value) if type(value := read()) is tuple else None


def _item(read: Callable[[], Any], index: int) -> Any:
    return read()[index]
