import json
import re
import sys

import pytest

from experiments import publish

MANUAL = publish.ROOT / "docs" / "experiments.md"


@pytest.mark.parametrize("page", publish.PAGES, ids=lambda page: page.name)
def test_the_docs_show_the_published_rows(page):
    text = page.read_text("utf-8")
    assert "<!-- figures: " in text
    assert publish.filled(text, publish.read()) == text


def test_a_figure_that_was_typed_in_is_written_over():
    text = MANUAL.read_text("utf-8")
    edited = text.replace("| resnet50 | eager | ", "| resnet50 | eager | 1", 1)
    assert edited != text
    assert publish.filled(edited, publish.read()) == text


def test_each_experiment_has_one_section():
    names = re.findall(r"<!-- figures: (\w+) -->", MANUAL.read_text("utf-8"))
    assert sorted(names) == sorted(publish.RUNS)


@pytest.mark.parametrize("name", publish.RUNS)
def test_a_published_run_is_whole_and_names_its_commit(name):
    record = publish.read()[name]
    assert re.fullmatch("[0-9a-f]{7,}", record["commit"])
    assert "--quick" not in record["command"]
    assert record["rows"] and all(row["status"] != "failed" for row in record["rows"])
    assert (MANUAL.parent / "img" / f"{name}.png").exists() == bool(publish.RUNS[name].plot)


@pytest.mark.parametrize("status", [0, 1])
def test_only_a_run_that_succeeds_is_published(tmp_path, monkeypatch, status):
    (tmp_path / "zoo.json").write_text(json.dumps({"rows": [{"model": "new"}]}))
    folder = tmp_path / "published"
    folder.mkdir()
    (folder / "zoo.json").write_text(json.dumps({"rows": [{"model": "old"}]}))
    monkeypatch.setattr(publish, "PUBLISHED", folder)
    monkeypatch.setattr(publish, "_write_docs", lambda *_: None)
    monkeypatch.setattr(publish.subprocess, "call", lambda *_, **__: status)
    monkeypatch.setattr(sys, "argv", ["publish", "zoo", "--out", str(tmp_path)])
    assert publish.main() == status
    assert publish.read(folder)["zoo"]["rows"] == [{"model": "old" if status else "new"}]


@pytest.mark.parametrize(("name", "message"), [("zo", "no experiment"), ("records", "--graphs")])
def test_a_bad_request_is_refused_before_anything_runs(monkeypatch, capsys, name, message):
    monkeypatch.setattr(sys, "argv", ["publish", name])
    with pytest.raises(SystemExit, match="2"):
        publish.main()
    assert message in capsys.readouterr().err.splitlines()[-1]
