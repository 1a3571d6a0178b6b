"""Plans on disk, and the cache of them."""

import copy
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

from checkmate_py import BudgetError, CheckmateError, solvers
from checkmate_py.budget import Budget
from checkmate_py.costs import measure
from checkmate_py.stored import old_pickles, planfile
from tests.support import assert_like_eager, mlp, rows, solve, step_peak


@pytest.fixture(scope="module")
def plan():
    return solve(mlp(), "70%", rows(), costs="profile").plan


@pytest.fixture
def path(plan, tmp_path):
    plan.save(tmp_path / "plan.json")
    return tmp_path / "plan.json"


def forbid_work(monkeypatch):
    for module, name in (solvers, "solve"), (measure, "measure"), (measure, "times_ns"):
        monkeypatch.delattr(module, name)


@pytest.mark.parametrize("form", ["path", "text", "object"])
def test_a_plan_is_used_with_no_profiling_and_no_search(plan, path, form, monkeypatch):
    given = {"path": path, "text": str(path), "object": plan}[form]
    forbid_work(monkeypatch)
    planned = assert_like_eager(mlp(), (rows(),), budget="70%", costs="profile", plan=given)
    assert str(planned.plan) == str(plan)


def test_a_file_of_format_version_1_still_opens():
    stored = Path(__file__).parents[1] / "data" / "plan-v1.json"
    planned = assert_like_eager(mlp(), (rows(),), budget="70%", plan=stored)
    assert planned.plan.solution.result.schedule == tuple(
        json.loads(stored.read_text())["schedule"]
    )


def test_workspace_is_measured_again_on_another_set_up(path, monkeypatch):
    monkeypatch.setattr(measure, "environment", lambda device: "another machine")
    monkeypatch.setattr(measure, "measure", lambda kernel: measure.Measurement(2**30, {}))
    with pytest.raises(BudgetError, match=r"plan\.json"):
        solve(mlp(), "70%", rows(), plan=path)


def convolutions(step=1):
    return nn.Sequential(nn.Conv2d(4, 4, 3, padding=step, dilation=step), nn.Tanh()).double()


@pytest.mark.parametrize("through", ["plan", "cache_dir"])
def test_workspace_is_not_taken_from_a_step_with_other_arguments(tmp_path, through):
    x = torch.randn(16, 4, 32, 32).double()
    first = solve(convolutions(2), 3_000_000, x, cache_dir=tmp_path, exact=True).plan
    assert step_peak(solve(convolutions(), "min", x), x) > 3_000_000
    with pytest.raises(BudgetError):
        stored = {through: first if through == "plan" else tmp_path}
        solve(convolutions(), 3_000_000, x, exact=True, **stored)


def test_other_strides_have_a_cache_entry_of_their_own(tmp_path):
    for x in rows(), rows().t().contiguous().t(), rows():
        solve(mlp(), "1GiB", x, cache_dir=tmp_path)
    assert len(list(tmp_path.iterdir())) == 2


def test_a_version_1_file_has_its_workspace_measured_anew(monkeypatch):
    stored = Path(__file__).parents[1] / "data" / "plan-v1.json"
    environment = json.loads(stored.read_text())["environment"]
    monkeypatch.setattr(measure, "environment", lambda device: environment)
    monkeypatch.setattr(measure, "measure", lambda kernel: measure.Measurement(2**20, {}))
    assert solve(mlp(), "1GiB", rows(), plan=stored).plan.peak_bytes > 2**20


def test_a_version_1_file_whose_graph_has_changed_is_planned_again_with_a_warning():
    stored = Path(__file__).parents[1] / "data" / "plan-v1.json"
    with pytest.warns(UserWarning, match="plan from an earlier release"):
        planned = assert_like_eager(mlp(7), (rows(),), budget="70%", plan=stored)
    assert step_peak(planned, rows()) <= planned.plan.budget_bytes


RELEASED = Path(__file__).parents[1] / "released"


@pytest.mark.parametrize(
    "file", sorted(RELEASED.glob("*/*.json")), ids=lambda file: f"{file.parent.name}-{file.stem}"
)
def test_each_released_plan_is_upgraded_once_and_written_in_the_current_format(file):
    stored, old = planfile.read(file), json.loads(file.read_text())
    assert stored.may_be_stale == (old["version"] == 1 or "fused" in old)
    assert list(stored.result.schedule) == old["schedule"]
    document = planfile.to_document(stored)
    assert document["version"] == planfile.VERSION and document == json.loads(json.dumps(document))
    assert planfile.from_document(document, stored.origin) == stored == copy.deepcopy(stored)


def as_version_4(stored):
    return planfile.from_document(planfile.to_document(stored) | {"version": 4}, stored.origin)


def test_an_old_forecast_is_a_live_plan_with_only_its_budget(plan):
    old = replace(plan.solution.stored(), fingerprint="live:forecast:0123")
    new = as_version_4(old)
    assert (new.mode, new.result.schedule) == ("live", ())
    assert (new.budget_bytes, new.baseline_peak_bytes) == (
        old.budget_bytes,
        old.baseline_peak_bytes,
    )


def test_an_old_fused_plan_for_a_card_keeps_its_choices(plan):
    on_cpu = replace(plan.solution.stored(), fused=(1, 0, 1))
    on_card = replace(on_cpu, environment="torch 2.14.1 on H100 with (1, (Allocator(), (None,)))")
    assert as_version_4(on_card) == on_card
    assert as_version_4(on_cpu) == replace(on_cpu, fused=(1,), may_be_stale=True)


def test_a_plan_that_an_earlier_release_pickled_is_upgraded(plan):
    old = replace(plan.solution.stored(), fused=(1, 0, 1))
    held = {name: value for name, value in vars(old).items() if name != "may_be_stale"}
    given, options = old_pickles.StoredPlan(**held), old_pickles.Options()
    limit = old_pickles.Within(old_pickles.Planner(budget=Budget(), options=options, _given=given))
    assert limit.control.planner.request.given == as_version_4(old)


def edited(**changes):
    return lambda text: json.dumps(json.loads(text) | changes)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: "", "damaged"),
        (lambda text: text[:-40], "damaged"),
        (lambda text: "[]", "not a plan"),
        (lambda text: "[" * 100_000, "damaged"),
        (edited(version=planfile.VERSION + 1), "newer format"),
        (edited(version=0), "damaged"),
        (edited(version="5"), "damaged"),
        (edited(may_be_stale=True), "damaged"),
        (edited(peak_bytes=1), "damaged"),
        (edited(schedule="import os"), "damaged"),
    ],
)
def test_a_damaged_file_is_refused_by_name(path, damage, cause):
    path.write_text(damage(path.read_text()))
    with pytest.raises(CheckmateError, match=rf"plan\.json.*{cause}"):
        solve(mlp(), "70%", plan=path)


def test_a_byte_order_mark_and_new_layout_are_harmless(plan, path):
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), "utf-8-sig", newline="\r\n")
    assert solve(mlp(), "70%", rows(), plan=path).plan.peak_bytes == plan.peak_bytes


def test_a_file_past_the_limit_is_refused(path, monkeypatch):
    monkeypatch.setattr(planfile, "MAX_FILE_BYTES", 100)
    with pytest.raises(CheckmateError, match="over the limit"):
        solve(mlp(), "70%", plan=path)


@pytest.mark.parametrize(("depth", "count"), [(5, 512), (6, 256)])
def test_a_plan_for_another_graph_is_refused(path, depth, count):
    with pytest.raises(CheckmateError, match=r"plan\.json is for another graph"):
        solve(mlp(depth), "70%", rows(count), plan=path)


def test_a_plan_must_meet_the_budget(plan):
    with pytest.raises(BudgetError) as caught:
        solve(mlp(), plan.peak_bytes - 1, rows(), plan=plan)
    assert caught.value.smallest_found == plan.peak_bytes


def test_a_failed_save_leaves_the_old_file(plan, path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    before = path.read_text()
    monkeypatch.setattr(planfile.os, "fsync", full)
    with pytest.raises(CheckmateError, match="No space"):
        plan.save(path)
    assert path.read_text() == before and list(path.parent.iterdir()) == [path]


def test_a_cache_is_shared_and_mends_itself(tmp_path, monkeypatch):
    def cached(module):
        return solve(module, "70%", torch.empty(512, 32), cache_dir=tmp_path / "plans")

    with ThreadPoolExecutor(3) as ranks:
        first, *_ = ranks.map(cached, [mlp() for _ in range(3)])
    (file,) = (tmp_path / "plans").iterdir()
    file.write_text("{")
    with pytest.warns(UserWarning, match="replaces a cached plan"):
        cached(mlp())
    forbid_work(monkeypatch)
    assert step_peak(cached(mlp()), rows()) <= first.plan.budget_bytes
