import json

import pytest

import checkmate_py
from checkmate_py.cli import main
from tests import support

PLAN = ["plan", "tests.support:mlp", "--solver", "anneal", "--costs", "estimate"]
HALF = [*PLAN, "--input", "512x32", "--budget", "60%"]


def test_it_prints_a_short_summary(capsys):
    assert main(HALF) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("Peak") and len(lines) <= 10
    assert main([*HALF, "--explain"]) == 0
    assert "Submodule" in capsys.readouterr().out


def test_json_the_saved_plan_and_the_report(capsys, tmp_path):
    saved, report = tmp_path / "plan.json", tmp_path / "plan.html"
    assert main([*HALF, "--json", "--explain", "--save", str(saved), "--report", str(report)]) == 0
    told = json.loads(capsys.readouterr().out)
    assert told["peak_bytes"] <= told["budget_bytes"] <= 0.6 * told["baseline_peak_bytes"]
    assert told["adam_bytes"] == 2 * told["weight_bytes"] == 2 * 6 * 33 * 32 * 4
    assert told["explanation"]["total"]["overhead"] == pytest.approx(told["overhead"])
    planned = checkmate_py.solve(support.mlp(), told["budget_bytes"], plan=saved)
    assert support.step_peak(planned, support.rows()) <= told["peak_bytes"]
    assert "Memory plan for tests.support:mlp" in report.read_text(encoding="utf-8")


def hooked():
    model = support.mlp()
    next(model.children()).register_forward_hook(lambda *_: print(end=""))
    return model


def test_a_model_that_only_a_real_step_can_plan(capsys, monkeypatch):
    monkeypatch.setattr(support, "hooked", hooked, raising=False)
    assert main(["plan", "tests.support:hooked", *HALF[2:-1], "80%", "--json"]) == 0
    told = json.loads(capsys.readouterr().out)
    assert 0 < told["peak_bytes"] <= told["budget_bytes"] < told["baseline_peak_bytes"]


def test_the_meta_device_counts_no_workspace(capsys):
    assert main([*PLAN, "--input", "99999999x32", "--device=meta", "--budget=60%", "--json"]) == 0
    told = json.loads(capsys.readouterr().out)
    assert told["peak_bytes"] > 2**35 and not told["workspace_counted"]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--budget", "50"], "bytes or a share"),
        (["--budget", "1%"], "smallest peak found"),
        (["--time-limit", "0"], "time_limit"),
        (["--input", "4"], "rejects these inputs"),
        (["--report", "missing/plan.html"], "no folder missing"),
        (["--save", "."], "is a folder"),
        (["--save", "same", "--report", "./same"], "its own file"),
    ],
)
def test_bad_input_is_one_line(arguments, named, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main([*HALF, *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert named in line
