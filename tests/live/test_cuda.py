"""Live steps on a card. On the stub these judge memory and waiting alone."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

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


def test_the_budget_auto():
    net, x = layers()[0].cuda(), torch.randn(8192, 256, device="cuda")
    planned = solve(net, "auto", mode="live")
    for _ in range(3):
        planned(x).sum().backward()
    assert planned.plan.budget_bytes > planned.plan.baseline_peak_bytes
    assert not recomputed(planned.plan)
