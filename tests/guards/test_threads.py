"""Planning takes back nothing that another thread has drawn or written."""

import contextlib
import functools
import queue
import random
import threading
import types
from random import random as uniform

import numpy as np
import pytest
import torch
from numpy.random import rand
from torch import nn

from checkmate_py import UnsupportedError
from checkmate_py.capture.recorder import Recorder
from tests.guards.test_audit import Scaled
from tests.guards.test_libraries import library, like_eager
from tests.support import rows, solve, solve_auto, train_step

pytestmark = pytest.mark.usefixtures("brief_annealing")


@contextlib.contextmanager
def meanwhile(work):
    """Another thread does `work` each time that a capture records an operator."""
    requests, results, record = queue.Queue(), [], Recorder._dispatch

    def serve():
        while requests.get():
            results.append(work())
            requests.task_done()

    def dispatch(*args):
        requests.put(True)
        requests.join()
        return record(*args)

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Recorder, "_dispatch", dispatch)
            yield results
    finally:
        requests.put(False)
        thread.join()


def seed():
    random.seed(0), np.random.seed(0)


@pytest.mark.parametrize("mode", ["auto", "graph"])
@pytest.mark.parametrize("draw", [lambda: random.random(), lambda: np.random.rand(), uniform, rand])
def test_another_threads_draws_are_left_alone(draw, mode):
    seed()
    with meanwhile(draw) as drawn:
        planned = solve(nn.Linear(32, 32), "1GiB", rows(8), mode=mode)
    drawn.append(draw())
    seed()
    assert planned.plan.mode == "graph" and drawn == [draw() for _ in drawn]


def test_a_generator_that_forward_only_holds_is_left_alone():
    data = types.SimpleNamespace(gain=2.0, source=np.random.default_rng(0))
    with meanwhile(data.source.random) as drawn:
        solve(Scaled(lambda module, _: module.data.gain, data=data), "1GiB", rows(8))
    assert [*drawn, data.source.random()] == list(np.random.default_rng(0).random(len(drawn) + 1))


LIBRARY = """
import random
import numpy as np
from random import gauss
from torch import nn

OWN = random.Random(0)

class Layer(nn.Linear):
    def forward(self, x):
        return super().forward(x) * ({})
"""


def in_a_library(draw, /, **attributes):
    module = library(LIBRARY.format(draw)).Layer(32, 32)
    vars(module).update(attributes)
    return module


DRAWING = {
    "Python's": lambda: Scaled(lambda *_: random.uniform(1, 2)),
    "NumPy's": lambda: Scaled(lambda *_: np.random.beta(2, 2)),
    "imported": lambda: Scaled(lambda *_: uniform() + rand()),
    "seeded": lambda: Scaled(lambda *_: np.random.seed(5) or 1),
    "held": lambda: Scaled(lambda module, _: module.own.random(), own=random.Random(0)),
    "held method": lambda: Scaled(lambda module, _: module.draw(), draw=random.random),
    "library": lambda: in_a_library("random.random() + np.random.rand()"),
    "library, imported": lambda: in_a_library("gauss(0, 1)"),
    "library's own": lambda: in_a_library("OWN.random()"),
    "library, held": lambda: in_a_library("self.own.random()", own=np.random.default_rng(0)),
    "library, partial": lambda: in_a_library("self.draw()", draw=functools.partial(rand)),
}


@pytest.mark.parametrize("has_example", [False, True])
@pytest.mark.parametrize("name", DRAWING)
def test_a_forward_that_draws_gives_eagers_stream(name, has_example):
    seen = []
    for plan in False, True:
        torch.manual_seed(0), seed()
        module = DRAWING[name]()
        with meanwhile(int):
            used = solve_auto(module, "1GiB", *[rows(8)][:has_example]) if plan else module
            results = [train_step(used, rows(8)).tolist() for _ in range(2)]
        seen.append((results, random.random(), np.random.rand()))
    assert seen[0] == seen[1]


@pytest.mark.parametrize("name", DRAWING)
def test_a_graph_refuses_a_forward_that_draws(name):
    with meanwhile(int), pytest.raises(UnsupportedError, match="draws random numbers"):
        solve(DRAWING[name](), "1GiB", rows(8))
    assert random.random is uniform and np.random.rand is rand


def test_a_draw_that_is_not_made_keeps_a_librarys_graph():
    module = in_a_library("random.random() if self.jitters else 1", jitters=False)
    assert like_eager(module, (rows(8),)).plan.mode == "graph"


STEPS = 0


def note_a_step(module):
    global STEPS
    STEPS += 1
    module.steps += 1
    module.state.steps += 1
    module.state.losses.append(0.0)
    module.state.times[len(module.state.times)] = 0.0


def test_another_threads_writes_are_left_alone(monkeypatch):
    monkeypatch.setitem(globals(), "STEPS", 0)
    state = types.SimpleNamespace(gain=2.0, steps=0, losses=[], times={})
    module = Scaled(lambda module, _: module.state.gain + 0 * STEPS, state=state, steps=0)
    with meanwhile(lambda: note_a_step(module)) as done:
        train_step(solve_auto(module, "1GiB"), rows(8))
    counts = STEPS, module.steps, state.steps, len(state.losses), len(state.times)
    assert done and set(counts) == {len(done)}


def test_forwards_writes_are_undone_beside_another_thread():
    module = Scaled(lambda module, _: module.calls.append(1) or len(module.calls), calls=[])
    with meanwhile(int):
        train_step(solve_auto(module, "1GiB", rows(8)), rows(8))
    assert module.calls == [1]
