"""The user's compiled code stays compiled under a limit, with its own bits, and is counted."""

import contextlib
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

from checkmate_py import BudgetError
from tests.support import differences, mlp, peak_bytes, recomputed, rows, snapshot, solve, within

pytestmark = pytest.mark.filterwarnings("error:checkmate_py")

FREE = contextlib.nullcontext()


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def train(build, loss_of, limit, steps=3, device="cpu", shape=(512, 32)):
    """What each step gave, and its peak. Only the first may compile."""
    torch.manual_seed(0)
    net, seen, peaks = build().to(device), {}, []
    x = rows(*shape).to(device)
    for number in range(steps):
        net.zero_grad()
        losses = []

        def step(losses=losses):
            with limit:
                loss = loss_of(net, x)
            loss.backward()
            losses.append(loss.detach())

        with torch._dynamo.config.patch(error_on_recompile=number > 1):
            peaks.append(peak_bytes(step, device))
        seen |= {(number, name): each for name, each in snapshot(net, losses).items()}
    return seen, peaks


def assert_holds(build, loss_of, share, **options):
    want, peaks = train(build, loss_of, FREE, **options)
    budget = int(share * peaks[-1])
    got, peaks = train(build, loss_of, limit := within(budget), **options)
    assert max(peaks) <= budget
    assert options.get("device") == "cuda" or differences(want, got) == []
    return limit


def is_compiled(x):
    """Scales by two only where Dynamo has traced it, so that other code gives other values."""
    return x * 2 if torch.compiler.is_dynamo_compiling() else x


class Layer(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.up, self.norm = nn.Linear(width, 4 * width), nn.BatchNorm1d(4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(F.dropout(is_compiled(self.norm(self.up(x))).sin(), 0.1))


def compiled_layers(width=32):
    net = nn.Sequential(*(Layer(width) for _ in range(6)))
    for layer in net:
        layer.compile()
    return net


def plainly(net, x):
    return net(x.detach().requires_grad_()).square().mean()


def with_checkpoints(net, x, use_reentrant=False):
    x = x.detach().requires_grad_()
    for layer in net:
        x = checkpoint(layer, x, use_reentrant=use_reentrant)
    return x.square().mean()


@pytest.mark.slow
def test_a_compiled_loss_keeps_its_memory_and_its_bits():
    @torch.compile(fullgraph=True)
    def cross_entropy(logits):
        return F.cross_entropy(is_compiled(logits).float(), torch.arange(len(logits)))

    def build():
        return nn.Sequential(mlp(2), nn.Linear(32, 1024)).bfloat16()

    assert_holds(build, lambda net, x: cross_entropy(net(x.bfloat16())), 1.1)


@pytest.mark.slow
def test_compiled_layers_are_rerun_with_their_draws_and_move_their_statistics_once():
    limit = assert_holds(compiled_layers, plainly, 0.6)
    assert recomputed(limit.plan)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_compiled_layers_in_checkpoints(use_reentrant):
    want, peaks = train(compiled_layers, plainly, FREE)
    limit = within(budget := int(0.6 * peaks[-1]))
    got, peaks = train(compiled_layers, lambda *a: with_checkpoints(*a, use_reentrant), limit)
    assert differences(want, got) == [] and max(peaks) <= budget


def test_a_block_runs_its_compiled_code_compiled_both_times():
    class Opaque(nn.Module):
        """The tape cannot rerun what is made from a pointer's writes, so this is a block."""

        def __init__(self, layer):
            super().__init__()
            self.layer = layer

        def forward(self, x):
            wide = x.repeat(1, 8)
            wide.data_ptr()
            return self.layer(x) + wide.sin()[:, :32]

    def build():
        return nn.Sequential(*map(Opaque, compiled_layers()))

    want, _ = train(build, plainly, FREE)
    budget = int(1.2 * train(build, with_checkpoints, FREE)[1][-1])
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        got, peaks = train(build, with_checkpoints, within(budget))
    assert differences(want, got) == [] and max(peaks) <= budget


@pytest.mark.slow
def test_a_graph_break_compiles_nothing_of_ours():
    def broken(layer, x):
        x = layer(x)
        torch._dynamo.graph_break()
        return uncompiled(is_compiled(x)).cos()

    uncompiled = torch.compiler.disable(torch.sin, recursive=False)

    def loss_of(net, x):
        for layer in net:
            x = compiled(layer, x)
        return x.sum()

    compiled = torch.compile(broken)
    assert_holds(mlp, lambda net, x: loss_of(net, x.detach().requires_grad_()), 0.8)
    codes = torch._dynamo.convert_frame.output_codes.seen
    assert codes and not any("checkmate_py/" in each().co_filename for each in codes if each())


@pytest.mark.parametrize("is_made_inside", [False, True])
def test_a_rerun_reads_an_input_as_it_was_before_compiled_code_wrote_it(is_made_inside):
    @torch.compile
    def decay(x, table):
        table.mul_(0.5)
        return x + table

    def loss_of(net, x):
        table = x.exp() if is_made_inside else net.table
        for layer in net:
            x = layer(x + table)
        return decay(x, table).square().mean()

    def build():
        net = mlp(8)
        net.register_buffer("table", torch.randn(512, 32))
        return net

    assert recomputed(assert_holds(build, loss_of, 0.7).plan)


def test_torch_func_in_compiled_code_stays_compiled():
    """As in the chunked losses of Liger."""
    slope = torch.compile(torch.func.grad(lambda x: is_compiled(x).sin().sum()), fullgraph=True)
    assert_holds(lambda: mlp(8), lambda net, x: (net(x) * slope(x)).sum(), 0.7)


def test_a_compiled_backward_inside_forward_writes_over_what_it_saved():
    energy = torch.compile(lambda x, weight: (x + x.detach() @ weight).sin())

    def force(x, weight):
        return torch.autograd.grad(energy(x, weight).square().sum(), x)[0]

    def loss_of(net, x):
        x = net[0](force(x.detach().requires_grad_(), net[0][0].weight.detach()))
        return net[1:](x).sum()

    got, _ = train(lambda: mlp(12), loss_of, within("min"))
    assert differences(train(lambda: mlp(12), loss_of, FREE)[0], got) == []


@pytest.mark.slow
def test_layers_that_cannot_be_rerun_run_uncompiled_once_they_fill_the_budget():
    calls = []

    @torch.library.custom_op("checkmate_tests::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(None)
        return x.clone()

    counted.register_fake(torch.empty_like)

    class Counting(nn.Linear):
        def forward(self, x):
            return super().forward(x + counted(x.detach()[0])).tanh() @ self.weight

    def build():
        return nn.Sequential(*(torch.compile(Counting(32, 32)) for _ in range(16)))

    budget = int(0.6 * train(build, plainly, FREE)[1][-1])
    assert max(train(build, plainly, within(budget))[1]) <= budget
    assert len(calls) == 2 * 3 * 16


def test_a_retained_graph_gives_the_same_gradients_twice():
    def twice(limit):
        torch.manual_seed(0)
        net = compiled_layers()
        with limit:
            loss = plainly(net, rows())
        loss.backward(retain_graph=True)
        loss.backward()
        return snapshot(net, [loss.detach()])

    with torch._functorch.config.patch(donated_buffer=False):
        assert differences(twice(FREE), twice(within("2500KiB"))) == []


def test_a_graph_that_cannot_fit_is_refused_before_it_passes_the_budget():
    gram, x = torch.compile(lambda x: (x @ x.T).sum()), rows(requires_grad=True)

    def step():
        with pytest.raises(BudgetError), within("512KiB"):
            gram(x)

    assert peak_bytes(step) <= 512 * 1024


def test_a_whole_model_runs_uncompiled_where_it_has_no_room():
    want, peaks = train(lambda: mlp(8), plainly, FREE)
    limit = within(budget := int(0.6 * peaks[-1]))
    got, peaks = train(lambda: torch.compile(mlp(8), fullgraph=True), plainly, limit)
    assert max(peaks) <= budget and all(map(torch.equal, tensors(want), tensors(got)))


def tensors(seen):
    return [each for each in seen.values() if torch.is_tensor(each)]


class Trainer:
    """Holds its model where only an attribute leads to it."""

    def __init__(self, net):
        self.net, self.seen = net, []

    def loss(self, x):
        self.seen.append(torch.compiler.is_dynamo_compiling())
        return self.net(x).sum()


@pytest.mark.slow
def test_a_whole_model_runs_compiled_once_a_step_has_shown_room():
    trainer, limit = Trainer(mlp(3)), within("1GiB")
    loss = limit(torch.compile(trainer.loss))
    for _ in range(2):
        loss(rows()).backward()
    with limit:
        loss(rows(1024)).backward()
    assert trainer.seen == [False, True, False]


@pytest.mark.slow
def test_a_whole_model_with_checkpoints_runs_as_written():
    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = mlp(3)

        def forward(self, x):
            for layer in self.layers:
                x = checkpoint(layer, is_compiled(x), use_reentrant=False)
            return x

    assert_holds(lambda: torch.compile(Checkpointed()), plainly, 1.1)


@pytest.mark.parametrize("is_decorator", [False, True])
def test_a_limit_inside_compiled_code_holds(is_decorator):
    want, peaks = train(lambda: mlp(8), plainly, FREE)
    limit, net = within(budget := int(0.6 * peaks[-1])), mlp(8)
    limited = limit(plainly)

    @torch.compile
    def step(x):
        if is_decorator:
            loss = limited(net, x)
        else:
            with limit:
                loss = plainly(net, x)
        loss.backward()

    for x in [rows()] * 3:
        net.zero_grad()
        assert peak_bytes(lambda x=x: step(x)) <= budget
    assert torch.equal(net[0][0].weight.grad, want[0, "0.0.weight.grad"])


def test_a_checkpoint_that_breaks_the_graph_runs_uncompiled_as_in_torch():
    def broken(layer, x):
        torch._dynamo.graph_break()
        return layer(is_compiled(x))

    @torch.compile
    def call(layer, x):
        return checkpoint(broken, layer, x, use_reentrant=False)

    assert_holds(lambda: mlp(2), lambda net, x: call(net[0], call(net[1], x)).sum(), 2)


def test_a_live_module_keeps_its_compiled_layers():
    want, peaks = train(compiled_layers, plainly, FREE)
    budget = int(0.6 * peaks[-1])
    got, _ = train(lambda: solve(compiled_layers(), budget, mode="live"), plainly, FREE)
    assert differences(want, got) == []


def test_other_threads_and_the_users_stance_are_left_alone():
    double, found = torch.compile(is_compiled, backend="eager"), []
    with within("1GiB"):
        thread = threading.Thread(target=lambda: found.append(double(torch.ones(())).item()))
        thread.start()
        thread.join()
        with torch.compiler.set_stance("force_eager"):
            found.append(torch.compile(is_compiled)(torch.ones(())).item())
    assert found == [2, 1]


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.parametrize(("loss_of", "share"), [(plainly, 0.6), (with_checkpoints, 1.1)])
def test_compiled_layers_on_a_card(loss_of, share):
    options = {"device": "cuda", "shape": (16384, 256), "steps": 4}
    assert_holds(lambda: compiled_layers(256), loss_of, share, **options)


@pytest.mark.slow
@pytest.mark.cuda
def test_flex_attention_in_checkpoints():
    attend = torch.compile(flex_attention)

    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix = nn.Linear(256, 768)

        def forward(self, x):
            q, k, v = self.mix(x).view(1, -1, 3, 4, 64).permute(2, 0, 3, 1, 4)
            return x + attend(q, k, v).transpose(1, 2).reshape(x.shape)

    def build():
        return nn.Sequential(*(Attention() for _ in range(4)))

    assert_holds(build, with_checkpoints, 1.1, device="cuda", shape=(16384, 256), steps=4)
