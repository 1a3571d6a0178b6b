"""Ctrl-C during capture ends in a clean KeyboardInterrupt, with everything as it was."""

import contextlib
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from checkmate_py.capture import recorder
from checkmate_py.capture.trace import capture
from checkmate_py.guards import state
from checkmate_py.guards.guard import Invocation
from tests.support import assert_like_eager, mlp, rows, solve


class Net(nn.Module):
    def __init__(self, pause=lambda: None):
        super().__init__()
        self.body = mlp(3, extra=lambda: (nn.BatchNorm1d(32), nn.Dropout(0.1)))
        self.pause, self.last = pause, None

    def forward(self, x):
        with torch.autocast("cpu"):
            self.last = self.body(x)
            self.pause()
        with torch.no_grad():
            scale = self.last.abs().mean()
        return self.last / scale


def surroundings(module):
    return (
        [{name: id(value) for name, value in vars(each).items()} for each in module.modules()],
        [tensor.tolist() for tensor in module.buffers()],
        dict(vars(nn.Module)),
        vars(torch.autograd.Function)["apply"],
        _get_current_function_mode_stack(),
        _get_current_dispatch_mode_stack(),
        (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")),
        torch.get_rng_state().tolist(),
        signal.getsignal(signal.SIGINT),
    )


@contextlib.contextmanager
def handled_by(handler):
    before = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


@pytest.fixture(autouse=True)
def default_handler():
    with handled_by(signal.default_int_handler):  # a background job starts with SIGINT ignored
        yield


def interrupt_after(seconds, work):
    """Repeat `work` until a real SIGINT arrives."""
    timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt) as caught:
        timer.start()
        deadline = time.monotonic() + 20
        while time.monotonic() < deadline:
            work()
    timer.join()
    assert caught.type is KeyboardInterrupt


def test_interrupts_at_random_moments():
    module, invocation, moments = Net(), Invocation.of((rows(),), {}), random.Random(0)
    capture(module, invocation)
    before = surroundings(module)
    for _ in range(12):
        interrupt_after(moments.uniform(0.005, 0.15), lambda: capture(module, invocation))
        assert surroundings(module) == before
    assert_like_eager(module, (rows(),), budget="min")


@pytest.mark.parametrize(
    ("owner", "name"), [(state.Watcher, "undo"), (recorder.Recorder, "_record_call")]
)
def test_our_own_work_is_never_cut_short(owner, name, monkeypatch):
    plain, finished = getattr(owner, name), []

    def interrupted(*args):
        signal.raise_signal(signal.SIGINT)
        finished.append(name)
        return plain(*args)

    module = Net()
    before = surroundings(module)
    monkeypatch.setattr(owner, name, interrupted)
    with pytest.raises(KeyboardInterrupt):
        solve(module, "min", rows())
    assert finished and surroundings(module) == before


def test_an_interrupt_does_not_stop_forward_restoring_a_mode():
    def pause():
        with torch.no_grad():
            signal.raise_signal(signal.SIGINT)

    module = Net(pause)
    before = surroundings(module)
    with pytest.raises(KeyboardInterrupt):
        solve(module, "min", rows())
    assert surroundings(module) == before


def spin():
    deadline = time.monotonic() + 20
    while time.monotonic() < deadline:
        pass


def swallow():
    with contextlib.suppress(BaseException):
        spin()
    spin()


@pytest.mark.slow_but_first
@pytest.mark.parametrize("pause", [spin, torch.no_grad()(spin), lambda: time.sleep(20), swallow])
def test_a_stuck_forward_is_stopped(pause):
    capture(Net(), Invocation.of((rows(),), {}))
    module, start = Net(pause), time.monotonic()
    before = surroundings(module)
    interrupt_after(0.5, lambda: solve(module, "min", rows()))
    assert time.monotonic() - start < 5 and surroundings(module) == before


def test_the_users_handler_runs_once_outside_capture_and_planning_goes_on():
    presses, seen = iter([True]), []
    module = Net(lambda: next(presses, False) and signal.raise_signal(signal.SIGINT))
    with handled_by(lambda *_: seen.append((module.last, type(torch.ones(1))))):
        assert solve(module, "min", rows()).plan is not None
    assert seen == [(None, torch.Tensor)]


def test_capture_works_off_the_main_thread():
    with ThreadPoolExecutor() as pool:
        assert pool.submit(solve, Net(), "min", rows()).result().plan is not None
