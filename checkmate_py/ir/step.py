"""A training step as a list of operator calls over storages.

A `Buffer` is one version of a storage: an in-place edit reads one buffer and makes another, so no
buffer ever changes and any call can be repeated. A tensor is a `Ref`: a buffer, and the chain of
views that leads from it. Views own no memory, so they are not calls.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import torch

from .. import _torch

_LAZY_VIEWS = (_torch.aten._conj.default, _torch.aten._neg_view.default)

Dim: TypeAlias = Any
"""An int, or a sympy expression in the input dimensions that vary."""


class Layout(NamedTuple):
    """Where a tensor's elements lie in its storage, and of what kind they are."""

    shape: tuple[Dim, ...]
    stride: tuple[Dim, ...]
    offset: Dim
    dtype: torch.dtype
    device: torch.device

    def same_order(self, other: Layout) -> bool:
        """Whether both place the same elements at the same distances."""
        return self.shape == other.shape and all(
            size == 1 or a == b
            for size, a, b in zip(self.shape, self.stride, other.stride, strict=True)
        )

    @property
    def nbytes(self) -> Dim:
        return math.prod(self.shape) * self.dtype.itemsize

    def is_dense(self) -> bool:
        """Whether the elements fill a stretch of storage, each in a place of its own."""
        left = [
            (size, step) for size, step in zip(self.shape, self.stride, strict=True) if size != 1
        ]
        expected = 1
        while found := next((axis for axis in left if axis[1] == expected), None):
            left.remove(found)
            expected *= found[0]
        return not left

    def row_major(self) -> Layout:
        """That of a contiguous tensor of this shape."""
        stride = [1]
        for size in reversed(self.shape):
            stride.insert(0, stride[0] * size)
        return self._replace(stride=tuple(stride[1:]), offset=0)


@dataclass(frozen=True, eq=False)
class Buffer:
    """One version of a storage, with its owner's `layout`. A `source` existed before the step."""

    layout: Layout
    nbytes: Dim
    source: int | None = None


@dataclass(frozen=True, eq=False)
class View:
    """How a view is made: as `op(parent or the buffer, *args, **kwargs)`, or item `index` of it."""

    parent: View | None
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    index: int | None
    layout: Layout


@dataclass(frozen=True)
class Ref:
    """A tensor in a step: a whole buffer, or a view of one."""

    buffer: Buffer
    view: View | None = None

    @property
    def layout(self) -> Layout:
        return self.view.layout if self.view else self.buffer.layout

    @property
    def views(self) -> list[View]:
        """Its own view, and then each that leads to it, back to the buffer."""
        found, view = [], self.view
        while view is not None:
            found.append(view)
            view = view.parent
        return found

    @property
    def is_lazy(self) -> bool:
        """Whether a view conjugates or negates it, which its layout does not show."""
        return any(view.op in _LAZY_VIEWS for view in self.views)


class Write(NamedTuple):
    """An in-place edit, as the two versions of the storage."""

    before: Buffer
    after: Buffer


class Output(NamedTuple):
    """A new buffer, and the indices that lead to it in what the operator returns."""

    buffer: Buffer
    path: tuple[int, ...] = ()


class Twin(NamedTuple):
    """An operator's other form. One that works in place overwrites the argument at `position`,
    which it takes first, or else a second time as `keyword`."""

    op: Any
    position: int = 0
    keyword: str | None = None


@dataclass(frozen=True, eq=False)
class Call:
    """One run of an operator. Its arguments are `Ref`s and constants.

    Attributes:
        outputs: The new buffers that it returns.
        writes: The buffers that it edits in place, each with the version that results.
        scope: The name of the submodule that made the call.
        region: The user's label, if they asked for the call to be rerun with others.
        twin: The same operator in its other form. That returns a new tensor if the call writes in
            place, and writes in place if it does not. Lowering picks the form that saves memory.
        first: A fuller call that takes this one's place in its first run. What that makes beyond
            this call's outputs is listed by an `announce` marker just before.
        repeats: The call of which this is the rerun, if a region asked for one.
        switches: Torch's global settings for the call, if forward had changed them.
    """

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    outputs: tuple[Output, ...] = ()
    writes: tuple[Write, ...] = ()
    scope: str = ""
    region: int | None = None
    rerunnable: bool = True
    twin: Twin | None = None
    first: Call | None = None
    repeats: Call | None = None
    switches: tuple[Any, ...] | None = None

    @cached_property
    def refs(self) -> tuple[Ref, ...]:
        return tuple(leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Ref))

    @property
    def name(self) -> str:
        return str(self.op.__name__).partition(".")[0]

    @property
    def label(self) -> str:
        """The name that a user knows the operator by."""
        return (self.first or self).name.strip("_")

    @property
    def announces(self) -> bool:
        return self.op is announce

    @property
    def is_marker(self) -> bool:
        """Whether it only says when buffers appear, and runs no kernel."""
        return self.op is announce or self.op is boundary or self.op is hold

    @property
    def made(self) -> list[Buffer]:
        return [output.buffer for output in self.outputs] + [write.after for write in self.writes]

    @property
    def overwrites(self) -> list[Buffer]:
        """The buffers whose storage this call takes over, if it is their last reader."""
        if self.twin and not self.writes:
            return [self.args[self.twin.position].buffer]
        return [write.before for write in self.writes if write.before.source is None]

    @property
    def device(self) -> torch.device:
        buffers = self.made + [ref.buffer for ref in self.refs]
        return buffers[0].layout.device if buffers else torch.device("cpu")

    def argument(self, name: str) -> Any:
        return argument(self.op, self.args, self.kwargs, name)

    def reading(self, renamed: dict[Buffer, Buffer]) -> Call:
        """This call, with some of the buffers that it reads replaced."""
        if not any(ref.buffer in renamed for ref in self.refs):
            return self

        def rename(leaf: Any) -> Any:
            if isinstance(leaf, Ref) and leaf.buffer in renamed:
                return Ref(renamed[leaf.buffer], leaf.view)
            return leaf

        args, kwargs = map_leaves(rename, (self.args, self.kwargs))
        writes = tuple(Write(renamed.get(old, old), new) for old, new in self.writes)
        first = self.first and self.first.reading(renamed)
        return replace(self, args=args, kwargs=kwargs, writes=writes, first=first)


@dataclass(frozen=True, eq=False)
class Step:
    """Forward, and backward for one choice of the outputs that get a gradient.

    The first `differentiable` of `outputs` require grad. `tangents` maps an output to the buffer
    of its incoming gradient, and `gradients` maps a source to the gradient that it receives.
    `marked` are the buffers that the user wants kept. The first `inputs` sources are arguments.
    Forward ends with the `held` calls' results in hand, in case it must be run a second time.
    The contents of the `volatile` sources change during forward. With `rewinds`, a rerun may rewind
    a card's shared generator, as one of fused attention with dropout must. `names` has the name
    or the position, in forward's result, of each output that is a part of that.
    """

    sources: tuple[Buffer, ...]
    symbols: tuple[Any, ...]
    forward: tuple[Call, ...]
    outputs: tuple[Ref, ...]
    differentiable: int
    tangents: dict[int, Buffer]
    backward: tuple[Call, ...]
    gradients: dict[int, Ref]
    marked: frozenset[Buffer] = frozenset()
    inputs: int = 0
    held: tuple[Call, ...] = ()
    volatile: frozenset[int] = frozenset()
    rewinds: bool = False
    names: tuple[Any, ...] = ()

    @property
    def trained(self) -> list[int]:
        """The sources that are weights and get a gradient."""
        return list(filter(self.is_weight, self.gradients))

    def is_weight(self, source: int) -> bool:
        return source >= self.inputs

    @cached_property
    def calls(self) -> tuple[Call, ...]:
        """Forward, then a boundary that trades the outputs for their gradients, then backward."""
        tangents = tuple(Output(buffer) for buffer in self.tangents.values())
        held = (Ref(buffer) for call in self.held for buffer in call.made)
        turn = Call(boundary, (*self.outputs, *held), outputs=tangents, rerunnable=False)
        return (*self.forward, turn, *self.backward)

    @cached_property
    def results(self) -> frozenset[Buffer]:
        """What outlives the step. `backward()` holds the gradient that it gives a scalar."""
        scalars = (each for each in self.tangents.values() if set(each.layout.shape) <= {1})
        refs = (*self.outputs, *self.gradients.values())
        return frozenset([*scalars, *(ref.buffer for ref in refs)])


def argument(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], name: str) -> Any:
    """The value of the argument `name`, or None if the operator has none."""
    for position, declared in enumerate(_torch.schema(op).arguments):
        if declared.name == name:
            given = position < len(args) and not declared.kwarg_only
            return args[position] if given else kwargs.get(name, declared.default_value)
    return None


def written_sources(calls: Iterable[Call]) -> frozenset[int]:
    sources = (write.before.source for call in calls for write in call.writes)
    return frozenset(source for source in sources if source is not None)


def boundary(*outputs: Any) -> None:
    """Marks where forward ends and backward begins."""


def announce() -> None:
    """Stands for the part of the next call's `first` form that is never repeated."""


def hold(*tensors: Any) -> None:
    """Says that the user's Python has held these tensors until now."""


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        value = tuple(value.values())
    if isinstance(value, (tuple, list)):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple([map_leaves(function, item) for item in value])
    if isinstance(value, list):
        return [map_leaves(function, item) for item in value]
    if isinstance(value, dict):
        return {key: map_leaves(function, item) for key, item in value.items()}
    return function(value)


def tensors_in(value: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    """The tensors in what an operator returned, each with the indices that lead to it."""
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, (tuple, list)):
        for index, item in enumerate(value):
            yield from tensors_in(item, (*path, index))
