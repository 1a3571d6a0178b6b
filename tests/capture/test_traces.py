"""Planning leaves no trace: in a custom operator's state, or in a generator that threads share."""

import contextlib
import itertools
import random
import threading
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import checkmate_py
from checkmate_py import UnsupportedError
from checkmate_py.costs import measure
from checkmate_py.ir import operators
from tests.support import (
    Function,
    assert_like_eager,
    differences,
    mlp,
    peak_bytes,
    recomputed,
    rows,
    snapshot,
    solve,
    step_peak,
    within,
)

pytestmark = pytest.mark.usefixtures("brief_annealing")

NAMES = (f"traces::op{number}" for number in itertools.count())
QUICK = {"costs": "estimate", "time_limit": 0.5}


def operator(body, fake=torch.empty_like):
    """A new custom operator, and the list of its runs."""
    runs = []

    @torch.library.custom_op(next(NAMES), mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        runs.append(x.shape)
        return body(x)

    op.register_fake(fake)
    op.register_autograd(lambda ctx, gradient: gradient)
    return op, runs


def around(op, depth=4):
    def forward(layers, x):
        for layer in layers:
            x = layer(op(x))
        return x.square().mean()

    return Function(forward, mlp(depth))


def steps(module, x):
    random.seed(0), np.random.seed(0)
    losses = []
    for _ in range(3):
        losses.append(module(x))
        losses[-1].backward()
    return losses, random.random(), np.random.rand()


PLANNERS = {
    "auto": lambda net, x: solve(net, "1GiB", x, mode="auto"),
    "graph": lambda net, x: solve(net, "1GiB", x, costs="profile"),
    "live": lambda net, x: solve(net, "1GiB", x, mode="live"),
    "frontier": lambda net, x: checkmate_py.frontier(net, (x,), points=2, solver="anneal", **QUICK),
    "profile": lambda net, x: checkmate_py.profile(net, (x,)),
    "max_batch_size": lambda net, x: checkmate_py.max_batch_size(
        net, rows, "100kB", solver="anneal", **QUICK
    ),
}


@pytest.mark.slow_but_first
@pytest.mark.parametrize("name", PLANNERS)
def test_planning_never_runs_a_custom_operator(name):
    op, runs = operator(torch.sin)
    network = around(lambda x: op(x.t()).t() * op(torch.tensor(2.0)), 2)
    PLANNERS[name](network, rows())
    assert runs == []


def test_nor_does_it_to_learn_why_a_call_failed_or_for_want_of_shapes():
    op, runs = operator(torch.sin, fake=lambda x: 1 / 0)
    with pytest.raises(UnsupportedError, match="cannot capture"):
        solve(around(op), "1GiB", rows())
    op, more = operator(torch.sin)
    with pytest.raises(UnsupportedError, match="allow_rerun"):
        checkmate_py.profile(around(lambda x: op(x[x[:, 0] > 0])), (rows(),))
    assert runs == more == []


def test_a_kernel_for_all_devices_is_not_taken_for_a_shape_function():
    library, runs = torch.library.Library("traces", "FRAGMENT"), []
    library.define("everywhere(Tensor x) -> Tensor")
    library.impl("everywhere", lambda x: runs.append(1) or x + 1, "CompositeExplicitAutograd")
    network = around(lambda x: x * torch.ops.traces.everywhere(x.detach()), 2)
    with pytest.raises(UnsupportedError, match="register_fake"):
        solve(network, "1GiB", rows())
    solve(network, "1GiB", mode="auto")(rows()).backward()
    assert len(runs) == 2


def test_by_default_its_step_runs_live_within_the_budget_and_says_why():
    op, _ = operator(lambda x: x + x.repeat(6, 1)[: len(x)] * np.random.rand())
    planned = assert_like_eager(around(op, 8), (rows(),), steps, "1400kB", 0, mode="auto")
    assert planned.plan.mode == "live" and step_peak(planned, rows()) <= 1_400_000
    assert "allow_rerun" in str(planned.plan) and "test_traces.py" in str(planned.plan)


def test_a_graph_allows_for_its_workspace_and_its_strides():
    op, _ = operator(lambda x: (x * 2 + 1).sin().t().contiguous().t())
    network = around(lambda x: op(x).reshape(-1).sin().reshape(x.shape))
    planned = assert_like_eager(network, (rows(),), steps, "min", 0)
    assert step_peak(planned, rows()) <= planned.plan.peak_bytes


NOISES = {
    "torch": lambda x: x + torch.randn_like(x),
    "python": lambda x: x + random.random(),
    "numpy": lambda x: x + np.random.rand(),
}


@pytest.mark.parametrize("way", ["auto", "within", "profiled"])
@pytest.mark.parametrize("source", NOISES)
def test_an_allowed_operator_that_draws_is_never_rerun(source, way):
    op, runs = operator(NOISES[source])
    checkmate_py.allow_rerun(op)
    if way == "auto":
        # Planning takes the promise at its word. Beside another thread it cannot take that run's
        # draws back, so here it comes before the seeding.
        options = {"mode": "auto", "example_inputs": (rows(),)}
        assert_like_eager(around(op), (rows(),), steps, "min", 0, **options)
        return
    seen = []
    for limit in lambda forward: forward, within("min"):
        network = around(op)
        profiler = torch.profiler.profile() if way == "profiled" else contextlib.nullcontext()
        with profiler:
            seen.append(snapshot(network, steps(limit(network.forward), rows())))
    assert differences(*seen, 0) == [] and len(runs) == 2 * 3 * 4


def test_nor_is_one_that_begins_to_draw_after_a_plan_has_counted_on_its_rerun():
    noisy = []
    op, runs = operator(lambda x: x + torch.rand_like(x) if noisy else x + 1)
    checkmate_py.allow_rerun(op)
    seen = []
    for limit in lambda forward: forward, within("min"):
        noisy.clear(), runs.clear()
        network = around(op, 8)
        used = limit(network.forward)
        steps(used, rows())
        assert (len(runs) > 24) == (used != network.forward)
        noisy.append(True)
        seen.append(snapshot(network, steps(used, rows())))
    assert differences(*seen, 0) == []


@contextlib.contextmanager
def prefetching(draw):
    drawn, stop = [], threading.Event()

    def prefetch():
        while not stop.is_set():
            drawn.append(draw())
            time.sleep(0.0005)

    (thread := threading.Thread(target=prefetch)).start()
    try:
        yield drawn
        time.sleep(0.01)
    finally:
        stop.set(), thread.join()


def random_network(is_capturable):
    def forward(layers, x):
        h = F.rrelu(layers(x) + torch.rand_like(x), training=True, inplace=True)
        return (h if is_capturable else h[torch.rand(len(h)) < 0.5]).sum()

    return Function(forward, mlp(3, extra=lambda: [nn.Dropout()]))


@pytest.mark.parametrize(
    ("name", "is_capturable"),
    [*itertools.product(["auto", "graph", "profile"], [True]), ("auto", False), ("profile", False)],
)
def test_a_prefetching_thread_gets_the_very_numbers_that_it_would_have(name, is_capturable):
    network, x = random_network(is_capturable), rows(300 + len(name))
    torch.manual_seed(5)
    with prefetching(lambda: torch.rand(()).item()) as drawn:
        planned = PLANNERS[name](network, x)
    torch.manual_seed(5)
    assert drawn == [torch.rand(()).item() for _ in drawn]
    assert name == "profile" or planned.plan is not None


def test_an_allowed_operator_is_not_blamed_for_another_threads_draws():
    op, _ = operator(torch.sin)
    checkmate_py.allow_rerun(op)
    with prefetching(lambda: tuple(torch.rand(4).tolist())) as drawn:
        planned = solve(around(op), "min", rows())
    assert recomputed(planned.plan) and len(set(drawn)) == len(drawn)


class Seeding(nn.Linear):
    def __init__(self, forward):
        super().__init__(32, 32)
        self.generator, self.noise = torch.Generator().manual_seed(0), forward

    def forward(self, x):
        return super().forward(x) * self.noise(self)


def rewind(self):
    state = self.generator.get_state()
    noise = torch.rand(32, generator=self.generator)
    self.generator.set_state(state)
    return noise


@pytest.mark.parametrize(
    "noise",
    [
        lambda self: torch.manual_seed(0) and torch.rand(32),
        lambda self: torch.default_generator.manual_seed(0) and torch.rand(32),
        lambda self: torch.rand(32, generator=self.generator.manual_seed(0)),
        lambda self: self.generator.seed() and torch.rand(32, generator=self.generator),
        rewind,
    ],
)
def test_a_forward_that_sets_the_seed_which_is_there_already_is_noticed(noise):
    module = Seeding(noise)
    torch.manual_seed(0)
    with pytest.raises(UnsupportedError, match="seeds or rewinds"):
        solve(module, "1GiB", rows())


def attention():
    def forward(layer, x):
        heads = layer(x).view(2, -1, 2, 64).transpose(1, 2)
        return F.dropout(F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.125))

    return Function(forward, nn.Linear(128, 128)).to("cuda", torch.bfloat16)


@pytest.mark.cuda
@pytest.mark.parametrize("mode", ["graph", "trial"])
@pytest.mark.parametrize("backend", ["FLASH", "EFFICIENT", "CUDNN"])
def test_attentions_dropout_is_measured_without_the_cards_generator(backend, mode, monkeypatch):
    monkeypatch.setattr(measure.draws, "set_aside", None)
    module, x = attention(), torch.ones(2048, 128, device="cuda", dtype=torch.bfloat16)
    if mode == "trial":
        module = Function(lambda inner, x: inner(x) * (x.sum().item() + 1), module)
    generator = operators.default_generator(x.device)
    with nn.attention.sdpa_kernel(getattr(nn.attention.SDPBackend, f"{backend}_ATTENTION")):
        with prefetching(lambda: None):
            before = generator.get_offset()
            planned = solve(module, "1GiB", x, mode="graph" if mode == "graph" else "auto")
        assert generator.get_offset() == before and planned.plan is not None
        assert step_peak(planned, x) <= planned.plan.peak_bytes


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:RNN module weights")
@pytest.mark.parametrize("is_planned", [True, False], ids=["inside", "beside"])
def test_planning_does_not_have_cudnn_seed_its_dropout_anew(is_planned):
    rnn = nn.LSTM(32, 32, 2, dropout=0.2).cuda()

    def use(module, x):
        for length in 64, 63, 62:
            hidden = module(x[:length])
            (hidden if is_planned else rnn(hidden)[0]).sum().backward()

    module = mlp(2, extra=lambda: [nn.Dropout()]).cuda()
    if is_planned:
        module = Function(lambda net, rnn, x: rnn(net(x))[0], module, rnn)
    x = torch.ones(64, 8, 32, device="cuda")
    planned = assert_like_eager(module, (x,), use, "1GiB", 0, mode="auto")
    assert planned.plan.mode == ("live" if is_planned else "graph")
    assert peak_bytes(lambda: use(planned, x), "cuda") <= 2**30
