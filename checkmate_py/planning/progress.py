"""Show what long planning is doing, through tqdm: on a terminal, in a notebook or in a log."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, TextIO

import tqdm

from ..ir import streams

CAPTURING = "capturing the step"
"""Nothing is drawn between this report and the next. A capture watches what the user's code can
reach, which may be `sys.stderr` or tqdm, and would take our drawing for that code's effect."""

_QUIET_SECONDS = 2.0
_REFRESH_SECONDS = 0.5
_LOG_SECONDS = 30.0


class _Line(tqdm.tqdm):
    """A tqdm that leaves the process as it was: it starts no monitor thread, which would never
    end, and takes no lock of `multiprocessing`, which would fix the start method."""

    monitor_interval = 0
    _lock = tqdm.std.TqdmDefaultWriteLock.th_lock


class _Log:
    """Turns a status line that tqdm writes over itself into whole lines."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> None:
        if line := text.strip():
            self._stream.write(line + "\n")
            self._stream.flush()


class _Painter(threading.Thread):
    """Draws the latest report, since planning can spend a long time between two."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__(name=streams.PROGRESS_THREAD, daemon=True)
        self.done, self._drawing = threading.Event(), threading.Lock()
        self._activity, self._start = "planning", time.monotonic()
        self._line: _Line | None = None
        self._options: dict[str, Any] = {"file": stream, "position": 0}
        self._seconds = _REFRESH_SECONDS
        if getattr(stream, "isatty", bool)():  # only there can it go below the user's own bars
            self._options = {"file": stream, "dynamic_ncols": True}
        elif "ipykernel" not in sys.modules:
            self._options["file"], self._seconds = _Log(stream), _LOG_SECONDS

    def report(self, activity: str) -> None:
        with self._drawing:
            self._activity = activity

    def run(self) -> None:
        seconds = _QUIET_SECONDS
        while not self.done.wait(seconds):
            with self._drawing:
                seconds = _REFRESH_SECONDS
                if self._activity != CAPTURING:
                    self._draw()
                    seconds = self._seconds
        if self._line is not None:
            self._line.close()

    def _draw(self) -> None:
        text = f"checkmate_py, {time.monotonic() - self._start:.0f} s: {self._activity}"
        if self._line is None:
            self._line = _Line(desc=text, bar_format="{desc}", leave=False, **self._options)
        else:
            self._line.set_description_str(text)


_painter: ContextVar[_Painter | None] = ContextVar("progress", default=None)


def report(activity: str) -> None:
    """Say what planning is doing now."""
    if painter := _painter.get():
        painter.report(activity)


@contextlib.contextmanager
def shown() -> Iterator[None]:
    """Show the latest report once the work inside has lasted a while, and erase it at the end."""
    if _painter.get() or sys.stderr is None or getattr(sys.stderr, "closed", False):
        yield
        return
    painter = _Painter(sys.stderr)
    token = _painter.set(painter)
    try:
        painter.start()
        yield
    finally:
        painter.done.set()
        _painter.reset(token)
        if painter.is_alive():
            painter.join()
