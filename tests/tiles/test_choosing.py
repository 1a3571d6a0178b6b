"""When the planner takes tiles, and what it then keeps and says."""

import copy
import json
import pickle
from functools import partial

import pytest
import torch

import checkmate_py
from checkmate_py import BudgetError, InputError
from checkmate_py.cli import main
from checkmate_py.costs import measure
from checkmate_py.report import page
from checkmate_py.runtime.planned import runner_of
from checkmate_py.stored import planfile
from tests import support
from tests.support import differences, step_peak
from tests.tiles.helpers import (
    LOGITS_BYTES,
    Language,
    assert_rounds_like_eager,
    loops,
    seen,
    tokens,
)

solve = partial(support.solve, mode="graph")
BUDGET = LOGITS_BYTES // 2


@pytest.fixture(scope="module")
def planned():
    return solve(Language(), BUDGET, tokens())


def assert_like_eager(planned, args):
    module = runner_of(planned).module
    true, eager = seen(module, args, dtype=torch.float64), seen(module, args)
    assert step_peak(planned, *args) <= planned.plan.peak_bytes <= planned.plan.budget_bytes
    torch.manual_seed(1)
    (0.7 * (loss := planned(*args))).backward()
    assert_rounds_like_eager(true, eager, support.snapshot(module, loss, args))
    module.zero_grad()


@pytest.mark.parametrize("solver", ["cpsat", "chen_greedy"])
def test_tiles_go_below_the_floor(solver):
    planned = solve(Language(), BUDGET, tokens(), solver=solver, costs="profile")
    assert not planned.plan.exact and planned.plan.baseline_peak_bytes > 2 * LOGITS_BYTES
    assert_like_eager(planned, (tokens(),))


def test_by_default_a_budget_that_an_exact_plan_meets_gets_eagers_bits():
    lowest = solve(Language(), "min", tokens()).plan
    planned = solve(Language(), lowest.peak_bytes, tokens())
    assert lowest.exact and planned.plan.exact
    got = seen(Language(), (tokens(),), partial(solve, budget=lowest.peak_bytes))
    assert differences(seen(Language(), (tokens(),)), got, tolerance=0) == []
    assert not solve(Language(), lowest.peak_bytes - 1, tokens()).plan.exact


def test_exact_true_never_tiles_and_false_goes_lowest():
    with pytest.raises(BudgetError, match="impossible by recomputing alone"):
        solve(Language(), BUDGET, tokens(), exact=True)
    planned = solve(Language(), "min", tokens(), exact=False)
    assert not planned.plan.exact and planned.plan.peak_bytes < LOGITS_BYTES / 4
    assert_like_eager(planned, (tokens(),))
    assert solve(Language(), "1GiB", tokens(), exact=False).plan.exact
    with pytest.raises(InputError, match="exact must be True, False or None"):
        solve(Language(), BUDGET, exact="no")


def test_a_refusal_says_what_its_proof_covers_and_what_would_do():
    with pytest.raises(
        BudgetError, match=r"alone, and .* with the tiles that were chosen"
    ) as caught:
        solve(Language(), 1000, tokens())
    assert caught.value.smallest_found < LOGITS_BYTES / 4
    assert not solve(Language(), caught.value.smallest_found, tokens()).plan.exact


def test_a_larger_budget_gets_larger_tiles(planned):
    roomy = solve(Language(), 3 * BUDGET, tokens()).plan
    assert loops(roomy)[0].args[0] > loops(planned.plan)[0].args[0]


def test_planning_measures_no_kernel_on_a_tensor_that_is_tiled(monkeypatch):
    sizes, plain = [], measure.measure

    def watched(kernel):
        sizes.extend(layout.nbytes for layout in kernel.layouts)
        return plain(kernel)

    module = Language()
    monkeypatch.setattr(measure, "measure", watched)
    assert "Tiles" in str(solve(module, BUDGET, tokens()).plan)
    assert 0 < max(sizes) < BUDGET


def test_one_plan_serves_every_length():
    planned = solve(Language(), BUDGET)
    for length in 150, 140:
        planned(tokens(length))
    runner, tiling = runner_of(planned), planned.plan.solution.prepared.tiling
    before = runner.planner.request.known.searches, len(runner.graphs._entries)
    for length in 149, 129, 128, 65, 37:
        assert_like_eager(planned, (tokens(length),))
        assert planned.plan.solution.prepared.tiling == tiling
    assert_like_eager(planned, (tokens(5),))
    assert planned.plan.exact
    assert (runner.planner.request.known.searches, len(runner.graphs._entries)) == before


@pytest.mark.slow
def test_a_plan_from_free_sizes_can_be_saved_and_a_longer_input_is_planned_anew(tmp_path):
    planned = solve(Language(), BUDGET)
    for length in 60, 50, 700:
        planned(tokens(length))
    assert_like_eager(planned, (tokens(700),))
    planned.plan.save(tmp_path / "plan.json")
    loaded = solve(Language(), BUDGET, tokens(700), plan=tmp_path / "plan.json")
    assert loaded.plan.peak_bytes == planned.plan.peak_bytes


def test_a_saved_plan_comes_back_with_no_search(planned, tmp_path):
    planned.plan.save(path := tmp_path / "plan.json")
    loaded = solve(Language(), BUDGET, tokens(), plan=path)
    assert json.loads(path.read_text())["version"] == planfile.VERSION
    assert (
        str(loaded.plan) == str(planned.plan)
        and not runner_of(loaded).planner.request.known.searches
    )
    assert_like_eager(loaded, (tokens(),))
    with pytest.raises(InputError, match="has tiles"):
        solve(Language(), BUDGET, plan=path, exact=True)
    with pytest.raises(InputError, match="for another graph"):
        solve(support.mlp(), BUDGET, support.rows(), plan=path)


@pytest.mark.parametrize(
    "change",
    [
        {"tile_lengths": [0]},
        {"tile_lengths": []},
        {"early": [0, 9999, 3]},
        {"bands": [[0, 0, 0, [0], []]]},
        {"bands": [[9999, 0, 0, [1], []]]},
        {"bands": [[3, 99, 0, [3], []]]},
        {"bands": [[1, 2]]},
        {"bands": None},
    ],
)
def test_a_file_with_other_tiles_is_refused(planned, tmp_path, change):
    planned.plan.save(path := tmp_path / "plan.json")
    document = json.loads(path.read_text()) | change
    body = {k: v for k, v in document.items() if k not in ("format", "version", "checksum")}
    path.write_text(json.dumps(document | {"checksum": planfile._checksum(body)}))
    with pytest.raises(InputError, match=r"another graph|damaged"):
        solve(Language(), BUDGET, tokens(), plan=path)


def test_a_cache_gives_tiles_only_to_those_who_allow_them(tmp_path):
    first, second = (solve(Language(), BUDGET, tokens(), cache_dir=tmp_path) for _ in range(2))
    assert [runner_of(each).planner.request.known.searches for each in (first, second)] == [1, 0]
    with pytest.raises(BudgetError):
        solve(Language(), BUDGET, tokens(), cache_dir=tmp_path, exact=True)


def test_a_copy_and_a_pickle_keep_their_tiles(planned):
    for twin in copy.deepcopy(planned), pickle.loads(pickle.dumps(planned)):
        assert_like_eager(twin, (tokens(),))
        assert (
            runner_of(twin).planner.request.known.searches
            == runner_of(planned).planner.request.known.searches
        )


def test_the_reports_show_the_loops(planned):
    plan = planned.plan
    (loop,) = plan.explain().tiles
    assert (loop.module, loop.phase, loop.rows) == ("head", "forward", 150)
    assert loop.rows_in_a_tile < 150 and 0 < loop.workspace_bytes < BUDGET
    assert "1 loop (head)" in str(plan) and "with these tiles" in str(plan)
    assert "In a tile" in str(plan.explain()) and "tiles" in plan.graph_module.code
    assert "<h2>Tiles</h2>" in page.render(plan.solution, "a model")


def test_verify_sets_the_differences_beside_those_of_rounding(planned):
    found = checkmate_py.verify(planned, tokens(100))
    assert not found.exact and "Rounding explains" in str(found)
    assert 0 < found.gradient_difference < 4 * found.rounding[1] < 1e-6


def test_verify_says_why_it_has_no_run_in_float64():
    module = Language(lambda z, y: torch.nn.functional.cross_entropy(z.float(), y, z.new_ones(512)))
    found = checkmate_py.verify(solve(module, BUDGET, tokens()), tokens())
    assert "cannot run in float64" in str(found) and found.gradient_difference < 1e-6


@pytest.mark.slow
def test_a_frontier_has_tiles_when_asked():
    options = {"solver": "anneal", "costs": "estimate", "time_limit": 4}
    exact = checkmate_py.frontier(Language(), tokens(), 3, **options)
    plans = checkmate_py.frontier(Language(), tokens(), 3, exact=False, **options)
    assert all(plan.exact for plan in exact) and "no: tiles" in repr(plans)
    assert plans[0].peak_bytes < exact[0].peak_bytes / 4 and len(plans) <= 3
    assert [p.overhead for p in plans] == sorted((p.overhead for p in plans), reverse=True)
    assert_like_eager(solve(Language(), plans[0].peak_bytes, plan=plans[0]), (tokens(),))


@pytest.mark.slow
def test_the_longest_sequence_is_longer_with_tiles():
    options = {"solver": "anneal", "costs": "estimate", "time_limit": 1}
    find = partial(checkmate_py.max_batch_size, Language(), lambda n: tokens(128 * n), **options)
    exact, tiled = find(3 * LOGITS_BYTES), find(BUDGET)
    assert exact.plan.exact and not tiled.plan.exact and tiled.batch_size > exact.batch_size
    inputs = (tokens(128 * tiled.batch_size),)
    assert_like_eager(solve(Language(), BUDGET, plan=tiled.plan), inputs)


def test_the_command_takes_exact_and_outputs(capsys):
    arguments = ["plan", "tests.tiles.helpers:with_logits", "--input", "2x150:int64", "--json"]
    arguments += ["--budget", "min", "--costs", "estimate", "--solver", "anneal"]
    main([*arguments, "--no-exact", "--outputs", "loss"])
    plan = json.loads(capsys.readouterr().out)
    assert plan["exact"] is False and plan["peak_bytes"] < BUDGET
