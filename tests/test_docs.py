"""The examples of the README and of each page run, and what the pages quote and link to exists."""

import ast
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import checkmate_py
from checkmate_py.solvers import Result


def fenced(language: str) -> re.Pattern[str]:
    return re.compile(rf"^```{language}\n(.*?)^```", re.DOTALL | re.MULTILINE)


ROOT = Path(__file__).parent.parent
EXAMPLE, OUTPUT, FILE = fenced("python"), fenced("text"), fenced("json")
BLOCK = fenced(r"\w*")
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RECIPES = ROOT / "docs" / "frameworks.md"  # the framework tests run these
# Real models, compiling and many searches.
SLOW = ("README.md", "fusion.md", "questions.md", "tiles.md")
WITH_EXAMPLES = [
    pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.name in SLOW))
    for page in PAGES
    if page != RECIPES and EXAMPLE.search(page.read_text("utf-8"))
]
COMMANDS = [
    pytest.param(page, line, id=f"{page.name}-{line.split()[1]}")
    for page in PAGES
    for block in BLOCK.findall(page.read_text("utf-8"))
    for line in block.splitlines()
    if line.startswith("checkmate-py ")
]


def without_numbers(text: str) -> str:
    """Prices and workspace vary with the machine and with torch, and so does the solver's row."""
    return re.sub(r"[\d.]+|(?<=^Solver).*|(?<=^Recomputed).*", "", text, flags=re.MULTILINE)


def anchors(page: Path) -> set[str]:
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text("utf-8")), re.MULTILINE)
    plain = (re.sub(r"\]\(.*?\)|[^\w -]", "", heading.lower()) for heading in headings)
    return {heading.replace(" ", "-") for heading in plain}


@pytest.mark.parametrize("page", WITH_EXAMPLES)
def test_the_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    results, make = [], Result.__init__

    def note(result, *args, **kwargs):
        make(result, *args, **kwargs)
        results.append(result)

    monkeypatch.setattr(Result, "__init__", note)
    scope = {"__name__": "example"}
    if page.name == "README.md":
        from tests.trainers.support import llama, trainer_of

        scope["trainer"] = trainer_of(llama(), tmp_path, [16] * 4)
    for example in EXAMPLE.findall(page.read_text("utf-8")):
        exec(compile(example, str(page), "exec"), scope)
    reruns = (len(each.schedule) > len(set(each.schedule)) for each in results if each.schedule)
    assert any(reruns), "no example on this page recomputes anything"
    printed = without_numbers(capsys.readouterr().out)
    for shown in OUTPUT.findall(page.read_text("utf-8")):
        assert without_numbers(shown) in printed


@pytest.mark.slow
@pytest.mark.parametrize(("page", "line"), COMMANDS)
def test_the_commands_run(page, line, tmp_path):
    for content in FILE.findall(page.read_text("utf-8")):
        (tmp_path / "graph.json").write_text(content, "utf-8")
    arguments = shlex.split(line, comments=True)[1:]
    command = [sys.executable, "-m", "checkmate_py", *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout, done.stderr
    files = [each for each in arguments if each.endswith((".html", ".json", ".png"))]
    assert [each for each in files if not (tmp_path / each).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", BLOCK.sub("", page.read_text("utf-8"))):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_messages_that_the_errors_page_quotes_are_in_the_code():
    package = Path(checkmate_py.__file__).parent
    sources = {*package.rglob("*.py"), *(package / "solvers").rglob("*.py")}  # it may be a link
    nodes = (node for path in sources for node in ast.walk(ast.parse(path.read_text("utf-8"))))
    texts = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs" / "errors.md").read_text("utf-8"), re.M)
    quoted = [phrase for cell in cells for phrase in re.findall("`(.*?)`", cell)]
    assert quoted and [phrase for phrase in quoted if phrase not in texts] == []
