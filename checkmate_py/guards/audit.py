"""Show that the guard watches all that the user's code could have read, or else say what it misses.

We walk from the call's arguments, and from each module attribute that was read, to everything that
the code which ran could name. Each value on the way must be of a listed kind, and watched if it can
change. Where the watcher has passed over a mere name, such as a global, we add a probe for it.
"""

import builtins
import contextvars
import dataclasses
import enum
import types
import weakref
from collections.abc import Callable, Collection, Iterable
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import _torch
from . import bytecode, trusted
from .bytecode import Line
from .generators import is_global_draw, is_stand_in
from .probes import MISSING, Watched, contents
from .state import Watcher

Where = Line | str | None
"""The line that leads to a value, or else a few words on how it was reached."""

_DEFINITION = attrgetter("__code__", "__defaults__", "__kwdefaults__")
_NATIVE = (types.BuiltinFunctionType, types.WrapperDescriptorType, types.MethodDescriptorType)
_FIELDS = (types.GetSetDescriptorType, types.MemberDescriptorType, type(Line.file))
_ANNOTATIONS = "__annotations__"
_SETTERS = ("set", "reset")
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, *_torch.OPERATORS)


class Finding(Exception):
    """The first reason why a graph may not stand in for the Python that was captured."""

    def __init__(self, cause: str, line: Where = None, who: str = "forward") -> None:
        super().__init__(f"{who} {cause} ({line})" if line else f"{who} {cause}")


class Stopped(BaseException):
    """Code was about to run whose effects might not be undone. No `except Exception` hides it."""


class Audit:
    """Checks that the guard covers all that the user's code could have read. Its methods raise
    `Finding`. It runs once forward's writes have been undone.

    Attributes:
        probes: What the guard must check besides, if no finding comes up.
        names: Each attribute that the user's code names, with the first line that does.
        readings: What each of the user's functions that ran can do, by the id of its code.
    """

    def __init__(
        self, watcher: Watcher, ran: Collection[int], late: Collection[int], copies: Iterable[Any]
    ) -> None:
        """`ran` has the ids of the user's code that ran, and `late` of that which ran in backward.
        `copies` are the objects among the arguments, which the guard compares by value."""
        self._watcher, self._ran, self._late = watcher, ran, late
        self._copies = set(map(id, copies))
        self.probes = Watched()
        self.names: dict[str, Line] = {}
        self.readings: dict[int, bytecode.Reading] = {}
        self.tensors: list[Tensor] = []
        self._written: dict[str, Line] = {}
        self._unwatched: set[str] = set()  # attributes whose writes nothing undoes or repeats
        self._has_variable = False
        self._seen: dict[Any, Any] = {}
        self._namespaces: list[tuple[Any, Where]] = []

    def look_only(self, finding: Finding) -> None:
        """A finding about something that forward can only read."""
        raise finding

    def module_reads(self, reads: list[tuple[nn.Module, str]]) -> None:
        for module, _ in reads:  # methods come first, so that an attribute's finding has a line
            self._class(type(module), None)
        for module, name in reads:
            holders = (module, *type(module).__mro__)
            holder = next((each for each in holders if name in vars(each)), None)
            if holder is None or name.startswith("__"):
                continue
            value, is_named = vars(holder)[name], name in self.names
            if holder is module:
                value = self._watcher.before_forward(module).get(name)
            line = self.names.get(name) or f"through {type(module).__name__}.{name}"
            if type(value) is types.MemberDescriptorType:
                self.reach(getattr(module, name, None), line)
            elif holder is module and (is_named or name not in _torch.MODULE_BOOKKEEPING):
                self.reach(value, line)
            elif holder is not module and (is_named or self._has_run(value)):
                self._attribute(holder, name, line)

    def close(self) -> None:
        """Follow every name into every class and function. Each step may bring more of both."""
        size = 0
        while size != (size := len(self._seen)):
            any_name = any(None in each.lookups for each in self.readings.values())
            for holder, line in list(self._namespaces):
                is_users = isinstance(holder, type) and trusted.is_users(holder.__module__)
                for name, value in list(vars(holder).items()):
                    is_named = name in self.names or (any_name and is_users and name[0] != "_")
                    if is_named or (is_users and self._has_run(value)):
                        self._attribute(holder, name, self.names.get(name, line))
        if self._has_variable and not self.names.keys().isdisjoint(_SETTERS):
            raise Finding("may set a ContextVar", self.names.get("set") or self.names["reset"])
        for name in sorted(self._unwatched & self._written.keys()):
            raise Finding(f"sets {name} where a plan would not", self._written[name])
        for holder, _ in self._namespaces:
            if not isinstance(holder, type) or trusted.is_users(holder.__module__):
                present = partial(_present, None if any_name else frozenset(self.names), holder)
                self.probes.summaries.add(present, f"the attributes of {holder.__name__}")

    def reach(self, value: Any, line: Where) -> None:
        kind = type(value)
        if kind in trusted.ATOMS or kind is object or not self._is_new(value):
            return
        if trusted.is_pure(value) or kind in _FIELDS or kind is torch.Generator:
            return
        if issubclass(kind, (np.number, np.bool_)):
            return
        if issubclass(kind, Tensor):
            self.tensors.append(value)
        elif issubclass(kind, nn.Module):  # its attributes are followed where they were read
            self._class(kind, line)
        elif issubclass(kind, type):
            if not (trusted.is_users(value.__module__) or trusted.only_computes(value.__module__)):
                return self._unlisted(value, line)
            self._class(value, line)
        elif is_stand_in(value):
            self.look_only(Finding(f"draws from {_name_of(value)}", line))
        elif kind is types.FunctionType:
            self._function(value, line)
        elif kind is torch.fx.Graph:
            targets = (node.target for node in value.nodes if node.op == "call_function")
            self._reach_all((each for each in targets if each is not getattr), line)
        elif (behind := _behind(value)) is not None:
            self._has_variable |= kind is contextvars.ContextVar
            self.look_only(Finding(f"reads {_a(kind)}", line))
            self._reach_all(behind, line)
        elif is_global_draw(value):
            raise Finding(f"draws from {_name_of(value)}", line)
        elif parts := _parts(value):
            self._reach_all(parts, line)
        elif issubclass(kind, enum.Enum):
            self._class(kind, line)
            self.reach(value.value, line)
        elif kind in (*_NATIVE, types.ModuleType):
            self._unlisted(value, line)
        elif trusted.package_of(kind.__module__) != "checkmate_py":  # such as a part's own plan
            self._object(value, line)

    def _unlisted(self, value: Any, line: Where, how: str = "") -> None:
        finding = Finding(f"uses {_name_of(value)}{how}", line)
        if not trusted.has_no_effect(value):
            raise finding
        self.look_only(finding)

    def _reach_all(self, values: Iterable[Any], line: Where) -> None:
        for value in values:
            self.reach(value, line)

    def _is_new(self, holder: Any, name: str | None = None) -> bool:
        is_new = (id(holder), name) not in self._seen
        self._seen[id(holder), name] = holder
        return is_new

    def _object(self, value: Any, line: Where) -> None:
        kind = type(value)
        if not all(map(_is_open, kind.__mro__)):
            if trusted.has_no_effect(value) or self._watcher.copied(value):
                return self.look_only(Finding(f"reads {_a(kind)}", line))
            raise Finding(f"reads {_a(kind)}", line)
        self._class(kind, line)
        is_copy, attributes = id(value) in self._copies, getattr(value, "__dict__", None)
        if is_copy and any(map(_copies_itself, kind.__mro__)):
            raise Finding(f"is passed {_a(kind)} that decides how it is copied", line)
        changing = [value] if isinstance(value, trusted.CONTAINERS) else []
        if attributes or (attributes is not None and not changing):
            changing.append(attributes)
        for each in changing:
            if not (is_copy or isinstance(each, (tuple, frozenset)) or self._watcher.copied(each)):
                raise Finding(f"reads {_a(kind)} whose contents are not watched", line)
            base: Any = next(base for base in type(each).__mro__ if base in trusted.CONTAINERS)
            self._reach_all(list(base.__iter__(each)), line)
            if isinstance(each, dict):  # a wrapper has the annotations of what it wraps
                pairs = list(dict.items(each))
                self._reach_all((v for k, v in pairs if k is not _ANNOTATIONS), line)
        for owner in (each for each in kind.__mro__ if each not in trusted.BASES):
            for name, slot in vars(owner).items():
                if type(slot) is types.MemberDescriptorType:
                    read = partial(getattr, value, name, MISSING)
                    if is_copy:
                        self.reach(read(), line)
                    else:
                        self._binding(value, name, read, line)

    def _class(self, kind: type, line: Where) -> None:
        for base in kind.__mro__:
            if base in trusted.BASES or not self._is_new(base, ""):
                continue
            if not (_is_open(base) or base in _torch.FUNCTION_BASES):
                raise Finding(f"uses {_name_of(base)}", line)
            self._namespaces.append((base, line))
            if type(base) not in trusted.METACLASSES and not trusted.is_library(
                type(base).__module__
            ):
                self.look_only(Finding(f"uses {_name_of(base)}, which has a metaclass", line))
            if dataclasses.is_dataclass(base) and trusted.is_users(base.__module__):
                for each in dataclasses.fields(base):  # its generated code is not looked into
                    made = (each.default, each.default_factory)
                    self._reach_all((one for one in made if one is not dataclasses.MISSING), line)

    def _attribute(self, holder: Any, name: str, line: Where) -> None:
        value = vars(holder)[name]
        is_librarys = isinstance(holder, type) and trusted.is_library(holder.__module__)
        if is_librarys and hasattr(type(value), "__get__") and not self._has_run(value):
            return  # one of the library's own methods
        self._binding(holder, name, partial(vars(holder).get, name, MISSING), line)

    def _binding(self, holder: Any, name: str, read: Callable[[], Any], line: Where) -> None:
        """Follow a name that could come to stand for another value."""
        if self._probe(holder, name, read, line):
            self.reach(read(), line)

    def _probe(self, holder: Any, name: str, read: Callable[[], Any], line: Where) -> bool:
        """See to it that the name is guarded, and say whether it is new to us."""
        if not self._is_new(holder, name):
            return False
        if not self._watcher.watches(holder, name):
            if issubclass(type(read()), Tensor):
                cause = f"reads a tensor, {name}, from a place that is not watched"
                self.look_only(Finding(cause, line))
            if not isinstance(holder, (dict, types.CellType)):
                self._unwatched.add(name)
            self.probes.entries.add(read, name)
        return True

    def _has_run(self, value: Any) -> bool:
        """Whether this is a function of the user's that ran, or is a wrapper around one."""
        if type(value) is types.FunctionType:
            inner = vars(value).get("__wrapped__")
            return id(value.__code__) in self._ran or self._has_run(inner)
        return any(map(self._has_run, _parts(value)))

    def _librarys_function(self, function: Any, line: Where) -> None:
        """A decorator's wrapper is as good as what it wraps."""
        if trusted.may_run(function.__code__, function.__globals__):
            enclosed = map(contents, function.__closure__ or ())
            self._reach_all(filter(self._has_run, enclosed), line)
            if "__wrapped__" in vars(function):
                return self.reach(function.__wrapped__, line)
            if trusted.is_users(function.__module__) or trusted.only_computes(function.__module__):
                return None
        return self._unlisted(function, line)

    def _function(self, function: Any, line: Where) -> None:
        code, scope = function.__code__, function.__globals__
        if trusted.may_run(code, scope) or not trusted.is_users(scope.get("__name__")):
            self._librarys_function(function, line)
            return
        self._namespaces.append((function, line))
        if id(code) not in self._ran:
            return
        self.readings[id(code)] = reading = bytecode.read(code)
        first = Line(code.co_filename, code.co_firstlineno)
        for cause, place in reading.unknown:
            if cause not in bytecode.WITHOUT_EFFECT:
                raise Finding(cause, place)
            self.look_only(Finding(cause, place))
        for name, _, is_written, place in reading.attributes:
            self.names.setdefault(name, place)
            if is_written:
                self._written.setdefault(name, place)
        for path in reading.paths:
            self._path(function, path)
        for name, is_of_self, _, place in reading.attributes:
            if not trusted.is_guarded_attribute(name, is_of_self):
                if name in trusted.WAYS_OUT:
                    raise Finding(f"uses the attribute {name}", place)
                self.look_only(Finding(f"uses the attribute {name}", place))
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            if type(default) not in trusted.ATOMS and id(code) in self._late:
                raise Finding(f"has {_a(type(default))} as a default", first, "backward")
            self.reach(default, first)
        self.probes.summaries.add(partial(_DEFINITION, function), function.__qualname__)

    def _path(self, function: Any, path: bytecode.Path) -> None:
        """A Python module may be named only on the way to something inside it."""
        name, *rest = path.names
        holder: Any = function.__globals__
        read: Any = partial(holder.get, name, MISSING)
        if not path.is_global:
            holder = function.__closure__[function.__code__.co_freevars.index(name)]
            read = partial(contents, holder)
        elif name not in holder:
            self.reach(vars(builtins).get(name), path.line)
            return
        while isinstance(read(), types.ModuleType) and rest:
            self._probe(holder, name, read, path.line)
            holder, name = read(), rest.pop(0)
            if name not in vars(holder) and hasattr(type(holder), name):
                return self._unlisted(holder, path.line, f".{name}")
            if name not in vars(holder) and "__getattr__" in vars(holder):
                return self._unlisted(holder, path.line, f".{name}, which is computed")
            read = partial(vars(holder).get, name, MISSING)
        value = read()
        if isinstance(value, types.ModuleType):
            return self._unlisted(value, path.line, " as a value")
        self._binding(holder, name, read, path.line)
        if id(function.__code__) in self._late and not _is_code(value, rest):
            # The guard looks before forward, and the value may change before backward.
            self.look_only(Finding(f"reads {'.'.join(path.names)}", path.line, "backward"))


class Precaution(Audit):
    """An audit made before each of the user's functions runs. It minds only what could have an
    effect that the watcher would not undo."""

    def look_only(self, finding: Finding) -> None:
        """The audit after forward will report it."""


def _parts(value: Any) -> tuple[Any, ...]:
    """What a method, a property or a partial function is made of."""
    kind = type(value)
    if kind is types.MethodType:
        return value.__self__, value.__func__
    if kind in (staticmethod, classmethod):
        return (value.__func__,)
    if kind is property:
        return value.fget, value.fset
    if kind is partial:
        return value.func, *value.args, *value.keywords.values()
    return ()


def _behind(value: Any) -> list[Any] | None:
    """What can be had through an object that only gives access to others."""
    if type(value) is contextvars.ContextVar:
        try:
            return [value.get()]
        except LookupError:
            return []
    if type(value) is weakref.ReferenceType:
        return [value()]
    return list(value.values()) if type(value) is types.MappingProxyType else None


def _is_open(kind: type) -> bool:
    """Whether this class adds no state but attributes, and no code that we cannot observe."""
    if kind in trusted.BASES:
        return True
    is_known = trusted.is_users(kind.__module__) or trusted.is_library(kind.__module__)
    return is_known and not any(
        name.startswith("__") and isinstance(each, _NATIVE) for name, each in vars(kind).items()
    )


def _copies_itself(kind: type) -> bool:
    hooks = ("__getstate__", "__reduce__", "__reduce_ex__")
    functions = (vars(kind)[name] for name in hooks if name in vars(kind))
    return any(trusted.is_users(getattr(each, "__module__", "builtins")) for each in functions)


def _is_code(value: Any, attributes: list[str]) -> bool:
    if attributes and isinstance(value, (type, types.FunctionType)):
        return _is_code(getattr(value, attributes[0], None), attributes[1:])
    kinds = (*_CODE, types.MethodType, torch.dtype, torch.memory_format)
    return isinstance(value, kinds) or trusted.is_pure(value)


def _present(names: frozenset[str] | None, holder: Any) -> set[str]:
    """Which of `names` the holder has, or else all of its public ones."""
    if names is None:
        return {name for name in vars(holder) if not name.startswith("_")}
    return vars(holder).keys() & names


def _name_of(value: Any) -> str:
    home = getattr(value, "__module__", None)
    name = getattr(value, "__qualname__", None) or value.__name__
    return name if home in (None, "builtins") else f"{home}.{name}"


def _a(kind: type) -> str:
    is_vague = kind.__name__.islower() or kind.__name__.startswith("_")
    name = _name_of(kind) if is_vague else kind.__name__
    return f"{'an' if name.lstrip('_')[0].lower() in 'aeiou' else 'a'} {name}"
