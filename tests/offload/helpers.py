"""Networks and judges for the tests of offload."""

import copy
import random

import torch
from torch import nn

from checkmate_py.runtime.planned import runner_of
from tests.support import Function, differences, mlp, snapshot, solve, step_peak, train_step

WIDTH = 192


@torch.library.custom_op("offload_tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    """No plan may rerun it, so only offload can free its result."""
    return x * 1.5


opaque.register_fake(torch.empty_like)
opaque.register_autograd(lambda ctx, gradient: gradient * 1.5)


def wide(depth=6):
    """Its products cost more to rerun than to copy."""
    return mlp(depth, WIDTH)


def unrepeatable(depth=8):
    def forward(layers, x):
        for layer in layers:
            x = opaque(layer(x))
        return x

    torch.manual_seed(0)
    return Function(forward, nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(depth)))


_STEPS = (
    lambda x, skip: x.relu_(),
    lambda x, skip: x.sin() * skip,
    lambda x, skip: x.add_(skip).tanh(),
    lambda x, skip: nn.functional.dropout(x, 0.2),
    lambda x, skip: nn.functional.layer_norm(x, [WIDTH]),
    lambda x, skip: torch.cat([x[:, 64:].exp(), x[:, :64].cos()], 1).clamp(max=2),
    lambda x, skip: x.t().contiguous().sigmoid().t(),
    lambda x, skip: opaque(x).square().mul_(0.3),
    lambda x, skip: nn.functional.batch_norm(x, None, None, training=True).relu_(),
    lambda x, skip: torch.view_as_complex(x.view(len(x), -1, 2)).conj().sin().real.repeat(1, 2),
)


def random_network(seed):
    rng = random.Random(seed)
    steps = [(rng.choice(_STEPS), rng.randrange(1, 4)) for _ in range(6)]

    def forward(layers, x):
        seen = [x]
        for layer, (step, back) in zip(layers, steps, strict=True):
            seen = [*seen[-2:], step(layer(seen[-1]), seen[max(-back, -len(seen))])]
        return seen[-1].square().mean()

    torch.manual_seed(seed)
    return Function(forward, nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in steps))


def pool_of(planned):
    return runner_of(planned).planner.request.offload.pool(next(planned.parameters()).device)


def planned_like_eager(module, x, budget, use=train_step, steps=2, **options):
    """Every step must give eager's bits. Returns the planned module."""
    plain, own = copy.deepcopy(module), copy.deepcopy(module)
    planned = solve(own, budget, **{"offload": True, "exact": True} | options)
    for step in range(steps):
        seen = []
        for original, used in (plain, plain), (own, planned):
            original.zero_grad()
            torch.manual_seed(step)
            seen.append(snapshot(original, use(used, x)))
        assert differences(*seen, tolerance=0) == []
    return planned


def assert_within_both_pools(planned, x):
    plan, pool = planned.plan, pool_of(planned)
    assert step_peak(planned, x) <= plan.budget_bytes
    assert plan.host_peak_bytes <= pool.size_bytes <= pool.limit_bytes
    assert pool.held_bytes == 0
