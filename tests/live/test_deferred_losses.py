"""Logits that do not fit are never made, wherever and however the loss on them is written."""

import contextlib
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import checkmate_py
from tests.live.losses import (
    BUDGET,
    CLASSES,
    LENGTH,
    LOGITS_BYTES,
    Net,
    assert_is_tiled,
    entropy,
    seen,
    shifted,
    step,
    tokens,
)
from tests.support import Function, differences, peak_bytes, solve_auto, within

pytestmark = pytest.mark.filterwarnings("error:checkmate_py")


def chosen(logits, x):
    return logits.log_softmax(-1).gather(-1, x.unsqueeze(-1)).squeeze(-1)


def with_a_teacher(net, x):
    with torch.no_grad():
        teacher = net(x.flip(1)) * 2
    ours = (net(x) / 2).log_softmax(-1)
    return F.kl_div(ours, teacher.softmax(-1), reduction="batchmean")


def with_figures(net, x):
    logits = net(x)
    loss, right = entropy(logits, x), (logits.argmax(-1) == x).sum()
    return loss, right, torch.tensor(round(logits.detach().logsumexp(-1).mean().item(), 3))


def as_trainer_smooths(net, x):
    surprise = -net(x)[..., :-1, :].contiguous().log_softmax(-1)
    labels = x[..., 1:].contiguous().unsqueeze(-1)
    own, all_classes = surprise.gather(-1, labels), surprise.sum(-1, keepdim=True)
    own.masked_fill_(labels < 100, 0.0)
    return 0.9 * own.mean() + 0.1 * all_classes.mean() / CLASSES


def of_a_pair(net, x):
    good, bad = (chosen(*each).mean() for each in zip(net(x).chunk(2), x.chunk(2), strict=True))
    return -F.logsigmoid(good - 0.5 * bad)


def row_by_row(net, x):
    logits = net(x)
    totals = torch.stack([each.logsumexp(-1) for each in logits])
    return (totals - logits.gather(-1, x.unsqueeze(-1)).squeeze(-1)).mean()


def edited_in_place(net, x):
    logits = net(x)
    logits /= 0.8
    logits[..., 3] = -5.0
    return entropy(logits, x)


def behind_a_checkpoint(net, x):
    return entropy(net.head(checkpoint(net.hidden, x, use_reentrant=False)), x)


def masked_distance(net, x):
    ours, theirs = (net(each).log_softmax(-1) for each in (x, x.flip(1)))
    distance = F.kl_div(ours, theirs.detach(), reduction="none", log_target=True)
    return (distance * x.unsqueeze(-1))[x > 100].sum() / 1000


def of_rows_and_columns(net, x):
    texts, images = (net.hidden(each).flatten(0, 1) for each in (x, x.flip(1)))
    scores, labels = texts.mm(images.t()), torch.arange(len(texts))
    return F.cross_entropy(scores, labels) + F.cross_entropy(scores.t(), labels)


def with_figures_of_the_whole(net, x):
    loss = entropy(logits := net(x), x)
    with torch.no_grad():
        figures = logits.max(), logits.std(), logits.norm(), logits.isnan().any()
    loss += 0.01 * logits.amin()
    return loss, *figures


def picked_late(net, x):
    logits, labels = (3 * net(x).tanh())[:, :-1].reshape(-1, CLASSES), x[:, 1:].flatten()
    return entropy(logits[labels > 100], labels[labels > 100])


LOSSES = {
    "shifted": shifted,
    "smoothed": lambda net, x: entropy(net(x), x, label_smoothing=0.1, ignore_index=5),
    "transposed": lambda net, x: F.cross_entropy(net(x).transpose(1, 2), x),
    "by a product": lambda net, x: entropy(net.hidden(x) @ net.embed.weight.T / 4, x),
    "picked early": lambda net, x: entropy(net.head(net.hidden(x)[x > 100]), x[x > 100]),
    "picked": lambda net, x: entropy(net(x)[x > 100], x[x > 100]),
    "a few picked": lambda net, x: entropy(net(x)[:, 1:][x[:, 1:] < 40], x[:, 1:][x[:, 1:] < 40]),
    "picked by place": lambda net, x: net(x)[torch.arange(2), x[:, 0] % 9].logsumexp(-1).sum(),
    "one of each row": lambda net, x: (
        -net(x).flatten(0, 1).log_softmax(-1)[range(800), x.flatten()].mean()
    ),
    "a categorical": lambda net, x: (
        -torch.distributions.Categorical(logits=net(x)).log_prob(x).mean()
    ),
    "in pieces": lambda net, x: sum(
        chosen(*e).sum() for e in zip(net(x).chunk(4, 1), x.chunk(4, 1), strict=True)
    ),
    "by einsum": lambda net, x: entropy(
        torch.einsum("btd,vd->btv", net.hidden(x), net.head.weight), x
    ),
    "two terms": lambda net, x: entropy(z := net(x), x) + 0.1 * z.logsumexp(-1).square().mean(),
    **{
        each.__name__: each
        for each in (
            *(with_a_teacher, with_figures, as_trainer_smooths, of_a_pair, row_by_row),
            *(edited_in_place, behind_a_checkpoint, picked_late, masked_distance),
            *(of_rows_and_columns, with_figures_of_the_whole),
        )
    },
}


@pytest.mark.slow_but_first
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_is_tiled_as_it_stands(name):
    assert_is_tiled(LOSSES[name])


def test_a_tied_head_and_a_frozen_one():
    assert_is_tiled(shifted, Net(is_tied=True))
    (net := Net()).head.requires_grad_(False)
    assert_is_tiled(shifted, net)


def test_under_autocast():
    def loss(net, x):
        with torch.autocast("cpu", torch.bfloat16, enabled=net.head.bias.dtype is torch.float32):
            return shifted(net, x)

    assert_is_tiled(loss)


def test_new_lengths_and_temperatures_share_one_sweep(monkeypatch):
    from checkmate_py.layers import sweeps

    captures, capture = [], sweeps.capture
    monkeypatch.setattr(sweeps, "capture", lambda *a, **k: captures.append(0) or capture(*a, **k))
    lengths = LENGTH, 380, 390, 350, 371
    assert_is_tiled(lambda net, x: entropy(net(x) / (x.shape[1] / 300), x), lengths=lengths)
    assert len(captures) == 3  # at one length, at any, and once for the second limit


MAPS = (
    lambda z, x: z / 1.7,
    lambda z, x: 5 * (z / 5).tanh(),
    lambda z, x: z.log_softmax(-1),
    lambda z, x: z - z.amax(-1, keepdim=True).detach(),
    lambda z, x: z * (x % 3 + 1).unsqueeze(-1),
    lambda z, x: z.masked_fill(torch.arange(CLASSES) % 7 == 0, -3.0),
    lambda z, x: z.contiguous().clone(),
    lambda z, x: F.normalize(z, dim=-1),
)
VIEWS = (
    lambda each: each[:, 1:],
    lambda each: each[:, :-3],
    lambda each: each.flatten(0, 1),
    lambda each: each[1],
    lambda each: each.transpose(0, 1),
    lambda each: each,
)
READERS = (
    entropy,
    partial(entropy, label_smoothing=0.2, reduction="sum"),
    lambda z, x: (chosen(z, x) * (x > 300)).sum() / 100,
    lambda z, x: (z.softmax(-1) * z.log_softmax(-1)).sum(-1).mean(),
    lambda z, x: z.logsumexp(-1).square().mean(),
    lambda z, x: F.binary_cross_entropy_with_logits(z, z.detach().sin().abs()),
    lambda z, x: z.topk(3).values.sum(-1).sin().mean(),
    lambda z, x: z.var(-1).sqrt().sum(),
)


@pytest.mark.slow_but_first
@pytest.mark.parametrize("seed", range(16))
def test_random_losses_are_as_near_to_float64_as_eagers(seed):
    def loss(net, x):
        draw, logits = random.Random(seed), net(x)
        for each in draw.sample(MAPS, draw.randrange(3)):
            logits = each(logits, x)
        terms = []
        for reader in draw.sample(READERS, draw.randrange(1, 3)):
            view = draw.choice(VIEWS)
            terms.append(reader(view(logits), view(x)))
        return sum(terms) if seed % 2 else torch.stack(terms).square().log1p().sum() + terms[0]

    assert_is_tiled(loss, Net(is_tied=seed % 3 == 0))


@pytest.mark.parametrize("loss", [shifted, LOSSES["picked"], with_a_teacher])
def test_eagers_bits_are_kept_wherever_they_fit(loss):
    lowest = within("min")
    seen(Net(), loss, lowest, [LENGTH] * 2)
    limit = within(int(1.02 * lowest.plan.budget_bytes))
    got, want = (
        seen(Net(), loss, each, [LENGTH] * 2)[1] for each in (limit, contextlib.nullcontext())
    )
    assert differences(want, got) == [] and limit.plan.exact


def with_a_late_term(net, x):
    loss = entropy((logits := net(x))[:, :-1], x[:, 1:])
    return loss / loss.item() + logits.logsumexp(-1).square().mean()


def in_two_entries(net, limit, x):
    with limit:
        logits = net(x)
    step(net, lambda *_: entropy(logits, x), limit, x)


@pytest.mark.slow_but_first
@pytest.mark.parametrize("copies", [2.2, 3.3, 4.2])
@pytest.mark.parametrize(
    "job",
    [
        lambda net, limit, x: step(net, with_a_late_term, limit, x),
        lambda net, limit, x: step(net, lambda net, x: net(x).logsumexp(-1).sum(), limit, x),
        in_two_entries,
    ],
)
def test_the_first_step_holds_a_budget_that_nearly_has_room(job, copies):
    for _ in range(2):  # the first measures kernels
        peak = peak_bytes(partial(job, Net(), within(int(copies * LOGITS_BYTES)), tokens()))
    assert peak <= copies * LOGITS_BYTES


def test_exact_forbids_it_and_inexact_asks_for_it():
    with pytest.raises(checkmate_py.BudgetError):
        step(Net(), shifted, within(BUDGET, exact=True), tokens())
    limit = within("min", exact=False)
    seen(Net(), shifted, limit, [LENGTH] * 2)
    assert limit.plan.budget_bytes < BUDGET


def with_logits(net, x):
    return {"loss": entropy(logits := net(x), x), "logits": logits}


@pytest.mark.slow_but_first
@pytest.mark.parametrize("mode", ["auto", "live"])
def test_nobody_needs_outputs(mode, tmp_path):
    module, x = Function(with_logits, Net()), tokens()
    planned = solve_auto(module, BUDGET, x, mode=mode)
    planned(x)["loss"].backward()
    planned.plan.save(tmp_path / "plan.json")
    (found := planned(x))["loss"].backward()
    torch.testing.assert_close(found["logits"][:, -1], module(x)["logits"][:, -1])
    assert not planned.plan.exact and "tiles" in str(planned.plan.explain())
    assert checkmate_py.verify(planned, x)
    again = checkmate_py.solve(module, BUDGET, plan=tmp_path / "plan.json")
    for _ in range(2):
        module.zero_grad()
        assert peak_bytes(lambda: again(x)["loss"].backward()) <= BUDGET


def test_a_loss_outside_the_planned_module():
    net, x = Net(), tokens()
    planned = solve_auto(net, BUDGET)
    for _ in range(2):
        net.zero_grad()
        peak = peak_bytes(lambda: entropy(planned(x), x).backward())
    entropy((eager := Net())(x), x).backward()
    torch.testing.assert_close(net.embed.weight.grad, eager.embed.weight.grad)
    assert peak <= BUDGET


@pytest.mark.slow_but_first
@pytest.mark.cuda
@pytest.mark.parametrize("loss", [shifted, with_a_teacher, of_a_pair, as_trainer_smooths])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
def test_the_budget_holds_on_a_card(loss, dtype):
    net, limit = Net().cuda(), within(budget := 40 * LOGITS_BYTES)
    for length in 32768, 30000, 100, 32768:
        x = tokens(length).cuda()
        net.zero_grad()
        with_casts = torch.autocast("cuda", dtype, enabled=dtype is not None)(loss)
        assert peak_bytes(partial(step, net, with_casts, limit, x), "cuda") <= budget
    assert not limit.plan.exact


def test_a_frozen_head_that_is_larger_than_the_budget_has_tiles():
    head, x = torch.nn.Linear(512, 8192, bias=False).requires_grad_(False), torch.randn(256, 512)
    limit, labels = within(head.weight.nbytes // 2), torch.arange(256)
    with limit:
        loss = torch.nn.functional.cross_entropy(head(x.requires_grad_()), labels)
    (got,) = torch.autograd.grad(loss, x)
    torch.testing.assert_close(
        got, *torch.autograd.grad(torch.nn.functional.cross_entropy(head(x), labels), x)
    )
    assert not limit.plan.exact
