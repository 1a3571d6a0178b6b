"""Give each warning at the user's own line, and only once for a planned module or a limit."""

import contextlib
import os
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

from .errors import CheckmateWarning

_HERE = os.path.dirname(__file__)
_SOLVERS = os.path.realpath(os.path.join(_HERE, "solvers"))  # a link, in a checkout
_OURS = (_HERE + os.sep, _SOLVERS + os.sep)
_PYTHONS = (sysconfig.get_path("stdlib") + os.sep, "<frozen", "<eval_with_key>")
_INSTALLED = {"site-packages", "dist-packages"}


class Notice(NamedTuple):
    """A warning as a value. Those of one `topic` say the same thing, perhaps in other figures."""

    kind: type[CheckmateWarning]
    topic: str
    message: str


class Warner:
    """Gives the warnings of one planned module or limit, and remembers their topics."""

    def __init__(self) -> None:
        self._topics: set[str] = set()

    def warn(self, notice: Notice) -> None:
        if notice.topic not in self._topics:
            warnings.warn(notice.message, notice.kind, stacklevel=_users_level())
            self._topics.add(notice.topic)  # not if a filter has made it an error

    @contextlib.contextmanager
    def in_charge(self) -> Iterator[None]:
        """Take the warnings of code that does not know whose step it works for."""
        token = _in_charge.set(self)
        try:
            yield
        finally:
            _in_charge.reset(token)


_in_charge: ContextVar[Warner | None] = ContextVar("warner", default=None)


def warn(notice: Notice) -> None:
    (_in_charge.get() or Warner()).warn(notice)


def _users_level() -> int:
    """The caller's `stacklevel` for the innermost line of the user's, or else of a library's."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1))]
    others = [
        (level, file) for level, file in enumerate(files, start=1) if not file.startswith(_OURS)
    ]
    for level, file in others:
        if _INSTALLED.isdisjoint(file.split(os.sep)) and not file.startswith(_PYTHONS):
            return level
    return others[0][0] if others else 1
