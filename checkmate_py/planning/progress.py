"""A status line for long planning, on a terminal only."""

import contextlib
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar

_QUIET_SECONDS = 2.0
_REFRESH_SECONDS = 0.5
_ERASE = "\r\x1b[K"

_listener: ContextVar[Callable[[str], None] | None] = ContextVar("progress", default=None)


def report(activity: str) -> None:
    """Say what planning is doing now."""
    if listener := _listener.get():
        listener(activity)


@contextlib.contextmanager
def shown() -> Iterator[None]:
    """Show the latest report once the work inside has lasted a while, and erase it at the end."""
    stream = sys.stderr
    if _listener.get() or stream is None or not stream.isatty():
        yield
        return
    latest, start, done = {"activity": "planning"}, time.monotonic(), threading.Event()

    def draw() -> None:
        if done.wait(_QUIET_SECONDS):
            return
        while not done.is_set():
            line = f"checkmate_py, {time.monotonic() - start:.0f} s: {latest['activity']}"
            stream.write(_ERASE + line[: shutil.get_terminal_size().columns - 1])
            stream.flush()
            done.wait(_REFRESH_SECONDS)
        stream.write(_ERASE)
        stream.flush()

    painter = threading.Thread(target=draw, daemon=True)
    token = _listener.set(lambda activity: latest.update(activity=activity))
    painter.start()
    try:
        yield
    finally:
        done.set()
        painter.join()
        _listener.reset(token)
