"""`within` holds any code to its budget from the first step, and gives eager's bits."""

import contextlib
import copy
import pickle
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from checkmate_py import BudgetError, InputError, UnsupportedError
from tests.live.helpers import network, train_on
from tests.support import differences, mlp, peak_bytes, recomputed, rows, snapshot, within

pytestmark = pytest.mark.filterwarnings("error:checkmate_py")


def train(job, limit, steps=3):
    return train_on([job] * steps, limit)


def assert_holds(job, share=0.6, steps=3):
    want, peaks = train(job, contextlib.nullcontext(), steps)
    budget = int(share * max(peaks))
    got, peaks = train(job, limit := within(budget), steps)
    assert differences(want, got, tolerance=0) == [] and max(peaks) <= budget
    return limit


def stepping(loss_of):
    def job(net, limit):
        with limit:
            loss = loss_of(net, torch.randn(512, 32))
        loss.backward()
        return loss.detach()

    return job


def branches(net, x):
    for layer in net:
        x = layer(x) if x.flatten()[0] > -0.1 or random.random() < 0.7 else x * 2
    return x.square().mean()


def routes(net, x):
    for layer in net:
        chosen = (x[:, 0] > x[:, 0].median() - 0.05).nonzero()[:, 0]
        x = x.index_add(0, chosen, layer(x[chosen]))
    return x.square().mean()


def edits_in_place(net, x):
    for layer in net:
        y = layer(x) + 1
        z = y.sin()
        x = z + torch.sigmoid_((y * 1).mul_(0.5))
    return x.sum()


def own_checkpoints(reentrant):
    def loss_of(net, x):
        x = checkpoint(net[1], net[0](x), use_reentrant=reentrant)
        return net[2:](x).sum()

    return loss_of


def penalty(net, x):
    (slope,) = torch.autograd.grad(net(x.requires_grad_()).sum(), x, create_graph=True)
    return slope.square().sum()


def hooked(net, x):
    for layer in net:
        x = layer(x)
        x.register_hook(lambda gradient: gradient.clamp(-0.5, 0.5))
    return x.sum()


def in_half_precision(net, x):
    with torch.autocast("cpu"):
        return net(x).float().sum()


def assigns_data(net, x):
    hidden = net[:3](x) * 2
    activated, rectified = F.gelu(hidden), hidden.relu()
    hidden.data = hidden.data.clamp(-0.01, 0.01)
    rectified.data = rectified.data.round()
    return net[3:](activated + rectified + hidden.sin()).sum()


STAGING = torch.zeros(512, 32)
STAGING_ARRAY = STAGING.numpy()


def refills_through_numpy(net, x):
    for index, layer in enumerate(net):
        STAGING_ARRAY[:] = index
        x = layer(x + STAGING * 2 if index < 2 else x)
    return x.sum()


def odd_tensors(net, x):
    parts = torch.nested.as_nested_tensor([x[:10], x[10:20]]).relu().unbind()
    return net(x).sum() * parts[0].sum() * torch.empty(4096, 4096, device="meta").exp().dim()


def clamps_in_place(net, x):
    for index, layer in enumerate(net):
        x = F.relu6(layer(x) * 30, inplace=True)
        x = x.sub_(3).div_(6) if index % 2 else x / 6
    return x.sum()


LOSSES = {
    "clamps in place": clamps_in_place,
    "assigns data": assigns_data,
    "refills through numpy": refills_through_numpy,
    "odd tensors": odd_tensors,
    "a loss outside": lambda net, x: F.cross_entropy(net(x), torch.randint(32, (512,))),
    "branches": branches,
    "routes": routes,
    "edits in place": edits_in_place,
    "own checkpoints": own_checkpoints(False),
    "reentrant checkpoints": own_checkpoints(True),
    "penalty": penalty,
    "hooks": hooked,
    "deep copies": lambda net, x: sum(net(copy.deepcopy(x)).sum() for _ in range(2)),
    "autocast": in_half_precision,
    "two forwards": lambda net, x: (net(x) * net(x.flip(0))).sum(),
    "lengths": lambda net, x: net(x[: random.randrange(300, 512)]).sum(),
    "rrelu": lambda net, x: net[4:](F.rrelu(net[:4](x), training=True)).sum(),
    "torch.func": lambda net, x: (net(x) * torch.func.grad(lambda y: y.sin().sum())(x)).sum(),
}


@pytest.mark.slow_but_first
@pytest.mark.parametrize("name", LOSSES)
def test_any_code_runs_within_the_budget(name):
    assert_holds(stepping(LOSSES[name]), 0.7, steps=4)


def test_relu6_keeps_only_its_result_which_may_still_be_edited():
    def step(limit, edits):
        net = nn.Sequential(*(each for block in mlp() for each in (block[0], nn.ReLU6(True))))
        x = rows() * 8

        def run():
            with limit:
                y = net(x)
            (y.sub_(1) if edits else y).sum().backward()

        return peak_bytes(run), snapshot(net, ())

    for edits in False, True:
        (eager, want), (peak, got) = step(torch.enable_grad(), edits), step(within("1GiB"), edits)
        assert differences(want, got, tolerance=0) == [] and peak < 0.75 * eager


def test_backward_may_be_inside():
    def job(net, limit):
        with limit:
            net(torch.randn(512, 32)).square().mean().backward()

    assert recomputed(assert_holds(job).plan)


def accumulates(net, x):
    for part in x.chunk(2):
        net(part).square().mean().backward()


def chunks_its_head(net, x):
    hidden = net[:5](x)
    detached = hidden.detach().requires_grad_()
    for part in detached.chunk(2):
        net[5:](part).square().mean().backward()
    hidden.backward(detached.grad)


@pytest.mark.slow_but_first
@pytest.mark.parametrize("run", [accumulates, chunks_its_head])
def test_several_backwards_may_be_inside(run):
    def job(net, limit):
        with limit:
            run(net, torch.randn(512, 32))

    assert_holds(job, 0.7, steps=5)


def test_a_backward_that_changes_after_some_steps_still_fits():
    net, x, limit, kept = network(), rows(), within("800KiB"), []

    def step(weight, is_hooked):
        with limit:
            hidden = net[:7](x)
            if is_hooked:
                hidden.register_hook(lambda gradient: kept.append(gradient.repeat(3, 1)))
            loss = net[7](hidden).sum()
        loss.backward(inputs=[weight])
        kept.clear()

    last, first = net[-1][0].weight, net[0][0].weight
    for case in [(last, False)] * 4 + [(first, False)] * 4 + [(first, True)]:
        net.zero_grad()
        assert peak_bytes(lambda case=case: step(*case)) <= 800 * 1024


def test_a_compiled_part_runs_and_torch_cond_is_refused():
    part = torch.compile(lambda x: x.sin() + 1, fullgraph=True, backend="eager")
    assert_holds(stepping(lambda net, x: net[4:](part(net[:4](x))).sum()))
    with pytest.raises(UnsupportedError, match="plain `if`"), within("1GiB"):
        torch.cond(rows().sum() > 0, torch.sin, torch.cos, (rows(),))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch 2.16 has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_does_not_hide_a_budget_error():
    scripted = torch.jit.script(network())
    with pytest.raises(BudgetError), within("100KiB"):
        scripted(rows())


def test_several_entries_share_one_budget_until_backward():
    def job(net, limit):
        losses = []
        for _ in range(3):
            with limit:
                losses.append(net(torch.randn(512, 32)).square().mean())
        sum(losses).backward()

    assert_holds(job, 0.4)


def test_a_graph_may_be_kept_for_a_second_backward():
    def job(net, limit):
        with limit:
            loss = net(torch.randn(512, 32)).square().mean()
        first = torch.autograd.grad(loss, net[0][0].weight, retain_graph=True)
        loss.backward()
        return first

    assert_holds(job)


def test_it_decorates_a_method_and_is_copied_with_its_owner():
    net, x, limit = network(), rows(), within("700KiB")
    loss_of = limit(lambda x: net(x).sum())
    assert limit.plan is None
    assert peak_bytes(lambda: loss_of(x).backward()) <= 700 * 1024
    assert limit.plan.mode == "live" and "live" in str(limit.plan)
    assert copy.deepcopy(limit).plan is pickle.loads(pickle.dumps(limit)).plan is None


@pytest.mark.slow_but_first
@pytest.mark.parametrize("budget", ["50%", 0.5, "min", "auto"])
def test_each_form_of_budget(budget):
    job = stepping(LOSSES["a loss outside"])
    want, eager = train(job, contextlib.nullcontext())
    got, peaks = train(job, limit := within(budget))
    assert differences(want, got, tolerance=0) == [] and max(peaks) <= limit.plan.budget_bytes
    assert limit.plan.baseline_peak_bytes == pytest.approx(eager[0], rel=0.02)
    assert bool(recomputed(limit.plan)) == (budget != "auto")
    assert budget == "auto" or max(peaks) <= 0.51 * eager[0]


@pytest.mark.slow
def test_min_is_the_lowest_with_gradients_inside_forward():
    job = stepping(penalty)
    want, eager = train(job, contextlib.nullcontext())
    got, peaks = train(job, limit := within("min"))
    assert differences(want, got, tolerance=0) == []
    assert peaks[-1] <= limit.plan.budget_bytes < limit.plan.peak_bytes
    assert max(peaks[1:]) <= min(peaks[0], 0.45 * max(eager))  # 0.40, by a timed search


def test_a_planned_step_peaks_where_its_plan_says():
    _, peaks = train(stepping(LOSSES["a loss outside"]), limit := within("50%"))
    assert 0.98 * limit.plan.peak_bytes <= peaks[-1] <= limit.plan.peak_bytes
    assert "Sequential.3" in str(limit.plan.explain()) and limit.plan.plot().axes


def test_forward_is_refused_as_soon_as_it_cannot_fit():
    net, reached = network(), []
    net[-1].register_forward_pre_hook(lambda *_: reached.append(True))
    with pytest.raises(BudgetError, match="forward needs") as caught, within("100KiB"):
        net(rows())
    assert not reached and caught.value.smallest_found > 100 * 1024


def test_a_backward_that_cannot_fit_warns_and_the_next_step_is_refused():
    layer, x, limit = nn.Linear(512, 512), rows(4, 512), within("200KiB")
    loss_of = limit(lambda: layer(x).sum())
    with pytest.warns(UserWarning, match="over the budget"):
        loss_of().backward()
    assert layer.weight.grad is not None
    with pytest.raises(BudgetError, match="gradients"):
        loss_of()


def test_a_saved_plan_and_a_cache_serve_another_limit(tmp_path):
    job = stepping(LOSSES["a loss outside"])
    train(job, first := within("50%", cache_dir=tmp_path / "cache"))
    first.plan.save(tmp_path / "plan.json")
    for options in {"plan": tmp_path / "plan.json"}, {"cache_dir": tmp_path / "cache"}:
        _, peaks = train(job, again := within("50%", **options))
        assert again.plan.solution.result.schedule == first.plan.solution.result.schedule
        assert (
            max(peaks) <= again.plan.budget_bytes
            and again.control.planner.request.known.searches == 0
        )


@pytest.mark.slow
def test_a_changing_tape_is_seldom_planned_again():
    net, limit = network(), within("600KiB")
    for length in list(range(480, 512)) * 2:
        with limit:
            loss = net(rows(length)).sum()
        loss.backward()
    assert 1 <= limit.control.planner.request.known.searches <= 9


def test_a_weight_that_is_edited_before_backward_is_an_error():
    net, x = network(), rows()
    with within("min"):
        loss = net(x).sum()
    with torch.no_grad():
        net[0][0].bias.add_(1)  # eager has not saved it, but a rerun reads it
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_an_edit_of_a_saved_tensor_is_eagers_error():
    with within("1GiB"):
        y = network()(rows()).exp()
        y.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


@pytest.mark.parametrize("target", [nn.ReLU(), 3, lambda: (yield)])
def test_what_cannot_be_decorated_is_refused(target):
    with pytest.raises(InputError, match="within"):
        within("1GiB")(target)


def test_inference_under_a_limit_just_runs():
    net, x = network().eval(), rows()
    with warnings.catch_warnings(action="error"), torch.inference_mode(), within("1GiB"):
        got = net(x)
    assert torch.equal(got, net(x))
