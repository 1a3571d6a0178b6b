"""Give each warning at the user's own line, and only once for a planned module or a limit."""

import contextlib
import os
import sys
import sysconfig
import threading
import traceback
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from types import FrameType
from typing import NamedTuple

from . import threads
from .errors import CheckmateWarning

_HERE = os.path.dirname(__file__)
_SOLVERS = os.path.realpath(os.path.join(_HERE, "solvers"))  # a link, in a checkout
_OURS = (_HERE + os.sep, _SOLVERS + os.sep)
_PYTHONS = (sysconfig.get_path("stdlib") + os.sep, "<frozen", "<eval_with_key>")
_INSTALLED = {"site-packages", "dist-packages"}
_CLEARLY_MORE = 1.05


class Notice(NamedTuple):
    """A warning as a value. Those of one `topic` say the same thing, perhaps in other figures.

    One that says how much memory was taken has `taken_bytes`, and comes again if that has grown.
    """

    kind: type[CheckmateWarning]
    topic: str
    message: str
    taken_bytes: int = 0


class Warner:
    """Gives the warnings of one planned module or limit, and remembers their topics."""

    def __init__(self) -> None:
        self._told: dict[tuple[type[CheckmateWarning], str], int] = {}

    def warn(self, notice: Notice) -> None:
        key = notice.kind, notice.topic
        told = self._told.get(key)
        if told is None or notice.taken_bytes > _CLEARLY_MORE * told:
            frame = _users_frame()
            place = frame.f_code.co_filename, frame.f_lineno
            module = frame.f_globals.get("__name__") or "<string>"  # None would lose the warning
            registry = frame.f_globals.setdefault("__warningregistry__", {})
            warnings.warn_explicit(notice.message, notice.kind, *place, module, registry)
            self._told[key] = notice.taken_bytes  # not if a filter has made it an error

    def forget(self, kind: type[CheckmateWarning]) -> None:
        """Those of this kind were hidden from the user, as in a trial step, and may come again."""
        self._told = {key: told for key, told in self._told.items() if key[0] is not kind}

    @contextlib.contextmanager
    def in_charge(self) -> Iterator[None]:
        """Take the warnings of code that does not know whose step it works for."""
        token = _in_charge.set(self)
        try:
            yield
        finally:
            _in_charge.reset(token)


_in_charge: ContextVar[Warner | None] = ContextVar("warner", default=None)


def current_warner() -> Warner:
    return _in_charge.get() or Warner()


def warn(notice: Notice) -> None:
    current_warner().warn(notice)


def _users_frame() -> FrameType:
    """The innermost of the user's own, or else of a library's.

    On a GPU backward has a thread of its own, while the user's waits at the line that started it.
    """
    tops = sys._getframe(), threads.frames().get(threading.main_thread().ident or 0)
    frames = [frame for top in filter(None, tops) for frame, _ in traceback.walk_stack(top)]
    others = [each for each in frames if not each.f_code.co_filename.startswith(_OURS)]
    for frame in others:
        file = frame.f_code.co_filename
        if _INSTALLED.isdisjoint(file.split(os.sep)) and not file.startswith(_PYTHONS):
            return frame
    return (others or frames)[0]
