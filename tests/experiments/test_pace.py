import argparse
import io

import pytest

from experiments import harness, pace, pace_jobs, showing

pytest.importorskip("peft")


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_job_keeps_to_both_budgets_and_one_without_its_library_is_skipped(
    device, monkeypatch, capsys, stub_settings, brief_annealing
):
    stub_settings.booleans_read_true = True
    lacking = pace_jobs.JOBS["qlora"]._replace(libraries=("torch", "no_such_library"))
    monkeypatch.setitem(pace_jobs.JOBS, "qlora", lacking)
    jobs = ["qlora", "pointer_kernels"]
    args = argparse.Namespace(jobs=jobs, device=device, quick=True, time_limit=None)
    pace.measure(args, log := harness.Log(io.StringIO(), pace.COLUMNS))

    skipped, same, halfway = log.rows
    assert [row["status"] for row in log.rows] == ["skipped", "ok", "ok"]
    assert skipped["error"] == "not installed: no_such_library"
    assert same["own_peak_bytes"] < same["budget_bytes"] < halfway["budget_bytes"]
    assert halfway["budget_bytes"] < halfway["unchecked_peak_bytes"]
    assert 0 < same["peak_bytes"] <= same["budget_bytes"]
    assert same["peak_bytes"] < halfway["peak_bytes"] <= halfway["budget_bytes"]

    is_model, table = pace.Meter(device).is_model, showing.markdown(pace.summarize(log.rows))
    assert capsys.readouterr().out.startswith("A MODEL" if is_model else "A MEASUREMENT")
    assert ("Modelled time" if is_model else "Measured time") in table
    assert "| qlora | not installed: no_such_library |" in table
