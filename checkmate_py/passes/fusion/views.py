"""Say a view in terms of its buffer's elements, for a buffer that will never be in memory."""

import math
from functools import lru_cache
from typing import NamedTuple

import sympy

from ...ir import Dim, Layout, Ref
from ..tiles.axes import at_least, plain, quotient

_GENERIC_SIZE = 1009  # a value for each symbol, to guess at what is then shown for all values


class Recipe(NamedTuple):
    """How to make a view from its buffer by slices and permutations alone.

    Put the buffer's dimensions in `order`, reshape that to `extents`, take `lengths` from `starts`,
    and drop the last dimension. What is left are the view's dimensions `dims`. Its others repeat.
    """

    order: tuple[int, ...]
    extents: tuple[Dim, ...]
    starts: tuple[Dim, ...]
    lengths: tuple[Dim, ...]
    dims: tuple[int, ...]


def is_whole_number(value: object) -> bool:
    return isinstance(value, sympy.Expr) and bool(value.is_integer)


@lru_cache(maxsize=4096)
def recipe(whole: Layout, part: Layout) -> Recipe | None:
    """None if `part` is not made of slices, permutations and repeats of the packed `whole`."""
    if whole.dtype != part.dtype:
        return None
    dims = [dim for dim in _outermost_first(part) if part.shape[dim] != 1 and part.stride[dim] != 0]
    steps = [*(part.stride[dim] for dim in dims), 1]
    lengths = [*(part.shape[dim] for dim in dims), 1]
    outer, offset, extents, starts = math.prod(whole.shape), plain(part.offset), [], []
    for step, length in zip(steps, lengths, strict=True):
        if (extent := quotient(outer, step)) is None:
            return None
        start = quotient(offset, step)
        if start is None:
            start = _generic(offset) // _generic(step)
        if not (at_least(start, 0) and at_least(extent, start + length)):
            return None
        outer, offset = step, plain(offset - start * step)
        extents.append(extent)
        starts.append(start)
    order = _outermost_first(whole)
    return Recipe(tuple(order), tuple(extents), tuple(starts), tuple(lengths), tuple(dims))


def can_be_inside(ref: Ref) -> bool:
    """Whether a group that makes the buffer can also read it in this way."""
    return ref.view is None or recipe(ref.buffer.layout, ref.layout) is not None


def _outermost_first(layout: Layout) -> list[int]:
    return sorted(range(len(layout.shape)), key=lambda dim: -_generic(layout.stride[dim]))


@lru_cache(maxsize=4096)
def _generic(value: Dim) -> int:
    if isinstance(value, int):
        return value
    return int(value.subs(dict.fromkeys(value.free_symbols, _GENERIC_SIZE)))
