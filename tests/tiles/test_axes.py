"""Where a view has an axis of its storage, against the offsets of its elements."""

import random

import sympy
import torch

from checkmate_py.ir.loops import Window
from checkmate_py.ir.sizes import Sizes, layout_of
from checkmate_py.passes.tiles import axes
from checkmate_py.passes.tiles.axes import Cut, Place


def random_view(rng, x):
    for _ in range(rng.randrange(4)):
        dim = rng.randrange(x.dim())
        size, kind = x.shape[dim], rng.randrange(6)
        if kind == 0:
            x = x.movedim(dim, 0)
        elif kind == 1:
            x = x.narrow(dim, start := rng.randrange(size), rng.randint(1, size - start))
        elif kind == 2 and size % 2 == 0:
            x = x.unflatten(dim, rng.choice([(2, -1), (-1, 2)]))
        elif kind == 3 and dim and x.stride(dim - 1) == size * x.stride(dim):
            x = x.flatten(dim - 1, dim)
        elif kind == 4:
            x = x.unsqueeze(0).expand(2, *x.shape)
        elif kind == 5 and size > 2:
            x = x.unfold(dim, 2, rng.choice([1, 2]))
    return x


def test_a_view_of_a_tile_reads_what_the_whole_view_has_in_those_rows():
    rng, found = random.Random(0), 0
    for _ in range(3000):
        whole = torch.arange(2 * 6 * 4).view(2, 6, 4)
        stride, rows = rng.choice([(24, 2), (4, 6), (4, 12), (1, 4), (8, 3), (2, 2)])
        view, cut = random_view(rng, whole), Cut(stride, Window(0, rows))
        if (place := axes.locate(layout_of(view), cut)) is None:
            continue
        first = rng.randrange(rows)
        count = rng.randint(1, rows - first)
        start = max(first, place.window.start)
        own = max(min(first + count, place.window.stop) - start, 0)
        tile = whole.view(-1, rows, stride)[:, first : first + count].clone()
        layout = axes.narrowed(layout_of(view), cut, count, own, start - first)
        in_rows = view.unflatten(place.dim, (place.laps, axes.extent(place.window), -1))
        want = in_rows.movedim(place.dim + 1, 0)[start - place.window.start :][:own]
        want = want.movedim(0, place.dim + 1).flatten(place.dim, place.dim + 2)
        assert torch.equal(tile.as_strided(*layout[:3]), want)
        found += 1
    assert 500 < found < 2500


def test_at_free_sizes_an_answer_is_one_that_holds_at_all_of_them():
    batch, length = sympy.symbols("batch length", integer=True, positive=True)
    logits = layout_of(torch.empty(2, 3, 7))._replace(stride=(7 * length, 7, 1))
    cut = Cut(7, Window(0, length))
    shifted = logits._replace(shape=(batch, length - 1, 7), offset=7)
    flat = logits._replace(shape=(batch * length, 7), stride=(7, 1))
    assert axes.locate(shifted, cut) == Place(1, 1, Window(1, length))
    assert axes.locate(flat, cut) == Place(0, batch, Window(0, length))
    assert axes.locate(logits._replace(shape=(batch, 5, 7)), cut) is None
    assert axes.locate(flat, Cut(7, Window(0, 2))) is None
    assert axes.locate(Sizes((batch, length), (2, 3)).layout(flat), Cut(7, Window(0, 2)))
