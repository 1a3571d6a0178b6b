"""Tell what forward has written during a capture from what another thread has.

No write to a list or a dict can be observed. But we know all the code that ran on this thread, so a
change is another thread's if there is one, and none of that code has a way to make it.
"""

from collections.abc import Sequence
from types import FrameType
from typing import Any

from ..ir import streams
from . import bytecode, trusted
from .reach import Started

_BY_COMPUTED_NAME = frozenset(
    {"__delattr__", "__dict__", "__setattr__", "delattr", "globals", "setattr", "vars"}
)


def is_alone() -> bool:
    """Whether this is the only thread that runs Python, apart from any that we have started."""
    return all(map(_is_ours, streams.other_threads().values()))


def _is_ours(frame: FrameType | None) -> bool:
    outermost = "checkmate_py"
    while frame:
        if (home := frame.f_globals.get("__name__")) != "threading":
            outermost = trusted.package_of(home)
        frame = frame.f_back
    return outermost == "checkmate_py"


class Writer:
    """What the functions that have `started` may have written. With none known, that is anything.

    A library is taken to edit only the containers that it names, and the user's code any.
    """

    def __init__(self, started: Sequence[Started]) -> None:
        self._is_anything = not started
        self._assigned: set[str] = set()
        self._edits: set[str] = set()
        self._named_by_libraries: set[str] = set()
        for code, scope, _ in started:
            mentions = bytecode.mentions(code)
            self._assigned |= mentions.assigned
            if trusted.is_library(scope.get("__name__")):
                self._named_by_libraries |= mentions.attributes
            else:
                self._edits |= mentions.edits
                self._is_anything |= not _BY_COMPUTED_NAME.isdisjoint(code.co_names)

    def may_assign(self, name: str) -> bool:
        """Whether it may have set an attribute or a variable of this name."""
        return self._is_anything or name in self._assigned

    def may_edit(self, container: Any, label: str) -> bool:
        """`label` is the path by which the container was reached."""
        name = label.rpartition(".")[2].partition("[")[0]
        is_open = self._is_anything or name in self._named_by_libraries
        return is_open or any(hasattr(type(container), each) for each in self._edits)
