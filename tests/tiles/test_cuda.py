"""Tiles on a card. On the stub these judge memory and synchronization alone."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn import attention

from tests.cuda_stub import counters
from tests.support import Function, assert_like_eager, solve, step_peak
from tests.tiles.helpers import loops, names_inside

pytestmark = pytest.mark.cuda
CLASSES, WIDTH = 2**15, 256


def language(dtype=None):
    def forward(embed, norm, head, tokens):
        with torch.autocast("cuda", dtype, dtype is not None):
            x = embed(tokens)
            logits = head(x + norm(x * 2).tanh())
            return F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())

    torch.manual_seed(0)
    embed, head = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, CLASSES, bias=False)
    head.weight = embed.weight
    return Function(forward, embed, nn.RMSNorm(WIDTH), head).cuda()


def tokens(length):
    return torch.randint(CLASSES, (2, length), device="cuda")


@pytest.mark.parametrize(("dtype", "count"), [(None, 1), (torch.bfloat16, 1), (torch.float16, 2)])
def test_a_tiled_head_keeps_to_its_budget(dtype, count):
    args, tolerance = (tokens(2000),), 1e-4 if dtype is None else 3e-2
    planned = assert_like_eager(language(dtype), args, budget="200MiB", tolerance=tolerance)
    assert len(loops(planned.plan)) == count
    assert step_peak(planned, *args) <= planned.plan.peak_bytes


def test_a_norm_is_tiled_with_the_rest_and_no_step_waits_for_the_card():
    args = (tokens(20_000),)
    planned = solve(language(), "min", *args, exact=False)
    assert any("_fused_rms_norm_backward" in names_inside(each) for each in loops(planned.plan))
    assert step_peak(planned, *args) <= planned.plan.peak_bytes
    before = counters.read().synchronizations
    planned(*args).backward()
    assert counters.read().synchronizations == before


@pytest.mark.slow
@pytest.mark.skipif(not counters.LOADED, reason="it would take a card minutes")
def test_auto_trains_on_logits_that_the_card_cannot_hold():
    length = torch.cuda.mem_get_info()[1] // (4 * CLASSES)
    planned = solve(language(), "auto", args := tokens(length))
    assert step_peak(planned, args) <= planned.plan.peak_bytes
    assert "Tiles" in str(planned.plan)


@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_fused_attention_runs_a_few_heads_at_a_time(backend):
    def forward(query, key, value, out, x):
        heads = (each(x).view(1, -1, 32, 64).transpose(1, 2) for each in (query, key, value))
        with attention.sdpa_kernel(getattr(attention.SDPBackend, backend)):
            mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        return out(mixed.transpose(1, 2).flatten(2)).float().square().mean()

    torch.manual_seed(0)
    parts = *(nn.Linear(64, 2048, bias=False) for _ in range(3)), nn.Linear(2048, 64, bias=False)
    module, x = (
        Function(forward, *parts).cuda().bfloat16(),
        torch.randn(1, 8192, 64).cuda().bfloat16(),
    )
    planned = assert_like_eager(module, (x,), budget="100MiB", tolerance=3e-2)
    assert any(
        "attention_backward" in name for e in loops(planned.plan) for name in names_inside(e)
    )
    assert step_peak(planned, x) <= planned.plan.peak_bytes
