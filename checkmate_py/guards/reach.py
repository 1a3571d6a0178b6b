"""Find the state that running code can name: globals, closures, classes and what those hold.

No read of these can be observed, so we take them from the bytecode of each function as it starts.
Every branch counts, taken or not. The walk runs none of the code of what it finds.
"""

import contextvars
import functools
import gc
import importlib.util
import sys
import threading
import types
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from . import bytecode, trusted
from .generators import is_generator, is_global_draw, is_stand_in
from .probes import MISSING, contents

LRU_CACHE: Any = type(functools.cache(print))
GLOBALS = object()
_DEPTH = 5
_IMMUTABLE_TYPE = 1 << 8
_LASTING = (type, types.ModuleType, LRU_CACHE)
_SEQUENCES: tuple[Any, ...] = (tuple, list, set, frozenset, deque)
_OPEN = (types.SimpleNamespace, threading.local)
_WRAPPED = {
    types.MethodType: ("__self__", "__func__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    functools.partial: ("func", "args", "keywords"),
}


class Started(NamedTuple):
    """A function that has begun to run.

    `enclosed` has the modules and classes among its outer variables. Others may belong to one call,
    and are followed only if the function is itself found by name.
    """

    code: types.CodeType
    scope: dict[str, Any]
    enclosed: dict[str, Any]

    @classmethod
    def of(cls, frame: types.FrameType) -> "Started":
        outer = ((name, frame.f_locals.get(name)) for name in frame.f_code.co_freevars)
        lasting = {name: value for name, value in outer if issubclass(type(value), _LASTING)}
        return cls(frame.f_code, frame.f_globals, lasting)


class Trail(NamedTuple):
    """How a value was reached. `in_library` says that a library holds it, and not the user."""

    label: str
    in_library: bool
    depth: int = _DEPTH

    def to(self, name: object) -> "Trail":
        step = f".{name}" if isinstance(name, str) else "[...]"
        return Trail(self.label + step, self.in_library, self.depth - 1)


@dataclass(eq=False)
class Place:
    """A dict, a list, a set or a cell that code can read, and what was in it when it was found.

    Attributes:
        owner: The class or object whose attributes it has, or GLOBALS for those of a module.
        names: The keys that code names, or None if any may be read.
        is_filled: Whether the code adds entries itself, as it does to a cache.
    """

    held: Any
    before: Any
    route: Trail
    owner: Any = None
    names: set[str] | None = None
    is_filled: bool = False


@dataclass
class Reach:
    """All that the functions which were `add`ed can name.

    Attributes:
        attributes: The names that any of them uses as an attribute, of whatever object.
        functions: Those of them that were found by name.
        variables: The context variables and thread-local objects.
    """

    started: list[Started] = field(default_factory=list)
    attributes: set[str] = field(default_factory=set)
    places: dict[int, Place] = field(default_factory=dict)
    functions: list[tuple[types.FunctionType, Trail]] = field(default_factory=list)
    variables: list[tuple[Any, Trail]] = field(default_factory=list)
    generators: list[tuple[Any, Trail]] = field(default_factory=list)
    lru_caches: list[Any] = field(default_factory=list)
    classes: list[type] = field(default_factory=list)
    _roots: list[tuple[Any, str]] = field(default_factory=list)
    _seen: dict[tuple[int, bool], Any] = field(default_factory=dict)
    _objects: list[Place] = field(default_factory=list)
    _codes: set[int] = field(default_factory=set)
    _waiting: dict[int, list[tuple[Any, Trail]]] = field(default_factory=lambda: defaultdict(list))

    def again(self) -> "Reach":
        """What the same code can name now."""
        fresh = Reach()
        fresh.name(self.attributes)
        for started in self.started:
            fresh.add(started)
        for kind in self.classes:
            fresh.add_class(kind)
        for value, label in self._roots:
            fresh.add_value(value, label)
        return fresh

    def add(self, started: Started) -> None:
        self.started.append(started)
        self._codes.add(id(started.code))
        mentions = bytecode.mentions(started.code)
        self.name(mentions.attributes)
        self._globals(started.scope, mentions.assigned)
        for function, route in self._waiting.pop(id(started.code), ()):
            self._function(function, route)
        for chain in mentions.chains:
            self._chain(started, chain)

    def name(self, attributes: Iterable[str]) -> None:
        """Bytecode does not say whose attribute is read, so each counts for every object."""
        new = set(attributes) - self.attributes
        self.attributes |= new
        if new:
            for place in list(self._objects):
                self._follow_entries(place, place.before.keys() & new)

    def add_value(self, value: Any, label: str) -> None:
        """Follow something that the user holds."""
        self._roots.append((value, label))
        self.follow(value, Trail(label, False))

    def add_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if id(base) in self._codes or base.__flags__ & _IMMUTABLE_TYPE:
                continue
            self._codes.add(id(base))
            self.classes.append(base)
            if trusted.is_followed(home := vars(base).get("__module__")):
                (table,) = gc.get_referents(vars(base))  # the dict behind the read-only view
                self._attributes_of(base, table, Trail(base.__name__, trusted.is_library(home)))

    def _chain(self, started: Started, chain: bytecode.Chain) -> None:
        name, *rest = chain.names
        if chain.root == "global":
            value, route = self._global(started.scope, name)
        elif chain.root == "enclosed":
            value, route = started.enclosed.get(name), Trail(name, False)
        else:
            value, route = _imported(name, started.scope), Trail(name, False)
        while rest and issubclass(type(value), types.ModuleType):
            if not trusted.is_followed(_table_of(value).get("__name__")):
                return
            value, route = self._global(_table_of(value), rest.pop(0))
        if issubclass(type(value), types.ModuleType):
            self._globals(_table_of(value), bytecode.mentions(started.code).assigned)
        if not (chain.root == "global" and is_global_draw(value)):  # that one is diverted
            self.follow(value, route)
        if chain.is_filled and not rest and id(value) in self.places:
            self.places[id(value)].is_filled = True

    def _globals(self, scope: dict[str, Any], names: Iterable[str]) -> Place:
        """We note only `names`: a copy of all would keep a script's last batch alive."""
        if id(scope) not in self.places:
            home = str(scope.get("__name__"))
            route = Trail(home, trusted.is_guarded_library(home))
            self.places[id(scope)] = Place(scope, {}, route, GLOBALS, set())
        place = self.places[id(scope)]
        for name in names:
            place.before.setdefault(name, scope.get(name, MISSING))
        return place

    def _global(self, scope: dict[str, Any], name: str) -> tuple[Any, Trail]:
        place = self._globals(scope, [name])
        if place.names is not None:
            place.names.add(name)
        return place.before[name], place.route.to(name)

    def follow(self, value: Any, route: Trail) -> None:
        kind = type(value)
        if kind in trusted.ATOMS or route.depth < 0 or (id(value), route.in_library) in self._seen:
            return
        self._seen[id(value), route.in_library] = value
        if issubclass(kind, type):
            self.add_class(value)
        elif kind is types.FunctionType:
            if not is_stand_in(value):
                self._function(value, route)
        elif kind is LRU_CACHE:
            self.lru_caches.append(value)
            self.follow(vars(value).get("__wrapped__"), route)
        elif is_generator(value):
            self.generators.append((value, route))
        elif kind in _WRAPPED:
            for name in _WRAPPED[kind]:
                self.follow(getattr(value, name), route)
        elif kind is contextvars.ContextVar:
            self.variables.append((value, route))
        elif not issubclass(kind, types.ModuleType):
            self.add_class(kind)
            if not issubclass(kind, (Tensor, nn.Module)):  # a module's reads are observed
                self._container(value, route)
                self._object(value, route)

    def _function(self, function: Any, route: Trail) -> None:
        """What a function holds counts only once it runs, and what it wraps may run without it."""
        self.follow(vars(function).get("__wrapped__"), route)
        code = function.__code__
        if id(code) not in self._codes:
            self._waiting[id(code)].append((function, route))
            return
        in_library = route.in_library or trusted.is_library(function.__globals__.get("__name__"))
        route = Trail(function.__qualname__, in_library)
        self.functions.append((function, route))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._place(cell, contents(cell), route.to(name))
            self.follow(contents(cell), route.to(name))
        for each in function.__defaults__, function.__kwdefaults__:
            self.follow(each, route)
        if vars(function):
            self._attributes_of(function, vars(function), route)

    def _container(self, value: Any, route: Trail) -> None:
        kind = type(value)
        if issubclass(kind, dict):
            place = self._place(value, dict(list(dict.items(value))), route)
            self._follow_entries(place, place.before)
        elif base := next((each for each in _SEQUENCES if issubclass(kind, each)), None):
            items = list(base.__iter__(value))
            if base not in (tuple, frozenset):
                self._place(value, items, route)
            if base not in (set, frozenset):  # these are asked only what they contain
                for item in items:
                    self.follow(item, route.to(None))

    def _object(self, value: Any, route: Trail) -> None:
        kind = type(value)
        if not (issubclass(kind, _OPEN) or trusted.is_followed(kind.__module__)):
            return
        if issubclass(kind, threading.local):
            self.variables.append((value, route))
            table = threading.local.__getattribute__(value, "__dict__")
            self._attributes_of(value, table, route._replace(in_library=False))
        elif kind.__dictoffset__:
            self._attributes_of(value, _table_of(value), route)

    def _attributes_of(self, owner: Any, table: dict[str, Any], route: Trail) -> None:
        place = self._place(table, dict(table), route)
        place.owner, place.names = owner, self.attributes
        self._objects.append(place)
        special = filter(is_special, place.before) if isinstance(owner, type) else ()
        self._follow_entries(place, self.attributes.intersection(place.before).union(special))

    def _follow_entries(self, place: Place, keys: Iterable[Any]) -> None:
        for key in keys:
            if type(value := place.before[key]) not in trusted.ATOMS:
                is_method = place.owner is not None and is_special(key)
                if not is_method or hasattr(type(value), "__get__"):
                    self.follow(value, place.route.to(key))

    def _place(self, held: Any, before: Any, route: Trail) -> Place:
        place = self.places.setdefault(id(held), Place(held, before, route))
        if route.in_library and not place.route.in_library:
            place.route = route
        return place


def is_special(name: object) -> bool:
    """Whether Python itself may look this attribute up, though no code names it."""
    return isinstance(name, str) and name.startswith("__") and name.endswith("__")


def _table_of(value: Any) -> dict[str, Any]:
    """`vars(value)`, past any `__getattribute__` of its class."""
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:  # a native class need not show its dict
        return {}


def _imported(name: str, scope: dict[str, Any]) -> Any:
    """The module that an import inside a function gives, if it has been loaded."""
    try:
        return sys.modules.get(importlib.util.resolve_name(name, scope.get("__package__")))
    except ImportError:  # so the import itself fails too, if it is ever run
        return None
