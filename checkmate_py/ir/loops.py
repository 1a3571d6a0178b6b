"""A tile loop, which is one operator to the rest of the planner, and the small kernels it needs."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .sizes import Sizes
from .step import Buffer, Dim, Layout, Ref, Step, leaves


class Window(NamedTuple):
    """The stretch of a loop's axis that a tensor covers. A slice covers less than all of it."""

    start: Dim
    stop: Dim


class Product(NamedTuple):
    """A result of a loop. The tiles each fill a part of it or, if it `is_sum`, add to all of it."""

    layout: Layout
    is_sum: bool

    @property
    def working(self) -> Layout:
        """Its layout during the loop. Sums are kept in float32 at the least."""
        dtype = self.layout.dtype
        is_narrow = self.is_sum and dtype.is_floating_point and dtype.itemsize < 4
        return self.layout._replace(dtype=torch.float32) if is_narrow else self.layout


@dataclass(frozen=True, eq=False)
class Loop:
    """An operator that runs `body` on one tile after another.

    Its arguments are the length of a tile, the values of the step's symbols, and its tensors. The
    body's sources are those tensors and then the `products`. The body's symbols are the step's,
    and then a start and a length for each of the `windows`. The first window is the whole axis.

    Loops that do the same work are equal, so the layers of a model share one price and one code.
    """

    body: Step
    windows: tuple[Window, ...]
    products: tuple[Product, ...]

    def __post_init__(self) -> None:
        vars(self)["__name__"] = "tiles"

    def sizes(self, values: Sequence[int]) -> Sizes:
        return Sizes(self.body.symbols[: len(values)], tuple(values))

    def extent(self, values: Sequence[int]) -> int:
        return int(self.sizes(values)(self.windows[0].stop))

    def tiles(self, length: int, values: Sequence[int]) -> Iterator[tuple[int, ...]]:
        """The values of the body's symbols for each tile. The last tile may be short."""
        sizes = self.sizes(values)
        windows = [(sizes(start), sizes(stop)) for start, stop in self.windows]
        for first in range(0, windows[0][1], length):
            found = list(values)
            for start, stop in windows:
                start = max(start, first)
                found += start, max(min(stop, first + length) - start, 0)
            yield tuple(found)

    def run(
        self, body: Callable[..., Any], length: int, values: Sequence[int], *tensors: Tensor
    ) -> list[Tensor]:
        """`body` is the compiled forward of this loop's own."""
        sizes, sources = self.sizes(values), list(tensors)
        for product in self.products:
            shape, stride, _, dtype, device = sizes.layout(product.working)
            sources.append(torch.empty_strided(shape, stride, dtype=dtype, device=device))
            if product.is_sum:
                sources[-1].zero_()
        for tile in self.tiles(length, values):
            body(sources, tile, None)
        made = zip(sources[len(tensors) :], self.products, strict=True)
        return [tensor.to(product.layout.dtype) for tensor, product in made]

    @cached_property
    def _key(self) -> Hashable:
        places: dict[Buffer, int] = {}

        def named(leaf: Any) -> tuple[Any, ...]:
            if isinstance(leaf, Buffer):
                return places.setdefault(leaf, len(places)), leaf.layout, leaf.source
            if isinstance(leaf, Ref):
                return named(leaf.buffer), leaf.layout
            return type(leaf), leaf.hex() if isinstance(leaf, float) else leaf

        rows = tuple(
            (
                call.op,
                call.switches,
                *call.kwargs,
                *(len(each) for each in call.args if isinstance(each, list | tuple)),
                *map(named, leaves((call.args, call.kwargs, call.outputs, call.writes))),
            )
            for call in self.body.forward
        )
        return rows, self.body.symbols, self.windows, self.products

    @cached_property
    def _hash(self) -> int:
        return hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Loop) and self._key == other._key)


def add_share_(total: Tensor, mean: Tensor, length: int, extent: int) -> Tensor:
    """Add one tile's `mean` to the mean of all. That of an empty tile is not a number."""
    return total.add_(mean, alpha=length / extent) if length else total


def take_share_(gradient: Tensor, length: int, extent: int) -> Tensor:
    """Turn the gradient of one tile's mean into that of the mean of all."""
    return gradient.mul_(length / extent)


def reorder(tensor: Tensor, stride: list[int]) -> Tensor:
    """`tensor`, copied if a kernel has placed a tile's elements otherwise than the whole's."""
    found = tensor.stride()
    is_same = found == tuple(stride) or all(
        size == 1 or a == b for size, a, b in zip(tensor.shape, found, stride, strict=True)
    )
    if (is_same and not tensor.storage_offset()) or not tensor.numel():
        return tensor
    copy = tensor.new_empty_strided(tensor.shape, stride)
    copy[None].copy_(tensor[None])  # to transpose a matrix, the CPU would take an unplanned buffer
    return copy


def padded(rows: Tensor, shape: list[int], *place: int) -> Tensor:
    """A slice's backward, for `rows` that nothing else reads. Most tiles need no padding."""
    if list(rows.shape) == shape:
        return rows
    return torch.ops.aten.slice_backward.default(rows, shape, *place)


def label_weight(labels: Tensor, weight: Tensor | None, ignored: int, dtype: torch.dtype) -> Tensor:
    """What a negative log-likelihood's mean divides by, from the labels alone."""
    labels = labels.long()
    counted = labels != ignored
    if weight is None:
        return counted.sum().to(dtype)
    return weight[labels * counted].where(counted, 0).sum().to(dtype)


def weighted_mean(losses: Tensor, total_weight: Tensor) -> Tensor:
    wide = torch.promote_types(losses.dtype, torch.float32)
    return (losses.sum(dtype=wide) / total_weight).to(losses.dtype)


def pick(rows: Tensor, columns: Tensor) -> Tensor:
    """One element of each row."""
    return rows[torch.arange(len(rows), device=rows.device), columns]


def add_picked(rows: Tensor, columns: Tensor, values: Tensor) -> Tensor:
    """`rows`, with a value added to one element of each."""
    return rows.index_put((torch.arange(len(rows), device=rows.device), columns), values, True)


def add_rows_(table: Tensor, rows: Tensor, indices: Tensor, padding: int) -> Tensor:
    """Add an embedding's gradient to `table`. Each branch adds in a fixed order on its device."""
    indices, rows = indices.flatten(), rows.reshape(-1, table.shape[1])
    kept = table[padding].clone() if padding >= 0 else None
    if table.is_cuda:
        table.index_put_((indices,), rows, accumulate=True)
    else:
        table.index_add_(0, indices, rows)
    if kept is not None:
        table[padding] = kept
    return table


def spread(rows: Tensor, index: Tensor, shape: list[int], dim: int) -> Tensor:
    """Zeros, with each of `rows` added where `index` says. That is a list of places, which may
    count from the end, or has one for each element."""
    total = rows.new_zeros(shape)
    if index.dim() > 1:
        return total.scatter_add_(dim, index, rows)
    return total.index_add_(dim, index.where(index >= 0, index + shape[dim]), rows)


def pooled(variances: Tensor, means: Tensor, length: int, correction: float, root: bool) -> Tensor:
    """The variance of a whole tensor, or its root, from those of its rows of `length` elements."""
    wide, count = torch.promote_types(means.dtype, torch.float32), means.numel() * length
    total = variances.to(wide).mean() + means.to(wide).var(correction=0)
    total = total * count / max(count - correction, 0)
    return (total.sqrt() if root else total).to(means.dtype)


KERNELS = (
    *(add_share_, take_share_, padded, label_weight, weighted_mean, pick, add_picked, add_rows_),
    pooled,
)
