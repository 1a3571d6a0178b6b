"""An edit between forward and backward that autograd cannot see leaves eager's gradients."""

import contextlib
import copy

import numpy as np
import pytest
import torch
from torch import nn

from checkmate_py import UnsupportedError, checkpoint_sequential
from tests.support import (
    Function,
    assert_like_eager,
    differences,
    mlp,
    peak_bytes,
    recomputed,
    rows,
    snapshot,
    solve_auto,
)

pytestmark = pytest.mark.filterwarnings("error:checkmate_py")


def taught(teacher, student, x):
    with torch.no_grad():
        target = teacher(x.float())
    return student(target).square().mean()


def with_teacher():
    module = Function(taught, mlp(1).requires_grad_(False), mlp(4))
    return module, list(module.parts[0].parameters())


def with_norms():
    """Autograd saves a norm's weight itself, and a view of a linear layer's."""
    body = mlp(6, extra=lambda: [nn.LayerNorm(32)])
    return Function(lambda body, x: body(x).sin().mean(), body), list(body.parameters())


BUDGETS = {with_teacher: "min", with_norms: "45%"}


def assigned(tensors):
    def edit():
        for each in tensors:
            each.data = each.data * 0.5 + 0.01

    return edit


def through_numpy(tensors):
    return lambda: [np.multiply(a := t.detach().numpy(), 0.5, out=a) for t in tensors]


def through_earlier_arrays(tensors):
    arrays = [each.detach().numpy() for each in tensors]
    return lambda: [np.multiply(each, 0.5, out=each) for each in arrays]


def through_data(tensors):
    return lambda: [each.data.mul_(0.5) for each in tensors]


def through_earlier_data(tensors):
    aliases = [each.data for each in tensors]
    return lambda: torch._foreach_mul_(aliases, 0.5)


def only_looked_at(tensors):
    return lambda: [(each.data.norm(), each.detach().numpy().sum()) for each in tensors]


def steps(make, editor, mode, of_input=False, make_input=rows):
    """Yields what each step leaves, and then the module. With no `mode` it is eager."""
    module, tensors = make()
    used = module if mode is None else solve_auto(module, BUDGETS[make], mode=mode)
    x = make_input()
    edit = editor([x] if of_input else tensors)
    for _ in range(3):
        module.zero_grad()
        loss = used(x)
        edit()
        try:
            loss.backward()
        except RuntimeError:
            assert all(each.grad is None for each in module.parameters())
            raise
        yield snapshot(module, loss)
    yield used


def assert_same(make, editor, mode, **options):
    *wanted, _ = steps(make, editor, None, **options)
    *found, planned = steps(make, editor, mode, **options)
    assert [differences(*pair, 0) for pair in zip(wanted, found, strict=True)] == [[]] * 3
    assert recomputed(planned.plan)
    return planned


@pytest.mark.slow_but_first
@pytest.mark.parametrize("mode", ["auto", "live"])
@pytest.mark.parametrize("make", [with_teacher, with_norms])
@pytest.mark.parametrize(
    "editor", [assigned, through_numpy, through_earlier_arrays, only_looked_at]
)
def test_an_edit_of_weights(editor, make, mode):
    planned = assert_same(make, editor, mode)
    if mode == "auto" and (make is with_teacher or editor is only_looked_at):
        assert planned.plan.mode == "graph"


@pytest.mark.slow_but_first
@pytest.mark.parametrize("mode", ["auto", "live"])
@pytest.mark.parametrize("make", [with_teacher, with_norms])
@pytest.mark.parametrize("editor", [assigned, through_numpy, through_earlier_arrays])
def test_an_edit_of_an_input(editor, make, mode):
    assert_same(make, editor, mode, of_input=True)


@pytest.mark.parametrize("mode", ["auto", "live"])
def test_a_refilled_slice_of_an_array(mode):
    array = np.zeros((512, 96), "float32")

    def make_input():
        array[:] = np.random.default_rng(0).normal(size=array.shape)
        return torch.from_numpy(array)[:, 5:37]

    def editor(_):
        return lambda: np.add(array, 1, out=array)

    assert_same(with_teacher, editor, mode, make_input=make_input)


@pytest.mark.slow_but_first
@pytest.mark.parametrize("mode", ["auto", "graph", "live"])
@pytest.mark.parametrize("make", [with_teacher, with_norms])
@pytest.mark.parametrize("editor", [through_data, through_earlier_data])
def test_a_write_through_data_raises_before_any_gradient(editor, make, mode):
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        list(steps(make, editor, mode))


@pytest.mark.parametrize("mode", ["auto", "live"])
def test_a_write_through_data_that_no_rerun_minds_is_as_in_eager(mode):
    seen = []
    for is_planned in False, True:
        module, tensors = with_norms()
        loss = (solve_auto(module, "1GiB", mode=mode) if is_planned else module)(rows())
        through_data(tensors)()
        loss.backward()
        seen.append(snapshot(module, loss))
    assert differences(*seen, 0) == []


@pytest.mark.parametrize("mode", ["auto", "live"])
def test_a_large_weight_that_numpy_made_is_not_copied_but_checked(mode):
    array = np.random.default_rng(0).normal(size=(32, 16384)).astype("float32")
    weight = nn.Parameter(torch.from_numpy(array), requires_grad=False)
    module = Function(lambda body, x: body((x @ body.weight[:, :32]).sin()).sum(), mlp(8))
    module.parts[0].weight = weight
    planned = solve_auto(module, "min", mode=mode)
    planned(rows()).backward()
    loss = planned(rows())
    array[[0, 1]] = array[[1, 0]]
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


@pytest.mark.parametrize("mode", ["auto", "live"])
@pytest.mark.parametrize("editor", [through_numpy, through_data])
def test_an_edit_of_an_output(editor, mode):
    def forward(first, second, x):
        return second((features := first(x).tanh()) * 2).sum(), features

    seen = []
    for is_planned in False, True:
        module = Function(forward, mlp(2), mlp(8))
        loss, features = (solve_auto(module, "50%", mode=mode) if is_planned else module)(rows())
        editor([features])()
        if is_planned and (editor, mode) == (through_data, "auto"):
            with pytest.raises(RuntimeError, match="modified by an inplace"):
                loss.backward()
            return
        loss.backward()
        seen.append(snapshot(module, loss))
    assert differences(*seen, 0) == []


@pytest.mark.parametrize("mode", ["auto", "live"])
@pytest.mark.parametrize("fused", [False, True])
def test_an_optimizer_that_steps_from_hooks(fused, mode):
    def forward(body, x):
        with torch.no_grad():
            earlier = body(x)
        return body(x + earlier).square().mean()

    seen, original = [], Function(forward, mlp(3))
    for is_planned in False, True:
        module = copy.deepcopy(original)
        optimizers = {each: torch.optim.Adam([each], fused=fused) for each in module.parameters()}
        for each in optimizers:
            each.register_post_accumulate_grad_hook(lambda w, own=optimizers: own[w].step())
        used = solve_auto(module, "min", mode=mode) if is_planned else module
        for _ in range(3):
            module.zero_grad()
            used(rows()).backward()
        seen.append(snapshot(module, ()))
    assert differences(*seen, 0) == []


@pytest.mark.parametrize("mode", ["graph", "live"])
def test_a_hook_that_edits_the_teacher_gives_no_wrong_gradient(mode):
    seen = []
    for is_planned in False, True:
        module, tensors = with_teacher()
        edit, last = through_data(tensors), [*module.parameters()][-1]
        last.register_post_accumulate_grad_hook(lambda _, edit=edit: edit() and None)
        raises = pytest.raises(RuntimeError, match="modified by an inplace")
        with raises if is_planned and mode == "graph" else contextlib.nullcontext():
            (solve_auto(module, "min", mode=mode) if is_planned else module)(rows()).backward()
        seen.append({name: each for name, each in snapshot(module, ()).items() if each is not None})
    assert differences({name: seen[0][name] for name in seen[1]}, seen[1], 0) == []


@pytest.mark.parametrize("mode", ["auto", "live"])
@pytest.mark.parametrize("make", [with_teacher, with_norms])
def test_the_step_that_is_first_edited_stays_within_the_budget(make, mode):
    module, tensors = make()
    planned, x = solve_auto(module, "70%", mode=mode), rows()
    planned(x).backward()
    module.zero_grad()
    budget, others = planned.plan.budget_bytes, [each.detach() * 0.5 for each in tensors]
    older = [each.detach() for each in tensors]  # the measure must see none of them freed

    def step():
        loss = planned(x)
        for each, other in zip(tensors, others, strict=True):
            each.data = other
        loss.backward()

    assert older and peak_bytes(step) <= budget


@pytest.mark.parametrize(
    "editor", [assigned, through_numpy, through_earlier_arrays, through_data, through_earlier_data]
)
def test_a_region_raises_in_place_of_a_wrong_rerun(editor):
    layers = mlp(4)
    edit, look = editor([*layers[0].parameters()]), only_looked_at([*layers.parameters()])
    loss = checkpoint_sequential(layers, 2, rows()).sum()
    look()
    loss.backward()
    loss = checkpoint_sequential(layers, 2, rows()).sum()
    edit()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


@pytest.mark.cuda
def test_a_region_refuses_cudnns_dropout():
    rnn = nn.LSTM(32, 32, 2, dropout=0.5).cuda()
    layers = [lambda x: rnn(x)[0], nn.Identity()]
    with pytest.raises(UnsupportedError, match="RNN with dropout"):
        checkpoint_sequential(layers, 2, rows().cuda())


def like_eager(module, use, budget, mode):
    return assert_like_eager(module, (rows(),), use, budget, mode=mode)


@pytest.mark.parametrize("mode", ["auto", "graph"])
def test_weights_that_come_back_as_they_were_are_no_edit(mode):
    def use(module, x):
        loss = module(x)
        for each in module.parameters():
            each.data, old = each.data * 0.5, each.data
            each.data = old
        module.double().float()
        loss.backward()

    assert like_eager(with_norms()[0], use, "45%", mode).plan.mode == "graph"


def test_a_replay_gives_gradients_after_a_change_of_dtype_and_back():
    def use(module, x):
        loss = module(x)
        module.half().float()
        loss.backward()

    like_eager(with_norms()[0], use, "45%", "auto")


@pytest.mark.parametrize("mode", ["auto", "live"])
@pytest.mark.parametrize("has_grad", [False, True])
def test_running_statistics_that_another_forward_moves(has_grad, mode):
    def use(module, x):
        x = x[:64].repeat(1, 40)
        loss = module.eval()(x).sum()
        with torch.set_grad_enabled(has_grad):
            module.train()(3 * x + 1)
        loss.backward()

    layers = (each for _ in range(6) for each in (nn.BatchNorm1d(1280), nn.GELU()))
    like_eager(nn.Sequential(*layers), use, "min", mode)


def with_a_bank():
    module = Function(lambda body, x: body((body.bank[:512] * x).sin()).sum(), mlp())
    module.parts[0].register_buffer("bank", rows(9000))
    return module


@pytest.mark.parametrize("mode", ["auto", "live"])
@pytest.mark.parametrize("of_input", [False, True])
@pytest.mark.parametrize("editor", [through_earlier_arrays, through_earlier_data])
def test_an_earlier_alias_of_a_large_buffer_or_an_input(editor, of_input, mode):
    def use(module, x):
        edit = editor([x if of_input else module.parts[0].bank])
        loss = module(x)
        edit()
        loss.backward()

    like_eager(with_a_bank(), use, "min", mode)
