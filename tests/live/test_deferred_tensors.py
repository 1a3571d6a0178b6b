"""A tensor that has been put off behaves as the real one would."""

import contextlib
import copy
import gc
import io
import pickle

import pytest
import torch

import checkmate_py
from checkmate_py.deferred import calls
from tests.live.losses import BUDGET, LOGITS_BYTES, Net, entropy, step, tokens
from tests.support import differences, snapshot, within

pytestmark = pytest.mark.filterwarnings("error:checkmate_py")


def saved(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def edited_through_a_view(tensor):
    tensor[0].zero_()
    return tensor


READS = {
    "printed": lambda z: str(z.detach()),
    "saved": saved,
    "pickled": lambda z: pickle.loads(pickle.dumps(z.detach())),
    "copied": lambda z: copy.deepcopy(z.detach()),
    "numpy": lambda z: torch.from_numpy(z.detach().numpy()),
    "listed": lambda z: z[0, 0, :3].tolist(),
    "data": lambda z: z.data,
    "sorted": lambda z: z.sort().values,
    "edited": lambda z: z.detach().mul_(2).clamp_(max=1),
    "edited through a view": lambda z: edited_through_a_view(z.detach()),
    "a metric": lambda z: z.argmax(-1),
    "described": lambda z: (tuple(z.shape), z.stride(), z.dtype, z.requires_grad, len(z)),
}


def logits_of(net, limit):
    return step(net, lambda net, x: (entropy(z := net(x), x), z), limit, tokens())[1]


@pytest.mark.slow_but_first
@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_it_has_the_old_values_after_the_optimizers_step(read):
    seen = []
    for limit in contextlib.nullcontext(), within(BUDGET):
        logits = logits_of(net := Net(), limit)
        torch.optim.SGD(net.parameters(), 10.0).step()
        seen.append(snapshot(torch.nn.Identity(), read(logits)))
    assert differences(*seen) == [] and not limit.plan.exact


def in_one_buffer(net):
    torch.nn.utils.vector_to_parameters(
        torch.nn.utils.parameters_to_vector(net.parameters()).detach(), net.parameters()
    )


def in_numpys_memory(net):
    net.head.weight.data = torch.from_numpy(net.head.weight.detach().numpy().copy())


@pytest.mark.parametrize("place", [in_one_buffer, in_numpys_memory, Net.share_memory])
def test_wherever_the_weights_lie_and_however_they_are_written(place):
    seen = []
    for limit in contextlib.nullcontext(), within(BUDGET):
        place(net := Net())
        scaled = logits_of(net, limit).detach() * (scale := torch.ones(1))
        torch.optim.AdamW(net.parameters(), 0.3, fused=True).step()
        scale.data.mul_(2)
        seen.append(scaled.logsumexp(-1))
    torch.testing.assert_close(*seen)


def frozen_for_a_while(net, x):
    net.head.requires_grad_(False)
    loss = entropy(net(x), x)
    net.head.requires_grad_(True)
    return loss


def frozen_afterwards(net, x):
    loss = entropy(net(x), x)
    net.head.requires_grad_(False)
    loss.item()
    net.head.requires_grad_(True)
    return loss


def with_swapped_data(net, x):
    own, net.head.weight.data = net.head.weight.data, net.head.weight.data / 2
    with torch.no_grad():
        teacher = net(x).softmax(-1)
    net.head.weight.data = own
    return -(teacher * net(x).log_softmax(-1)).sum(-1).mean()


def with_a_term_that_is_only_logged(net, x):
    logits = net.head(net.embed(x))
    loss, other = entropy(logits, x), entropy(logits * net.blocks[0][0].bias[0], x)
    return loss, loss + other


def with_figures_that_native_code_reads(net, x):
    logits, centre = net(x), torch.zeros(1024)
    figures = [logits.detach().logsumexp(-1).mean() + each for each in range(4)]
    made = (
        logits.new_full((2,), figures[0]),
        torch.tensor([figures[1]]),
        torch.full((2,), figures[2]),
    )
    centre.data = logits.detach().mean((0, 1))
    return entropy(logits, x), *made, centre


def with_a_gradient_of_a_small_result(net, x):
    totals = (logits := net(x)).logsumexp(-1, keepdim=True)
    loss = (totals - logits).gather(-1, x.unsqueeze(-1)).mean()
    return loss, *torch.autograd.grad(loss, totals, retain_graph=True)


@pytest.mark.slow_but_first
@pytest.mark.parametrize(
    "loss",
    [
        *(frozen_for_a_while, frozen_afterwards, with_swapped_data),
        *(with_a_term_that_is_only_logged, with_figures_that_native_code_reads),
        with_a_gradient_of_a_small_result,
    ],
)
def test_a_call_means_what_it_did_when_it_was_put_off(loss):
    seen = []
    for limit in contextlib.nullcontext(), within(BUDGET):
        net = Net()
        seen.append(snapshot(net, step(net, loss, limit, tokens())))
    assert differences(*seen, 1e-4) == []


def test_losses_on_two_products_have_a_backward_each():
    net, x = Net(), tokens()
    with within(BUDGET):
        first, second = entropy(net(x), x), entropy(net(x.flip(1)), x)
        (first + second).item()
    first.backward()
    once = net.head.bias.grad.clone()
    second.backward()
    assert not torch.equal(once, net.head.bias.grad)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(2 * x.detach().numpy())

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def with_a_hook(net, x):
    (logits := net(x)).register_hook(lambda gradient: gradient * 3)
    return entropy(logits, x)


def with_an_edited_source(net, x):
    logits = net(x) + (shift := torch.arange(1024.0) / 100)
    shift.zero_()
    return entropy(logits, x)


def with_a_view_that_is_edited(net, x):
    logits = net(x)
    logits[:, :5].mul_(0.5)
    return entropy(logits, x)


def with_a_penalty(net, x):
    loss = entropy(net.head(hidden := net.hidden(x)), x)
    return loss + torch.autograd.grad(loss, hidden, create_graph=True)[0].square().sum()


@pytest.mark.parametrize(
    "loss",
    [
        lambda net, x: entropy(net(x).sort().values, x),
        lambda net, x: entropy(Doubled.apply(net(x)), x),
        lambda net, x: entropy(torch.dropout(net(x), 0.1, True), x),
        *(with_a_hook, with_an_edited_source, with_a_view_that_is_edited, with_a_penalty),
    ],
)
def test_it_is_made_whole_where_the_budget_has_room(loss):
    seen = []
    for limit in contextlib.nullcontext(), within(int(7.9 * LOGITS_BYTES)):
        net = Net()
        seen.append(snapshot(net, step(net, loss, limit, tokens())))
    assert differences(*seen) == []


@pytest.mark.parametrize(
    ("read", "name"),
    [(lambda z: z.sort().values, "aten.sort"), (lambda z: Doubled.apply(z), "Doubled")],
)
def test_an_operator_with_no_rule_is_named_with_its_line(read, name):
    net = Net()
    with pytest.raises(checkmate_py.BudgetError, match=f"{name}.*test_deferred_tensors.py"):
        step(net, lambda net, x: entropy(read(net(x)), x), within(BUDGET), tokens())
    assert all(each.grad is None for each in net.parameters())


def test_a_gradient_that_tiles_have_gone_round_is_not_reported_as_none():
    net, x = Net(), tokens()
    with within(BUDGET):
        entropy(logits := net(x), x).item()
        with pytest.raises(checkmate_py.UnsupportedError, match="Ask before the loss"):
            logits.retain_grad()


def test_nothing_is_left_once_the_user_lets_go():
    net, limit = Net(), within(BUDGET)
    logits_of(net, limit)
    with pytest.raises(ZeroDivisionError), limit:
        entropy(net(tokens()), tokens()) + 1 / 0
    gc.collect()
    assert not calls.living and torch.nn.functional.linear is torch._C._nn.linear
