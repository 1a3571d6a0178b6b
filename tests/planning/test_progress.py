import io
import threading

import pytest

from checkmate_py.planning import progress


class Screen(io.StringIO):
    def __init__(self, terminal):
        super().__init__()
        self.terminal, self.drawn = terminal, threading.Event()

    def isatty(self):
        return self.terminal

    def flush(self):
        if "searching" in self.getvalue():
            self.drawn.set()


@pytest.mark.parametrize("terminal", [True, False])
def test_long_planning_shows_on_a_terminal_only(terminal, monkeypatch):
    screen = Screen(terminal)
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    with progress.shown():
        progress.report("searching")
        assert screen.drawn.wait(30 if terminal else 0.1) == terminal
    assert screen.getvalue().endswith("\r\x1b[K") if terminal else not screen.getvalue()
