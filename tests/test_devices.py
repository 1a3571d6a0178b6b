"""The same promises on each device. The CUDA forms need a card or the stub."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.cuda_stub import counters
from tests.support import differences, mlp, recomputed, snapshot, solve, step_peak, train_step

on_each = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


def scale(device):
    """CUDA's allocator may add a MiB to each large block, so its tensors must dwarf that."""
    return 64 if str(device).startswith("cuda") else 1


def assert_same_steps(module, x, use=train_step, budget="70%", tolerance=0, **options):
    seen = []
    for plan in (False, True):
        original = copy.deepcopy(module).to(x.device)
        used = solve(original, budget, **options) if plan else original
        torch.manual_seed(1)
        returned = [use(used, x) for _ in range(2)], torch.rand(4, device=x.device)
        seen.append(snapshot(original, returned))
    assert differences(*seen, tolerance) == []
    assert recomputed(used.plan)
    return used


def convnet():
    def block():
        return (
            nn.Conv2d(16, 16, 3, padding=1, bias=False),
            nn.BatchNorm2d(16),
            nn.ReLU6(inplace=True),
        )

    return nn.Sequential(*(layer for _ in range(8) for layer in block()), nn.MaxPool2d(2))


@on_each
@pytest.mark.parametrize("costs", ["profile", "estimate"])
def test_dropout_is_replayed_within_the_budget(device, costs):
    x = torch.randn(1024 * scale(device), 64, device=device)
    module = mlp(10, 64, extra=lambda: [nn.Dropout(0.3)])
    planned = assert_same_steps(module, x, budget="45%", costs=costs)
    assert step_peak(planned, x) <= planned.plan.peak_bytes <= planned.plan.budget_bytes


@on_each
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("benchmark", [False, True])
def test_convolutions_and_batch_norm(device, layout, benchmark):
    x = torch.randn(4 * scale(device), 16, 32, 32, device=device).contiguous(memory_format=layout)
    with torch.backends.cudnn.flags(enabled=True, benchmark=benchmark, deterministic=True):
        planned = assert_same_steps(convnet().to(memory_format=layout), x, budget="60%")
        assert step_peak(planned, x) <= planned.plan.budget_bytes


@on_each
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_a_grad_scaler(device, dtype):
    def use(module, x):
        scaler = torch.amp.GradScaler(device, init_scale=256.0)
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
        optimizer.zero_grad()
        with torch.autocast(device, dtype):
            loss = module(x).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        return loss

    module = mlp(8, 64, extra=lambda: [nn.BatchNorm1d(64), nn.LayerNorm(64)])
    assert_same_steps(module, torch.randn(512 * scale(device), 64, device=device), use)


class Attention(nn.Module):
    def forward(self, x):
        return x + F.scaled_dot_product_attention(
            x, x.sin(), x.cos(), dropout_p=0.25, is_causal=True
        )


@pytest.mark.slow_but_first
@pytest.mark.cuda
@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_fused_attention_draws_its_dropout_once(backend):
    x = torch.randn(32, 8, 512, 64, device="cuda", dtype=torch.float16)
    with sdpa_kernel(getattr(SDPBackend, backend)):
        try:
            Attention()(x)
        except RuntimeError as error:
            pytest.skip(f"this card has no {backend}: {error}")
        module = mlp(8, 64, extra=lambda: [Attention()]).half()
        planned = assert_same_steps(
            module, x, lambda m, x: m(x).float().sum().backward(), "min", 2e-2
        )
    # It takes no generator, so a rerun would have to rewind the one that threads share.
    assert not any("attention" in node.name for node in recomputed(planned.plan))


@pytest.mark.cuda
def test_a_step_never_waits_for_the_device():
    x = torch.randn(65536, 64, device="cuda")
    planned = solve(mlp(10, 64, extra=lambda: [nn.Dropout(0.3)]).cuda(), "45%", x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        train_step(planned, x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(weight.grad is not None for weight in planned.parameters())
    if counters.LOADED:  # torch's debug mode misses some waits, which the stub counts
        before = counters.read()
        train_step(planned, x)
        assert (counters.read() - before).synchronizations == 0


@pytest.mark.cuda
def test_a_side_stream_and_the_last_device():
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.cuda.stream(torch.cuda.Stream(device)))
        stack.enter_context(torch.cuda.device(0))
        x = torch.randn(65536, 64, device=device)
        assert_same_steps(mlp(10, 64, extra=lambda: [nn.Dropout(0.3)]), x, budget="45%")


@on_each
def test_a_device_named_without_an_index(device):
    class Noise(nn.Module):
        def forward(self, x):
            return x * torch.rand(x.shape, device=device)

    x = torch.randn(1024 * scale(device), 64, device=device)
    assert_same_steps(mlp(8, 64, extra=lambda: [Noise()]), x, budget="50%")
