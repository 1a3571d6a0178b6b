"""Checkpoints and layers that stand on the tape as one operator give eager's bits."""

import copy
import gc
import operator
import random
import weakref
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.checkpoint import checkpoint

import checkmate_py
from tests.live.blocks import (
    KINDS,
    Doubled,
    Layer,
    Stack,
    assert_trains_like_eager,
    plainly,
)
from tests.lowering.test_random_networks import OPERATIONS
from tests.marks import seeds
from tests.support import differences, peak_bytes, rows, snapshot, within

each_kind = pytest.mark.parametrize("kind", KINDS)
LATE = 2  # by this step, blocks have left the tape


def test_a_checkpoint_of_kernels_that_take_pointers_stays_in_force(counts):
    net, x = Stack("checkpoint", mix=Doubled.apply), rows(256)
    plainly(net, torch.enable_grad(), x, 0)
    net.zero_grad()
    budget = int(1.1 * peak_bytes(lambda: plainly(net, torch.enable_grad(), x, 0)))
    limit = assert_trains_like_eager(net, budget=budget)
    for _ in range(2):
        net.zero_grad()
        assert peak_bytes(lambda: plainly(net, limit, x, 0)) <= budget
    assert counts["reruns"] and "8 of Layer (your checkpoint)" in str(limit.plan)


@pytest.mark.slow_but_first
@each_kind
def test_blocks_leave_the_tape_as_graphs(kind, as_on_a_gpu):
    limit = assert_trains_like_eager(KINDS[kind]())
    assert as_on_a_gpu["off the tape"] == 3 * 8 and as_on_a_gpu["reruns"]
    assert as_on_a_gpu["graphs"] > 3 * 8
    summary = str(limit.plan)
    assert "graph" in summary and "of the time of checkpointing each" in summary


def under_autocast(net, limit, x, step):
    with limit, torch.autocast("cpu", torch.bfloat16):
        loss = net(x)
    loss.backward()
    return loss


def twice_backward(net, limit, x, step):
    with limit:
        loss = net(x)
    loss.backward(retain_graph=True)
    (3 * loss).backward()
    return loss


def two_views(net, limit, x, step):
    with limit:
        first = net(x[:128])
    with limit:
        second = net(x[:128].flip(0))
    (first * second).backward()
    return first, second


def late_penalty(net, limit, x, step):
    with limit:
        loss = net(x.requires_grad_())
        if step == LATE:
            loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
    loss.backward()
    return loss


def some_gradients(net, limit, x, step):
    with limit:
        loss = net(x)
    return torch.autograd.grad(loss, list(net.layers[5].parameters()))


def steps_from_hooks(net, limit, x, step):
    @torch.no_grad()
    def descend(weight):
        weight.sub_(weight.grad, alpha=0.1)

    hooks = [each.register_post_accumulate_grad_hook(descend) for each in net.parameters()]
    loss = plainly(net, limit, x, step)
    for each in hooks:
        each.remove()
    return loss


def late_backward_under_autocast(net, limit, x, step):
    with limit:
        loss = net(x)
    with torch.autocast("cpu", torch.bfloat16, enabled=step >= LATE):
        loss.backward()
    return loss


@pytest.mark.slow_but_first
@each_kind
def test_a_backward_under_autocast(kind, as_on_a_gpu):
    assert_trains_like_eager(KINDS[kind](), late_backward_under_autocast, "8MiB", (256,) * 4)
    assert as_on_a_gpu["graphs"]


@pytest.mark.slow_but_first
@each_kind
@pytest.mark.parametrize(
    "job", [under_autocast, twice_backward, two_views, some_gradients, steps_from_hooks]
)
def test_other_ways_to_train(job, kind, as_on_a_gpu):
    assert_trains_like_eager(KINDS[kind](), job, lengths=(256,) * 4)
    assert as_on_a_gpu["off the tape"]


@pytest.mark.slow_but_first
@each_kind
def test_a_double_backward_that_comes_late_adds_in_another_order(kind, as_on_a_gpu):
    assert_trains_like_eager(KINDS[kind](), late_penalty, "40MiB", (256,) * 4, tolerance=1e-5)
    assert as_on_a_gpu["graphs"]


@pytest.mark.parametrize("budget", ["3MiB", "20MiB"])
def test_a_layers_input_may_be_edited_where_eager_did_not_save_it(budget, as_on_a_gpu):
    def job(net, limit, x, step):
        with limit:
            x = net.first(x)
            for layer in net.layers:
                x += layer(x)
            loss = x.square().mean()
        loss.backward()
        return loss

    class Branch(Layer):
        def forward(self, x):
            return super().forward(2 * x, x + 1)

    assert_trains_like_eager(Stack(kind=Branch), job, budget)
    assert as_on_a_gpu["graphs"] and bool(as_on_a_gpu["reruns"]) == (budget == "3MiB")


def test_batched_gradients_through_graphs_with_dropout(as_on_a_gpu):
    def job(net, limit, x, step):
        if step < LATE:
            return plainly(net, limit, x, step)
        with limit:
            loss = net(x)
        return torch.autograd.grad(loss, net.first.bias, torch.arange(3.0), is_grads_batched=True)

    assert_trains_like_eager(Stack(), job, "40MiB")
    assert as_on_a_gpu["graphs"]


def test_a_hook_that_collects_features_in_a_checkpoint_runs_once(as_on_a_gpu):
    net, limit, features = Stack("checkpoint"), within("5MiB"), []
    for layer in net.layers:
        layer.up.register_forward_hook(lambda *call: features.append(call[2]))
    for step in range(3):
        features.clear()
        plainly(net, limit, rows(256), step)
        assert len(features) == 8
    assert "it hands out a large tensor" in str(limit.plan)


def to_eval(net):
    net.eval()


def rescale(net):
    for layer in net.layers:
        layer.scale *= 2


def assign_data(net):
    for weight in net.parameters():
        weight.data = weight.data * 0.9


def through_numpy(net):
    for weight in net.parameters():
        weight.detach().numpy()[...] *= 0.9


@pytest.mark.slow_but_first
@pytest.mark.parametrize("change", [to_eval, rescale, assign_data, through_numpy])
def test_a_layer_is_rerun_as_forward_ran_it(change, as_on_a_gpu):
    def job(net, limit, x, step):
        with limit:
            loss = net.train()(x)
        if step == LATE:
            change(net)
        loss.backward()
        return loss

    assert_trains_like_eager(Stack(), job, lengths=(256,) * 4)
    assert as_on_a_gpu["reruns"]


@pytest.mark.slow_but_first
@each_kind
def test_an_edit_through_data_raises_before_any_gradient(kind, as_on_a_gpu):
    net, limit, x = KINDS[kind](), within("5MiB"), rows(256)
    for step in range(LATE):
        plainly(net, limit, x, step)
    net.zero_grad()
    with limit:
        loss = net(x)
    for layer in net.layers:
        layer.up.bias.data.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    assert all(each.grad is None for each in net.parameters())


def test_statistics_move_once(as_on_a_gpu):
    net, x, seen = Stack("checkpoint", norm=nn.BatchNorm1d), rows(256), []
    for way, limit in ("plain", torch.enable_grad()), ("checkpoint", within("5MiB")):
        own = copy.deepcopy(net)
        own.way = way
        torch.manual_seed(1)
        seen.append(snapshot(own, [plainly(own, limit, x, step) for step in range(3)]))
    assert differences(*seen) == [] and as_on_a_gpu["off the tape"] and as_on_a_gpu["reruns"]


def test_a_checkpoint_is_rerun_with_the_attributes_hooks_and_lists_that_it_had(as_on_a_gpu):
    class Counting(Layer):
        calls = 0

        def forward(self, features):
            self.calls += 1
            return super().forward(features[-1], features[0]) / self.calls

    def job(net, limit, x, step):
        run = partial(checkpoint, use_reentrant=False) if hasattr(limit, "plan") else operator.call
        with limit:
            features = [net.first(x)]
            for layer in net.layers:
                with layer.up.register_forward_hook(lambda *call: call[2].tanh()):
                    features.append(run(layer, features))
            loss = features[-1].square().mean()
        loss.backward()
        return loss, [layer.calls for layer in net.layers]

    assert_trains_like_eager(Stack(kind=Counting), job)
    assert as_on_a_gpu["reruns"]


@pytest.mark.parametrize("owner", ["a layer", "the network"])
def test_a_method_is_rerun_with_the_numbers_that_its_module_had(owner, as_on_a_gpu):
    """Transformers checkpoints a layer's `forward`, so the layer itself is never called in it."""

    def method(self, layer, x):
        self.calls = getattr(self, "calls", 0) + 1
        return x + Layer.forward(layer, x / self.calls, x) * self.factor

    def job(net, limit, x, step):
        run = partial(checkpoint, use_reentrant=False) if hasattr(limit, "plan") else operator.call
        owners = net.layers if owner == "a layer" else [net] * len(net.layers)
        with limit:
            x = net.first(x)
            for self, layer in zip(owners, net.layers, strict=True):
                self.factor = torch.rand(()).item()
                x = run(partial(method, self, layer), x)
            loss = x.square().mean()
        loss.backward()
        return loss, [each.calls for each in owners]

    limit = assert_trains_like_eager(Stack(), job)
    assert as_on_a_gpu["off the tape"] and as_on_a_gpu["reruns"]
    assert "it ends by reading" not in str(limit.plan)


def test_a_rerun_finds_a_hook_that_takes_keywords_and_a_child_that_is_gone(as_on_a_gpu):
    def halve(module, args, kwargs):
        return (args[0] / 2,), kwargs

    def job(net, limit, x, step):
        net.way = "checkpoint" if hasattr(limit, "plan") else "plain"
        hooks = [each.up.register_forward_pre_hook(halve, with_kwargs=True) for each in net.layers]
        with limit:
            loss = net(x)
        for hook, layer in zip(hooks, net.layers, strict=True):
            hook.remove()
            layer.norm, layer.spare = layer.spare, layer.norm
        loss.backward()
        return loss

    for layer in (net := Stack()).layers:
        layer.spare = nn.Tanh()
    assert_trains_like_eager(net, job)
    assert as_on_a_gpu["reruns"]


@pytest.mark.slow_but_first
@pytest.mark.parametrize("how", ["a branch", "a new child"])
@pytest.mark.parametrize("late", ["statistics", "a power iteration"])
def test_a_module_that_a_checkpoint_first_calls_late_moves_its_buffers_once(late, how, as_on_a_gpu):
    class Branching(Layer):
        def forward(self, x, memory):
            return super().forward(self.late(x) if switch.is_on else x, memory)

    def job(net, limit, x, step):
        net.way = "checkpoint" if hasattr(limit, "plan") else "plain"
        switch.is_on = step > LATE and how == "a branch"
        for layer in net.layers if step > LATE and how == "a new child" else ():
            layer.norm = layer.late
        return plainly(net, limit, x, step)

    net, switch = Stack(kind=Branching), SimpleNamespace()
    for layer in net.layers:
        layer.late = (
            nn.BatchNorm1d(32) if late == "statistics" else spectral_norm(nn.Linear(32, 32))
        )
    assert_trains_like_eager(net, job, lengths=[256] * 5)
    assert as_on_a_gpu["off the tape"]


@pytest.mark.slow_but_first
@pytest.mark.parametrize("holder", ["an object", "a number", "a list", "an attribute"])
def test_a_result_is_not_made_again_from_a_value_that_has_since_been_replaced(holder, as_on_a_gpu):
    """Nothing that the layer saves depends on it, so torch's own checkpoint is right."""

    def run(layer, x):
        hidden = 0.25 * layer(x, x) + 0.5
        return hidden + (shifts.pop() if holder == "a list" else (box or layer).shift)

    def job(net, limit, x, step):
        with limit:
            x = net.first(x)
            for layer in net.layers:
                (box or layer).shift = torch.rand(()).item() if holder == "a number" else rows(1)
                shifts.append(torch.randn(32))
                x = checkpoint(run, layer, x, use_reentrant=False).tanh()
            loss = x.square().mean()
        loss.backward()
        shifts.clear()
        return loss

    box, shifts = SimpleNamespace() if holder in ("an object", "a number") else None, []
    limit = assert_trains_like_eager(Stack(depth=32), job, "3.5MiB")
    assert ("it ends by reading" in str(limit.plan)) == (holder != "an attribute")


@pytest.mark.slow
@pytest.mark.parametrize(
    "ending",
    [
        lambda hidden, x, is_on: hidden + x if is_on else hidden,
        lambda hidden, x, is_on: hidden if is_on else hidden + x,
        lambda hidden, x, is_on: hidden * (0.5 if is_on else 0.25),
    ],
)
def test_a_result_is_not_taken_from_a_rerun_that_ends_another_way(ending, as_on_a_gpu):
    def run(layer, x):
        return ending(layer(x, x), x, switch.is_on)

    def job(switching_step, net, limit, x, step):
        with limit:
            switch.is_on, x = False, net.first(x)
            for layer in net.layers:
                x = checkpoint(run, layer, x, use_reentrant=False).tanh()
            loss = x.square().mean()
        switch.is_on = step == switching_step
        loss.backward()
        return loss

    net, switch = Stack(depth=32), SimpleNamespace()
    assert_trains_like_eager(net, partial(job, 0), "3.5MiB")
    with pytest.raises(RuntimeError, match="ended in another way when backward ran it again"):
        assert_trains_like_eager(net, partial(job, 2), "3.5MiB")


def test_a_layer_with_side_effects_stays_on_the_tape_and_is_named(as_on_a_gpu):
    log = []

    class Logging(Layer):
        def forward(self, x, memory):
            log.append(1)
            return super().forward(x, memory)

    limit = assert_trains_like_eager(Stack(kind=Logging))
    assert len(log) == 2 * 4 * 8 and not as_on_a_gpu["off the tape"]
    assert "Logging: forward changes log" in str(limit.plan)


def test_a_checkpoint_that_edits_a_buffer_stays_on_the_tape_and_is_named(as_on_a_gpu):
    total = torch.zeros(())

    def counting(layer, x):
        total.add_(1)
        return layer(x, x)

    net, limit = Stack(), within("5MiB")
    for _ in range(3):
        with limit:
            x = net.first(rows(256))
            for layer in net.layers:
                x = checkpoint(counting, layer, x, use_reentrant=False)
        x.sum().backward()
    assert total == 3 * 8 and not as_on_a_gpu["off the tape"]
    assert "it edits a tensor that it did not make" in str(limit.plan)
    assert "total.add_(1))" in str(limit.plan)


@pytest.mark.slow_but_first
@each_kind
def test_a_failed_step_leaves_nothing_behind(kind, as_on_a_gpu):
    call = nn.Module.__call__

    def fail(*_):
        raise KeyboardInterrupt

    def job(net, limit, x, step):
        if step == LATE:
            with net.layers[4].register_forward_pre_hook(fail), pytest.raises(KeyboardInterrupt):
                plainly(net, limit, x, step)
            with net.layers[4].up.bias.register_hook(fail), pytest.raises(KeyboardInterrupt):
                plainly(net, limit, x, step)
            net.zero_grad()
        return plainly(net, limit, x, step).detach()

    net = KINDS[kind]()
    assert_trains_like_eager(net, job)
    gc.collect()
    assert nn.Module.__call__ is call and not any("forward" in vars(m) for m in net.modules())


@pytest.mark.slow_but_first
@each_kind
def test_a_limit_keeps_no_model_alive(kind, as_on_a_gpu):
    net, limit = KINDS[kind](), within("5MiB")
    for step in range(3):
        plainly(net, limit, rows(256), step)
    weight = weakref.ref(net.layers[0].up.weight)
    del net
    gc.collect()
    assert weight() is None and limit.plan is not None


@pytest.mark.slow_but_first
@each_kind
@pytest.mark.filterwarnings("error:checkmate_py")
def test_a_saved_plan_with_blocks_is_used_again(kind, as_on_a_gpu, tmp_path, monkeypatch):
    net, first = KINDS[kind](), within("5MiB")
    for step in range(3):
        plainly(net, first, rows(256), step)
    first.plan.save(tmp_path / "plan.json")
    monkeypatch.delattr(checkmate_py.solvers, "solve")
    second = within("5MiB", plan=tmp_path / "plan.json")
    for step in range(3):
        plainly(net, second, rows(256), step)
    assert second.plan.peak_bytes == first.plan.peak_bytes


class RandomLayer(nn.Module):
    def __init__(self, choose):
        super().__init__()
        self.parts = nn.ModuleList([nn.LayerNorm(32), nn.Linear(32, 32), nn.Linear(32, 32)])
        self.steps = [
            (choose.randrange(len(OPERATIONS) + 9), choose.randrange(count + 3))
            for count in range(choose.randrange(3, 9))
        ]

    def forward(self, x, *shared):
        values = [*shared, self.parts[1](x)]
        for kind, other in self.steps:
            if kind < len(OPERATIONS):
                values.append(OPERATIONS[kind](values[-1], values[other]))
            else:
                values.append(self.parts[kind % 3](values[-1]))
        return x + values[-1].tanh()


class RandomBlocks(nn.Module):
    """Each block reads two earlier values. Some blocks are checkpointed, and some run twice."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        choose = random.Random(seed)
        self.layers = nn.ModuleList(RandomLayer(choose) for _ in range(4))
        self.first = nn.Linear(32, 32)
        self.calls = [
            (choose.randrange(4), choose.random() < 0.5, choose.choices(range(count + 1), k=2))
            for count in range(7)
        ]

    def forward(self, x):
        values = [self.first(x)]
        for index, is_checkpointed, shared in self.calls:
            layer, args = self.layers[index], (values[-1], *(values[each] for each in shared))
            values.append(
                checkpoint(layer, *args, use_reentrant=False) if is_checkpointed else layer(*args)
            )
        return values[-1].square().mean()


@pytest.mark.slow_but_first
@pytest.mark.filterwarnings("ignore::checkmate_py.BudgetWarning")  # bundles are counted twice here
@pytest.mark.parametrize("seed", seeds(30, quick=5))
def test_random_networks_in_blocks(seed, as_on_a_gpu):
    budget = random.Random(seed).choice(["900KiB", "1200KiB", "8MiB"])
    assert_trains_like_eager(RandomBlocks(seed), budget=budget, lengths=(256, 256, 200, 256))
    assert as_on_a_gpu["off the tape"]
