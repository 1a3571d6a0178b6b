"""Write the body of one loop: its calls on one tile, and what moves rows in and out."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import sympy
import torch

from ...ir import (
    Buffer,
    Call,
    Dim,
    Layout,
    Output,
    Ref,
    Step,
    View,
    Write,
    kernels,
    loops,
    map_leaves,
    operators,
)
from ...ir.loops import Loop, Product, Window
from .. import inplace
from . import axes
from .axes import Cut, Place
from .bands import Band, Part, cuts_of

aten = torch.ops.aten

_ADDING = {aten.mm.default: aten.addmm_.default, aten.bmm.default: aten.baddbmm_.default}


class Body:
    """Builds a loop from `runs`: members of `band`, or their rerun forms, each with how it is cut.

    Attributes:
        inputs: What the loop reads of the step, in the order of its arguments.
    """

    def __init__(
        self, step: Step, band: Band, runs: Sequence[tuple[Call, Part]], made: Sequence[Buffer]
    ) -> None:
        self._band, self._symbols = band, list(step.symbols)
        self._windows: dict[Window, tuple[Any, Any]] = {}
        self._rows(band.window)
        self._calls: list[Call] = []
        self._paddings: list[Call] = []  # along the axis, of a whole tile in the same order
        self._tiles: dict[Buffer, Buffer] = {}
        self._brought: dict[tuple[Ref, Place, bool], Ref] = {}
        self.inputs = whole_inputs(band, runs)
        self._products = tuple(Product(each.layout, each not in band.cuts) for each in made)
        layouts = [ref.layout._replace(offset=0) for ref in self.inputs]
        layouts += [product.working for product in self._products]
        self._sources = [Buffer(each, 0, source) for source, each in enumerate(layouts)]
        self._source_of = dict(zip([*self.inputs, *made], self._sources, strict=True))
        for call, part in runs:
            self._run(call, part)

    @property
    def loop(self) -> Loop:
        sources, symbols = tuple(self._sources), tuple(self._symbols)
        last_readers = {ref.buffer: call for call in self._calls for ref in call.refs}
        calls = (
            replace(call, op=loops.padded)
            if call in self._paddings and last_readers[call.args[0].buffer] is call
            else call
            for call in self._calls
        )
        body = Step(sources, symbols, tuple(calls), (), 0, {}, (), {})
        return Loop(inplace.add_twins(body), tuple(self._windows), self._products)

    def _rows(self, window: Window) -> tuple[Any, Any]:
        """The symbols for where a tile starts, and for how many of a window's rows it has."""
        if window not in self._windows:
            names = (f"tile_{name}{len(self._windows)}" for name in ("start", "rows"))
            start, rows = (sympy.Symbol(name, integer=True, nonnegative=True) for name in names)
            self._windows[window] = start, rows
            self._symbols += start, rows
        return self._windows[window]

    def _run(self, call: Call, part: Part) -> None:
        split, places, cuts = part.split, count(), cuts_of(call, part)
        edited, statistics = {}, operators.statistics_of(call)
        for before, after in call.writes:
            if before.source is None:
                edited[before] = self._tiles.get(before) or self._copy_in(before, cuts[before])
                self._tiles[after] = replace(edited[before])

        def on_tile(leaf: Any) -> Any:
            if not isinstance(leaf, Ref):
                return leaf
            place, tile = part.of_input(next(places)), edited.get(leaf.buffer)
            if tile is not None:
                return self._view(tile, leaf.layout, cuts[leaf.buffer])
            if leaf.buffer in self._tiles and self._band.is_at_hand(leaf, place):
                return self._view(
                    self._tiles[leaf.buffer], leaf.layout, self._band.cuts[leaf.buffer]
                )
            if place:
                return self._bring(leaf, place, split.is_strict and leaf not in statistics)
            return Ref(self._source_of[leaf])

        positional, kwargs = map_leaves(on_tile, (call.args, call.kwargs))
        args, outputs = list(positional), []
        for buffer, path in call.outputs:
            cut = cuts.get(buffer)
            layout = self._narrowed(buffer.layout, cut) if cut else buffer.layout
            outputs.append(Output(Buffer(layout, layout.nbytes), path))
        (start, rows), whole = self._rows(part.window), axes.extent(part.window)
        if split.shape_at is not None:
            args[split.shape_at] = list(outputs[0].buffer.layout.shape)
        if split.count_at is not None:
            args[split.count_at] = axes.quotient(args[split.count_at], whole) * rows
        if split.origin_at is not None:
            args[split.origin_at] = start - part.window.start
        if split.start_at is not None:
            first = start - self._rows(part.written)[0]
            args[split.start_at : split.start_at + 2] = axes.plain(first), axes.plain(first + rows)
        writes = tuple(
            Write(edited[old], self._tiles[new]) for old, new in call.writes if old in edited
        )
        self._calls.append(
            Call(call.op, tuple(args), kwargs, tuple(outputs), writes, switches=call.switches)
        )
        if split.start_at is not None and _fills(args[0], outputs[0].buffer):
            self._paddings.append(self._calls[-1])
        for (buffer, _), (tile, _) in zip(call.outputs, outputs, strict=True):
            if buffer not in cuts:
                self._add_up(buffer, tile, (rows, whole) if split.averages else None)
            elif split.averages:
                self._tiles[buffer] = self._edit(loops.take_share_, Ref(tile), rows, whole)
            else:
                self._tiles[buffer] = tile
        for buffer in call.made:
            if buffer in cuts and buffer in self._source_of:
                self._copy_out(buffer)

    def _edit(self, op: Any, target: Ref, *args: Any) -> Buffer:
        after = replace(target.buffer)
        self._calls.append(Call(op, (target, *args), writes=(Write(target.buffer, after),)))
        return after

    def _add_up(self, buffer: Buffer, term: Buffer, share: tuple[Dim, Dim] | None) -> None:
        if (total := self._source_of.get(buffer)) is None:
            return
        last = self._calls[-1]
        if share:
            self._edit(loops.add_share_, Ref(total), Ref(term), *share)
        elif last.op in _ADDING and total.layout.dtype == term.layout.dtype:
            self._calls.pop()
            self._edit(_ADDING[last.op], Ref(total), *last.args)
            self._calls[-1] = replace(self._calls[-1], switches=last.switches)
        else:
            self._edit(aten.add_.Tensor, Ref(total), Ref(term))

    def _narrowed(self, layout: Layout, cut: Cut | None) -> Layout:
        assert cut is not None
        place = axes.locate(layout, cut)
        assert place is not None
        (start, rows), (own_start, own_rows) = self._rows(cut.window), self._rows(place.window)
        return axes.narrowed(layout, cut, rows, own_rows, own_start - start)

    def _view(self, tile: Buffer, layout: Layout, cut: Cut | None) -> Ref:
        return _as(tile, self._narrowed(layout, cut))

    def _slice(self, source: Buffer, place: Place) -> Ref:
        """The tile's rows of a whole tensor. If it has several laps, they get a dimension."""
        layout, dim, view = source.layout, place.dim, None
        run, (start, rows) = axes.run_of(layout, place), self._rows(place.window)
        start = start - place.window.start
        if layout.stride[dim] == 0:
            run, start = run * place.laps, 0
        elif place.laps != 1:
            layout = _in_laps(layout, place, axes.extent(place.window) * run)
            view = View(None, aten.view.default, (list(layout.shape),), {}, None, layout)
            dim += 1
        shape = (*layout.shape[:dim], rows * run, *layout.shape[dim + 1 :])
        args = dim, start * run, (start + rows) * run
        layout = layout._replace(shape=shape, offset=start * run * layout.stride[dim])
        return Ref(source, View(view, aten.slice.Tensor, args, {}, None, layout))

    def _bring(self, ref: Ref, place: Place, is_strict: bool) -> Ref:
        """A copy, unless the rows are a view that the kernel can take."""
        key = ref, place, is_strict
        if key not in self._brought:
            part = self._slice(self._source_of[ref], place)
            has_laps = len(part.layout.shape) > len(ref.layout.shape)
            if has_laps or (is_strict and not axes.is_dense(part.layout)):
                shape = list(ref.layout.shape)
                rows = self._rows(place.window)[1]
                shape[place.dim] = place.laps * axes.run_of(ref.layout, place) * rows
                part = self._copy(part, _packed(ref.layout, shape), place)
            self._brought[key] = part
        return self._brought[key]

    def _copy(self, part: Ref, layout: Layout, place: Place) -> Ref:
        """`part`, which `_slice` gave, in a new buffer that is then seen with `layout`."""
        own = _like(layout, part.layout, place)
        copy = Buffer(own, own.nbytes)
        self._calls.append(Call(kernels.restride, (part, list(own.stride)), {}, (Output(copy),)))
        return _as(copy, layout)

    def _copy_in(self, buffer: Buffer, cut: Cut | None) -> Buffer:
        """The tile of a whole buffer that a member edits."""
        place = cut and axes.locate(buffer.layout, cut)
        assert place is not None
        part = self._slice(self._source_of[Ref(buffer)], place)
        return self._copy(part, self._narrowed(buffer.layout, cut), place).buffer

    def _copy_out(self, buffer: Buffer) -> None:
        cut = self._band.cuts[buffer]
        place = axes.locate(buffer.layout, cut)
        assert place is not None
        part = self._slice(self._source_of[buffer], place)
        layout = _like(self._narrowed(buffer.layout, cut), part.layout, place)
        self._edit(aten.copy_.default, part, _as(self._tiles[buffer], layout))


def whole_inputs(band: Band, runs: Sequence[tuple[Call, Part]]) -> list[Ref]:
    """What `runs` read that an earlier one of them has not left at hand."""
    made: set[Buffer] = set()
    found: dict[Ref, None] = {}
    for call, part in runs:
        edited = {before for before, _ in call.writes if before.source is None}
        for index, ref in enumerate(call.refs):
            if not (ref.buffer in made and band.is_at_hand(ref, part.of_input(index))):
                found[Ref(ref.buffer) if ref.buffer in edited else ref] = None
        made.update(call.made)
    return list(found)


def _fills(part: Ref, whole: Buffer) -> bool:
    """Whether `part` is all of a tile, and could stand for `whole` where they are equally long."""

    def is_row_major(layout: Layout) -> bool:
        steps = enumerate(zip(layout.shape, layout.stride, strict=True))
        return all(
            size == 1 or axes.plain(step - math.prod(layout.shape[at + 1 :])) == 0
            for at, (size, step) in steps
        )

    is_all = axes.plain(part.layout.nbytes - part.buffer.nbytes) == 0
    return (
        is_all
        and part.buffer.source is None
        and all(map(is_row_major, (part.layout, whole.layout)))
    )


def _as(tile: Buffer, layout: Layout) -> Ref:
    if layout == tile.layout:
        return Ref(tile)
    args = list(layout.shape), list(layout.stride), layout.offset
    return Ref(tile, View(None, aten.as_strided.default, args, {}, None, layout))


def _in_laps(layout: Layout, place: Place, length: Dim) -> Layout:
    """With one dimension for the laps, and one of `length` for what is in each."""
    shape, stride, dim = list(layout.shape), list(layout.stride), place.dim
    shape[dim : dim + 1] = place.laps, length
    stride[dim : dim + 1] = stride[dim] * length, stride[dim]
    return layout._replace(shape=tuple(shape), stride=tuple(stride))


def _like(layout: Layout, part: Layout, place: Place) -> Layout:
    """`layout`, with a dimension for the laps if `part` has one."""
    has_laps = len(part.shape) > len(layout.shape)
    return _in_laps(layout, place, part.shape[place.dim + 1]) if has_laps else layout


def _packed(like: Layout, shape: Sequence[Dim]) -> Layout:
    """A layout of `shape` with no gaps, and with its dimensions in the order of another's."""

    def rank(dim: int) -> tuple[int, int]:
        if (stride := like.stride[dim]) == 0:
            return len(shape), -dim
        return sum(axes.at_least(stride, other + 1) for other in like.stride if other != 0), -dim

    strides: list[Dim] = [0] * len(shape)
    step: Dim = 1
    for dim in sorted(range(len(shape)), key=rank):
        strides[dim], step = step, step * shape[dim]
    return like._replace(shape=tuple(shape), stride=tuple(strides), offset=0)
