"""An axis of a storage, named by its stride and its extent, and where a view has that axis.

So views need no rules. Every answer holds at all values of the free sizes, or else it is None.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import sympy

from ...ir import Dim, Layout, Ref
from ...ir.loops import Window


class Cut(NamedTuple):
    """An axis of a storage, in which `offset` is in row `offset // stride % extent` of `window`."""

    stride: Dim
    window: Window


class Place(NamedTuple):
    """Where a tensor has an axis: `dim` goes through the rows of `window`, `laps` times over."""

    dim: int
    laps: Dim
    window: Window


def plain(value: Dim) -> Dim:
    """One form for equal expressions, which is an int wherever it can be."""
    return value if isinstance(value, int) else _expanded(value)


@lru_cache(maxsize=4096)
def _expanded(value: Any) -> Dim:
    value = sympy.expand(
        value.replace(lambda each: type(each).__name__ in ("Max", "Min"), _settled)
    )
    return int(value) if value.is_Integer else value


def _settled(extreme: Any) -> Any:
    """Torch guards a stride against an empty dimension with a maximum, which is often idle."""
    terms, sign = extreme.args, 1 if type(extreme).__name__ == "Max" else -1
    sure = (a for a in terms if all(at_least(sign * a, sign * b) for b in terms))
    return next(sure, extreme)


@lru_cache(maxsize=4096)
def quotient(whole: Dim, part: Dim) -> Dim | None:
    """`whole / part`, if that is always a whole number."""
    whole, part = plain(whole), plain(part)
    if isinstance(whole, int) and isinstance(part, int):
        return whole // part if part and not whole % part else None
    if part == 0:
        return None
    above, below = sympy.cancel(sympy.sympify(whole) / part).as_numer_denom()
    return plain(above) if below == 1 else None


@lru_cache(maxsize=4096)
def at_least(large: Dim, small: Dim) -> bool:
    """Whether that is so at all free sizes, each of which is two or more."""
    if isinstance(gap := plain(large - small), int):
        return gap >= 0
    shifted = {each: sympy.Dummy(integer=True, nonnegative=True) + 2 for each in gap.free_symbols}
    return bool(sympy.expand(gap.subs(shifted)).is_nonnegative)


def extent(window: Window) -> Dim:
    return plain(window.stop - window.start)


def moved(window: Window, shift: Dim, length: Dim) -> Window:
    """The window of `length` rows that starts `shift` rows after this one does."""
    return Window(plain(window.start + shift), plain(window.start + shift + length))


def covers(outer: Window, inner: Window) -> bool:
    return at_least(inner.start, outer.start) and at_least(outer.stop, inner.stop)


def run_of(layout: Layout, place: Place) -> Dim | None:
    """How many steps along the dimension make one row."""
    return quotient(layout.shape[place.dim], plain(place.laps * extent(place.window)))


def _offset_parts(offset: Dim, cut: Cut) -> tuple[Dim, Dim, Dim]:
    """An offset as whole laps of the axis, rows, and elements within a row."""
    rows_in_a_lap, laps, rows, rest = extent(cut.window), 0, 0, 0
    offset = plain(offset)
    for term in map(plain, [offset] if isinstance(offset, int) else sympy.Add.make_args(offset)):
        if (count := quotient(term, plain(cut.stride * rows_in_a_lap))) is not None:
            laps += count
        elif (count := quotient(term, cut.stride)) is not None:
            rows += count
        elif isinstance(term, int) and isinstance(cut.stride, int):
            rows, rest = rows + term // cut.stride, rest + term % cut.stride
        else:
            rest += term
    if isinstance(rows, int) and isinstance(rows_in_a_lap, int):
        laps, rows = laps + rows // rows_in_a_lap, rows % rows_in_a_lap
    return plain(laps), plain(rows), plain(rest)


@lru_cache(maxsize=16384)
def locate(layout: Layout, cut: Cut) -> Place | None:
    """Where a view has the axis. It must have it in one dimension, and stay in its row in all the
    others."""
    rows = extent(cut.window)
    lap, found, row = plain(cut.stride * rows), None, cut.stride
    if 0 in layout.shape or rows == 0:
        return None
    _, shift, reach = _offset_parts(layout.offset, cut)
    if not (at_least(shift, 0) and at_least(reach, 0)):
        return None
    for dim, (size, stride) in enumerate(zip(layout.shape, layout.stride, strict=True)):
        if size == 1 or quotient(stride, lap) is not None:
            continue
        run, laps = quotient(cut.stride, stride), quotient(plain(size * stride), lap)
        if found is None and run is not None and laps is not None and shift == 0:
            found, row = Place(dim, laps, cut.window), stride
        elif found is None and run == 1 and at_least(rows, shift + size):
            found = Place(dim, 1, moved(cut.window, shift, size))
        else:
            reach += (size - 1) * stride
    return found if at_least(row, reach + 1) else None


def _is_plain_view(ref: Ref) -> bool:
    """Whether its geometry alone says what it reads."""
    return not ref.is_lazy and ref.layout.dtype == ref.buffer.layout.dtype


def place_of(ref: Ref, cut: Cut | None) -> Place | None:
    return locate(ref.layout, cut) if cut and _is_plain_view(ref) else None


def is_whole(layout: Layout, cut: Cut) -> bool:
    """Whether a storage of this layout is made of whole laps of the axis."""
    place = locate(layout, cut)
    return place is not None and place.window == cut.window and is_packed(layout)


@lru_cache(maxsize=4096)
def is_dense(layout: Layout) -> bool:
    """As `Layout.is_dense`, for expressions in any form."""
    left = {plain(b): a for a, b in zip(layout.shape, layout.stride, strict=True) if a != 1}
    count, step = len(left), 1
    while step in left:
        step = plain(step * left.pop(step))
    return not left and count == sum(size != 1 for size in layout.shape)


def is_packed(layout: Layout) -> bool:
    """Whether it fills its storage from the start, at all sizes."""
    return layout.offset == 0 and is_dense(layout)


def cut_behind(ref: Ref, place: Place) -> Cut | None:
    """The axis of the buffer that `ref` has at `place`. A slice has only a part of it."""
    layout = ref.layout
    if (run := run_of(layout, place)) is None or layout.stride[place.dim] == 0:
        return None
    stride, windows = plain(layout.stride[place.dim] * run), [place.window]
    for view in ref.views:
        parent = Ref(ref.buffer, view.parent).layout
        for size, step in zip(parent.shape, parent.stride, strict=True):
            if size != 1 and plain(step) == stride:
                shift = _offset_parts(layout.offset, Cut(stride, Window(0, plain(size))))[1]
                windows.append(moved(place.window, -shift, size))
    cuts = (Cut(stride, window) for window in windows) if _is_plain_view(ref) else ()
    fitting = (c for c in cuts if is_whole(ref.buffer.layout, c) and locate(layout, c) == place)
    return next(fitting, None)


def narrowed(layout: Layout, cut: Cut, rows: Dim, own_rows: Dim, shift: Dim) -> Layout:
    """A view as it is on a tile of `rows` rows, of which it has `own_rows` from `shift` on."""
    place, whole = locate(layout, cut), extent(cut.window)
    assert place is not None
    shape, stride = list(layout.shape), list(layout.stride)
    shape[place.dim] = place.laps * run_of(layout, place) * own_rows
    for dim, step in enumerate(layout.stride):
        laps = quotient(step, plain(cut.stride * whole))
        if laps is not None and dim != place.dim:
            stride[dim] = plain(laps * cut.stride * rows)
    laps, _, rest = _offset_parts(layout.offset, cut)
    offset = plain((laps * rows + shift) * cut.stride + rest)
    return layout._replace(shape=tuple(shape), stride=tuple(stride), offset=offset)
