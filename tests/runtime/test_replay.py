"""Double backward by a second forward, and backward run in two halves."""

import contextlib
import functools
import weakref

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrizations

from checkmate_py import UnsupportedError
from checkmate_py.runtime import graphs, runner
from checkmate_py.runtime.replay import Replay
from checkmate_py.runtime.routing import Router
from tests import support
from tests.support import Function, assert_like_eager, mlp, peak_bytes, rows, step_peak

pytestmark = [
    pytest.mark.each_device,
    pytest.mark.usefixtures("brief_annealing"),
    pytest.mark.filterwarnings("ignore:checkmate_py. this step has taken"),
]
solve = functools.partial(support.solve, mode="auto")


@pytest.fixture(autouse=True)
def stay_a_graph(monkeypatch):
    """Whatever the audit finds in these modules, each step begins as a graph."""
    plain = graphs.capture
    monkeypatch.setattr(graphs, "capture", lambda *a: plain(*a[:3], False, *a[4:]))
    monkeypatch.setattr(Router, "_why_leave", lambda *_: None)
    monkeypatch.setattr(Router, "go_live", lambda *_: None)


def slope_of(output, x):
    return torch.autograd.grad(output.float().square().sum(), x, create_graph=True)[0]


def penalize(output, x):
    slope = slope_of(output, x)
    (output.float().mean() + slope.square().mean()).backward()
    return output, slope


def penalty(module, x):
    return penalize(module(x), x)


def like_eager(module, use=penalty, count=512, budget="80%", tolerance=1e-5):
    """The gradients after a penalty are the sum of a part from each forward, so they round."""
    inputs = (rows(count, requires_grad=True),)
    return assert_like_eager(module, inputs, use, budget, tolerance, mode="auto")


def noisy():
    return mlp(4, extra=lambda: (nn.BatchNorm1d(32), nn.Dropout(0.2)))


def normalized(norm=parametrizations.spectral_norm):
    module = mlp(4)
    for block in module:
        norm(block[0])
    return module


def test_the_first_gradient_has_eagers_bits_and_no_second_effects():
    like_eager(noisy(), lambda module, x: slope_of(module(x), x), tolerance=0)


def test_the_second_forward_finds_the_first_ones_surroundings():
    def use(module, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            output = module(x)
        module.eval()
        drawn = torch.rand(3)
        return slope_of(output, x), drawn, [each.training for each in module.modules()]

    like_eager(noisy(), use, tolerance=0)


def test_the_choice_of_attention_is_the_first_forwards():
    def attend(body, x):
        heads = body(x).view(4, 2, -1, 32)
        return nn.functional.scaled_dot_product_attention(heads, heads, heads)

    def use(module, x):
        with sdpa_kernel(SDPBackend.MATH):
            output = module(x)
        return penalize(output, x), torch.backends.cuda.flash_sdp_enabled()

    like_eager(Function(attend, mlp(4)), use, budget="95%")


@pytest.mark.slow_but_first
@pytest.mark.parametrize("norm", [parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_spectral_norm_with_another_forward_before_the_penalty(norm):
    def use(module, x):
        for _ in range(2):
            real, fake = module(x), module(x.detach().flip(0))
            slope = slope_of(real, x)
            (real.mean() - 2 * fake.mean() + slope.square().mean()).backward()
        return slope

    planned = like_eager(normalized(norm), use)
    assert step_peak(planned, rows(requires_grad=True)) <= planned.plan.peak_bytes


def test_hooks_fire_once_with_tied_weights_and_inputs_that_depend_on_each_other():
    def use(module, x):
        seen = []
        first = x.tanh()
        second = first.sin()
        weight = module.parts[0][0][0].weight
        for name, tensor in {"x": x, "first": first, "second": second, "weight": weight}.items():
            tensor.register_hook(lambda gradient, name=name: seen.append(name) or 2 * gradient)
        return penalize(module(first, second), x), sorted(seen)

    body = mlp(4)
    body[2][0].weight = body[0][0].weight
    like_eager(Function(lambda body, a, b: body(a) * body(b), body), use)


def test_gradients_of_weights_can_be_differentiated_twice_more():
    def use(module, x):
        weights, value = list(module.parameters()), module(x).square().mean()
        for _ in range(2):
            found = torch.autograd.grad(value, weights, create_graph=True)
            value = sum(each.square().sum() for each in found)
        value.backward()
        return value

    like_eager(mlp(4), use)


def test_one_of_several_outputs():
    def heads(body, head, x):
        hidden = body(x)
        return {"label": hidden.argmax(), "x": x, "hidden": hidden, "score": head(hidden)}

    def use(module, x):
        result = module(x)
        (result["hidden"].square().mean() + slope_of(result["score"], x).square().mean()).backward()

    like_eager(Function(heads, mlp(4), nn.Linear(32, 1)), use, budget="95%")


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient * weight, (gradient * x).sum(0)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.gain = mlp(4), nn.Parameter(torch.ones(32))
        self.listed, self.positions, self.scale = [self.gain], None, 2.0
        self.register_buffer("count", torch.ones(()))
        self.register_buffer("queue", torch.zeros(512, 32))

    def forward(self, x):
        if self.positions is None:
            self.positions = torch.arange(32.0) / 32
        hidden = Scale.apply(self.body(x + self.positions), self.gain) * self.listed[0]
        self.count += 1
        self.queue.add_(hidden.detach())
        self.last = hidden.detach()
        return (hidden * self.scale).mul_(self.count.clone())


def test_attributes_counters_and_weights_held_elsewhere():
    def use(module, x):
        output = module(x)
        last, positions = module.last, module.positions
        return penalize(output, x), module.last is last, module.positions is positions

    like_eager(Stateful(), use, budget="95%")


def test_weights_that_were_lent_for_the_call():
    def use(module, x):
        lent = {name: 2 * each for name, each in module.named_parameters()}
        return penalize(torch.func.functional_call(module, lent, x), x)

    like_eager(mlp(4), use)


def test_a_planned_module_inside_another():
    def use(module, x):
        if hasattr(module, "plan"):
            module[0] = solve(module[0], "80%")
        return penalty(module, x)

    like_eager(nn.Sequential(normalized(), nn.Dropout(0.1), mlp(2)), use)


def edits_its_input():
    return Function(lambda body, x: body(x.mul_(2).relu_()), mlp(4))


def test_a_small_input_that_forward_edits():
    def use(module, x):
        edited = x.sin()
        return penalize(module(edited), x), edited

    like_eager(edits_its_input(), use, count=64, budget="1GiB")


def test_a_large_input_that_forward_edits_is_not_copied():
    planned = solve(edits_its_input(), "1GiB")
    output = planned(rows())
    assert planned.plan.solution.prepared.replayed == ()
    with pytest.raises(UnsupportedError, match=r'keeps no copy.*mode="live"'):
        slope_of(output, list(planned.parameters()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda module, x: setattr(module, "scale", 3.0), "scale has changed"),
        (lambda module, x: module.gain.requires_grad_(False), "frozen"),
    ],
)
def test_a_change_since_forward_is_refused(change, message):
    module, x = Stateful(), rows(requires_grad=True)
    output = solve(module, "95%")(x)
    change(module, x)
    gain = module.gain
    with pytest.raises(UnsupportedError, match=rf'{message}.*mode="live"'):
        slope_of(output, x)
    assert module.positions is not None and module.gain is gain


@pytest.mark.parametrize("edited", [lambda module, x: x, lambda module, x: module[0][0].bias])
def test_an_edit_since_forward_raises(edited):
    module, x = mlp(4), rows(requires_grad=True)
    output = solve(module, "95%")(x)
    edited(module, x).detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        slope_of(output, x)


def through(backward):
    """A module with a custom Function, whose backward is `backward(gradient, x)`."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return backward(gradient, *ctx.saved_tensors)

    return Function(lambda body, x: body(Custom.apply(x)), mlp(4))


@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (lambda g, x: g.clamp(-0.1, 0.1), "uses clamp"),
        (lambda g, x: g / g.sum(), "uses div"),
        (lambda g, x: g * g, "uses mul"),
        (lambda g, x: g + 0.1 * x, "uses add"),
        (lambda g, x: g.sin(), "uses sin"),
        (lambda g, x: g * torch.rand_like(x), "uses rand_like"),
        (lambda g, x: x.cos(), "does not depend"),
    ],
)
def test_a_backward_that_is_not_known_to_be_linear_is_refused(backward, message):
    with pytest.raises(UnsupportedError, match=message):
        penalty(solve(through(backward), "95%"), rows(requires_grad=True))


def test_a_backward_that_is_linear_is_served():
    module = through(lambda g, x: -g * (x.abs() < 1) + g.mean(0) / 2)
    like_eager(module, budget="95%")


def test_a_weight_that_escapes_its_stand_in_is_refused():
    gain = nn.Parameter(torch.ones(32))
    planned = solve(Function(lambda body, x: Scale.apply(body(x), gain), mlp(4)), "95%")
    with pytest.raises(UnsupportedError, match="no module's attribute"):
        penalty(planned, rows(requires_grad=True))


def test_the_second_forward_runs_inside_around(monkeypatch):
    entered = []

    @contextlib.contextmanager
    def around(*_):
        entered.append(torch.is_grad_enabled())
        yield

    monkeypatch.setattr(runner, "Replay", lambda module, call, _: Replay(module, call, around))
    penalty(solve(mlp(4), "80%"), rows(requires_grad=True))
    assert entered == [True]


def test_another_draw_during_the_second_forward_is_refused(monkeypatch):
    @contextlib.contextmanager
    def around(*_):
        torch.rand(1)
        yield

    monkeypatch.setattr(runner, "Replay", lambda module, call, _: Replay(module, call, around))
    with pytest.raises(UnsupportedError, match="another thread"):
        penalty(solve(noisy(), "80%"), rows(requires_grad=True))


def test_without_a_replay_double_backward_is_refused(monkeypatch):
    monkeypatch.setattr(runner, "Replay", lambda *_: None)
    with pytest.raises(UnsupportedError, match="cannot pass through a plan"):
        penalty(solve(mlp(4), "80%"), rows(requires_grad=True))


def test_the_arguments_are_released_with_backward():
    planned, x = solve(mlp(4), "80%"), rows()
    loss, alive = planned(x).sum(), weakref.ref(x)
    del x
    loss.backward()
    assert alive() is None


def in_halves(module, inputs, between=lambda: None):
    """As a zero-bubble pipeline does: each input's gradient first, and the weights' later."""
    halves = pytest.importorskip("torch.distributed.pipelining._backward")
    losses = [module(x).square().mean() for x in inputs]
    rest = [
        halves.stage_backward_input([loss], None, [x], module.parameters())[1]
        for loss, x in zip(losses, inputs, strict=True)
    ]
    between()
    for groups in rest:
        halves.stage_backward_weight(module.parameters(), groups)


def late_input():
    """The input's gradient is ready long before those of `early`."""
    return Function(lambda early, late, x: late(early(torch.ones_like(x)) + x), mlp(4), mlp(4))


@pytest.mark.parametrize("make", [noisy, late_input])
def test_backward_in_halves(make):
    inputs = rows(requires_grad=True), rows().flip(0).requires_grad_()
    assert_like_eager(make(), inputs, lambda module, *xs: in_halves(module, xs), tolerance=0)


def test_an_edit_between_the_halves_raises():
    module = late_input()
    edit = module.parts[0][2][0].weight.detach().zero_
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        in_halves(solve(module, "80%"), [rows(requires_grad=True)], edit)


def test_a_piece_that_is_run_alone_is_refused():
    output = solve(mlp(4), "80%")(x := rows(requires_grad=True))
    piece = torch.autograd.graph.GradientEdge(output.grad_fn.next_functions[0][0], 0)
    with pytest.raises(UnsupportedError, match=r'out of its turn.*mode="live"'):
        torch.autograd.grad([piece], x, [torch.empty(0)])


def test_a_retained_backward_does_not_copy_the_gradients():
    planned, x = solve(mlp(8, 256), "1GiB"), rows(4, 256)
    step_peak(planned, x)
    retained = peak_bytes(lambda: planned(x).sum().backward(retain_graph=True))
    assert retained <= 1.05 * planned.plan.peak_bytes
