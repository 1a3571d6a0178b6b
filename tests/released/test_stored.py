"""What users stored with each release still opens, and trains to eager's bits within its budget."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import checkmate_py
from checkmate_py import solvers
from checkmate_py.stored import planfile
from tests.marks import slow_except
from tests.released.models import BUDGET, KINDS, OPTIONS, batch, network
from tests.support import differences, peak_bytes, recomputed, snapshot, step_peak, train_step

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/plan.json"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


def stored_budget(release):
    return json.loads((release / "plan.json").read_text())["budget_bytes"]


def assert_trains_like_eager(module, budget, make=network, tolerance=0):
    plain = make()
    plain.load_state_dict(module.state_dict())
    seen = []
    for each in plain, module:
        torch.manual_seed(1)
        seen.append(snapshot(each, train_step(each, batch())))
    # A bias before BatchNorm has a gradient of zero, so what rounding leaves of it is noise.
    noise = {name for name, each in seen[0].items() if tolerance and each.abs().max() < 1e-6}
    assert set(differences(*seen, tolerance)) <= noise
    assert step_peak(module, batch()) <= budget


def test_a_plan_file(release, monkeypatch):
    monkeypatch.delattr(solvers, "solve")
    planned = checkmate_py.solve(network(), BUDGET, plan=release / "plan.json", **OPTIONS)
    assert_trains_like_eager(planned, stored_budget(release))
    assert recomputed(planned.plan)


@pytest.mark.parametrize("name", ["planned.pt", "unused-plan.pt"])
def test_a_pickled_module_needs_no_search(release, name, monkeypatch):
    monkeypatch.delattr(solvers, "solve")
    planned = torch.load(release / name, weights_only=False)
    assert_trains_like_eager(planned, stored_budget(release))
    assert planned.plan.budget_bytes == stored_budget(release)


@pytest.mark.filterwarnings("error:checkmate_py")
def test_a_cache_folder_loses_nothing(release, tmp_path):
    cache = shutil.copytree(release / "cache", tmp_path / "cache")
    before = {path: path.read_bytes() for path in cache.iterdir()}
    planned = checkmate_py.solve(network(), BUDGET, cache_dir=cache, **OPTIONS)
    planned(batch())
    assert_trains_like_eager(planned, planned.plan.budget_bytes)
    assert before and {path: path.read_bytes() for path in before} == before


def test_a_pickled_module_with_regions(release):
    applied = torch.load(release / "regions.pt", weights_only=False)
    assert_trains_like_eager(applied, 0.7 * step_peak(network(), batch()))


@pytest.mark.filterwarnings("error:checkmate_py")
@pytest.mark.parametrize("form", ["json", "pt"])
@pytest.mark.parametrize("kind", slow_except(KINDS, "live", "tiled", "offloading"))
def test_each_kind_of_plan_needs_no_search(kind, form, monkeypatch):
    make, budget, options = KINDS[kind]
    release = Path(__file__).parent / "0734b76"
    monkeypatch.delattr(solvers, "solve")
    if form == "json":
        planned = checkmate_py.solve(make(), budget, plan=release / f"{kind}.json", **OPTIONS)
    else:
        planned = torch.load(release / f"{kind}.pt", weights_only=False)
    train_step(planned, batch())
    planned.zero_grad()
    plan, is_exact = planned.plan, kind in ("live", "offloading")
    assert (plan.mode, plan.exact) == (options.get("mode", "graph"), is_exact)
    assert (plan.fused, plan.host_peak_bytes > 0) == (kind == "fused", kind == "offloading")
    monkeypatch.undo()  # to a live plan, the step that measures the peak is another one
    stored = json.loads((release / f"{kind}.json").read_text())
    assert_trains_like_eager(planned, stored["budget_bytes"], make, 0 if is_exact else 1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:checkmate_py")
@pytest.mark.parametrize("name", ["onednn.json", "onednn.pt", "onednn-unused.pt"])
def test_a_plan_with_products_by_onednn_needs_no_search(name, monkeypatch):
    """0734b76 made these for `network` with `fuse=True` at 40%, with every product so chosen."""
    release = Path(__file__).parent / "0734b76"
    stored = json.loads((release / "onednn.json").read_text())
    monkeypatch.delattr(solvers, "solve")
    if name.endswith(".json"):
        planned = checkmate_py.solve(network(), "40%", plan=release / name, **OPTIONS)
    else:
        planned = torch.load(release / name, weights_only=False)
    assert_trains_like_eager(planned, stored["budget_bytes"], tolerance=1e-4)
    assert planned.plan.fused and recomputed(planned.plan)


@pytest.mark.slow
def test_such_a_plan_that_no_longer_fits_is_made_again_under_its_budget(tmp_path):
    stored = planfile.read(Path(__file__).parent / "0734b76" / "onednn.json")
    plain = tuple(range(len(set(stored.result.schedule))))
    too_high = replace(stored, result=replace(stored.result, schedule=plain))
    planfile.write(too_high, path := tmp_path / "plan.json")
    with pytest.warns(UserWarning, match="earlier release.*budget"):
        planned = checkmate_py.solve(network(), "40%", plan=path, **OPTIONS)
        assert_trains_like_eager(planned, stored.budget_bytes, tolerance=1e-4)
    assert planned.plan.fused


def test_a_pickled_limit():
    limit = torch.load(Path(__file__).parent / "0734b76" / "limit.pt", weights_only=False)
    module, x = network(), batch()

    def step():
        with limit:
            loss = module(x).sum()
        loss.backward()

    assert peak_bytes(step) <= limit.plan.budget_bytes < 0.8 * step_peak(network(), x)


def test_a_pickled_module_that_holds_an_assigned_forward():
    held = torch.load(Path(__file__).parent / "0734b76" / "assigned.pt", weights_only=False)
    planned, forward = held
    with torch.no_grad():
        assert torch.equal(forward(batch()), batch().relu()) and forward.owner is planned
