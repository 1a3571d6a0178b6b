"""A layer that runs as a graph inside an eager step gives eager's bits, and holds no more."""

import copy
import gc
import linecache
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from checkmate_py.layers import graphs as layer_graphs
from checkmate_py.layers import replay as layer_replay
from checkmate_py.layers.graphs import LayerGraphs
from checkmate_py.tracing.bundles import unbundled
from tests.support import Function, differences, peak_bytes, rows, snapshot


def eagerly(module, *args, **kwargs):
    return module.forward(*args, **kwargs)


def as_graphs():
    graphs = LayerGraphs()

    def run(module, *args, **kwargs):
        call = graphs.find(module, args, kwargs)
        assert not isinstance(call, str), call
        return call()

    return run


def assert_like_eager(module, step):
    """`step(run, module)` calls each layer as `run(layer, *args)`."""
    seen = []
    for run in eagerly, as_graphs():
        own = copy.deepcopy(module)
        torch.manual_seed(1)
        seen.append(snapshot(own, step(run, own)))
    assert differences(*seen) == []


@pytest.fixture
def captures(monkeypatch):
    seen, capture = [], layer_graphs.capture
    monkeypatch.setattr(layer_graphs, "capture", lambda *a, **k: seen.append(1) or capture(*a, **k))
    return seen


@pytest.fixture
def no_replay(monkeypatch):
    monkeypatch.delattr(layer_replay.LayerReplay, "run")


class Block(nn.Module):
    def __init__(self, width=32, scale=0.5):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.norm, self.scale = nn.LayerNorm(width), scale

    def forward(self, x, memory):
        hidden = F.dropout(F.gelu(self.up(self.norm(x) * memory)), 0.1, self.training)
        return x + self.scale * self.down(hidden + self.up(memory)) * memory.tanh()


def blocks(count=2):
    torch.manual_seed(0)
    return nn.ModuleList(Block() for _ in range(count))


def through(run, layers, length=12):
    given = rows(length, requires_grad=True)
    x, memory = given.sin(), given.cos()
    for layer in layers:
        x = run(layer, x, memory)
    return given, (x * memory).square().mean()


def trained(run, layers, length=12):
    given, loss = through(run, layers, length)
    loss.backward()
    return loss, given.grad


STEPS = [
    lambda m, a, b: a + b,
    lambda m, a, b: a * b.sigmoid(),
    lambda m, a, b: m.first(a),
    lambda m, a, b: m.second(a).relu_() - b,
    lambda m, a, b: m.first(a.float()) + m.second(a.float()),
    lambda m, a, b: F.dropout(a, 0.2),
    lambda m, a, b: torch.cat([-a[..., 4:], b[..., :4]], -1),
    lambda m, a, b: (a @ b.transpose(1, 2)).softmax(-1) @ a,
    lambda m, a, b: a.transpose(0, 1).contiguous().transpose(0, 1) * m.gain,
    lambda m, a, b: a - b.mean(1, keepdim=True) + m.gain,
    lambda m, a, b: F.layer_norm(a, (8,)),
    lambda m, a, b: F.relu6(a.clone().mul_(3)),
]
LOSSES = [
    lambda x: x.sum(),
    lambda x: x.square().mean(),
    lambda x: (x.transpose(0, 2).contiguous() ** 2).sum(),
    lambda x: torch.cat([x, x.detach()], -1).square().sum(),
]


class RandomLayer(nn.Module):
    def __init__(self, choices):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.gain = nn.Parameter(torch.randn(8))
        self.steps = [
            (choices.choice(STEPS), choices.randrange(place + 2), choices.randrange(place + 2))
            for place in range(7)
        ]

    def forward(self, x, memory):
        values = [x, memory]
        for step, first, second in self.steps:
            values.append(step(self, values[first], values[second]))
        return values[-1] + values[-2] * values[-3] + values[-4] + x


@pytest.mark.slow_but_first
@pytest.mark.parametrize("seed", range(8))
def test_random_layers_with_shared_inputs(seed, no_replay):
    choices = random.Random(seed)
    torch.manual_seed(seed)
    layer, loss_of = RandomLayer(choices), LOSSES[seed // 2 % len(LOSSES)]
    layers = nn.ModuleList([layer, copy.deepcopy(layer), layer])

    def step(run, layers):
        found = []
        for length in (5, 7, 6) if seed % 3 == 0 else (5,):
            given = torch.randn(3, length, 8, requires_grad=True)
            with torch.autocast("cpu", enabled=bool(seed % 2)):
                x, memory = given.sin(), layers[0].first(given).float()
                for each in layers:
                    x = run(each, x, memory) * layers[0].gain
            (loss_of(run(layers[1], x, memory)) + memory.mean()).backward()
            found += [x, given.grad]
        return found

    assert_like_eager(layers, step)


@pytest.mark.parametrize("caches", [True, False])
def test_calls_in_one_autocast_region_share_their_casts(caches, no_replay):
    def step(run, layers):
        with torch.autocast("cpu", cache_enabled=caches):
            losses = [through(run, layers, length)[1] for length in (12, 12, 9)]
            losses.append(run(layers[0], *[rows(12, requires_grad=True) + 1] * 2).sum())
        sum(losses).backward()
        return losses

    assert_like_eager(blocks(1), step)


def test_some_gradients_and_a_retained_graph(no_replay):
    def step(run, layers):
        given, loss = through(run, layers)
        found = [
            torch.autograd.grad(loss, each, retain_graph=True)
            for each in (layers[1].down.weight, given)
        ]
        loss.backward()
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()
        return found

    assert_like_eager(blocks(), step)


@pytest.mark.parametrize("autocast", [False, True])
def test_double_backward(autocast):
    firsts, seconds = [], []
    for run in eagerly, as_graphs():
        layers, seen = blocks(), []
        layers[0].up.weight.register_hook(seen.append)
        with torch.autocast("cpu", enabled=autocast):
            given, loss = through(run, layers)
        found = torch.autograd.grad(loss, [given, *layers.parameters()], create_graph=True)
        firsts.append(snapshot(layers, (found, seen)))
        found[0].square().sum().backward()
        seconds.append(snapshot(layers, given.grad))
    assert differences(*firsts) == []
    assert differences(*seconds, tolerance=0.05 if autocast else 1e-5) == []


def two_outputs(linear, x):
    hidden = linear(x).tanh()
    return {"a": hidden * x, "b": hidden.exp() + x, "mask": hidden > 0, "given": x}


@pytest.mark.parametrize("names", ["a", "b", "ab"])
def test_outputs_that_get_no_gradient(names, no_replay):
    def step(run, layer):
        x = rows(6, requires_grad=True)
        result = run(layer, x)
        assert result["given"] is x and not result["mask"].requires_grad
        sum(result[name].square().sum() for name in names).backward()
        return result, x.grad

    assert_like_eager(Function(two_outputs, nn.Linear(32, 32)), step)


def test_weights_with_one_gradient_do_not_share_it():
    def step(run, layer):
        for _ in range(2):
            run(layer, rows(6)).square().sum().backward()

    layer = Function(
        lambda a, b, x: x @ (a.weight + b.weight).t(), *map(nn.Linear, [32] * 2, [8] * 2)
    )
    assert_like_eager(layer, step)


def test_under_a_checkpoint(no_replay):
    def step(run, layers):
        return trained(lambda *args: checkpoint(run, *args, use_reentrant=False), layers)

    assert_like_eager(blocks(), step)


def test_only_the_hooks_hold_inputs_and_activations():
    run, (layer,), storages = as_graphs(), blocks(1), []
    x, memory = rows(12, requires_grad=True) + 1, rows(12) + 1

    def pack(tensor):
        for each in unbundled(tensor.untyped_storage()) if tensor.is_meta else [tensor]:
            storages.append(weakref.ref(each.untyped_storage()))

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda _: None):
        result = run(layer, x, memory)
    del x, memory
    assert result.requires_grad and len(storages) > 5
    assert not any(each() is not None for each in storages)


@pytest.mark.each_device
@pytest.mark.parametrize("length", [8, 512])
def test_the_peak_is_no_higher_than_eagers(length):
    peaks = []
    for run in eagerly, as_graphs():
        layers = blocks()
        trained(run, layers, length)
        peaks.append(peak_bytes(lambda: trained(run, layers, length)))  # noqa: B023
    assert peaks[1] <= peaks[0]


def test_an_edit_before_backward_is_an_error_only_where_it_is_in_eager():
    def step(run, layer):
        x = rows(6, requires_grad=True) * 1
        x += run(layer, x).relu_()
        x.sum().backward()
        result = run(layer, x.detach().requires_grad_())
        layer.parts[0].weight.detach().mul_(2)
        with pytest.raises(RuntimeError, match="inplace operation"):
            result.sum().backward()
        layer.zero_grad()

    assert_like_eager(Function(lambda linear, x: linear(x + 1), nn.Linear(32, 32)), step)


def test_like_layers_and_new_lengths_share_two_captures(captures, no_replay):
    assert_like_eager(blocks(3), lambda run, m: [trained(run, m, n) for n in (12, 9, 17, 5, 12)])
    assert len(captures) == 2


FIRST = None


class Picky(Block):
    def forward(self, x, memory):
        return super().forward(x, memory) * (2 if self is FIRST else 3)


def test_a_layer_that_differs_has_its_own_capture(captures, monkeypatch):
    layers = blocks(4)
    layers[1].scale, layers[2].norm.eps = 2.0, 0.1

    def step(run, layers):
        first = trained(run, layers)
        layers[3].eval()
        return first, trained(run, layers)

    assert_like_eager(layers, step)
    assert len(captures) == 4

    def picky_step(run, layers):
        monkeypatch.setitem(globals(), "FIRST", layers[0])
        return trained(run, layers)

    assert_like_eager(nn.ModuleList([Picky(), Picky()]), picky_step)


def test_modules_are_held_weakly():
    run, layers = as_graphs(), blocks()
    trained(run, layers)
    gone = [weakref.ref(each) for each in (layers[0], layers[0].up.weight)]
    del layers[0]
    gc.collect()
    gc.collect()
    assert [each() for each in gone] == [None, None]
    trained(run, layers)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return x * self.calls.add_(1).clone()


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (Counting(), "a buffer that it reads"),
        (Function(lambda x: x * 2 if x.sum() > 0 else x), "test_layer_graphs.py, line"),
        (Function(lambda x: x.t()), "a view of an input"),
        (Function(lambda x: (y := x.sin(), y.cos())), "computed from another"),
        (Function(lambda x: (x.sin(), x.cos())), "a backward of their own"),
        (nn.Linear(5, 5), ""),
    ],
)
def test_a_refusal_is_remembered_and_leaves_no_trace(layer, words, captures):
    graphs, x = LayerGraphs(), rows(6, requires_grad=True)
    before = snapshot(layer, x)
    for _ in range(2):
        assert words in graphs.find(layer, (x,), {})
    assert len(captures) == 1 and differences(before, snapshot(layer, x)) == []


def test_a_layer_that_keeps_changing_is_given_up_but_keeps_its_graphs():
    graphs, x = LayerGraphs(), rows(6, requires_grad=True)
    layer = Function(lambda x, scale: x.sin() * scale)
    found = [graphs.find(layer, (x, scale), {}) for scale in (*range(8), 0)]
    assert "captured again" in found[-2] and not isinstance(found[-1], str)


def test_a_kernel_that_takes_a_pointer_is_named_with_the_users_line():
    layer = Function(lambda x: x.sin() if x.data_ptr() else x)
    linecache.clearcache()  # the refusal has to read this file
    found = LayerGraphs().find(layer, (rows(6, requires_grad=True),), {})
    assert "takes a tensor's address" in found and "x.data_ptr()" in found
