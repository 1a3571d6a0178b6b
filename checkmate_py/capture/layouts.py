"""Mend fake kernels where they disagree with real ones about a result."""

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from .. import _torch
from ..costs import available, data, measure
from ..costs.kernel import Kernel, Operand
from ..errors import BudgetError, CheckmateError, UnsupportedError
from ..ir import Call, Dim, Layout, map_leaves, tensors_in
from ..ir.sizes import Sizes, layout_of

# Their results are always contiguous, and asking would take a copy of the weight.
_PRODUCTS = {"addmm", "baddbmm", "bmm", "mm"}
_SURELY_FITS = 2**28
# With elementwise operators, these lay their results out by the order of their inputs' strides.
_BY_ORDER = {"clone", "_to_copy", "_softmax", "_log_softmax", "logsumexp", "sum", "mean", "amax"}
_BY_ORDER |= {"_softmax_backward_data", "_log_softmax_backward_data", "argmax", "argmin"}
_FEW = 3  # the most elements along an axis of a miniature

_Layouts = dict[tuple[int, ...], Layout]  # by their places in a result

in_a_step: ContextVar[Callable[[int], bool] | None] = ContextVar("in_a_step", default=None)
"""While a capture is a part of a step, what makes room for so many bytes and says if it could."""


class NoRoomError(CheckmateError):
    """A capture inside a step would have to pass that step's budget."""


def only_in_tiles(nbytes: int) -> bool:
    """What is `in_a_step` for a capture that will never run whole, and so needs no trials."""
    raise BudgetError("it runs only in tiles", nbytes)


def as_the_kernel_lays_out(call: Call, result: Any, sizes: Sizes) -> Any:
    """`result` with the real kernel's strides, if `call` reads a tensor that is not contiguous.

    Later kernels choose their order of arithmetic by strides, even by those of a dimension of
    size 1. Any other disagreement shows when the step is priced, and is mended there by a copy.
    """
    layouts = [sizes.layout(ref.layout) for ref in call.refs]
    if _torch.schema(call.op).is_mutable or all(map(_is_row_major, layouts)):
        return result
    if call.name in _PRODUCTS:
        return result
    if any(map(_may_be_a_placeholder, layouts)) and not any(map(_is_channels_last, layouts)):
        return result
    made = {path: sizes.layout(layout_of(tensor)) for path, tensor in tensors_in(result)}
    kernel = Kernel.of(call.op, call.args, call.kwargs).at(sizes)
    try:
        with _torch.function_modes_off():
            real = in_miniature(kernel, made) or _at_full_size(kernel, made)
    except UnsupportedError:
        return result  # pricing measures it again, with the true dtypes, and reports any failure
    except BudgetError:
        return result  # it can run only in tiles, or pricing says that it does not fit

    def mended(fake: Any, path: tuple[int, ...]) -> Any:
        if not isinstance(fake, torch.Tensor) or path not in real:
            return fake
        true, believed = real[path], made[path]
        if true.shape != believed.shape or true.stride == believed.stride:
            return fake
        if 0 in true.shape or not true.is_dense():
            return fake
        with fake.fake_mode:  # type: ignore[attr-defined]
            stride = _strides_like(true, fake.shape)
            return torch.empty_strided(fake.shape, stride, dtype=fake.dtype, device=fake.device)

    if isinstance(result, tuple):
        return tuple(mended(each, (index,)) for index, each in enumerate(result))
    return mended(result, ())


def in_miniature(kernel: Kernel, made: _Layouts) -> _Layouts | None:
    """The real layouts of results whose fakes are `made`, from a run on a few elements. So logits
    that only tiles can hold are never made whole. None if the sizes may have a say in them."""
    op, name = kernel.op, kernel.op.__name__.partition(".")[0]
    if op.namespace != "aten" or not (torch.Tag.pointwise in op.tags or name in _BY_ORDER):
        return None
    small = {each: _miniature(each) for each in kernel.layouts}
    if None in small.values():
        return None

    def shrunk(leaf: Any) -> Any:
        return Operand(small[leaf.layout] or leaf.layout) if isinstance(leaf, Operand) else leaf

    found = measure.result_layouts(Kernel.of(op, *map_leaves(shrunk, (kernel.args, kernel.kwargs))))
    layouts = {}
    for path, whole in made.items():
        layout = found[path]
        axes = zip(layout.stride, layout.shape, strict=True)
        ends = {1, *(step * size for step, size in axes if size > 1)}
        if not layout.is_dense() or not ends.issuperset(layout.stride):
            return None  # an axis of one element has kept a stride that says nothing of the whole
        layouts[path] = whole._replace(stride=tuple(_strides_like(layout, whole.shape)))
    return layouts


def _miniature(layout: Layout) -> Layout | None:
    """It has the same order of strides, with gaps in the same places. None if elements overlap."""
    steps, end = {0: 0, 1: 1}, 1
    for step, size in sorted(zip(layout.stride, layout.shape, strict=True)):
        if not step or (size == 1 and step in steps):
            continue
        if step < end or not size:
            return None
        steps.setdefault(step, 2 * steps[end])
        end = step * size
        steps[end] = steps[step] * min(size, _FEW)
    shape = tuple(min(size, _FEW) for size in layout.shape)
    return layout._replace(shape=shape, stride=tuple(steps[each] for each in layout.stride))


def _at_full_size(kernel: Kernel, made: _Layouts) -> _Layouts:
    layouts = [*kernel.layouts, *made.values()]
    if (may_take := in_a_step.get()) is not None:
        if not may_take((1 + measure.ALLOWANCE) * sum(map(data.extent_bytes, layouts))):
            raise NoRoomError(f"the budget has no room to try {kernel.op}")
        return measure.result_layouts(kernel)
    if _exceeds_the_host(layouts):
        return {}
    return {path: layout for path, (layout, _) in measure.measure(kernel).outputs.items()}


def _exceeds_the_host(layouts: list[Layout]) -> bool:
    """A card says when it is out of memory, where the host would end the process."""
    on_host = (each for each in layouts if each.device.type == "cpu")
    needed = sum(data.extent(each) * each.dtype.itemsize for each in on_host)
    return needed > _SURELY_FITS and needed > available.on(torch.device("cpu")).total_bytes


def _strides_like(dense: Layout, shape: Sequence[Dim]) -> list[Dim]:
    """The strides of `dense`, as products of the sizes in `shape`, which may be free."""
    products, product = {1: 1}, 1
    for axis in sorted(range(len(shape)), key=dense.stride.__getitem__):
        if dense.shape[axis] != 1:
            product = products[dense.stride[axis] * dense.shape[axis]] = product * shape[axis]
    return [products.get(step, step) for step in dense.stride]


def _is_row_major(layout: Layout) -> bool:
    return all(
        step == math.prod(layout.shape[axis + 1 :]) for axis, step in enumerate(layout.stride)
    )


def _may_be_a_placeholder(layout: Layout) -> bool:
    """The fake of a kernel's private result, such as an LSTM's workspace or a bag's offsets, may be
    too small until pricing corrects it. Its backward would read beyond the end."""
    return 0 in layout.shape or not (layout.dtype.is_floating_point or layout.dtype is torch.bool)


def _is_channels_last(layout: Layout) -> bool:
    shape, stride = layout[:2]
    return len(shape) in (4, 5) and stride[1] == 1 and shape[1] > 1 and stride[-1] > 1
