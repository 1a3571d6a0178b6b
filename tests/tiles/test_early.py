"""The head's gradients are made during forward only where that gives eager's."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import differences, snapshot
from tests.tiles.helpers import Language, following, loops, tiled_plans, tokens

pytestmark = pytest.mark.usefixtures("brief_annealing")


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-1e-4, 1e-4)


class Nudged(Clipped):
    @staticmethod
    def backward(ctx, gradient):
        return gradient + 1e-4


class Masked(Clipped):
    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        gradient[:, :9].zero_()
        return gradient


def first_plan(module):
    return next(tiled_plans(module, (tokens(),), lambda: 32))


def assert_like_eager(make, use):
    plain, other = make(), make()
    want = snapshot(plain, use(plain))
    got = snapshot(other, use(following(first_plan(other), other)))
    assert differences(want, got, tolerance=1e-5) == []  # tiles add in another order


def scaled(module):
    (-300 * (loss := module(tokens()))).backward()
    return loss


@pytest.mark.slow_but_first
@pytest.mark.parametrize(
    ("loss", "is_early"),
    [
        (F.cross_entropy, True),
        (lambda z, y: F.cross_entropy(z, y, label_smoothing=0.2) / y.max(), True),
        (lambda z, y: F.cross_entropy(z, y, reduction="none").square().mean(), True),
        (lambda z, y: F.cross_entropy(Masked.apply(z), y), True),
        (lambda z, y: F.cross_entropy(z, y).log(), False),
        (lambda z, y: F.cross_entropy(Clipped.apply(z), y), False),
        (lambda z, y: Nudged.apply(F.cross_entropy(z, y)), False),
    ],
)
def test_only_a_loss_that_is_linear_in_its_tiles_needs_no_second_loop(loss, is_early):
    assert len(loops(first_plan(Language(loss)))) == (1 if is_early else 2)
    assert_like_eager(lambda: Language(loss), scaled)


def test_float16_waits_for_the_scale_of_its_loss():
    module = Language(lambda z, y: F.cross_entropy(z.float(), y)).half()
    assert not first_plan(module).solution.prepared.tiling.early


def test_a_weight_that_is_edited_before_backward_is_an_error_as_in_eager():
    module = Language()
    loss = following(first_plan(module), module)(tokens())
    module.head.weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_backward_can_run_twice():
    def twice(module):
        loss = module(tokens())
        (2 * loss).backward(retain_graph=True)
        (5 * loss).backward()

    assert_like_eager(Language, twice)


def test_an_output_may_be_edited_and_may_get_a_gradient_after_all():
    def make():
        return Language(pack=lambda loss, logits: {"loss": loss.log(), "logits": logits})

    def edit(module):
        result = module(tokens())
        result["logits"].detach().zero_()
        result["loss"].backward()

    def use_both(module):
        result = module(tokens())
        (result["loss"] + result["logits"].square().mean()).backward()

    assert_like_eager(make, edit)
    with pytest.warns(UserWarning, match="other outputs than planned"):
        assert_like_eager(make, use_both)
