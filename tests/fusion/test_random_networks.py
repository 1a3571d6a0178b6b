"""Random networks, with each group's code run in eager, against float64."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.fusion.helpers import check, fused, groups, images
from tests.lowering.test_random_networks import RandomNetwork
from tests.marks import seeds, slow_except
from tests.support import DEFAULTS, Function, assert_like_eager, rows, step_peak, train_step
from tests.tiles import test_random_networks as decoders
from tests.tiles.helpers import assert_rounds_like_eager, seen

pytestmark = pytest.mark.usefixtures("interpreted")


@pytest.mark.parametrize("seed", seeds(12, quick=6))
def test_views_edits_and_draws(seed):
    network, x = RandomNetwork(seed).double(), rows(64, requires_grad=seed % 2 == 0).double()
    x = x.detach().requires_grad_(x.requires_grad)

    def use(module, x):
        return [train_step(module, x) for _ in range(2)]

    options = {"fuse": True, "time_limit": 0.2}
    planned = assert_like_eager(network, (x,), use, "min", 1e-9, **options)
    assert groups(planned.plan) and step_peak(planned, x) <= planned.plan.peak_bytes


@pytest.mark.slow_but_first
@pytest.mark.parametrize("seed", seeds(len(decoders.LOSSES), quick=4))
def test_decoders_and_their_losses(seed):
    _, module, args = decoders.case(seed)
    assert groups(check(module, args, ["min", "1GiB"][seed % 2], time_limit=0.2))


@pytest.mark.parametrize("seed", seeds(6, quick=1))
def test_decoders_under_the_defaults(seed):
    """Which groups are kept depends on their times, so there may be none."""
    _, module, args = decoders.case(seed)
    check(module, args, ["min", "1GiB"][seed % 2], time_limit=0.5, **DEFAULTS)


@pytest.mark.slow
@pytest.mark.parametrize("seed", slow_except([0, 3, 5], 0))
def test_the_bodies_of_tiles(seed):
    _, module, _ = decoders.case(seed)
    args = torch.randint(decoders.CLASSES, (2, 2, 61))
    plan = check(module, tuple(args), exact=False, time_limit=0.2)
    outside = {call.op for call in plan.solution.prepared.step.calls}
    assert plan.solution.prepared.tiling and not outside.issuperset(groups(plan))


def convolution(inputs=8, outputs=8, **options):
    return nn.Conv2d(inputs, outputs, 3, padding=1, **options)


def dense():
    return Function(
        lambda a, b, x: b(torch.cat([x, a(x).tanh()], 1)), convolution(), convolution(16)
    )


def excited():
    return Function(lambda a, x: x * a(x.mean((2, 3), keepdim=True)).sigmoid(), nn.Conv2d(8, 8, 1))


def pooled():
    return Function(lambda x: F.interpolate(F.max_pool2d(x, 2), size=x.shape[2:]) + x)


def shuffled():
    return Function(lambda x: x.unflatten(1, (2, 4)).transpose(1, 2).flatten(1, 2))


def halved():
    return Function(lambda a, x: a(x[:, 2:6] * x[:, 4:].sigmoid()), convolution(4))


LAYERS = [
    convolution, lambda: convolution(groups=8), lambda: nn.ConvTranspose2d(8, 8, 1), dense, excited,
    pooled, shuffled, halved, lambda: nn.BatchNorm2d(8), lambda: nn.BatchNorm2d(8, affine=False),
    lambda: nn.BatchNorm2d(8, track_running_stats=False), lambda: nn.BatchNorm2d(8).eval(),
    lambda: nn.GroupNorm(2, 8), lambda: nn.InstanceNorm2d(8, track_running_stats=True), nn.ReLU6,
    nn.Hardswish, lambda: nn.Dropout(0.2), lambda: nn.Dropout2d(0.2), lambda: nn.AvgPool2d(3, 1, 1),
]  # fmt: skip


@pytest.mark.parametrize("seed", seeds(len(LAYERS) // 2 + 1, quick=2))
def test_convolutional_networks_at_changing_sizes(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    chosen = [*LAYERS[2 * seed : 2 * seed + 2], *rng.sample(LAYERS, 4)]
    body = nn.Sequential(convolution(3), *(make() for make in chosen), convolution())
    module = Function(lambda body, x: body(x).sin().mean(), body).double()

    def use(module, x):
        return [train_step(module, images(batch).double()) for batch in (3, 4, 5)]

    planned = assert_like_eager(module, (None,), use, "1GiB", 1e-9, fuse=True)
    assert planned.plan.solution.prepared.fusion[0], "channels last"
    assert step_peak(planned, images(5).double()) <= planned.plan.peak_bytes


def test_a_half_precision_maximum_finds_the_elements_that_equal_it():
    def forward(a, x):
        y = (a(x) * 1.3).tanh()
        return torch.maximum(y, y.detach().amax(-1, keepdim=True)).sum()

    plan = check(Function(forward, nn.Linear(32, 32)).bfloat16(), (rows().bfloat16(),), "1GiB")
    (finder,) = (op for op in groups(plan) if "aten.eq" in op.code)
    assert "aten.tanh." not in finder.code


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.LayerNorm])
def test_norms_with_weights_wider_than_their_input(norm):
    def forward(a, norm, b, x):
        with torch.autocast("cpu", enabled=x.dtype is torch.float32):
            return b(norm(a(x)).tanh() * 2).to(x.dtype).square().mean()

    module = Function(forward, nn.Linear(32, 32), norm(32), nn.Linear(32, 32))
    assert groups(check(module, (rows(),), "1GiB"))


def test_what_eagers_backward_does_not_read_may_be_edited_before_it():
    def forward(a, b, x):
        return ((x * 3).exp() * a.bias).sin().sum() + (a(x * 2) + b.bias).sin().sum()

    module = Function(forward, nn.Linear(32, 32), nn.Linear(32, 32))

    def editing(module):
        def forward(x):
            result = module(x)
            x.numpy()[:] = 0
            module.parts[1].bias.data.add_(1)
            return result

        return forward

    true, eager = (seen(module, (rows(),), editing, dtype) for dtype in (torch.float64, None))
    got = seen(module, (rows(),), lambda module: editing(fused(module, "1GiB")))
    assert_rounds_like_eager(true, eager, got)
