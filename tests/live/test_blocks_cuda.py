"""Blocks on a card hold the budget, though nothing watches them."""

import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from checkmate_py.layers.calls import BoundLayer
from tests.live.blocks import KINDS, Doubled, Stack, plainly
from tests.support import peak_bytes, within

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error:checkmate_py")]

LENGTHS = 4096, 4096, 4096, 3000, 4200, 2000, 4100


def peaks(net, limit, job=plainly, lengths=LENGTHS, accumulates=False):
    found = []
    for step, length in enumerate(lengths):
        if not accumulates:
            net.zero_grad()
        x = torch.randn(length, 256, device="cuda")
        found.append(peak_bytes(lambda x=x, step=step: job(net, limit, x, step), "cuda"))
    return found


def by_hand(job=plainly, **options):
    """The peak of a checkpoint round each layer."""
    net = Stack("checkpoint", width=256, **options).cuda()
    return peaks(net, torch.enable_grad(), job, (max(LENGTHS),) * 2)[-1]


def under_autocast(net, limit, x, step):
    with limit, torch.autocast("cuda", torch.bfloat16):
        loss = net(x)
    loss.backward()


def twice_backward(net, limit, x, step):
    with limit:
        loss = net(x)
    loss.backward(retain_graph=True)
    loss.backward()


def two_views(net, limit, x, step):
    with limit:
        first = net(x)
    with limit:
        second = net(x)
    (first * second).backward()


@pytest.mark.slow_but_first
@pytest.mark.parametrize("share", [1.1, 2])
@pytest.mark.parametrize("job", [plainly, under_autocast, twice_backward, two_views])
@pytest.mark.parametrize("kind", KINDS)
def test_the_peak_of_checkpointing_is_met_off_the_tape(kind, job, share, counts):
    budget = int(share * by_hand(job))
    assert max(peaks(KINDS[kind](width=256).cuda(), within(budget), job)) <= budget
    assert counts["off the tape"] >= (4 * 8 if share == 2 else 8) and counts["graphs"]


@pytest.mark.slow_but_first
@pytest.mark.parametrize("kind", KINDS)
def test_a_budget_with_no_room_for_a_whole_block_is_met_on_the_tape(kind):
    budget = int(0.9 * by_hand())
    assert max(peaks(KINDS[kind](width=256).cuda(), within(budget))) <= budget


def test_kernels_that_take_pointers_are_rerun_in_their_checkpoint(counts):
    budget = int(1.05 * by_hand(mix=Doubled.apply))
    net = Stack("checkpoint", width=256, mix=Doubled.apply).cuda()
    assert max(peaks(net, within(budget))) <= budget and counts["off the tape"]


@pytest.mark.slow_but_first
@pytest.mark.parametrize("kind", KINDS)
def test_gradients_that_were_accumulated_at_first_are_allowed_for(kind):
    net, budget = KINDS[kind](width=256).cuda(), int(1.5 * by_hand())
    limit = within(budget)
    peaks(net, torch.enable_grad(), lengths=[64])
    found = peaks(net, limit, lengths=[4096] * 3, accumulates=True)
    assert max(found + peaks(net, limit, lengths=[4096] * 2)) <= budget


@pytest.mark.slow_but_first
@pytest.mark.filterwarnings("ignore:checkmate_py. this first step")
@pytest.mark.parametrize("budget", ["50%", "min"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_budget_that_is_not_a_size(kind, budget):
    limit = within(budget)
    found = peaks(KINDS[kind](width=256).cuda(), limit, lengths=[4096] * 4)
    assert max(found[1:]) <= limit.plan.budget_bytes


@pytest.mark.slow_but_first
@pytest.mark.parametrize("change", ["a hook", "a flag"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_block_that_is_set_to_do_more_is_measured_again(kind, change):
    def job(net, limit, x, step):
        terms = []
        for layer in net.layers if step == 3 else ():
            if change == "a hook":
                layer.up.register_forward_hook(lambda *call: terms.append(call[2].sin().mean()))
            else:
                layer.dropout = 0.5
        with limit:
            loss = net(x) + sum(terms)
        loss.backward()

    net = KINDS[kind](width=256, dropout=0.0).cuda()
    budget = int(1.1 * by_hand(dropout=0.0))
    assert max(peaks(net, within(budget), job, [4096] * 4)) <= budget


@pytest.mark.slow_but_first
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("kind", ["layers", "checkpoints"])
def test_a_gradient_that_forward_begins_to_take_late_is_taken_on_the_tape(kind, create_graph):
    def job(net, limit, x, step):
        with limit:
            loss = net(x.requires_grad_())
            if step >= 3:
                options = {"retain_graph": True, "create_graph": create_graph}
                loss = loss + torch.autograd.grad(loss, x, **options)[0].square().mean()
        loss.backward()

    budget = int((6 if create_graph else 1.5) * by_hand())
    assert max(peaks(KINDS[kind](width=256).cuda(), within(budget), job, [4096] * 5)) <= budget


def test_a_change_at_one_length_has_every_checkpoint_measured_again_at_the_others():
    def widened(layer, x):
        hidden = layer.down(F.dropout(F.gelu(layer.up(layer.norm(x))), 0.1))
        return x + F.interpolate(hidden[None], scale_factor=layer.scale).tanh()[0, :, :256]

    def job(net, limit, x, step):
        with limit:
            x = net.first(x)
            for layer in net.layers:
                layer.scale = 10.0 if step >= 3 else 1.0
                x = checkpoint(widened, layer, x, use_reentrant=False)
            loss = x.square().mean()
        loss.backward()

    net, budget, lengths = Stack(width=256, depth=6).cuda(), 348 << 20, [8192] * 3 + [7680, 8192]
    assert max(peaks(net, within(budget), job, lengths)) <= budget


@pytest.mark.slow_but_first
@pytest.mark.parametrize("grows", ["a buffer", "a factor", "a field"])
def test_a_checkpoint_is_measured_again_when_what_it_reads_grows(grows):
    def attend(layer, x, factor, batch):
        wide = F.interpolate(x[None], scale_factor=factor)[0].sin()[:, :256]
        wide = wide + (x @ batch.keys.t()).softmax(-1) @ batch.keys
        return layer(wide, (x @ layer.bank.t()).softmax(-1) @ layer.bank)

    def job(net, limit, x, step):
        factor = 4.0 if grows == "a factor" and step == 3 else 1.0
        batch = SimpleNamespace(keys=banks[grows == "a field" and step == 3])
        with limit:
            for layer in net.layers:
                layer.register_buffer("bank", banks[grows == "a buffer" and step == 3])
                x = checkpoint(attend, layer, x, factor, batch, use_reentrant=False)
        x.sum().backward()

    banks = [torch.randn(count, 256, device="cuda") for count in (64, 1024)]
    net, budget = Stack(width=256).cuda(), int(2 * by_hand())
    assert max(peaks(net, within(budget), job, [4096] * 4)) <= budget


def test_a_first_step_under_auto_stays_within_the_free_memory():
    net, x = Stack("checkpoint", depth=32, width=256).cuda(), torch.randn(8192, 256, device="cuda")
    needed = peaks(net, torch.enable_grad(), lengths=[8192] * 2)[-1]
    net.zero_grad()
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 1.6 * needed
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        limit = within("auto", optimizer=torch.optim.SGD(net.parameters()))
        with warnings.catch_warnings(action="ignore"):
            plainly(net, limit, x, 0)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert limit.plan.peak_bytes <= 1.6 * needed


@pytest.mark.slow_but_first
@pytest.mark.parametrize("disturbed", [0, 3])
def test_another_threads_draw_never_gives_a_graph_other_masks(disturbed, monkeypatch):
    """A draw from inside the call stands for the other thread's."""
    net, run = Stack(width=256).cuda(), BoundLayer.run
    limit = within(int((2.5 if disturbed else 1.15) * by_hand()))  # the first is rerun as a whole
    peaks(net, limit, lengths=[4096] * 2)

    def run_and_draw(layer, *inputs, keeper):
        if layer.module is net.layers[disturbed]:
            torch.rand(8, device="cuda")
        return run(layer, *inputs, keeper=keeper)

    monkeypatch.setattr(BoundLayer, "run", run_and_draw)
    if disturbed:  # earlier layers have shown how far it draws, so this one is kept
        assert max(peaks(net, limit, lengths=[4090] * 2)) <= limit.plan.budget_bytes
    else:
        with pytest.raises(RuntimeError, match="another thread drew"):
            peaks(net, limit, lengths=[4090])


@pytest.mark.slow_but_first
@pytest.mark.parametrize("kind", KINDS)
def test_with_room_to_spare_nothing_is_rerun(kind, counts):
    peaks(KINDS[kind](width=256).cuda(), within("4GiB"))
    assert counts["off the tape"] and not counts["reruns"]
