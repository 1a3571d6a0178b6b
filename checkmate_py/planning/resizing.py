"""Price a step at a new input size from its prices at a known one, measuring few kernels.

On a card, elementwise kernels, copies and matrix products make most of a step. One of those that
took no workspace at one size takes none at any, so it is not run again. Every other kernel is
measured at the new size, since its workspace may be larger for a smaller input. The peak is thus
the one that measuring everything gives. Times are only scaled, so no search uses these prices.
"""

import math
import weakref
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar

import torch

from ..costs.memory import block_bytes
from ..costs.table import Costs, Prices, Table
from ..ir import Buffer, Call, Step
from ..ir.sizes import Sizes
from .prepared import Prepared
from .search import Priced

T = TypeVar("T", bound=Hashable)

_FARTHEST = 4  # the factor in size over which a time may be scaled
_MOST_KEPT = 8  # for one step
_COPIES = {"_to_copy", "cat", "clone", "copy", "slice_backward", "select_backward"}
_FILLS = {"fill", "zero", "zeros", "zeros_like", "ones", "ones_like", "full", "new_zeros", "arange"}
_PRODUCTS = {"mm", "addmm", "bmm"}


def priced(prepared: Prepared, sizes: Sizes, costs: Costs) -> Priced:
    """`Priced.of`, for telling whether a schedule in hand will do."""
    if not (sizes.symbols and prepared.table.cards and prepared.mode == "graph"):
        return Priced.of(prepared, sizes, costs)
    table, known = prepared.table, _measured.setdefault(prepared, [])
    if near := [each for each in known if each[0].distance(sizes) <= _FARTHEST]:
        nearest, time_of_tiles = min(near, key=lambda each: each[0].distance(sizes))
        if derive := nearest.at(sizes):
            # The tiles' share of the time is the known size's, since it takes pricing two steps.
            found = Priced.of(prepared, sizes, costs, derive())
            return replace(found, derive=derive, time_of_tiles=time_of_tiles)
    found = Priced.of(prepared, sizes, costs)
    table_of = partial(
        _Part, abstract=table.abstract, reserve=table.reserve, weights=prepared.weights
    )
    known.insert(
        0, (_Measured(table, sizes, found.prices, table_of), prepared.time_of_tiles(sizes, costs))
    )
    del known[_MOST_KEPT:]
    return found


class _Part(Table):
    """The calls of a step that are measured anew. Tile loops are among them, for the last tile."""

    def body_of(self, call: Call) -> Table:
        def table_of(body: Step) -> Table:
            return Table.body_of(self, replace(call, op=replace(call.op, body=body)))

        return _ResizedBody(call.op.body, table_of)


class _ResizedBody(Table):
    """A loop's body, of which only the first tile is measured whole."""

    def __init__(self, body: Step, table_of: Callable[[Step], Table]) -> None:
        super().__init__(body, abstract=True)
        self._table_of, self._whole = table_of, table_of(body)
        self._first: _Measured | None = None

    def price(self, sizes: Sizes, costs: Costs) -> Prices:
        if self._first is not None and (derive := self._first.at(sizes)):
            return derive()
        prices = self._whole.price(sizes, costs)
        if self._first is None and self.cards:
            self._first = _Measured(self, sizes, prices, self._table_of)
        return prices


def _unlike_their_fakes(table: Table, sizes: Sizes, prices: Prices) -> set[Buffer]:
    pairs = zip(table.buffers, prices.buffer_bytes, strict=True)
    return {b for b, size in pairs if size != block_bytes(sizes(b.nbytes), b.layout.device)}


def _is_steady(call: Call, sizes: Sizes) -> bool:
    """Whether the call's need for workspace, and its result's strides, are the same at all sizes.
    No kernel on the CPU is sure to be, since even a copy there takes a buffer from some size up."""
    if getattr(call.op, "namespace", None) != "aten" or call.first or call.device.type != "cuda":
        return False
    layouts = (*(ref.layout for ref in call.refs), *(each.layout for each in call.made))
    if any(sizes(n) < 2 for each in layouts for n in each.shape if not isinstance(n, int)):
        return False  # any strides do for such an axis, so a copy may be spared only here
    is_named = call.name.rstrip("_") in _COPIES | _FILLS | _PRODUCTS
    return is_named or torch.Tag.pointwise in call.op.tags


class _Measured:
    """A step's prices at one size. `unsteady` is the part that each new size measures."""

    def __init__(
        self, table: Table, sizes: Sizes, prices: Prices, table_of: Callable[[Step], Table]
    ) -> None:
        self._table, self._sizes, self._prices, self._table_of = table, sizes, prices, table_of

    def distance(self, sizes: Sizes) -> float:
        pairs = zip(sizes.values, self._sizes.values, strict=True)
        return math.prod(max(new / old, old / new) for new, old in pairs)

    @cached_property
    def _odd(self) -> set[Buffer]:
        """The buffers whose bytes do not follow from their own fakes, and those they come from."""
        odd = _unlike_their_fakes(self._table, self._sizes, self._prices)
        for call in reversed(self._table.step.calls):
            for taken in call.overwrites:
                if any(each in odd or each.nbytes != taken.nbytes for each in call.made):
                    odd.update((taken, *call.made))
        return odd

    def at(self, sizes: Sizes) -> Callable[[], Prices] | None:
        """What gives the prices at `sizes`, which are too large to keep for each. None if a result
        has come to differ from its fake, since so may those that are made in its place."""
        measured = self.unsteady.price(sizes, "estimate")
        if not _unlike_their_fakes(self.unsteady, sizes, measured) <= self._odd:
            return None
        return partial(self._prices_at, sizes, measured)

    @cached_property
    def unsteady(self) -> Table:
        table, prices, step = self._table, self._prices, self._table.step
        no_workspace = prices.workspace_bytes[len(step.forward)]  # what the boundary has
        chosen = {
            call
            for call, workspace in zip(step.calls, prices.workspace_bytes, strict=True)
            if workspace != no_workspace
            or not _is_steady(call, self._sizes)
            or not self._odd.isdisjoint((*call.made, *(ref.buffer for ref in call.refs)))
        }
        first = next(each for each in table.buffers if each.layout.device.type == "cuda")
        chosen.add(next(each for each in step.calls if first in each.made))  # it names the card
        forward = tuple(filter(chosen.__contains__, step.forward))
        backward = tuple(filter(chosen.__contains__, step.backward))
        return self._table_of(replace(step, forward=forward, backward=backward))

    @cached_property
    def _places(self) -> tuple[list[int], list[int]]:
        """Where each unsteady call and buffer lies in the whole step."""
        step, part = self._table.step, self.unsteady.step
        calls = {call: place for place, call in enumerate(step.calls)}
        turn = len(step.forward)  # each step has a boundary of its own
        buffers = map(self._table.index.__getitem__, self.unsteady.buffers)
        return [calls.get(each, turn) for each in part.calls], list(buffers)

    @cached_property
    def _buffer_kinds(self) -> tuple[list[tuple[Any, torch.device]], list[int]]:
        return _numbered((each.nbytes, each.layout.device) for each in self._table.buffers)

    @cached_property
    def _call_kinds(self) -> tuple[list[frozenset[Any]], list[int]]:
        """A call's kind is the bytes of the tensors that it touches."""
        return _numbered(
            frozenset(each.nbytes for each in (*call.made, *(ref.buffer for ref in call.refs)))
            for call in self._table.step.calls
        )

    def _prices_at(self, sizes: Sizes, measured: Prices) -> Prices:
        """`measured` are those of `unsteady` at `sizes`."""
        (calls, buffers), (kinds, numbers) = self._places, self._buffer_kinds
        of_kind = [block_bytes(sizes(nbytes), device) for nbytes, device in kinds]
        buffer_bytes = [of_kind[each] for each in numbers]
        for place, size in zip(buffers, measured.buffer_bytes, strict=True):
            buffer_bytes[place] = size
        no_workspace = measured.workspace_bytes[len(self.unsteady.step.forward)]
        workspaces = [no_workspace] * len(self._prices.workspace_bytes)
        for place, size in zip(calls, measured.workspace_bytes, strict=True):
            workspaces[place] = size
        return replace(
            self._prices,
            cost_ns=self._times_at(sizes),
            workspace_bytes=tuple(workspaces),
            buffer_bytes=tuple(buffer_bytes),
            restrided=frozenset(buffers[each] for each in measured.restrided),
        )

    def _times_at(self, sizes: Sizes) -> tuple[int, ...]:
        """A call's time is taken to change as the tensor of its that changes the most."""

        def scale(touched: frozenset[Any]) -> float:
            ratios = (max(sizes(each), 1) / max(self._sizes(each), 1) for each in touched)
            return max(ratios, key=lambda each: max(each, 1 / each), default=1.0)

        kinds, numbers = self._call_kinds
        scales = list(map(scale, kinds))
        pairs = zip(self._prices.cost_ns, numbers, strict=True)
        return tuple([math.ceil(ns * scales[kind]) for ns, kind in pairs])


_measured = weakref.WeakKeyDictionary[
    Prepared, list[tuple[_Measured, float]]
]()  # and `time_of_tiles`


def _numbered(values: Iterable[T]) -> tuple[list[T], list[int]]:
    """The distinct values, and the place of each value among those."""
    places: dict[T, int] = {}
    numbers = [places.setdefault(each, len(places)) for each in values]
    return list(places), numbers
