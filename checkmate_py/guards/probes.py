"""Check, before each call, that the Python state which forward read is as it was."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from itertools import compress, repeat
from operator import call, is_, is_not
from types import CellType
from typing import Any

import torch

from .. import _torch

PLAIN = (bool, int, float, complex, str, bytes, torch.dtype, torch.device)
MISSING = object()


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

    def first_change(self, pinned: Container[int] = ()) -> str | None:
        rows = zip(self.reads, self.expected, self.labels, strict=True)
        return next((label for read, then, label in rows if not same(read(), then, pinned)), None)


@dataclass
class Watched:
    """A group of probes that are checked together. `summaries` (lengths, keys, contents) are
    compared by value, `entries` by identity first."""

    summaries: Probes = field(default_factory=Probes)
    entries: Probes = field(default_factory=Probes)

    def extend(self, other: "Watched") -> None:
        for mine, theirs in (self.summaries, other.summaries), (self.entries, other.entries):
            mine.reads += theirs.reads
            mine.expected += theirs.expected
            mine.labels += theirs.labels

    def holds_another_list(self) -> bool:
        """Whether an equal list or tuple has taken the place of one that was watched."""
        found, expected = map(call, self.entries.reads), self.entries.expected
        others = compress(expected, map(is_not, found, expected))
        return any(isinstance(then, (list, tuple)) for then in others)

    def change(self, pinned: Container[int]) -> str | None:
        summaries, entries = self.summaries, self.entries
        if list(map(call, summaries.reads)) != summaries.expected:
            return summaries.first_change()
        if all(map(is_, map(call, entries.reads), entries.expected)):
            return None
        return entries.first_change(pinned)


@dataclass
class StateGuard:
    """Checks that the Python state which forward read is as it was. Nearly all state is in `dicts`,
    whose entries need no look while their versions stand.

    `pinned` has the ids of the lists that the step hands on, for which an equal one will not do.
    Each of `checks` gives the name of something else that has changed, or None. Like them, `common`
    is about the code that ran, and not about the module that it ran for.
    """

    dicts: list[dict[Any, Any]] = field(default_factory=list)
    in_dicts: Watched = field(default_factory=Watched)
    elsewhere: Watched = field(default_factory=Watched)
    common: Watched = field(default_factory=Watched)
    pinned: set[int] = field(default_factory=set)
    checks: list[Callable[[], str | None]] = field(default_factory=list)
    _versions: list[int] | None = None

    def change(self) -> str | None:
        """The name of something that forward read and that has since changed."""
        versions = versions_of(self.dicts)
        if versions != self._versions:
            if change := self.in_dicts.change(self.pinned):
                return change
            # An edit of the new list would change no version, so it needs a look at every call.
            self._versions = None if self.in_dicts.holds_another_list() else versions
        change = self.elsewhere.change(self.pinned) or self.common.change(self.pinned)
        return change or next(filter(None, map(call, self.checks)), None)


def versions_of(dicts: list[dict[Any, Any]]) -> list[int]:
    """Numbers that change whenever these dicts do: one for each, and then their total length.

    From Python 3.12, torch gives no new version to an empty dict that `update` fills.
    """
    return [*map(_torch.dict_version, dicts), sum(map(dict.__len__, dicts))]


def contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable is not bound yet
        return MISSING


def same(a: Any, b: Any, pinned: Container[int] = ()) -> bool:
    if a is b or type(a) is not type(b) or id(b) in pinned:
        return a is b
    if isinstance(a, (tuple, list)):
        return len(a) == len(b) and all(map(same, a, b, repeat(pinned)))
    return isinstance(a, (*PLAIN, frozenset)) and a == b
