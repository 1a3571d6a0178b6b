"""The examples of the README and of each page run, in order."""

import re
from pathlib import Path

import pytest

from checkmate_py.solvers import Result

ROOT = Path(__file__).parent.parent
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RECIPES = ROOT / "docs" / "frameworks.md"  # the framework tests run these


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page != RECIPES and EXAMPLE.search(page.read_text("utf-8"))],
    ids=lambda page: page.name,
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    results, make = [], Result.__init__

    def note(result, *args, **kwargs):
        make(result, *args, **kwargs)
        results.append(result)

    monkeypatch.setattr(Result, "__init__", note)
    scope = {"__name__": "example"}
    for example in EXAMPLE.findall(page.read_text("utf-8")):
        exec(compile(example, str(page), "exec"), scope)
    reruns = (len(each.schedule) > len(set(each.schedule)) for each in results if each.schedule)
    assert any(reruns), "no example on this page recomputes anything"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
