import copy
import gc
import pickle
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import symbolic_trace
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from checkmate_py import CheckmateError, apply_regions
from tests.regions.helpers import (
    assert_applies_like_eager,
    calls,
    count_runs,
    labelled,
    seen_after,
)
from tests.support import differences, mlp, rows, step_peak, train_step


def stateful():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(32, 32),
        nn.BatchNorm1d(32, momentum=None),
        nn.ReLU(inplace=True),
        nn.Dropout(),
        nn.utils.spectral_norm(nn.Linear(32, 32)),
        nn.Dropout(inplace=True),
        nn.BatchNorm1d(32),
        nn.RReLU(),
    )


NESTED = [[0, 0], [0, 0], [0, 1], [0, 1], [0, None], 1, [1, 2], [1, 2]]


class Edits(nn.Module):
    """Edits tensors through views, after they have been read, and before they are read again."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm, self.last = nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Linear(32, 32)
        self.scale = nn.Parameter(torch.randn(32))
        self.register_buffer("shift", torch.randn(32))

    def forward(self, x):
        h = self.first(x)
        left = h[:, :16]
        early = (h + self.shift).sin()
        left.mul_(3)
        self.shift.mul_(0.5)
        late = (h + self.shift).cos() * self.scale
        F.leaky_relu(h, 0.1, inplace=True)
        a, b = self.norm(late).chunk(2, dim=1)
        mixed = torch.cat([F.dropout(a) * left, b.tanh()], dim=1)
        return self.last(self.norm(mixed + early)), h, {"left": left}


def traced_edits():
    tracer = torch.fx.Tracer()
    tracer.proxy_buffer_attributes = True
    module = Edits()
    return torch.fx.GraphModule(module, tracer.trace(module))


def random_labels(count, generator):
    """Regions up to three deep, with gaps, some of which offload."""
    path, labels = [None] * 3, []
    for place in range(count):
        if generator.random() < 0.45:
            depth = generator.randrange(3)
            path[depth:] = [place if generator.random() < 0.7 else None for _ in path[depth:]]
        labels.append(list(path))
    in_region = [any(each is not None for each in label) for label in labels]
    return labels, [inside and generator.random() < 0.1 for inside in in_region]


def twice_retained(module, *args):
    result = module(*args)
    output = result[0] if isinstance(result, tuple) else result
    output.square().sum().backward(retain_graph=True)
    output.sin().sum().backward()
    return result


def second_order(module, x):
    (gradient,) = torch.autograd.grad(module(x).square().sum(), x, create_graph=True)
    gradient.square().sum().backward()
    return gradient


def under_autocast(module, x):
    with torch.autocast("cpu", torch.bfloat16):
        result = module(x)
    result.float().square().sum().backward()
    return result


def eval_before_backward(module, x):
    result = module(x)
    module.eval()
    result.square().sum().backward()
    return result


def two_forwards(module, x):
    (module(x).square().sum() + module(2 * x).sin().sum()).backward()


def with_other_weights(module, x):
    weights = {name: 2 * weight for name, weight in module.named_parameters()}
    torch.func.functional_call(module, weights, (x,)).square().sum().backward()


def without_grad(module, x):
    with torch.no_grad():
        return module(x)


def in_inference_mode(module, x):
    with torch.inference_mode():
        return module(x)


def under_users_hooks(module, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: [t.detach()], lambda box: box[0]):
        return train_step(module, x)


@pytest.mark.parametrize(
    "use",
    [
        train_step,
        twice_retained,
        second_order,
        under_autocast,
        eval_before_backward,
        two_forwards,
        with_other_weights,
        without_grad,
        in_inference_mode,
        under_users_hooks,
    ],
)
@pytest.mark.parametrize("labels", [[0] * 8, list(range(8)), NESTED], ids=["one", "each", "nested"])
def test_a_stateful_model_gives_eagers_results(labels, use):
    assert_applies_like_eager(labelled(stateful(), labels), (rows(16, requires_grad=True),), use)


@pytest.mark.slow_but_first
@pytest.mark.parametrize("seed", range(24))
def test_edits_in_place_give_eagers_results_under_any_regions(seed):
    gm = traced_edits()
    labelled(gm, *random_labels(len(calls(gm)), random.Random(seed)))
    assert_applies_like_eager(gm, (rows(8),), twice_retained if seed % 2 else train_step)


def test_an_edit_after_a_region_does_not_reach_its_rerun():
    def forward(x):
        h = x * 1
        early = (h + 1).sin()
        h.mul_(2)
        torch.relu_(h.add_(1))
        return early + h

    gm = labelled(symbolic_trace(forward), [None, 0, 0])
    assert_applies_like_eager(gm, (rows(4, requires_grad=True),))


def test_the_caller_sees_an_edit_of_its_own_input_once():
    gm = labelled(nn.Sequential(nn.LeakyReLU(0.5, inplace=True), nn.Linear(32, 2)), [0, 0])
    assert_applies_like_eager(gm, (rows(4),))


def recompiled(applied):
    applied.graph.eliminate_dead_code()
    applied.recompile()
    return applied


@pytest.mark.parametrize(
    "finish",
    [
        copy.deepcopy,
        recompiled,
        apply_regions,
        symbolic_trace,
        lambda m: pickle.loads(pickle.dumps(m)),
    ],
    ids=["deepcopy", "recompile", "again", "retrace", "pickle"],
)
def test_the_result_survives(finish):
    applied = assert_applies_like_eager(labelled(stateful(), NESTED), (rows(16),), finish=finish)
    runs = count_runs(applied)
    train_step(applied, rows(16))
    assert runs["0"] == 3


def test_each_level_of_nesting_is_one_more_run():
    applied = apply_regions(labelled(mlp(3), [[0, 0, 0], [0, 0], [0, None], 0, [None, 5], None]))
    runs = [count_runs(block) for block in (getattr(applied, name) for name in "012")]
    train_step(applied, rows(4))
    assert [count for block in runs for count in block.values()] == [4, 3, 2, 2, 2, 1]


def test_regions_lower_the_peak_and_nested_ones_lower_it_further():
    flat = [place // 32 for place in range(64)]
    nested = [[place // 32, place // 8] for place in range(64)]
    eager, once, twice = (
        step_peak(apply_regions(labelled(mlp(32), labels)), rows(2048))
        for labels in ([], flat, nested)
    )
    assert once < 0.6 * eager
    assert twice < 0.5 * once


def test_nothing_outlives_a_step():
    applied, made = apply_regions(labelled(stateful(), NESTED)), []
    for child in applied.children():
        child.register_forward_hook(
            lambda *call: made.append(weakref.ref(call[2].untyped_storage()))
        )
    gc.disable()
    try:
        train_step(applied, rows(16))
        applied(rows(16))
        assert [storage for storage in made if storage() is not None] == []
    finally:
        gc.enable()


def test_the_result_shares_every_weight_and_leaves_the_graph_alone():
    gm = labelled(stateful(), NESTED)
    gm.unused = nn.Parameter(torch.ones(1))
    gm.register_buffer("scratch", torch.ones(1), persistent=False)
    code, children = gm.code, dict(gm.named_children())
    applied = apply_regions(gm)
    assert list(applied.state_dict()) == list(gm.state_dict())
    assert all(a is b for a, b in zip(applied.parameters(), gm.parameters(), strict=True))
    assert all(a is b for a, b in zip(applied.buffers(), gm.buffers(), strict=True))
    assert (gm.recompile().src, dict(gm.named_children())) == (code, children)
    assert "checkpoint(region_0, " in applied.code
    assert "checkpoint(region_0_1, " in applied.region_0.code


def test_names_in_use_and_repeated_labels_get_new_names():
    model = nn.Sequential()
    for name in ("region_0", "a-b", "c", "d"):
        model.add_module(name, nn.Linear(32, 32))
    assert_applies_like_eager(labelled(model, [0, None, 0, -1]), (rows(4),))


def test_graphs_from_make_fx_and_export():
    model, x = mlp(2, extra=lambda: [nn.BatchNorm1d(32), nn.Dropout()]), rows(8)
    for trace in (lambda m: make_fx(m)(x), lambda m: torch.export.export(m, (x,)).module()):
        with torch.random.fork_rng([]):  # make_fx runs the model, and so moves its statistics
            eager = trace(copy.deepcopy(model))
        gm = trace(copy.deepcopy(model))
        applied = apply_regions(labelled(gm, [place // 3 for place in range(len(calls(gm)))]))
        assert differences(seen_after(eager, (x,)), seen_after(applied, (x,)), 0) == []


def test_it_works_inside_torchs_checkpoint():
    gm = labelled(mlp(3, extra=lambda: [nn.Dropout(inplace=True)]), [0, 0, 1, 1, 1, 2])

    def use(module, x):
        checkpoint(module, x, use_reentrant=False).square().sum().backward()

    assert_applies_like_eager(gm, (rows(8),), use)


@pytest.mark.parametrize("edited", ["input", "weight"])
def test_an_edit_between_forward_and_backward_is_an_error(edited):
    applied, x = apply_regions(labelled(mlp(1), [0, 0])), rows(4)
    result = applied(x)
    with torch.no_grad():
        (x if edited == "input" else next(applied.parameters())).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.parametrize(
    ("regions", "offload", "node"),
    [
        ([0, "1"], [], "_0_1"),
        ([0, [0, 1.5]], [], "_0_1"),
        ([True], [], "_0_0"),
        ([0, 1, 0], [], "_1_0"),
        ([[0, 0], [1, 0]], [], "_0_1"),
        ([], [None, True], "_0_1"),
        ([], [[0, True]], "_0_0"),
        ([0, 0], [None, [0, True, True], [0, True, True]], "_0_1"),
    ],
)
def test_a_bad_label_names_its_node(regions, offload, node):
    with pytest.raises(CheckmateError, match=f"'{node}'"):
        apply_regions(labelled(mlp(2), regions, offload))


def test_a_plain_module_is_refused():
    with pytest.raises(CheckmateError, match="symbolic_trace"):
        apply_regions(mlp(1))


@pytest.mark.cuda
def test_dropout_and_batch_norm_on_cuda():
    module = stateful().cuda()
    for norm in (each for each in module if isinstance(each, nn.BatchNorm1d)):
        norm.momentum = 0.1  # with None it divides by a count, which the stub reads as zero
    assert_applies_like_eager(labelled(module, NESTED), (rows(16).cuda(),))
