"""A number that would take minutes to compute with is refused at once, with the limit."""

import pytest

from checkmate_py.budget import parse_budget
from checkmate_py.errors import InputError
from checkmate_py.stored import planfile


@pytest.mark.parametrize(
    "budget",
    ["1e999999999", "1e-999999999 GiB", "1e999%", "9" * 99, "9" * 3_000_000, 1e300, -(10**5000)],
    ids=range(7),
)
def test_a_budget(budget):
    with pytest.raises(InputError, match=r"limit (of|is) \d") as caught:
        parse_budget(budget)
    assert len(str(caught.value)) < 300


@pytest.mark.parametrize("start", ["1", "0."])
def test_a_plan_file(start, tmp_path):
    path = tmp_path / "plan.json"
    path.write_text(f'{{"format": "checkmate_py plan", "version": {start}{"3" * 3_000_000}}}')
    with pytest.raises(InputError, match=r"plan\.json is damaged: .* the limit is 1,100$"):
        planfile.read(path)
