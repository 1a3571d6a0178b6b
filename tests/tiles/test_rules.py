"""Each way of splitting each operator, alone in a loop, against the whole operator in float64."""

import functools
import random
import re

import pytest
import torch
import torch.nn.functional as F

from checkmate_py.api.steps import prepare
from checkmate_py.costs.table import Table
from checkmate_py.ir import Call, Output, splitting, splitting_layers
from checkmate_py.ir.loops import Window
from checkmate_py.lowering import loops
from checkmate_py.lowering.codegen import compile_executable
from checkmate_py.lowering.graph import lower
from checkmate_py.passes.shrink import each_call
from checkmate_py.passes.tiles.axes import Place
from checkmate_py.passes.tiles.bands import Band, Web
from checkmate_py.passes.tiles.bodies import Body
from checkmate_py.planning.tiled import restated
from tests.support import Function

aten = torch.ops.aten
attend = F.scaled_dot_product_attention


def labels(*shape, classes=5):
    return torch.randint(classes, shape)


def some_ignored(*shape):
    return labels(*shape).where(torch.rand(shape) < 0.7, -100)


def edited(x, y):
    z = x * 2
    z.masked_fill_(y > 0, 1.5).mul_(y)
    z[..., 1:3] = y[..., :2]
    return z


def statistics(x):
    return torch.zeros(x.shape[1], dtype=x.dtype), torch.ones(x.shape[1], dtype=x.dtype)


# Each is a function, and its arguments: the shapes of random tensors, or functions that make them.
CASES = {
    "broadcasts": (lambda x, y, z: x * y + z.exp() / (2 + y.tanh()), (3, 1, 5), (4, 5), (3, 4, 1)),
    "choices": (lambda x, y: torch.where(x > y, x, y * 2).clamp(-1, 1).max(y), (4, 5), (5,)),
    "activations": (
        lambda x: sum(f(x) for f in (F.elu, F.gelu, F.hardsigmoid, F.hardswish, F.relu6, F.silu))
        + sum(f(x) for f in (F.leaky_relu, F.mish, F.softplus, F.logsigmoid, F.relu, F.sigmoid)),
        (3, 5),
    ),
    "edits": (edited, (3, 4, 5), (3, 4, 5)),
    "fills": (
        lambda x: x * torch.full_like(x, 2) + torch.ones_like(x) + x.new_full(x.shape, 3).zero_()
        + x.new_ones(x.shape) * torch.zeros_like(x) + x.new_empty(x.shape).fill_(2) * x
        + torch.empty_like(x).fill_(3),
        (3, 5),
    ),
    "casts": (lambda x: x * (x.detach() // 0.3).long().double(), (3, 5)),
    "dropout": (lambda x: F.dropout(x * 2, 0.4) + torch.native_dropout(x, 0.3, True)[0], (4, 5)),
    "sums": (lambda x: x.sum(1) * x.mean((0, 1)) + x.mean() + x.sum(-1, True).sum(), (3, 4, 5)),
    "extremes": (
        lambda x: x.amax(0) * x.amin(0) + x.max(0).values - x.min(0, keepdim=True).values
        + x.argmax(0) - x.argmin(0) + (x > 0).any(0) + (x > 0).all(0),
        (3, 4, 5),
    ),
    "moments": (
        lambda x: x.var(1) + x.std(1) + x.logsumexp(1) + x.norm(dim=1)
        + sum(torch.var_mean(x, 1)) + sum(torch.std_mean(x, 1)),
        (3, 4, 5),
    ),
    "softmax": (lambda x: x.softmax(1) * x.log_softmax(-1) + x.cumsum(0), (3, 4, 5)),
    "top and gates": (lambda x: x.topk(3).values * F.glu(x), (3, 4, 6)),
    "gather": (lambda x, i: x.gather(2, i), (3, 4, 5), lambda: labels(3, 4, 2)),
    "short gather": (lambda x, i: x.gather(1, i), (4, 5, 3), lambda: labels(3, 2, 3)),
    "rows by place": (lambda x, i: x[i - 2] * x.index_select(0, i), (5, 3), lambda: labels(7)),
    "a grid of places": (lambda x, i: x[i], (5, 3), lambda: labels(4, 2)),
    "edges to nodes": (
        lambda x, e, i: x.index_add(0, i, e) * x.index_put((i - 1,), e, accumulate=True)
        + torch.zeros_like(x).scatter_add_(0, i[:, None].expand_as(e), e),
        *((5, 3), (7, 3), lambda: labels(7)),
    ),
    "scatter": (lambda x, s, i: x.scatter(1, i, s), (4, 5), (4, 1), lambda: labels(4, 1)),
    "one of each row": (lambda x, i: x[torch.arange(7), i - 2], (7, 5), lambda: labels(7)),
    "joins": (lambda x, y: torch.stack([torch.cat([x, y], 1)] * 2, 1), (3, 4, 5), (3, 2, 5)),
    "pad": (lambda x: F.pad(x, (1, 2, 0, 0, 1, 0), value=2.0), (3, 4, 5)),
    "slices": (lambda x: x[:, 1:-2].sum() * x[:, ::2, -3:].sin().sum() * x[1].cos(), (3, 7, 5)),
    "one row": (lambda x: x[1].cos(), (3, 7, 5)),
    "products": (lambda a, b, c: torch.addmm(c, a, b, beta=2) * (a @ b), (5, 3), (3, 4), (4,)),
    "batched": (lambda a, b, c: torch.baddbmm(c, a, b) * (a @ b), (3, 5, 2), (3, 2, 4), (5, 1)),
    "embedding": (lambda w, i: F.embedding(i, w), (5, 3), lambda: labels(3, 4)),
    "layer norm": (lambda x, w, b: F.layer_norm(x, (5,), w, b), (3, 4, 5), (5,), (5,)),
    "bare layer norm": (lambda x: F.layer_norm(x, (4, 5)), (3, 4, 5)),
    "group norm": (lambda x, w, b: F.group_norm(x, 2, w, b), (3, 4, 5), (4,), (4,)),
    "batch norm": (lambda x, w, b: F.batch_norm(x, None, None, w, b, True), (3, 5, 4), (5,), (5,)),
    "convolution": (lambda x, w, b: F.conv2d(x, w, b, 2, 1), (3, 4, 6, 6), (5, 4, 3, 3), (5,)),
    "unbiased convolution": (lambda x, w: F.conv1d(x, w), (3, 4, 6), (5, 4, 1)),
    "grouped": (lambda x, w, b: F.conv2d(x, w, b, groups=3), (3, 6, 4, 4), (9, 2, 3, 3), (9,)),
    "transposed": (lambda x, w: F.conv_transpose1d(x, w, stride=2), (3, 4, 5), (4, 3, 2)),
    "pooling": (lambda x: F.max_pool2d(x, 2) * F.avg_pool2d(x, 2), (3, 5, 4, 4)),
    "attention": (
        lambda q, k, v, m: attend(q, k, v, m.detach()),
        *((3, 3, 5, 4), (3, 3, 6, 4), (3, 3, 6, 4), (3, 1, 5, 6)),
    ),
    "causal attention with grouped queries": (
        lambda q, k, v: attend(q, k, v, is_causal=True, enable_gqa=True),
        *((3, 6, 5, 4), (3, 3, 5, 4), (3, 3, 5, 4)),
    ),
    "attention with dropout": (lambda q: attend(q, q, q, dropout_p=0.3), (2, 3, 5, 4)),
}  # fmt: skip
for reduction in "none", "mean", "sum":
    for loss in F.mse_loss, F.smooth_l1_loss, F.huber_loss, F.binary_cross_entropy_with_logits:
        CASES[f"{loss.__name__}, {reduction}"] = (
            lambda x, y, f=loss, r=reduction: f(x, y.detach(), reduction=r), (3, 5), (3, 5),
        )  # fmt: skip
    CASES[f"binary_cross_entropy, {reduction}"] = (
        lambda x, y, r=reduction: F.binary_cross_entropy(x.sigmoid(), y, reduction=r),
        *((3, 5), lambda: torch.rand(3, 5, dtype=torch.float64)),
    )  # fmt: skip
    for rest in (), (3, 4):
        CASES[f"nll_loss of rank {2 + len(rest)}, {reduction}"] = (
            lambda x, y, w, r=reduction: F.nll_loss(x, y, w.detach().abs(), reduction=r),
            *((7, 5, *rest), lambda rest=rest: some_ignored(7, *rest), (5,)),
        )


@functools.cache
def captured(name):
    function, *described = CASES[name]
    torch.manual_seed(0)
    args = tuple(
        each() if callable(each) else torch.randn(each, dtype=torch.float64, requires_grad=True)
        for each in described
    )
    return args, restated(prepare(Function(function), args, {})[0])


def results(step, args):
    """The outputs and the gradients, from seeded incoming gradients."""
    table, schedule = Table(step, abstract=True), tuple(range(len(step.calls)))
    lowered = lower(table, schedule, frozenset(), frozenset(), loops.executable)
    code, handed = compile_executable(step, lowered), []
    torch.manual_seed(2)
    with torch.no_grad():
        outputs, saved, states, _ = code.forward(args, (), None)
        tangents = [torch.randn_like(each) for each in outputs]
        list(code.backward(args, (), saved, states, tangents, handed, None))
    return [*outputs, *(gradient for piece in handed for gradient in piece)]


def alone_in_a_loop(step, call, split, length):
    """The step with `call` as a loop, or None if the axis has no two rows."""
    operands = [(ref.layout, dim) for ref, dim in zip(call.refs, split.inputs, strict=True)]
    operands += [(b.layout, dim) for (b, _), dim in zip(call.outputs, split.outputs, strict=True)]
    extents = [layout.shape[dim] for layout, dim in operands if dim is not None]
    extents += [call.args[split.count_at]] if split.count_at is not None else []
    is_padded = split.start_at is not None or split.joins
    rows = max(extents) if is_padded else min(extents, default=1)
    if rows < 2:
        return None
    band = Band(Window(0, rows))
    is_output = is_padded or not any(dim is not None for dim in split.inputs)
    dims = split.outputs if is_output else split.inputs
    at = next(at for at, dim in enumerate(dims) if dim is not None)
    part = band.fit(call, split, Place(dims[at], 1, band.window), None if is_output else at)
    if part is None:
        return None
    band.add(call, part)
    body = Body(step, band, [(call, part)], call.made)
    outputs = tuple(Output(buffer, (place,)) for place, buffer in enumerate(call.made))
    loop = Call(body.loop, (length(rows), [], *body.inputs), outputs=outputs)
    return each_call(step, lambda each: [loop if each is call else each])


@functools.cache
def looped_steps(name):
    """One for each split of each of a case's operators."""
    step, rng, found = captured(name)[1], random.Random(name), {}
    web = Web(step)
    for call in web.calls:
        for split in (each for each in web.splits(call) if (call.op, each) not in found):
            if looped := alone_in_a_loop(step, call, split, lambda rows: rng.randrange(1, rows)):
                found[call.op, split] = call, split, looped
    return list(found.values())


@pytest.mark.slow_but_first
@pytest.mark.parametrize("name", CASES)
def test_each_split_gives_the_whole_operators_result(name):
    args, step = captured(name)
    want, count = results(step, args), 0
    for call, split, looped in looped_steps(name):
        torch.testing.assert_close(
            results(looped, args), want, rtol=1e-11, atol=1e-12, msg=f"{call.name}: {split}"
        )
        count += 1
    assert count


@pytest.mark.parametrize("name", [each for each in CASES if re.search("nll|each row|edges", each)])
def test_a_restated_loss_is_torchs(name):
    args, step = captured(name)
    output = CASES[name][0](*args)
    torch.manual_seed(2)
    leaves = args[: 1 + ("edges" in name)]
    gradients = torch.autograd.grad(output, leaves, torch.randn_like(output))
    torch.testing.assert_close(results(step, args), [output.detach(), *gradients])
    assert not {"index_add", "index_put"} & {call.name for call in step.calls}


def test_the_cases_reach_every_rule():
    reached = set()
    for name in CASES:
        calls = (call for call, _, _ in looped_steps(name))
        reached.update(call.name.removesuffix("_") for call in calls)
    ruled = {*splitting.RULES, *splitting_layers.RULES}
    ruled |= {each.__name__.removesuffix("_") for each in (*splitting.OURS, *splitting_layers.OURS)}
    only_on_cards = "_fused_rms_norm", *splitting_layers.CUDA_ATTENTION.split()
    ruled.remove("from_row")  # it has no kernel for float64, so test_reports.py has it
    assert ruled - reached == {f"{a}{b}" for a in only_on_cards for b in ("", "_backward")}
