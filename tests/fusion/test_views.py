import random

import pytest
import sympy
import torch

from checkmate_py.fusion import formulas
from checkmate_py.ir import Layout
from checkmate_py.ir.sizes import layout_of
from checkmate_py.passes.fusion.views import recipe


def random_view(rng, x):
    dim = rng.randrange(x.dim())
    start = rng.randrange(x.shape[dim])
    return rng.choice([
        lambda: x.transpose(dim, rng.randrange(x.dim())),
        lambda: x.narrow(dim, start, rng.randint(1, x.shape[dim] - start)),
        lambda: x.select(dim, start)[..., None],
        lambda: x.movedim(dim, 0)[start::2],
        lambda: x.unsqueeze(dim).expand(*x.shape[:dim], 3, *x.shape[dim:]),
        lambda: x.unflatten(dim, (2, -1)) if x.shape[dim] % 2 == 0 else x,
        lambda: x.unfold(dim, min(x.shape[dim], 2), 1),
        lambda: x.diagonal(0, 0, -1) if x.dim() > 1 else x,
    ])()  # fmt: skip


@pytest.mark.parametrize("seed", range(4))
def test_a_recipe_gives_the_same_elements_whatever_the_strides(seed):
    rng, found = random.Random(seed), 0
    for _ in range(200):
        whole = torch.arange(96.0).view(4, 6, 1, 4).permute(rng.sample(range(4), 4))
        part = whole
        for _ in range(rng.randint(1, 3)):
            part = random_view(rng, part)
        if (steps := recipe(layout_of(whole), layout_of(part))) is not None:
            found += 1
            assert torch.equal(formulas.view(whole.contiguous(), part.shape, *steps), part)
    assert 100 < found < 200


@pytest.mark.parametrize("amounts", [(2, 0), (-1, 2, 1, -2), (0, -1, -1, 0), (0, 0)])
def test_padding_may_take_away(amounts):
    x, pad = torch.arange(20.0).view(4, 5), torch.ops.aten.constant_pad_nd.default
    assert torch.equal(formulas.run(pad, x, amounts, 7), pad(x, amounts, 7))


def test_a_recipe_at_free_sizes_holds_at_all_of_them():
    n = sympy.Symbol("n", integer=True, positive=True)

    def layout(shape, stride, offset=0):
        return Layout(shape, stride, offset, torch.float32, torch.device("cpu"))

    whole = layout((3, n, 8), (8 * n, 8, 1))
    shifted = recipe(whole, layout((3, n - 1, 4), (8 * n, 8, 1), 12))
    assert (shifted.starts, shifted.extents) == ((0, 1, 4, 0), (3, n, 8, 1))
    assert recipe(whole, layout((3, 5, 8), (8 * n, 8, 1))) is None  # n may be below five
