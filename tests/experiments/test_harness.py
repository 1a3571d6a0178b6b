import csv
import json

import pytest

from experiments import harness


def run(folder, measure):
    args = harness.parser("trial", None).parse_args(["--out", str(folder)])
    status = harness.run(args, ["name"], measure, lambda *_: None, lambda rows: [["rows"]])
    with open(folder / "trial.csv", newline="", encoding="utf-8") as file:
        return status, list(csv.DictReader(file))


def test_a_failure_is_a_row_and_an_exit_status(tmp_path):
    def measure(args, log):
        with log.attempt(name="bad"):
            raise ValueError("no good")
        log.add(name="good")

    status, rows = run(tmp_path, measure)
    assert status == 1
    assert [list(row.values()) for row in rows] == [
        ["bad", "failed", "ValueError: no good"],
        ["good", "ok", ""],
    ]


def test_finished_rows_outlive_an_interrupt(tmp_path):
    def measure(args, log):
        log.add(name="done")
        assert "done" in (tmp_path / "trial.csv").read_text()
        with log.attempt(name="cut short"):
            raise KeyboardInterrupt

    status, rows = run(tmp_path, measure)
    assert (status, [row["name"] for row in rows]) == (130, ["done"])
    assert (tmp_path / "trial.png").exists()
    setup = json.loads((tmp_path / "trial.json").read_text())
    assert setup["versions"]["torch"] and setup["cpu"]


@pytest.mark.parametrize(("value", "cell"), [("=1+1", "'=1+1"), ('a,"b"\n', 'a,"b"\n'), (-1, "-1")])
def test_text_stays_text(tmp_path, value, cell):
    status, (row,) = run(tmp_path, lambda args, log: log.add(name=value))
    assert (status, row["name"]) == (0, cell)
