"""Code that reaches round a frozen weight which waits on the host gets what it would without us."""

import io

import pytest
import torch
import torch.distributed as dist
from torch import nn

import checkmate_py
from checkmate_py.state.tensor import OnHost
from tests.state.training import WIDTH, Layer, Net, adamw, hosted, update
from tests.support import rows

pytestmark = pytest.mark.filterwarnings("error:checkmate_py")


def assert_alike(job, build=lambda: Net(is_frozen=True), share=0.6):
    """`job(net, used, optimizer)` comes between two updates, and its result is compared too."""
    seen = []
    for is_planned in False, True:
        torch.manual_seed(0)
        net = build()
        optimizer = adamw([each for each in net.parameters() if each.requires_grad])
        used = hosted(net, optimizer, share) if is_planned else net
        found = [update(used, optimizer) for _ in range(2)]
        assert any(isinstance(each, OnHost) for each in net.parameters()) == is_planned
        found += job(net, used, optimizer), update(used, optimizer)
        seen.append([found, {name: each.clone() for name, each in net.state_dict().items()}])
    torch.testing.assert_close(*seen, rtol=0, atol=0)


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.slow_but_first
@pytest.mark.parametrize("in_backward", [False, True])
def test_after_ctrl_c_the_weights_can_be_merged_and_saved(in_backward):
    def job(net, used, optimizer):
        norm = net.layers[3].norm
        hook = (norm.weight.register_hook if in_backward else norm.register_forward_hook)(interrupt)
        with hook, pytest.raises(KeyboardInterrupt):
            used(rows(32, WIDTH)).backward()
        optimizer.zero_grad()
        for layer in net.layers:
            layer.up.weight.data += 0.01
        state = {name: each for name, each in net.state_dict().items() if "up" in name}
        update(used, optimizer)
        torch.save(state, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()))

    assert_alike(job)


@pytest.mark.slow_but_first
@pytest.mark.parametrize("share", [0.6, 0.9])
def test_an_edit_through_the_state_dict_takes_effect(share):
    def job(net, used, optimizer):
        for name in net.state_dict():
            net.state_dict()[name].mul_(0.5)
        return used(rows(8, WIDTH))

    assert_alike(job, share=share)


def test_a_state_dict_that_is_held_outlasts_an_edit_of_the_weights():
    optimizer = adamw((net := Net(is_frozen=True)).parameters())
    update(hosted(net, optimizer, 0.6), optimizer)
    held, want = net.state_dict()["layers.0.up.weight"], net.layers[0].up.weight.clone()
    net.layers[0].up.weight.data += 1
    assert torch.equal(held, want) and torch.equal(net.layers[0].up.weight, want + 1)


def test_weights_can_be_swapped_for_others_and_back():
    def job(net, used, optimizer):
        own = [each.data for each in net.parameters()]
        for each in net.parameters():
            each.data = each.data * 0.5
        with torch.no_grad():
            loss = used(rows(8, WIDTH))
        for each, data in zip(net.parameters(), own, strict=True):
            each.data = data
        return loss

    assert_alike(job)


def test_a_cast_gives_plain_weights_again():
    optimizer = adamw((net := Net(is_frozen=True)).parameters())
    update(hosted(net, optimizer, 0.6), optimizer)
    (want := Net(is_frozen=True)).load_state_dict(net.state_dict())
    x = rows(8, WIDTH).double()
    assert torch.equal(net.double().eval()(x), want.double().eval()(x))
    assert {type(each) for each in net.parameters()} == {nn.Parameter}


class Rewrapping(Layer):
    def forward(self, x):
        self.up.weight = nn.Parameter(self.up.weight.data, requires_grad=False)
        self.down.weight.data.mul_(0.99)
        return super().forward(x)


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.Parameter(torch.randn(40, WIDTH), requires_grad=False)

    def forward(self, count):
        self.last = self.rows[:1]
        return self.rows[:count]


class WithTables(Net):
    def __init__(self):
        super().__init__(is_frozen=True)
        self.tables = nn.ModuleList(Table() for _ in range(2))

    def forward(self, x):
        return super().forward(x + self.tables[0](len(x)) * self.tables[1](len(x)))


class InPlace(nn.Sequential):
    def __init__(self):
        frozen = (nn.Linear(WIDTH * 2, WIDTH * 2).requires_grad_(False) for _ in range(12))
        layers = (layer for each in frozen for layer in (each, nn.ReLU(inplace=True)))
        super().__init__(nn.Linear(WIDTH, WIDTH * 2), *layers)

    def forward(self, x):
        return super().forward(x[None]).square().mean()


def rewrapping():
    net = Net(is_frozen=True)
    net.layers[2] = Rewrapping(True, WIDTH)
    return net


@pytest.mark.slow_but_first
@pytest.mark.parametrize("build", [rewrapping, WithTables, InPlace])
def test_forward_may_edit_a_weight_return_a_view_of_it_or_edit_a_result(build):
    assert_alike(lambda *_: None, build, 0.8)


def test_a_loss_may_start_inside_a_layer():
    def job(net, used, optimizer):
        inner = []
        with net.layers[5].down.register_forward_hook(lambda _, __, y: inner.append(y)):
            used(rows(8, WIDTH))
        inner.pop().square().mean().backward()

    assert_alike(job)


@pytest.mark.skipif(
    not hasattr(torch._C, "_clear_storage_data_ptr_access_error_msg"), reason="an older torch"
)
def test_a_view_that_a_layer_keeps_raises_when_it_is_read():
    optimizer = adamw((net := Net(is_frozen=True)).parameters())
    planned, kept = hosted(net, optimizer, 0.6), []
    net.layers[0].up.register_forward_hook(lambda module, *_: kept.append(module.weight[:1]))
    planned(rows(8, WIDTH)).backward()
    with pytest.raises(RuntimeError, match="Keep a clone"):
        kept[0].sum()


def test_an_optimizers_state_dict_still_names_the_device():
    """So `.cpu()` makes a copy of it, and Accelerate's `.to(device)` none."""
    optimizer = adamw((net := Net()).parameters())
    update(hosted(net, optimizer, 1.6), optimizer)
    state = optimizer.state_dict()["state"][0]["exp_avg"]
    assert isinstance(state, OnHost) and state.to(state.device) is state


def test_ddp_on_one_rank_keeps_its_gradients(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    optimizer = adamw((net := Net()).parameters())
    planned = hosted(net, optimizer, 3.8)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        ddp = nn.parallel.DistributedDataParallel(planned)
        for _ in range(2):
            update(ddp, optimizer, steps=1)
    finally:
        dist.destroy_process_group()
    found = planned.plan.solution.hosted
    assert found.state_bytes and not found.gradient_bytes


def test_an_error_says_how_the_steps_budget_comes_from_the_total():
    optimizer = adamw((net := Net()).parameters())
    with pytest.raises(checkmate_py.BudgetError, match=r"has of 9\.7 MiB for everything"):
        hosted(net, optimizer, 1.6, exact=True)(rows(8000, WIDTH))


def test_an_edit_through_numpy_is_refused():
    net = Net(is_frozen=True)
    optimizer = adamw([each for each in net.parameters() if each.requires_grad])
    update(hosted(net, optimizer, 0.6), optimizer)
    weight = next(each for each in net.parameters() if isinstance(each, OnHost))
    with pytest.raises(ValueError, match="read-only"):
        weight.detach().numpy()[:] = 0
    assert weight.numpy().tolist() == weight.tolist()
