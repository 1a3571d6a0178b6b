import json
import subprocess
import sys
from itertools import pairwise

import pytest

from checkmate_py.cli import main


@pytest.fixture
def path(tmp_path):
    """Five steps of forward, and a backward that reads them in reverse."""
    ids = [f"f{i}" for i in range(5)] + [f"b{i}" for i in reversed(range(5))]
    links = [*pairwise(ids), *((f"f{i}", f"b{i}") for i in range(4))]
    graph = {
        "nodes": [{"id": node, "cost": 3, "size": 10} for node in ids],
        "links": [{"source": source, "target": target} for source, target in links],
    }
    (tmp_path / "chain.json").write_text(json.dumps(graph))
    return str(tmp_path / "chain.json")


def test_json_lists_the_files_own_ids(path, capsys):
    assert main(["schedule", path, "--budget", "50", "--json"]) == 0
    answer = json.loads(capsys.readouterr().out)
    assert (answer["peak"], answer["cost"], answer["lower_bound"]) == (50, 33, 33)
    assert answer["status"] == "optimal" and "cpsat" in answer["solver"]
    assert len(answer["schedule"]) == 11 and answer["schedule"][-1] == "b0"


def test_the_summary(path, capsys):
    assert main(["schedule", path, "--budget", "min", "--solver", "anneal", "--reorder"]) == 0
    printed = capsys.readouterr()
    assert "peak    30 (50.0% of 60)" in printed.out and not printed.err


@pytest.mark.parametrize(
    ("suffix", "budget", "cause"),
    [
        ("", "29", "proved impossible"),
        ("", "lots", "cannot read the budget"),
        (".gone", "50", "chain.json.gone: cannot read"),
    ],
)
def test_a_failure_is_one_line(path, capsys, suffix, budget, cause):
    assert main(["schedule", path + suffix, "--budget", budget]) == 1
    printed = capsys.readouterr()
    assert cause in printed.err and printed.err.count("\n") == 1 and not printed.out


@pytest.mark.slow
def test_torch_is_never_imported(path):
    program = (
        "import sys; from checkmate_py.cli import main;"
        " assert main(sys.argv[1:]) == 0 and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, "schedule", path, "--budget", "70%"], check=True)
