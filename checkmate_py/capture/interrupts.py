"""Hold Ctrl-C back during capture, until a point from which capture can unwind cleanly.

Python raises `KeyboardInterrupt` wherever it happens to be. In a callback from torch's C++ that
can abort the process, and in our own bookkeeping it leaves a patch or a write half undone.
"""

import _thread
import contextlib
import inspect
import os
import signal
import threading
import time
import types
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NoReturn, TypeVar

import torch

T = TypeVar("T")

_STUCK_SECONDS = 0.25  # with no safe point for this long, the user's own code is stopped
_DESPERATE_SECONDS = 10.0  # and after this long, any code that forward or backward runs
_POLL_SECONDS = 0.02

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
# Nothing that these call is safe to stop: they run under torch's C++, or set up or restore state.
_DELICATE_FUNCTIONS = ("__torch_dispatch__", "__del__", "__enter__", "__exit__")
_DELICATE_FILES = (
    os.path.join(_TORCH, "_subclasses", ""),
    os.path.join(_TORCH, "fx", "experimental", ""),
    os.path.join(_OURS, "guards", "state.py"),
    os.path.join(_OURS, "capture", "recorder.py"),
    "<frozen importlib",
)


class _Unwind(KeyboardInterrupt):
    """Leaves the capture, so that the real handler runs with everything put back."""


class _Deferral:
    """Stands in for the handler of SIGINT."""

    def __init__(self) -> None:
        self.pending_since: float | None = None
        self.is_unwinding = False
        self.entry: types.FrameType | None = None  # the frame that runs the user's code, if any

    def __call__(self, number: int, frame: types.FrameType | None) -> None:
        if self.pending_since is None:
            self.pending_since = time.monotonic()
        waited = time.monotonic() - self.pending_since
        if self.entry is None or frame is None or waited < _STUCK_SECONDS:
            return
        is_users = not frame.f_code.co_filename.startswith((_OURS, _TORCH))
        if waited > _DESPERATE_SECONDS or (is_users and not self.is_delicate(frame)):
            self.unwind()

    def unwind(self) -> NoReturn:
        """Forward's `finally` blocks then get time to run, before it counts as stuck again."""
        self.pending_since, self.is_unwinding = time.monotonic(), True
        raise _Unwind

    def is_delicate(self, frame: types.FrameType | None) -> bool:
        while frame is not None and frame is not self.entry:
            code = frame.f_code
            if code.co_name in _DELICATE_FUNCTIONS or code.co_filename.startswith(_DELICATE_FILES):
                return True
            frame = frame.f_back
        return frame is None

    def remind(self, done: threading.Event, thread: int) -> None:
        """Signal again, since a forward that is stuck comes to no safe point."""
        while not done.wait(_POLL_SECONDS):
            since = self.pending_since
            if since is None or time.monotonic() - since < _STUCK_SECONDS:
                continue
            if hasattr(signal, "pthread_kill"):  # this also wakes a sleep or a wait for a lock
                signal.pthread_kill(thread, signal.SIGINT)
            else:
                _thread.interrupt_main()


_deferral: ContextVar[_Deferral | None] = ContextVar("deferral", default=None)


def deferred(work: Callable[[], T]) -> T:
    """Run `work`, which Ctrl-C stops only at a `safe_point` or while it is `stoppable`.

    The handler of SIGINT runs once `work` has unwound, and so never sees fake tensors or a
    half-changed module. If it returns, `work` starts again.
    """
    while True:
        handler = signal.getsignal(signal.SIGINT)
        in_main = threading.current_thread() is threading.main_thread()
        if not in_main or not callable(handler) or isinstance(handler, _Deferral):
            return work()
        deferral = _Deferral()
        try:
            with _standing_in(deferral):
                return work()
        except _Unwind:  # in here, a traceback also shows where forward was stopped
            deferral.pending_since = None
            handler(signal.SIGINT, inspect.currentframe())
        finally:
            if deferral.pending_since is not None:
                handler(signal.SIGINT, inspect.currentframe())


@contextlib.contextmanager
def _standing_in(deferral: _Deferral) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, deferral))
        stack.callback(_deferral.reset, _deferral.set(deferral))
        done = threading.Event()
        arguments = done, threading.get_ident()
        reminder = threading.Thread(target=deferral.remind, args=arguments, daemon=True)
        reminder.start()
        stack.callback(reminder.join)
        stack.callback(done.set)
        yield


def safe_point(*_: object) -> None:
    """Stop here if Ctrl-C was pressed. It takes any arguments, so that it can be a hook."""
    deferral = _deferral.get()
    if deferral is None or deferral.pending_since is None or deferral.is_unwinding:
        return
    if not deferral.is_delicate(inspect.currentframe()):
        deferral.unwind()


def stoppable(users_code: Callable[[], T]) -> T:
    """Run code that may never come to a safe point, such as a forward that loops in Python."""
    deferral = _deferral.get()
    if deferral is None:
        return users_code()
    outer, deferral.entry = deferral.entry, inspect.currentframe()
    try:
        return users_code()
    finally:
        deferral.entry = outer
