"""A graph's outputs stand to each other in autograd's graph as eager's do."""

import gc

import pytest
import torch
import transformers
from torch import nn

from checkmate_py import UnsupportedError
from tests.support import (
    Function,
    assert_like_eager,
    mlp,
    peak_bytes,
    rows,
    solve_auto,
)

pytestmark = pytest.mark.filterwarnings("error:checkmate_py")


def staged(first, second, third, x):
    """Each output is used several times on the way to the next, which also bypasses it."""
    early = first(x)
    late = second(early) + early * 0.5 + x
    return (third(late) * late + early).square().mean(), late, early


def network():
    noisy = mlp(3, extra=lambda: [nn.Dropout(0.1), nn.BatchNorm1d(32)])
    return Function(staged, noisy, mlp(3), mlp(3))


def scaling_hook(loss, late, early):
    late.register_hook(lambda gradient: 0.1 * gradient)
    (loss + late.square().mean()).backward()


def seeing_hook(loss, late, early):
    seen = []
    early.register_hook(seen.append)
    loss.backward()
    return seen


def node_hook(loss, late, early):
    late.grad_fn.register_prehook(lambda given: tuple(2 * each for each in given))
    loss.backward()


def retained(loss, late, early):
    late.retain_grad(), early.retain_grad()
    loss.backward()
    return late.grad, early.grad


def retained_by_name(loss, late, early):
    torch.Tensor.retain_grad(late)
    loss.backward()
    return late.grad


def hooked_in_compiled_code(loss, late, early):
    @torch.compile(backend="aot_eager")
    def head(features):
        result = features.tanh().sum()
        features.register_hook(lambda gradient: 3 * gradient)
        return result

    (loss + head(late)).backward()


def asked_for(loss, late, early):
    return torch.autograd.grad(loss + late.square().mean(), [late, early])


def asked_for_and_then_all(loss, late, early):
    found = torch.autograd.grad(loss, late, retain_graph=True)
    loss.backward()
    return found


def head_and_then_body(loss, late, early):
    late.backward(*torch.autograd.grad(loss, late, retain_graph=True))


def stored(loss, late, early):
    loss.backward(inputs=[late])
    return late.grad


def penalized(loss, late, early):
    (slope,) = torch.autograd.grad(loss, late, create_graph=True)
    (loss + slope.square().sum()).backward()


@pytest.mark.slow_but_first
@pytest.mark.each_device
@pytest.mark.parametrize(
    "backward",
    [
        *(scaling_hook, seeing_hook, node_hook, retained, asked_for, asked_for_and_then_all),
        *(head_and_then_body, stored, retained_by_name, hooked_in_compiled_code),
    ],
)
def test_an_inner_outputs_gradient_is_eagers(backward):
    def use(module, x):
        return [backward(*module(x)) for _ in range(2)]

    budget = "1GiB" if rows().is_cuda else "70%"
    planned = assert_like_eager(network(), (rows(),), use, budget, mode="auto")
    assert planned.plan.mode == "live" and "output" in str(planned.plan)


def test_a_penalty_on_an_inner_outputs_gradient():
    # The gradients come partly through the first forward and partly through the second.
    use = lambda module, x: penalized(*module(x))  # noqa: E731
    assert_like_eager(network(), (rows(),), use, "1GiB", 1e-4, mode="auto")


def test_the_step_that_first_asks_stays_within_the_budget():
    planned, x = solve_auto(network(), "60%"), rows()
    sum(each.sum() for each in planned(x)).backward()
    planned.zero_grad()
    assert planned.plan.mode == "graph"
    budget = planned.plan.budget_bytes
    assert peak_bytes(lambda: seeing_hook(*planned(x))) <= budget


def test_a_graph_that_was_asked_for_refuses_before_any_gradient():
    planned = solve_auto(network(), "70%", mode="graph")
    with pytest.raises(UnsupportedError, match=r'gradient of an output.*mode="live"'):
        seeing_hook(*planned(rows()))
    assert all(each.grad is None for each in planned.parameters())


def llama():
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "use_cache": False}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=2)
    return transformers.LlamaForCausalLM(config), (torch.randint(64, (2, 48)),)


def test_a_replay_leaves_none_of_the_hooks_that_collect_hidden_states():
    def use(module, ids):
        seen = []
        for _ in range(2):
            result = module(input_ids=ids, labels=ids, output_hidden_states=True)
            states, score = result.hidden_states, result.logits[..., 0].sum()
            seen += *states, *torch.autograd.grad(score, states[1], retain_graph=True)
            (result.loss + states[-2].square().mean()).backward()
        return seen

    assert_like_eager(*llama(), use, "1GiB", mode="auto")


def test_logits_that_nobody_looks_at_leave_a_graph():
    def use(module, ids):
        first, second = (module(input_ids=ids, labels=ids) for _ in range(2))
        first.loss.register_hook(lambda gradient: 2 * gradient)
        first.loss.backward()
        return second.logits.argmax(-1), torch.autograd.grad(second.loss, [*module.parameters()])

    assert assert_like_eager(*llama(), use, "90%", 0, mode="auto").plan.mode == "graph"


SHARING = {
    "the base and a view": lambda body, x: (y := body(x) + 1, y[:, :8]),
    "a view and the base": lambda body, x: ((y := body(x) + 1).t(), y),
    "two views": lambda body, x: ((y := body(x) + 1)[:, :20], y[:, 8:]),
    "a view of an input": lambda body, x: (x[:, :8], body(x + 1)),
}


@pytest.mark.parametrize("mode", ["auto", "graph"])
@pytest.mark.parametrize("name", SHARING)
def test_one_of_two_outputs_that_share_a_storage_can_be_edited(name, mode):
    def use(module, x):
        results = []
        for edits in False, True, True:
            first, second = module(given := x * 1)
            before = first.sum() + second.sum()
            if edits:
                first.mul_(3)
            (before + first.square().sum() + second.sin().sum() + given.cos().sum()).backward()
            results += first, second
        return results

    module, x = Function(SHARING[name], mlp(3)), rows(requires_grad=True)
    # The parts of the base's gradient are added in another order.
    planned = assert_like_eager(module, (x,), use, "1GiB", 1e-6, mode=mode)
    assert planned.plan.mode == "graph"


def test_what_eager_will_not_have_edited_still_raises():
    planned = solve_auto(Function(lambda body, x: body(x).chunk(2), mlp(2)), "1GiB")
    with pytest.raises(RuntimeError, match="view"):
        planned(rows())[0].mul_(2)


def test_a_leaf_that_forward_makes_gets_its_gradient():
    def forward(body, x):
        leaf = (x + 1).requires_grad_()
        return body(leaf).sum(), leaf

    def use(module, x):
        loss, leaf = module(x)
        loss.backward()
        return leaf.grad

    assert_like_eager(Function(forward, mlp()), (rows(),), use, "1GiB", 0, mode="auto")


def test_torch_is_put_back_after_backward():
    gc.collect()  # an earlier test's step may yet hold torch's patches
    before = dict(vars(torch.Tensor)), torch.autograd._engine_run_backward
    outputs = solve_auto(network(), "70%")(rows())
    sum(each.sum() for each in outputs).backward()
    assert (dict(vars(torch.Tensor)), torch.autograd._engine_run_backward) == before
