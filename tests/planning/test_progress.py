import io
import os
import re
import subprocess
import sys
import textwrap
import threading
import time
import types

import pytest
import torch
from torch import nn

import checkmate_py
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


@pytest.fixture
def hurried(monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "_REFRESH_SECONDS", 0.001)


def written(screen, monkeypatch):
    monkeypatch.setattr("sys.stderr", screen)
    threads = threading.enumerate()
    with progress.shown():
        progress.report("searching")
        assert screen.drawn.wait(30)
    assert set(threading.enumerate()) <= set(threads)
    return screen.getvalue()


@pytest.mark.parametrize("place", ["terminal", "notebook"])
def test_a_status_line_is_drawn_and_then_erased(place, hurried, monkeypatch):
    if place == "notebook":
        monkeypatch.setitem(sys.modules, "ipykernel", types.ModuleType("ipykernel"))
    text = written(Screen(place == "terminal"), monkeypatch)
    assert re.search(r"\rcheckmate_py, \d+ s: searching *\r +\r$", text) and "\n" not in text


def test_a_log_gets_whole_lines(hurried, monkeypatch):
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0.001)
    assert re.fullmatch(r"(checkmate_py, \d+ s: \w+\n)+", written(Screen(False), monkeypatch))


@pytest.mark.parametrize("terminal", [True, False])
def test_short_planning_shows_nothing(terminal, monkeypatch):
    monkeypatch.setattr("sys.stderr", screen := Screen(terminal))
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 3600)
    with progress.shown():
        progress.report("searching")
    assert not screen.getvalue()


def test_nothing_is_drawn_during_a_capture(hurried, monkeypatch):
    monkeypatch.setattr("sys.stderr", screen := Screen(True))

    class Slow(nn.Linear):
        def forward(self, x):
            before = len(screen.getvalue())
            time.sleep(0.05)
            raise ValueError(f"{len(screen.getvalue()) - before} characters were drawn")

    with pytest.raises(Exception, match=r"\b0 characters"):
        checkmate_py.solve(Slow(4, 4), "min", mode="graph")(torch.ones(4))


def run(code, **environment):
    start = "from checkmate_py.planning import progress\nprogress._QUIET_SECONDS = 0\n"
    command = [sys.executable, "-c", start + textwrap.dedent(code)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("environment", [{}, {"TQDM_DISABLE": "1"}])
def test_the_process_is_left_as_it_was_and_tqdms_switch_works(environment):
    code = """
        import multiprocessing, threading, time
        from checkmate_py.guards import writers
        from checkmate_py.ir import streams
        progress._LOG_SECONDS = 0.001
        start = streams.Bookmark()
        with progress.shown():
            time.sleep(1)
            assert start.is_alone() and writers.is_alone()
        assert threading.active_count() == 1
        multiprocessing.set_start_method("spawn")
    """
    assert ("s: planning" in run(code, **environment)) == (not environment)


def test_a_stream_that_is_closed_or_only_writes_does_no_harm(monkeypatch):
    closed, lines = io.StringIO(), []
    closed.close()
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    for stream in closed, types.SimpleNamespace(write=lines.append, flush=lambda: None):
        monkeypatch.setattr("sys.stderr", stream)
        with progress.shown():
            while stream is not closed and not lines:
                time.sleep(0.01)
    assert "planning" in lines[0]
