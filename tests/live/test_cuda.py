"""Live steps on a card. On the stub these judge memory and waiting alone."""

import random
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from checkmate_py import BudgetError, _torch, mark_checkpoint
from checkmate_py.costs import store, threads
from checkmate_py.live import demands
from tests.cuda_stub import counters
from tests.support import Function, assert_like_eager, mlp, peak_bytes, recomputed, solve, within

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error:checkmate_py")]


def layers():
    return mlp(10, 256, lambda: (nn.Dropout(0.1), nn.LayerNorm(256))), (8192, 256)


def convolutions():
    def block():
        return nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(inplace=True)

    return nn.Sequential(*(layer for _ in range(10) for layer in block())), (128, 16, 32, 32)


def attention():
    def block():
        return nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)

    return nn.Sequential(*(block() for _ in range(6))), (64, 256, 128)


@pytest.mark.slow_but_first
@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("build", [layers, convolutions, attention])
def test_each_step_holds_the_budget_and_never_waits(build, half, stub_settings):
    stub_settings.cudnn_workspace_bytes = 2**20
    net, (batch, *shape) = build()
    net, choose = net.cuda(), random.Random(0)
    x = torch.randn(batch, *shape, device="cuda")

    def step(limit, length):
        net.zero_grad()

        def run():
            with limit, torch.autocast("cuda", enabled=half):
                loss = net(x[:length]).float().square().mean()
            loss.backward()

        return peak_bytes(run, x.device)

    step(torch.enable_grad(), batch)
    budget = int(0.6 * step(torch.enable_grad(), batch))
    limit, before = within(budget), counters.read() if counters.LOADED else None
    lengths = [batch] * 3 + [choose.randrange(batch * 3 // 4, batch) for _ in range(3)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        peaks = [step(limit, length) for length in lengths]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert max(peaks) <= budget and recomputed(limit.plan)
    assert before is None or (counters.read() - before).synchronizations == 0


def test_a_live_module_gives_eagers_results_and_random_state():
    net = Function(lambda body, x: F.dropout(body(x)).sum(), layers()[0]).cuda()
    x = torch.randn(8192, 256, device="cuda")
    planned = assert_like_eager(net, (x,), budget="60%", tolerance=0, mode="live")
    assert planned.plan.mode == "live" and recomputed(planned.plan)


@pytest.mark.parametrize("reader", ["attention", "pointer"])
def test_a_copy_on_write_leaves_no_block_behind(reader):
    """Flash attention takes a writable pointer to what it reads, as a user's kernel does."""

    def forward(x):
        x = x.index_add(0, index, x[:1])  # it adds atomically, so it is kept, with a lazy backup
        other = x.sin().cos()
        if reader == "pointer":
            x.data_ptr()
            return other + x
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return other + F.scaled_dot_product_attention(x, x, x)

    x = torch.randn(16, 8, 1024, 64, device="cuda", dtype=torch.half, requires_grad=True)
    index, limit = x.new_zeros(1, dtype=torch.long), within("1GiB")
    threads.warm_up([x.device])
    held = []
    for context in torch.enable_grad(), limit:
        before = torch.cuda.memory_allocated()
        with context:
            result = forward(forward(x))
            held.append(torch.cuda.memory_allocated() - before)
        del result
    copies = 2 if reader == "pointer" else 0  # of the values that a rerun would read
    assert held[1] <= held[0] + copies * x.nbytes + 4 * 2**20


def test_the_first_product_of_a_size_has_room_for_cublas(monkeypatch):
    """And a small product, which is nearly all workspace, does not mislead about a large one."""
    monkeypatch.setattr(store, "entries", {})
    monkeypatch.setattr(demands, "_shares", {})
    x, weight = torch.ones(2**16, 16, device="cuda"), torch.ones(16, 16, device="cuda")
    threads.warm_up([x.device])
    x.requires_grad_()

    def step():
        with within(budget):
            y = x
            for _ in range(16):
                y = y.sin()
            loss = (y @ weight).sum() + (y[:4] @ weight).sum()
        loss.backward()

    budget = 72 * 2**20
    assert peak_bytes(step, x.device) <= budget
    assert max(v for kind, v in demands._shares.items() if "mm" in str(kind[0])) < 2


def test_the_budget_auto():
    net, x = layers()[0].cuda(), torch.randn(8192, 256, device="cuda")
    planned = solve(net, "auto", mode="live")
    for _ in range(3):
        planned(x).sum().backward()
    assert planned.plan.budget_bytes > planned.plan.baseline_peak_bytes
    assert not recomputed(planned.plan)


def holds(budget, net, loss_of, steps=3):
    """For each step, whether it is within a budget that the plain step is over."""
    limited, device, peaks = within(budget)(loss_of), next(net.parameters()).device, []
    for _ in range(steps):
        net.zero_grad()
        peaks.append(peak_bytes(lambda: limited().backward(), device))
    assert peak_bytes(lambda: loss_of().backward(), device) > budget
    return [peak <= budget for peak in peaks]


@pytest.mark.parametrize("per_sample", [False, True])
def test_only_the_first_step_has_cudnns_trials(per_sample, stub_settings):
    stub_settings.cudnn_workspace_bytes = 2**23
    stub_settings.cudnn_trial_workspace_bytes = 2**32
    blocks = (nn.Sequential(nn.Conv2d(24, 24, 3, padding=1), nn.GELU()) for _ in range(12))
    net = nn.Sequential(*blocks).cuda()
    x = torch.randn(96 + per_sample, 24, 64, 64, device="cuda")  # cuDNN has not met this shape
    forward = torch.vmap(net) if per_sample else net
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        assert holds(11 * x.nbytes, net, lambda: forward(x).sum(), 4) == [False, True, True, True]


@pytest.mark.parametrize("backend", [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION])
@pytest.mark.parametrize("inner_backward", [False, True])
def test_attention_does_not_copy_a_kept_tensor(backend, inner_backward):
    """Torch would make the copy on the default stream, which the stub counts as a wait."""

    def loss_of():
        hidden = x
        for layer in net:
            q = layer(hidden)
            mark_checkpoint(q)
            hidden = F.scaled_dot_product_attention(q, q, q).sin().cos().sin()
        if inner_backward:  # it reruns attention while forward is still under way
            torch.autograd.grad(hidden.sum(), net[0].bias, retain_graph=True)
        return hidden.sum()

    net = nn.ModuleList(nn.Linear(64, 64) for _ in range(8)).cuda().half()
    x = torch.randn(32, 8, 1024, 64, device="cuda", dtype=torch.half)
    with torch.cuda.stream(torch.cuda.Stream()), sdpa_kernel(backend):
        loss_of().backward()
        before = counters.read() if counters.LOADED else None
        assert all(holds(24 * x.nbytes, net, loss_of))
    assert before is None or (counters.read() - before).synchronizations == 0


@torch.library.custom_op("live_on_a_card::attend", mutates_args=())
def attend(x: torch.Tensor, takes_pointer: bool) -> torch.Tensor:
    if takes_pointer:
        x.data_ptr()
    return x.cos()


attend.register_autograd(lambda ctx, gradient: (gradient, None))


@pytest.mark.slow_but_first
@pytest.mark.parametrize("takes_pointer", [False, True])
def test_a_kept_tensor_is_copied_for_a_custom_operator_within_the_budget(takes_pointer):
    """Nothing says that it only reads, so there is a copy. Torch's own would count as a wait."""

    def loss_of():
        kept = net[:12](x)
        mark_checkpoint(kept)
        return (net[12:](kept) + attend(kept, takes_pointer)).sum()

    net, x = mlp(16, 256).cuda(), torch.randn(2**15, 256, device="cuda")
    loss_of().backward()
    before = counters.read() if counters.LOADED else None
    assert all(holds(12 * x.nbytes, net, loss_of))
    assert before is None or (counters.read() - before).synchronizations == 0


def test_later_steps_take_no_snapshot_of_the_allocator(monkeypatch):
    net, x = mlp().cuda(), torch.randn(512, 32, device="cuda")
    limited = within("1GiB")(lambda: net(x).sum())
    limited().backward()
    monkeypatch.setattr(_torch, "allocator_settings", None)
    for _ in range(2):
        limited().backward()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two cards")
def test_a_step_on_the_second_card_takes_nothing_on_the_first():
    """The first has run the same kernels. Its current stream is one that cuBLAS has not met."""

    def loss_on(device):
        net, x = convolutions()[0].to(device), torch.randn(128, 16, 32, 32, device=device)
        return net, lambda: net(x).sum()

    budget = 120 * 2**20
    threads.warm_up([torch.device("cuda", 1)])
    assert all(holds(budget, *loss_on("cuda:0")))
    limit, (_, loss_of) = within(budget), loss_on("cuda:1")
    with torch.cuda.stream(torch.cuda.Stream(0, priority=-2)):
        before = torch.cuda.memory_stats(0)["allocation.all.allocated"]
        for _ in range(3):
            assert peak_bytes(lambda: limit(loss_of)().backward(), "cuda:1") <= budget
        assert torch.cuda.memory_stats(0)["allocation.all.allocated"] == before


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two cards")
def test_what_a_side_stream_of_the_second_card_makes_is_not_rerun():
    net, x = mlp(8, 256).to("cuda:1"), torch.randn(2**15, 256, device="cuda:1")
    limit, side = within(12 * x.nbytes), torch.cuda.Stream(1)
    with pytest.raises(BudgetError), limit, torch.cuda.stream(side), torch.cuda.device(0):
        net(x)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two cards")
def test_making_a_limit_leaves_an_unused_card_alone():
    code = """
import torch, checkmate_py
x = torch.ones(8, device="cuda:1")
checkmate_py.within("1GiB", offload=True)
assert not torch.cuda.memory_reserved(0)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_room_is_made_for_a_sum_of_long_columns_after_one_of_short_ones(dtype):
    def step(count):
        x = torch.zeros(count, 520, device="cuda", dtype=dtype, requires_grad=True)
        budget = 10 * max(x.nbytes, 2**23)

        def work():
            with within(budget):
                y = x
                for _ in range(16):
                    y = y.sin()
                loss = y.sum(0).sum()
            loss.backward()

        assert peak_bytes(work, x.device) <= budget

    step(8)
    step(16384)


@pytest.mark.parametrize("order", [1, 2, 3])
def test_a_norms_order_is_not_taken_for_a_dimension(order):
    x = torch.zeros(72, 40 + order, device="cuda", requires_grad=True)
    with within("1GiB"):
        loss = torch.linalg.vector_norm(x.sin(), order, dim=0).sum()
    loss.backward()
    assert x.grad.shape == x.shape
