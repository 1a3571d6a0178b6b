import json

import pytest

from checkmate_py.cli import main

RESNET = ["profile", "torchvision:resnet18", "--device", "meta", "--input", "1x3x224x224"]
MLP = ["profile", "tests.support:mlp", "--input"]


def test_it_prints_a_table_by_submodule(capsys):
    assert main([*RESNET, "--depth", "1"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines[-3:]] == ["avgpool", "fc", "total"]
    assert "11,689,512" in lines[-1]


@pytest.mark.parametrize("options", [[], ["--depth", "2"]])
def test_json_rows_add_up_to_the_total(options, capsys):
    assert main([*MLP, "8x32", "--json", *options]) == 0
    report = json.loads(capsys.readouterr().out)
    assert sum(row["macs"] for row in report["rows"]) == report["total"]["macs"] == 6 * 8 * 32 * 32


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["8x31"], "--input 8x31"),
        (["8x32", "--input", "2"], "forward"),
        (["8x32", "--depth", "0"], "depth"),
    ],
)
def test_bad_input_is_one_line(arguments, named, capsys):
    assert main([*MLP, *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert named in line
