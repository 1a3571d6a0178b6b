"""A live step leaves nothing behind, however it ends."""

import gc
import random
import weakref

import pytest
import torch
import torch.utils.checkpoint
from torch import nn

from checkmate_py import BudgetError
from tests.support import mlp, rows, within


def torchs_state():
    return (
        torch._C._len_torch_dispatch_stack(),
        torch._C._len_torch_function_stack(),
        torch._C._autograd._top_saved_tensors_default_hooks(False),
        nn.Module.__call__,
        torch.autograd._engine_run_backward,
        vars(torch.UntypedStorage).get("resize_"),
        vars(torch.utils.checkpoint.CheckpointFunction).get("apply"),
        torch.autograd.graph.disable_saved_tensors_hooks,
        torch._C._nn.cross_entropy_loss,
        vars(torch.Tensor).get("data"),
        torch._dynamo.eval_frame._stance,
    )


class Failure(Exception):
    pass


def fail(*_):
    raise Failure


def whole(net, limit):
    with limit:
        loss = net(rows()).sum()
    loss.backward()


def no_backward(net, limit):
    with limit:
        net(rows())


def fails_in_forward(net, limit):
    with pytest.raises(Failure), limit:
        fail(net(rows()))


def fails_in_backward(net, limit):
    with limit:
        (hidden := net[:3](rows())).register_hook(fail)
        loss = net[3:](hidden).sum()
    with pytest.raises(Failure):
        loss.backward()


def too_large(net, limit):
    with pytest.raises(BudgetError), limit:
        net(rows(8192))


@pytest.mark.parametrize(
    "step", [whole, no_backward, fails_in_forward, fails_in_backward, too_large]
)
def test_nothing_is_held_and_nothing_stays_patched(step):
    gc.collect()  # an earlier test's step may yet hold torch's patches
    net, limit, made, before = mlp(), within("500KiB"), [], torchs_state()
    for layer in net.modules():
        layer.register_forward_hook(lambda m, x, y: made.append(weakref.ref(y.untyped_storage())))
    gc.disable()  # reference counts alone must do it
    try:
        for _ in range(3):
            step(net, limit)
            assert torchs_state() == before and not any(each() is not None for each in made)
    finally:
        gc.enable()
    whole(net, limit)
    assert limit.plan.peak_bytes <= 500 * 1024


@pytest.mark.slow
def test_memory_is_flat_over_a_thousand_changing_steps():
    net, limit, choose = mlp(6, 8), within("18KiB", time_limit=0.1), random.Random(0)

    def objects_after(steps):
        for _ in range(steps):
            with limit:
                x = rows(choose.randrange(40, 48), 8, requires_grad=True)
                for layer in net:
                    x = layer(x) if choose.random() < 0.8 else x.tanh()
                loss = x.sum()
            loss.backward()
        gc.collect()
        counts = sum(type(each) is torch.Tensor for each in gc.get_objects())
        return counts, len(gc.get_objects()), len(limit.control.limit.adviser.guides)

    (tensors, objects, guides), later = objects_after(400), objects_after(600)
    plans = [each.solution for each in limit.control.limit.adviser.guides]
    assert any(each.baseline_peak_bytes > each.budget_bytes for each in plans)
    # Each wait for another plan is twice as long as the last, and the oldest plans are dropped.
    assert later[0] <= tensors + 5 and later[2] - guides <= 2 and later[1] - objects < 3000
