"""Check, before each call, that all which the libraries' code can name is as it was.

That covers a function or a method that is replaced, a registry, and a setting kept in Python.
Nearly all of it is in dicts, which need no look while their versions stand.
"""

import contextvars
import threading
import types
from collections.abc import Callable
from functools import partial
from itertools import compress, count
from operator import attrgetter, call, is_not
from typing import Any

from torch import Tensor

from . import trusted
from .probes import MISSING, Probes, same, versions_of
from .reach import GLOBALS, Place, Reach, is_special
from .undoing import differs

_DEFINITION = attrgetter("__code__", "__defaults__")
_CONTENTS = vars(types.CellType)["cell_contents"].__get__
# Transformers has a list in it for each kind of output that is wanted, and no dict outside a model.
_COLLECTOR = "output_collector"
_MOST_NAMESPACES = 1024
_HIDDEN = object()  # what is behind a patch that does not say what it replaces
# Their patches change no result. The first use of `torch.compile` wraps `Module.__init__`.
_PATCHERS = ("checkmate_py.", "torch._dynamo.")


class LibraryGuard:
    """Checks that all which the libraries' code can name is as it was at capture."""

    def __init__(self, during: Reach, reach: Reach) -> None:
        """`during` was found as forward ran, and `reach` afterwards, when the sandbox's patches
        were gone and whatever a library sets up on first use was there."""
        self._classes = {*reach.classes, *map(type.__repr__, reach.classes)}
        self._tables: list[_Table] = []
        self._others = Probes()
        for place in reach.places.values():
            if place.route.in_library:
                self._add(place, during.places.get(id(place.held)))
        scratch = {id(each) for table in self._tables for each in table.scratch}
        self._tables = [table for table in self._tables if id(table.entries) not in scratch]
        for variable, route in reach.variables:
            if route.in_library:
                self._others.add(_reader_of(variable, reach.attributes), route.label)
        self._functions = [function for function, route in reach.functions if route.in_library]
        self._definitions = list(map(_DEFINITION, self._functions))
        self._dicts = [table.entries for table in self._tables]
        self._versions: list[int | None] = [None] * (len(self._dicts) + 1)

    def _add(self, place: Place, earlier: Place | None) -> None:
        held, label = place.held, place.route.label
        if isinstance(held, dict):
            self._tables.append(_Table(place, earlier.before if earlier else {}, self._classes))
        elif isinstance(held, types.CellType):
            is_counter = earlier is not None and _counts(earlier.before, place.before)
            if not is_counter and place.before is not MISSING:
                self._others.add(partial(_CONTENTS, held), label)
        elif isinstance(held, set):
            if not place.is_filled:
                self._others.add(partial(frozenset(held).__eq__, held), label)
        elif earlier is None or same(earlier.before, place.before):  # or else it is a log
            self._others.add(partial(list, held), label)

    def change(self) -> str | None:
        """The name of something that has changed."""
        versions = versions_of(self._dicts)
        if versions != self._versions:
            for index, table in enumerate(self._tables):
                if versions[index] != self._versions[index] or table.was_empty:
                    if change := table.change():
                        return change
                    self._versions[index] = None if table.holds_a_copy else versions[index]
            self._versions[-1] = versions[-1]
        definitions = list(map(_DEFINITION, self._functions))
        if definitions != self._definitions:
            rows = zip(self._functions, definitions, self._definitions, strict=True)
            return next(function.__qualname__ for function, now, then in rows if now != then)
        others = self._others
        found = list(map(call, others.reads))
        differing = compress(count(), map(is_not, found, others.expected))
        changed = (i for i in differing if not _is_copy(found[i], others.expected[i]))
        return next(map(others.labels.__getitem__, changed), None)


class _Table:
    """The entries of one dict that matter.

    Attributes:
        holds_a_copy: Whether an equal container has taken the place of a guarded one. An edit of
            it would change no version that we know.
        was_empty: Whether it was, so that it may be filled under the same version.
        scratch: The empty dicts that forward has put in it. Any later run may fill one and replace
            it, so we ask only that an empty one be there.
    """

    def __init__(self, place: Place, earlier: dict[Any, Any], classes: set[Any]) -> None:
        self.entries, self.holds_a_copy = place.held, False
        self._label, self._owner, self._names = place.route.label, place.owner, place.names
        self._is_cache, self._classes = place.is_filled, classes
        now = place.before
        self._counters = {key for key in now if _counts(earlier.get(key), now[key])}
        self.was_empty = not dict.__len__(self.entries)
        self._accepted: list[Any] = []  # a namespace's keys and values, when they last passed
        self._expected, self.scratch = self._present(self._copy()), []
        for key, value in self._expected.items():
            if type(value) is dict and not value and earlier.get(key) is not value:
                self._expected[key] = {}
                self.scratch.append(value)

    def _copy(self) -> dict[Any, Any]:
        return dict(list(dict.items(self.entries)))

    def _present(self, entries: dict[Any, Any]) -> dict[Any, Any]:
        keys = entries.keys() - self._counters
        if self._names is None:
            return {key: entries[key] for key in keys}
        named = keys & self._names
        if isinstance(self._owner, type):
            special = set(filter(is_special, keys))
            named -= special  # Python keeps notes under such names, as for `copy`
            named.update(key for key in special if hasattr(type(entries[key]), "__get__"))
        return {key: _unpatched(self._owner, key, entries[key]) for key in named}

    def change(self) -> str | None:
        if self.was_empty and not dict.__len__(self.entries):
            return None
        # Our patches give a table of torch's a new version in every step, and leave it the same.
        is_code = isinstance(self._owner, type) or self._owner is GLOBALS
        found = _contents(self.entries) if is_code else []
        if found and not self.holds_a_copy and found is self._accepted:
            return None
        present, expected, self._accepted = self._present(self._copy()), self._expected, []
        self.holds_a_copy = False
        for key in expected | present:
            now, then = present.get(key, MISSING), expected.get(key, MISSING)
            if now is then or now is _HIDDEN:
                continue
            if _is_copy(now, then):
                self.holds_a_copy |= isinstance(now, (list, dict, set))
            elif then is not MISSING or not self._may_gain(key, now):
                return f"{self._label}.{key}" if isinstance(key, str) else self._label
        self._accepted = found
        return None

    def _may_gain(self, key: Any, value: Any) -> bool:
        """Whether a new entry is about a class that the step does not use, or is only what a
        lookup would have imported or computed anyway."""
        is_class = isinstance(key, type) or (isinstance(key, str) and key.startswith("<class "))
        if is_class and key not in self._classes:
            return True
        if self._owner is not GLOBALS:
            return self._is_cache and not isinstance(value, Tensor)
        if isinstance(value, (type, types.FunctionType)):
            return value.__name__ == key and trusted.is_library(value.__module__)
        return isinstance(value, types.ModuleType)


_namespaces: dict[int, tuple[Any, list[int], list[Any]]] = {}


def _contents(namespace: dict[Any, Any]) -> list[Any]:
    """Its keys and values, as one and the same list for all guards while those are the same."""
    _, then, known = _namespaces.get(id(namespace), (None, [], []))
    if (now := versions_of([namespace])) != then:
        found = [*namespace, *namespace.values()]
        known = found if differs(found, known) else known
        if len(_namespaces) >= _MOST_NAMESPACES:
            _namespaces.clear()
        _namespaces[id(namespace)] = namespace, now, known
    return known


def _counts(before: Any, after: Any) -> bool:
    """Whether forward itself moved this number on, so that it is a counter and no setting."""
    return type(before) is type(after) is int and before != after


def _is_copy(now: Any, then: Any) -> bool:
    if type(now) is type(then) is dict:
        return now.keys() == then.keys() and all(same(now[key], then[key]) for key in now)
    if type(now) is type(then) and type(now) in (set, types.MethodType):
        return now == then
    return same(now, then)


def _unpatched(owner: Any, name: str, value: Any) -> Any:
    """The entry as it would be without our own patches, which come and go."""
    if type(value) in (classmethod, staticmethod):
        value = value.__func__
    if not _is_patch(value):
        return value
    while _is_patch(value):
        value = getattr(value, "__wrapped__", _HIDDEN)
    if not isinstance(owner, type):
        return value
    if value == getattr(super(owner, owner), name, MISSING):
        return MISSING
    return value.__func__ if type(value) is types.MethodType else value


def _is_patch(value: Any) -> bool:
    """It is a function, or else a descriptor that keeps what it replaces."""
    kind = type(value)
    if kind is types.FunctionType:
        return str(value.__globals__.get("__name__")).startswith(_PATCHERS)
    is_ours = trusted.package_of(kind.__module__) == "checkmate_py"
    return is_ours and hasattr(kind, "__get__") and "__wrapped__" in vars(value)


def _reader_of(variable: Any, names: set[str]) -> Callable[[], Any]:
    """For what a context variable or a thread-local object holds for the caller."""
    if isinstance(variable, contextvars.ContextVar):
        if variable.name == _COLLECTOR:
            return lambda: list(variable.get(None) or ())
        return partial(variable.get, None)

    def read() -> list[Any]:
        table = threading.local.__getattribute__(variable, "__dict__")
        return [(name, table[name]) for name in sorted(names.intersection(table))]

    return read
