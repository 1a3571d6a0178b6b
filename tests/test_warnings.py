"""Each warning has a class of ours and its old base class, names the user's line and comes once."""

import copy
import functools
import importlib
import inspect
import sys
import tempfile
import threading
import warnings
from pathlib import Path

import pytest
import torch
from numba.core import caching
from torch import nn

import checkmate_py
from checkmate_py import BehaviorWarning, StoredPlanWarning, solvers, within
from checkmate_py.errors import BudgetWarning, CheckmateWarning, SolverWarning, SpeedWarning
from checkmate_py.notices import Notice, Warner
from checkmate_py.offload.pool import Pool
from checkmate_py.solvers.annealing.compiling import CachedIfPossible
from tests.solvers.graphs import training_problem
from tests.support import Function, mlp, rows

solve = functools.partial(checkmate_py.solve, solver="anneal", mode="graph", costs="estimate")


def caught(work, ignoring=None):
    with warnings.catch_warnings(record=True, action="always") as found:
        if ignoring is not None:
            warnings.simplefilter("ignore", ignoring)
        work()
    return [each for each in found if issubclass(each.category, CheckmateWarning)]


def overruns(*widths):
    """Steps under one limit whose gradients alone are over it. None comes twice, or it would be
    refused."""
    limit = within("200KiB")
    for count, width in enumerate(widths, start=1):
        layer, x = nn.Linear(width, 512), torch.ones(count, width)
        with limit:
            loss = layer(x).sum()
        loss.backward()  # here


def over_the_budget(monkeypatch):
    overruns(512, 512, 512)


def unwatched_backward(monkeypatch):
    def backward():
        loss.backward()  # here

    limit, net = within("1GiB"), nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Tanh())
    for _ in range(2):
        with limit:
            loss = net(torch.ones(4, 8)).sum()
        thread = threading.Thread(target=backward)
        thread.start()
        thread.join()


def over_the_hosts_share(monkeypatch):
    pool = Pool(torch.device("cpu"), 10)
    return [pool.lease(20) for _ in range(3)]  # here


def a_solver_fails(monkeypatch):
    monkeypatch.setitem(sys.modules, "ortools.sat.python", None)
    with Warner().in_charge():
        for _ in range(2):
            solvers.solve(training_problem(5), "60%")  # here


def no_cache_for_the_annealer(monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", full)
    with Warner().in_charge():
        for _ in range(2):
            CachedIfPossible(overruns)  # here


def a_damaged_cache(monkeypatch):
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(2):
            planned = solve(mlp(2), "1GiB", cache_dir=folder)
            planned(rows())  # here
            for path in Path(folder).iterdir():
                path.write_text("damaged")


def a_changing_number(monkeypatch):
    planned = solve(Function(lambda body, x, scale: scale * body(x), mlp(1)), "1GiB")
    for scale in range(8):
        planned(rows(), scale)  # here


def a_method_beside_forward(monkeypatch):
    class Encoder(nn.Linear):
        def encode(self, x):
            return x @ self.weight

    planned = solve(Encoder(32, 32), "1GiB")
    for _ in range(2):
        planned.encode(rows())  # here


def a_forward_is_left_behind(monkeypatch):
    planned = solve(mlp(1), "1GiB")
    planned.forward = lambda x: x
    for _ in range(2):
        copy.deepcopy(planned)  # here


def no_layer_to_fuse(monkeypatch):
    planned = solve(nn.Linear(32, 32), "1GiB", mode="live", fuse=True)
    for _ in range(2):
        planned(rows()).sum().backward()  # here


CASES = [
    (a_damaged_cache, StoredPlanWarning, UserWarning, "replaces a cached plan"),
    (a_changing_number, SpeedWarning, UserWarning, "has planned this module again"),
    (no_layer_to_fuse, SpeedWarning, UserWarning, "none of its layers has a graph"),
    (a_method_beside_forward, BudgetWarning, UserWarning, "without going through forward"),
    (a_forward_is_left_behind, BehaviorWarning, UserWarning, "is left behind"),
    (over_the_budget, BudgetWarning, UserWarning, "this step has taken"),
    (unwatched_backward, BudgetWarning, UserWarning, "its memory is not watched"),
    (over_the_hosts_share, BudgetWarning, UserWarning, "takes more host memory"),
    (a_solver_fails, SolverWarning, RuntimeWarning, "using the best plan from annealing"),
    (no_cache_for_the_annealer, SolverWarning, RuntimeWarning, "compiles its annealer in every"),
]


@pytest.mark.parametrize(("cause", "kind", "base", "words"), CASES)
def test_it_comes_once_at_the_users_line(cause, kind, base, words, monkeypatch):
    (warning,) = caught(lambda: cause(monkeypatch))
    assert warning.category is kind and issubclass(kind, base) and words in str(warning.message)
    lines = inspect.getsource(sys.modules[__name__]).splitlines()
    assert warning.filename == __file__ and lines[warning.lineno - 1].endswith("# here")


@pytest.mark.slow_but_first
@pytest.mark.parametrize(("cause", "kind"), [case[:2] for case in CASES])
def test_it_is_filtered_by_its_kind_alone(cause, kind, monkeypatch):
    other = BudgetWarning if kind is SpeedWarning else SpeedWarning
    assert not caught(lambda: cause(monkeypatch), ignoring=kind)
    assert len(caught(lambda: cause(monkeypatch), ignoring=other)) == 1


def test_a_step_that_takes_clearly_more_warns_again():
    first, second = caught(lambda: overruns(512, 256, 1024, 1024))
    assert "taken 1.0 MiB" in str(first.message) and "taken 2.0 MiB" in str(second.message)


def test_another_cause_warns_again():
    limit, layer, x = within("200KiB"), nn.Linear(512, 512), torch.ones(4, 512)

    def steps():
        limit(lambda: layer(x).sum())().backward()
        with limit:
            torch.tensor([0.0] * 2**16)

    first, second = caught(steps)
    assert "left to drop" in str(first.message) and "unannounced" in str(second.message)


def test_one_that_a_filter_has_made_an_error_is_raised_each_time():
    warner = Warner()
    for _ in range(2):
        with warnings.catch_warnings(action="error"), pytest.raises(SpeedWarning):
            warner.warn(Notice(SpeedWarning, "topic", "message"))


def test_one_that_was_hidden_comes_again_once_it_is_forgotten():
    warner = Warner()

    def warn():
        for kind in BudgetWarning, SpeedWarning:
            warner.warn(Notice(kind, "topic", "message"))

    assert len(caught(warn)) == 2
    warner.forget(BudgetWarning)
    assert [each.category for each in caught(warn)] == [BudgetWarning]


def test_an_import_does_not_shift_the_line(tmp_path, monkeypatch):
    """The annealer warns as it is imported, and `warnings` does not count importlib's frames."""
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "warns_on_import.py").write_text(
        "from checkmate_py import errors, notices\n"
        "notices.warn(notices.Notice(errors.SpeedWarning, 'topic', 'message'))\n"
    )
    monkeypatch.syspath_prepend(folder)
    (warning,) = caught(lambda: importlib.import_module("warns_on_import"))
    assert warning.filename == __file__


@pytest.mark.cuda
def test_one_from_autograds_own_thread_names_the_line_of_backward():
    module = Function(lambda body, x: (body(x), x.exp().sum()), mlp(4)).cuda()
    x = rows(2**20, requires_grad=True).cuda()  # far above cuBLAS's workspace
    planned = solve(module, solve(module, "min", example_inputs=x).plan.peak_bytes)
    (warning,) = caught(lambda: planned(x)[0].sum().backward())
    assert "other outputs" in str(warning.message) and warning.filename == __file__


def test_code_with_no_module_of_its_own_gets_it_too():
    scope = {"warner": Warner(), "notice": Notice(SpeedWarning, "topic", "message")}
    assert len(caught(lambda: exec("warner.warn(notice)", scope))) == 1


def test_an_overrun_of_one_step_does_not_hide_a_lasting_one():
    def forward(layers, x):
        features = layers[0](x)
        other = layers[2](features).sigmoid().mean()
        return {"loss": features.square().mean(), "a": layers[1](features), "b": other}

    layers = nn.ModuleList([mlp(8, 64), nn.Linear(64, 256), nn.Linear(64, 256)])
    x = torch.ones(1024, 64)
    planned = solve(Function(forward, layers), "2700KiB", exact=True, time_limit=0.4)

    def steps():
        for names in ["loss"], ["a"], ["a", "b"]:
            result = planned(x)
            sum(result[name].sum() for name in names).backward()

    once, lasting = (str(each.message) for each in caught(steps))
    assert "Later steps" in once and "that step needs" in lasting
