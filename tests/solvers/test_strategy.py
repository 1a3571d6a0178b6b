"""Fallbacks, the clock and Ctrl-C."""

import subprocess
import sys
import threading
from dataclasses import replace

import pytest

from checkmate_py.solvers import SOLVERS, search, simulate, solve, strategy
from checkmate_py.solvers.milp import cbc
from checkmate_py.solvers.milp.processes import run_process
from checkmate_py.solvers.milp.rows import Answer, SolverError
from tests.solvers.graphs import training_problem

PROBLEM = training_problem(5)


def check_fallback(solver, message):
    with pytest.warns(RuntimeWarning, match=message):
        result = solve(PROBLEM, "60%", solver)
    assert solver not in result.solver
    assert result.peak <= 0.6 * simulate(PROBLEM, PROBLEM.plain_schedule).peak
    assert result.cost <= solve(PROBLEM, "60%", "lp_rounding").cost


def test_missing_or_tools(monkeypatch):
    monkeypatch.setitem(sys.modules, "ortools.sat.python", None)
    check_fallback("cpsat", "OR-Tools cannot be loaded")


def test_cpsat_crashes(monkeypatch):
    monkeypatch.setattr("ortools.sat.python.cp_model.CpSolver.solve", lambda *_: 1 / 0)
    check_fallback("cpsat", "CP-SAT crashed.*ZeroDivisionError")


def test_missing_cbc(monkeypatch, tmp_path):
    monkeypatch.setattr(cbc, "_executables", [str(tmp_path / "cbc")])
    check_fallback("cbc", "CBC cannot be started")


def test_cbc_crashes(monkeypatch):
    monkeypatch.setattr(cbc, "_executables", [sys.executable])
    check_fallback("cbc", "CBC failed with exit status")


def test_a_full_temporary_folder_under_cbc(monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(cbc.Path, "write_text", full)
    check_fallback("cbc", "CBC cannot use the temporary folder.*No space.*TMPDIR")


def test_an_answer_of_cbc_that_is_cut_short(monkeypatch):
    def run(name, command, folder, search):
        (folder / "answer").write_bytes(bytes(16))
        return "Result - Optimal solution found\nObjective value: 1"

    monkeypatch.setattr(cbc, "_executables", ["cbc"])
    monkeypatch.setattr(cbc, "run_process", run)
    check_fallback("cbc", "CBC cannot use the temporary folder.*cut short")


def test_a_time_out_returns_the_best_heuristic_plan(monkeypatch):
    def time_out(rows, request):
        request.search.deadline = 0
        return Answer(None, 0)

    monkeypatch.setattr(strategy, "CPSAT", replace(strategy.CPSAT, solve=time_out))
    result = solve(PROBLEM, "60%")
    assert (result.solver, result.status) == ("anneal", "feasible")
    assert result.cost <= solve(PROBLEM, "60%", "chen_greedy").cost


@pytest.fixture
def children(monkeypatch):
    started, start = [], subprocess.Popen

    def record(*args, **kwargs):
        started.append(start(*args, **kwargs))
        return started[-1]

    monkeypatch.setattr(subprocess, "Popen", record)
    return started


def test_the_clock_stops_a_child(children, tmp_path):
    command = [sys.executable, "-c", "import time; time.sleep(600)"]
    assert run_process("child", command, tmp_path, search.Search(PROBLEM, 1, 0.1)) is None
    assert children[0].returncode is not None


def test_a_failed_child_gives_its_last_line(tmp_path):
    with pytest.raises(SolverError, match=r"child failed.*ZeroDivisionError"):
        run_process("child", [sys.executable, "-c", "1/0"], tmp_path, search.Search(PROBLEM, 1))


@pytest.mark.parametrize(
    ("solver", "activity"),
    [("cpsat", "CP-SAT"), ("cbc", "CBC"), ("lp_rounding", "HiGHS"), ("anneal", "annealing")],
)
def test_ctrl_c_leaves_nothing_running(solver, activity, children, monkeypatch):
    def interrupt(line):
        if line.startswith(activity):
            raise KeyboardInterrupt

    monkeypatch.setattr(search, "_REPORT_SECONDS", 0)
    threads = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt):
        solve(training_problem(40), "30%", solver, progress=interrupt, time_limit=120)
    assert set(threading.enumerate()) <= threads
    assert all(child.returncode is not None for child in children)


@pytest.mark.parametrize("solver", SOLVERS)
def test_no_time_at_all_still_gives_a_valid_answer(solver):
    result = solve(PROBLEM, "min", solver, time_limit=1e-9)
    assert simulate(PROBLEM, result.schedule).peak == result.peak


def test_a_large_problem_is_bounded_by_one_small_lp(monkeypatch):
    optimum = solve(PROBLEM, "60%").cost
    monkeypatch.setattr(strategy, "_LARGE_OPERATORS", 10)
    monkeypatch.setattr(strategy, "solve_integer", lambda *_: None)
    result = solve(PROBLEM, "60%")
    assert "lp_rounding" in result.solver
    assert PROBLEM.base_cost < result.lower_bound <= optimum
