import json

from checkmate_py.cli import main

FRONTIER = [
    "frontier",
    "tests.support:mlp",
    "--input=512x32",
    "--solver=anneal",
    "--costs=estimate",
]


def test_json_lists_the_plans_by_rising_peak(capsys, tmp_path):
    assert main([*FRONTIER, "--points", "3", "--json", "--plot", str(tmp_path / "plot.png")]) == 0
    peaks = [plan["peak_bytes"] for plan in json.loads(capsys.readouterr().out)["plans"]]
    assert peaks == sorted(set(peaks)) and len(peaks) == 3
    assert (tmp_path / "plot.png").exists()


def test_it_prints_a_table(capsys):
    assert main([*FRONTIER, "--points", "2"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 4


def test_bad_input_is_one_line(capsys):
    assert main([*FRONTIER, "--points", "0"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "points" in line
