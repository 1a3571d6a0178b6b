"""Every way to run backward, and faults in the middle of a step."""

import gc
import weakref
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from checkmate_py import UnsupportedError
from checkmate_py.costs import memory
from tests.support import assert_like_eager, mlp, peak_bytes, rows, solve, step_peak, train_step

pytestmark = [pytest.mark.each_device, pytest.mark.usefixtures("brief_annealing")]


def noisy():
    return mlp(5, extra=lambda: [nn.BatchNorm1d(32), nn.Dropout(0.2)])


def two_forwards(module, x):
    (module(x) * module(x.flip(0))).sum().backward()


def retained(module, x):
    output = module(x)
    first = torch.autograd.grad(
        output.sin().sum(), list(module.parameters())[-1], retain_graph=True
    )
    output.square().sum().backward(retain_graph=True)
    output.cos().sum().backward(inputs=[x])
    return first


def edited_output(module, x):
    module(x).mul_(3).square().sum().backward()


def other_tangent_layouts(module, x):
    module(x).sum().backward()
    module(x).t().contiguous().sin().sum().backward()


def own_tangent_is_left_alone(module, x):
    tangent = torch.rand(512, 32)
    module(x).backward(tangent)
    return tangent


def saved_tensor_hooks(module, x):
    def transposed(tensor):
        return tensor.t().contiguous().t() if tensor.dim() == 2 else tensor

    with torch.autograd.graph.saved_tensors_hooks(transposed, lambda tensor: tensor):
        train_step(module, x)


def inside_a_checkpoint(module, x):
    checkpoint(module, x, use_reentrant=False).sin().sum().backward()


def optimizer_in_backward(module, x):
    def update(weight):
        weight.detach().sub_(weight.grad)
        weight.grad = None

    for weight in module.parameters():
        weight.register_post_accumulate_grad_hook(update)
    return [train_step(module, x) for _ in range(2)]


@pytest.mark.slow_but_first
@pytest.mark.parametrize("budget", ["100%", "min"])
@pytest.mark.parametrize(
    "use",
    [
        two_forwards,
        retained,
        edited_output,
        other_tangent_layouts,
        own_tangent_is_left_alone,
        saved_tensor_hooks,
        inside_a_checkpoint,
        optimizer_in_backward,
    ],
)
def test_this_backward_gives_eagers_results(use, budget):
    assert_like_eager(noisy(), (rows(requires_grad=True),), use, budget, 1e-4, time_limit=0.5)


@dataclass
class Prediction:
    loss: torch.Tensor
    extras: dict


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.main, self.apart, self.unused = noisy(), mlp(1), mlp(1), mlp(1)
        self.side = nn.utils.parametrizations.spectral_norm(nn.Linear(32, 32))

    def forward(self, x):
        h = self.trunk(x)
        extras = {"side": self.side(h), "apart": self.apart(x), "best": h.argmax(1), "x": x, "n": 3}
        return Prediction(self.main(h).square().mean(), extras)


@pytest.mark.parametrize(
    "losses",
    [
        lambda result: [result.loss],
        lambda result: [result.extras["side"].sin().sum()],
        lambda result: [result.loss + result.extras["side"].sin().sum()],
    ],
)
def test_any_choice_of_outputs_gets_eagers_gradients(losses):
    def use(module, x):
        for _ in range(2):
            result = module(x)
            torch.rand(3)
            torch.autograd.backward(losses(result))
        assert result.extras["x"] is x
        return result.loss, result.extras

    assert_like_eager(Heads(), (rows(),), use)


def test_separate_heads_may_each_have_a_backward():
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.actor, self.critic = noisy(), noisy()

        def forward(self, x):
            return self.actor(x), self.critic(x)

    def use(module, x):
        for output in module(x):
            output.sin().sum().backward()

    assert_like_eager(Pair(), (rows(),), use)


def test_a_second_backward_raises_as_in_eager():
    loss = solve(mlp(), "80%")(rows()).sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_transforms_are_refused():
    planned, x = solve(mlp(), "80%"), rows(requires_grad=True)
    with pytest.raises(UnsupportedError, match=r"torch\.func"):
        torch.func.grad(lambda x: planned(x).sum())(x)


@pytest.mark.parametrize("victim", ["weight", "input", "output"])
def test_an_edit_between_forward_and_backward_raises(victim):
    module, x = nn.Sequential(mlp(), nn.Tanh()), rows()
    output = solve(module, "80%")(x)
    {"weight": module[0][2][0].weight, "input": x, "output": output}[victim].detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


class OutOfMemoryAt(TorchDispatchMode):
    def __init__(self, op):
        super().__init__()
        self.op = op

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is self.op:
            raise torch.OutOfMemoryError("out of memory")
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("op", [torch.ops.aten.addmm.default, torch.ops.aten.mm.default])
def test_the_module_is_usable_after_a_fault_in_a_step(op):
    def use(module, x):
        train_step(module, x)
        with pytest.raises(torch.OutOfMemoryError), OutOfMemoryAt(op):
            train_step(module, x)
        module.zero_grad()
        return train_step(module, x)

    assert_like_eager(mlp(), (rows(),), use)


def test_nothing_is_held_after_a_step_or_a_lone_forward():
    planned, device = solve(mlp(), "80%", rows()), torch.get_default_device()

    def step():
        x = rows()
        loss = planned(x).sum()
        loss.backward()
        planned.zero_grad()
        return loss, weakref.ref(x)

    gc.disable()
    try:
        assert memory.watch(lambda: planned(rows()).shape, device).kept == 0
        usage = memory.watch(step, device)
    finally:
        gc.enable()
    assert usage.kept == memory.block_bytes(usage.result[0].nbytes, device)
    assert usage.result[1]() is None


def test_accumulation_stays_within_the_budget_and_reuses_the_gradients():
    module, x = mlp(12, 256), rows(64, 256)
    planned = solve(module, "100%", x)
    planned(x).sum().backward()
    peak = peak_bytes(lambda: planned(x).sum().backward())
    assert peak < 0.6 * planned.plan.budget_bytes


class Returns(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.body, self.gain, self.outputs = mlp(), nn.Parameter(torch.rand(32)), outputs

    def forward(self, x):
        return self.outputs(self, x, self.body(x) * self.gain)


@pytest.mark.parametrize(
    "outputs",
    [
        lambda self, x, h: (h, h.detach()),
        lambda self, x, h: (h.detach(), h.view(h.shape), h),
        lambda self, x, h: (h, self.gain.detach(), x.detach()),
        lambda self, x, h: (h, self.gain.view(-1), x[:]),
    ],
)
def test_outputs_that_alias_each_other_or_a_source_keep_their_histories(outputs):
    def use(module, x):
        results = [train_step(module, x) for _ in range(2)]
        return results, [each.requires_grad for each in (*results[1], x, module.gain)]

    assert_like_eager(Returns(outputs), (rows(requires_grad=True),), use, "90%")


def test_a_weight_clamped_through_data_allows_two_forwards():
    def clamps(self, x, h):
        self.gain.data.clamp_(max=0.9)
        return h * self.gain

    # Each graph sums its own two gradients of the gain. Eager adds all four in turn.
    assert_like_eager(Returns(clamps), (rows(),), two_forwards, tolerance=1e-5)


def test_a_kept_loss_does_not_hold_its_batch_for_an_unused_output():
    planned, x = solve(Returns(lambda self, x, h: (h.mean(), h.std())), "90%"), rows()
    batch, (loss, _) = weakref.ref(x), planned(x)
    del x
    loss.backward()
    gc.collect()
    assert batch() is None


def test_an_embedding_bags_backward_stays_within_the_budget():
    module = nn.EmbeddingBag(500, 16, mode="max")
    inputs = torch.randint(500, (4096,)), torch.arange(0, 4096, 4)
    planned = solve(module, "min", *inputs)
    assert step_peak(planned, *inputs) <= planned.plan.peak_bytes
