"""How fusion meets the rest of the planner. Each group's code runs in eager."""

import copy
import io
import json
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import checkmate_py
from checkmate_py import BudgetError, InputError, SpeedWarning
from checkmate_py.costs import measure
from checkmate_py.fusion import compiling, store
from checkmate_py.stored import planfile
from tests.fusion.helpers import Gated, Residual, check, fused, groups, images, tokens
from tests.support import (
    Function,
    assert_like_eager,
    differences,
    recomputed,
    rows,
    solve,
    step_peak,
    train_step,
)
from tests.tiles.helpers import seen

pytestmark = pytest.mark.usefixtures("interpreted")


def test_layers_share_their_groups(interpreted):
    plan = fused(Gated(depth=8), "1GiB", tokens()).plan
    assert len(interpreted) == len(set(interpreted)) < len(groups(plan)) / 4
    assert f"in {len(groups(plan))} groups, {len(interpreted)} of them distinct" in str(plan)


def test_a_rerun_inside_its_reader_is_neither_kept_nor_scheduled():
    def activation(x):
        return 0.5 * x * (1 + (0.8 * (x + 0.04 * x**3)).tanh())

    layers = (each for _ in range(8) for each in (nn.Linear(32, 32), Function(activation)))
    module, x = nn.Sequential(*layers), rows(2048)
    plain, plan = (solve(module, "1GiB", x, fuse=fuse).plan for fuse in (False, True))

    def kept(plan):
        step = plan.solution.prepared.step
        read = {ref.buffer for call in step.backward for ref in call.refs}
        return sum(each.nbytes for call in step.forward for each in read.intersection(call.made))

    assert not recomputed(plan)
    assert kept(plan) == 15 * x.nbytes and kept(plain) > 2 * kept(plan)


def test_reruns_of_groups_draw_eagers_masks_and_move_statistics_once():
    for module, x in (Gated(depth=6), tokens()), (Residual(depth=6), images(16)):
        plan = check(module.double(), (x.double() if x.is_floating_point() else x,))
        assert any(node.name.startswith("fused") for node in recomputed(plan))


def test_running_statistics_keep_their_versions():
    module = Residual()
    train_step(fused(module, "1GiB"), images())
    norm = module.blocks[0][1]
    assert norm.running_mean.any() and norm.running_mean._version == norm.running_var._version <= 1


def test_changing_lengths_ask_for_no_more_groups(interpreted):
    planned, counts = fused(Gated(), "1GiB"), []
    for length in 40, 50, 33, 61:
        train_step(planned, tokens(length))
        counts.append(len(interpreted))
    assert 0 < counts[0] < counts[1] == counts[3]


def test_marks_and_other_outputs():
    def forward(a, b, x):
        hidden = checkmate_py.mark_checkpoint(F.dropout(a(x), 0.2).tanh() * 2)
        return hidden.cos() + 1, (b(hidden.sin() * 3).sigmoid() * 2).exp()

    def use(module, x):
        for chosen in 1, 0:
            module(x)[chosen].square().sum().backward()

    module = Function(forward, nn.Linear(32, 32), nn.Linear(32, 32))
    assert groups(assert_like_eager(module, (rows(),), use, "1GiB", fuse=True, solver="marks").plan)


def times_are(monkeypatch, ns):
    monkeypatch.setattr(measure, "times_ns", lambda kernels, rounds=1: list(map(ns, kernels)))
    monkeypatch.setattr(store, "read", lambda key: None)
    monkeypatch.setattr(store, "write", lambda key, value: None)


@pytest.mark.parametrize("is_quicker", [False, True])
def test_a_second_form_is_kept_only_if_it_is_quicker(monkeypatch, is_quicker):
    def ns(kernel):
        is_second = getattr(kernel.op, "is_compiled", False)
        return 1000 if is_second == is_quicker else 2000

    times_are(monkeypatch, ns)
    plan = check(Gated(rate=0), (tokens(),), "1GiB", costs="profile")
    assert {op.is_compiled for op in groups(plan)} == {is_quicker}


@pytest.mark.parametrize("is_quicker", [False, True])
def test_channels_go_last_only_if_convolutions_are_no_slower(monkeypatch, is_quicker):
    def ns(kernel):
        is_last = any(len(each.shape) == 4 and each.stride[1] == 1 for each in kernel.layouts)
        return 1000 if is_last == is_quicker else 2000

    times_are(monkeypatch, ns)
    plan = check(Residual(), (images(),), "1GiB", costs="profile")
    assert ("channels last" in str(plan)) == is_quicker


def test_tiles_that_leave_the_groups_no_room_are_chosen_again():
    def forward(layers, x):
        first, up, down, head = layers
        x = F.silu(first(x)) * 2
        return head(x + down(F.gelu(up(x)) * 0.5)).mean()

    sizes = (32, 32), (32, 512), (512, 32), (32, 32)
    module = Function(forward, nn.ModuleList(nn.Linear(*each) for each in sizes))
    x = torch.randn(2049, 32, requires_grad=True)
    assert check(module, (x,), "25%", exact=False).solution.prepared.tiling is not None


def test_a_budget_that_only_the_unfused_step_meets_is_met_with_a_warning():
    module, x = Residual(depth=4), images(16)
    lowest, higher = (solve(module, "min", x, fuse=fuse).plan for fuse in (False, True))
    assert lowest.peak_bytes < higher.peak_bytes
    with pytest.warns(UserWarning, match="unfused, since no quicker fused step"):
        planned = fused(module, lowest.peak_bytes, x, time_limit=2)
    assert planned.plan.exact and step_peak(planned, x) <= lowest.peak_bytes
    with pytest.raises(BudgetError):
        fused(module, 1000, x)


def test_a_saved_plan_brings_its_fusion(tmp_path, monkeypatch):
    module, x, path = Gated(), tokens(), tmp_path / "plan.json"
    plan = fused(module, "min", x).plan
    plan.save(path)
    assert json.loads(path.read_text())["version"] == planfile.VERSION
    monkeypatch.setattr(checkmate_py.solvers, "solve", None)
    loaded = solve(module, plan.peak_bytes, x, plan=path).plan
    assert loaded.fused and loaded.solution.result == plan.solution.result
    with pytest.raises(InputError, match="another graph"):
        solve(Gated(depth=2), "1GiB", x, plan=path)
    with pytest.raises(InputError, match="exact=True"):
        solve(module, "1GiB", x, plan=path, exact=True)


def test_an_unfused_plan_stays_so_and_the_cache_keeps_the_two_apart(tmp_path):
    module, x = Gated(), tokens()
    plans = [solve(module, "1GiB", x, fuse=f, cache_dir=tmp_path).plan for f in (False, True) * 2]
    assert [plan.fused for plan in plans] == [False, True] * 2
    assert len(list(tmp_path.iterdir())) == 2
    with pytest.warns(UserWarning, match="the given plan is not fused"):
        assert fused(module, "1GiB", x, plan=plans[0]).plan.exact


def test_copies_and_pickles_fuse_too():
    planned, file = fused(Gated(), "1GiB", tokens()), io.BytesIO()
    torch.save(planned, file)
    for twin in copy.deepcopy(planned), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        train_step(twin, tokens())
        assert twin.plan.fused


def test_verify_and_the_reports_take_a_fused_plan():
    planned = fused(Residual(), "min", images())
    report = checkmate_py.verify(planned, images())
    assert not report.exact and report.gradient_difference < 10 * report.rounding[1]
    assert "blocks" in str(planned.plan.explain()) and planned.plan.plot().axes
    assert "fused_normalize" in planned.plan.graph_module.code


def test_a_module_on_the_meta_device_is_planned_with_nothing_compiled(interpreted):
    with torch.device("meta"):
        plan = fused(Gated(), "min", tokens()).plan
    assert groups(plan) and not interpreted


@pytest.mark.slow
def test_compile_asks_for_fusion_and_torch_compile_leaves_the_plan_as_it_is():
    planned, x = solve(Gated(), "1GiB", tokens()), tokens()
    planned.compile(backend="eager")
    train_step(torch.compile(planned), x)
    assert planned.plan.exact
    planned.compile()
    train_step(planned, x)
    assert planned.plan.fused
    exact = solve(Gated(), "1GiB", exact=True)
    with pytest.warns(UserWarning, match="leaves the step unfused.*exact=True"):
        exact.compile()
    train_step(exact, x)
    assert exact.plan.exact


@pytest.mark.parametrize("mode", ["live", "auto"])
def test_live_mode_says_once_that_it_has_no_layer_to_fuse(mode):
    module = Function(lambda a, x: a(x).sin().sum() * (1 if x.sum() > 0 else 2), nn.Linear(32, 32))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        planned = fused(module, "1GiB", mode=mode)
        for _ in range(2):
            train_step(planned, rows())
    assert ["none of its layers has a graph" in str(each.message) for each in caught] == [True]
    assert planned.plan.exact and not planned.plan.fused


def test_groups_that_fail_run_unfused_with_one_warning(monkeypatch):
    monkeypatch.setattr(compiling, "compiled", lambda found, *_: dict.fromkeys(found, "no luck"))
    module = Gated().double()
    with pytest.warns(SpeedWarning, match="could not compile.*no luck") as caught:
        got = seen(module, (tokens(),), lambda module: fused(module, "min"))
    assert len(caught) == 1 and differences(seen(module, (tokens(),)), got, 1e-12) == []


@pytest.mark.parametrize("options", [{"fuse": "yes"}, {"fuse": 1}, {"fuse": True, "exact": True}])
def test_bad_options_are_refused(options):
    with pytest.raises(InputError, match="fuse"):
        solve(Gated(), "1GiB", **options)


def test_a_missing_compiler_is_named_before_anything_is_captured(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(InputError, match=r"C\+\+ compiler, and no-such-compiler was not found"):
        fused(Gated(), "1GiB")
