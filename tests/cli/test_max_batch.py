import json

import pytest

from checkmate_py.cli import main

BATCH = ["max-batch", "tests.support:mlp", "--solver=anneal", "--costs=estimate", "--budget=300KB"]


def test_the_batch_may_be_any_dimension(capsys):
    assert main([*BATCH, "--input", "16xNx32", "--max-overhead", "15%", "--json"]) == 0
    told = json.loads(capsys.readouterr().out)
    assert told["batch_size"] > told["baseline_batch_size"] > 0
    assert told["plan"]["input_bytes"] == told["batch_size"] * 16 * 32 * 4
    assert told["plan"]["overhead"] <= 0.15


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--input", "8x32"], "write N"),
        (["--input", "Nx32", "--budget", "50%"], "in bytes"),
        (["--input", "Nx32", "--budget", "1KB"], "no batch fits"),
        (["--input", "Nx32", "--max-overhead", "some"], "--max-overhead"),
        (["--input", "Nx32:float7"], "dtype"),
    ],
)
def test_bad_input_is_one_line(arguments, named, capsys):
    assert main([*BATCH, *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert named in line
