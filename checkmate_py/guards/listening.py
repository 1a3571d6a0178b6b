"""Report each Python function that starts on this thread, beside any profiler or debugger."""

import contextlib
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

OnStart = Callable[[FrameType], bool]
"""It is given each frame as it starts. True means that this code never needs to be reported again,
in any later capture either."""

_SPARE_TOOLS = (3, 4)  # the ids of `sys.monitoring` that are not set aside for another use
# The first is the cheaper, since it is not told of returns or of calls into C.
_HOOKS = ((sys.gettrace, sys.settrace), (sys.getprofile, sys.setprofile))


class Listener:
    """Reports each Python function that starts on this thread. `has_missed` says that others had
    taken all of Python's hooks, or took ours meanwhile."""

    def __init__(self) -> None:
        self.has_missed = False
        self._on_start: OnStart | None = None
        self._hook: tuple[Any, Any] | None = None

    @contextlib.contextmanager
    def listening(self, on_start: OnStart) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if gc.isenabled():  # a collection would run the finalizers of unrelated objects
                stack.callback(gc.enable)
                gc.disable()
            stack.callback(setattr, self, "_on_start", None)
            self._on_start = on_start
            stack.enter_context(self._monitored() if hasattr(sys, "monitoring") else self._hooked())
            yield

    def unobserved(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function` at full speed. Nearly all of a capture's calls are in fake kernels."""
        on_start, self._on_start = self._on_start, None
        hook = self._hook if on_start and self._hook and self._hook[0]() == self._on_event else None
        try:
            if hook:
                hook[1](None)
            return function(*args)
        finally:
            self._on_start = on_start
            if hook and hook[0]() is None:
                hook[1](self._on_event)

    @contextlib.contextmanager
    def _monitored(self) -> Iterator[None]:
        monitoring, thread = vars(sys)["monitoring"], threading.get_ident()
        tool = next((each for each in _SPARE_TOOLS if monitoring.get_tool(each) is None), None)

        def on_event(code: CodeType, offset: int) -> Any:
            if self._on_start is None or threading.get_ident() != thread:
                return None
            return monitoring.DISABLE if self._on_start(sys._getframe(1)) else None

        if tool is None:
            self.has_missed = True
            yield
            return
        monitoring.use_tool_id(tool, "checkmate_py")
        try:
            monitoring.register_callback(tool, monitoring.events.PY_START, on_event)
            monitoring.set_events(tool, monitoring.events.PY_START)
            yield
        finally:
            monitoring.set_events(tool, 0)
            monitoring.register_callback(tool, monitoring.events.PY_START, None)
            monitoring.free_tool_id(tool)

    @contextlib.contextmanager
    def _hooked(self) -> Iterator[None]:
        """Python 3.11 has two hooks. One that native code has set cannot be chained or put back,
        so we take only one that is free."""
        self._hook = next((hook for hook in _HOOKS if hook[0]() is None), None)
        if self._hook is None:
            self.has_missed = True
            yield
            return
        current, install = self._hook
        try:
            install(self._on_event)
            yield
        finally:
            self._hook = None
            if current() == self._on_event:
                install(None)
            else:
                self.has_missed = True

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "call" and self._on_start:
            self._on_start(frame)
