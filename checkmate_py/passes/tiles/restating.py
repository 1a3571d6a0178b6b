"""Restate some calls in ways that round differently, and so serve only a step with tiles.

Those of a loss are restated so that each row needs nothing but itself.
"""

from dataclasses import replace
from typing import Any

import torch

from ... import _torch
from ...ir import Buffer, Call, Output, Ref, Step, Write, grouped, loops
from ...ir.splitting_layers import is_plain_cuda_attention
from ..linearity import makes_zeros
from ..shrink import drop_unused, each_call

aten = _torch.aten

_LIKELIHOODS = (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
_FACTORIES = {
    aten.new_empty.default: aten.empty.memory_format,
    aten.new_full.default: aten.full.default,
    aten.new_ones.default: aten.ones.default,
    aten.new_zeros.default: aten.zeros.default,
}
_INDEX_PUTS = (aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)
_INDEX_ADDS = aten.index_add.default, aten.index_add_.default
_SCATTER_ADDS = aten.scatter_add.default, aten.scatter_add_.default
_OF_ROWS = {
    **dict.fromkeys((aten.max.default, aten.amax.default), aten.amax.default),
    **dict.fromkeys((aten.min.default, aten.amin.default), aten.amin.default),
    **dict.fromkeys((aten.var.correction, aten.std.correction), aten.var_mean.correction),
    aten.all.default: aten.all.dims,
    aten.any.default: aten.any.dims,
    aten.linalg_vector_norm.default: aten.linalg_vector_norm.default,
}
_MEAN = 1


def is_restated(op: Any) -> bool:
    """Whether some of its calls can run in tiles, though it has no rule of its own."""
    return op in (*_FACTORIES, *_INDEX_PUTS, *_INDEX_ADDS, aten._grouped_mm.default)


def restate(step: Step, edition: int) -> Step:
    counting = {c.made[0] for c in step.forward if c.op is aten.arange.default}
    lookups = {c.made[0]: c for c in step.backward if c.op is aten.embedding_dense_backward.default}
    zeros = {each for call in step.calls if makes_zeros(call) for each in call.made}

    def rewrite(call: Call) -> list[Call]:
        if edition and (calls := _of_a_later_edition(call, zeros)):
            return calls
        if call.op in _FACTORIES:
            return [_as_a_factory(call, _FACTORIES[call.op], call.args[1:])]
        if call.op is aten.scatter_add.default and _may_be_edited(call.args[0], call):
            writes = (Write(call.args[0].buffer, call.made[0]),)
            return [replace(call, op=aten.scatter_add_.default, outputs=(), writes=writes)]
        if call.op in _LIKELIHOODS and len(call.args[0].layout.shape) > 1:
            return _by_rows(call)
        if call.op is aten.index.Tensor and _is_one_of_each_row(call, counting):
            return [replace(call, op=loops.pick, args=(call.args[0], call.args[1][1]))]
        if call.op in _INDEX_PUTS and _is_one_of_each_row(call, counting):
            return [_added_to_each_row(call)]
        return [_added_in_place(call, lookups)]

    return drop_unused(each_call(step, rewrite))


def _of_a_later_edition(call: Call, zeros: set[Buffer]) -> list[Call] | None:
    if found := _spread_over_rows(call):
        return _as_a_sum(call, *found, is_onto_zeros=call.args[0].buffer in zeros)
    if is_plain_cuda_attention(call) and not call.name.endswith("_backward"):
        return _with_placeholders_apart(call)
    if call.op is aten._grouped_mm.default and _is_grouped_by_rows(call):
        return [replace(call, op=grouped.from_row, args=(*call.args[:3], 0), kwargs={})]
    if call.op is aten.new_empty_strided.default:
        is_plain = call.made[0].layout == call.made[0].layout.row_major()
        return [_as_a_factory(call, aten.empty.memory_format, call.args[1:2])] if is_plain else None
    return _row_by_row(call) if call.op in _OF_ROWS else None


def _as_a_factory(call: Call, op: Any, args: tuple[Any, ...]) -> Call:
    layout = call.made[0].layout
    return replace(call, op=op, args=args, kwargs={"dtype": layout.dtype, "device": layout.device})


def _row_by_row(call: Call) -> list[Call] | None:
    """A figure of a whole tensor that is no sum, from the same figure of each row."""
    whole, total = call.args[0], call.made[0].layout
    if total.shape or len(whole.layout.shape) < 2 or 0 in whole.layout.shape:
        return None
    layout = total._replace(shape=whole.layout.shape[:-1]).row_major()
    rows, means = Buffer(layout, layout.nbytes), Buffer(layout, layout.nbytes)
    first = replace(
        call, op=_OF_ROWS[call.op], args=(whole, [-1]), kwargs={}, outputs=(Output(rows),)
    )
    if call.name in ("var", "std"):
        outputs = Output(rows, (0,)), Output(means, (1,))
        correction = 1 if (given := call.argument("correction")) is None else given
        figures = Ref(rows), Ref(means), whole.layout.shape[-1], correction, call.name == "std"
        pooled = replace(call, op=loops.pooled, args=figures, kwargs={})
        return [replace(first, kwargs={"correction": 0}, outputs=outputs), pooled]
    if call.name != "linalg_vector_norm":
        return [first, replace(call, args=(Ref(rows),), kwargs={})]
    if not (order := call.argument("ord")) > 0:
        return None
    first = replace(first, args=(whole, order, [-1]), kwargs={"dtype": call.argument("dtype")})
    return [first, replace(call, args=(Ref(rows), order), kwargs={})]


def _with_placeholders_apart(call: Call) -> list[Call]:
    """Attention without dropout returns seeds that hold nothing, which tiles must not add up."""

    def empty(buffer: Buffer) -> Call:
        shape, _, _, dtype, device = buffer.layout
        options = {"dtype": dtype, "device": device}
        return Call(aten.empty.memory_format, (list(shape),), options, (Output(buffer),))

    unread = tuple(Output(replace(each), path) for each, path in call.outputs[2:])
    empties = (replace(empty(each), scope=call.scope) for each, _ in call.outputs[2:])
    return [*empties, replace(call, outputs=(*call.outputs[:2], *unread))]


def _spread_over_rows(call: Call) -> tuple[Ref, Ref, int] | None:
    """The rows, the index and the dimension of a call that adds whole rows to some of a tensor's,
    as a graph network adds its edges to its nodes."""
    if call.op in _INDEX_ADDS and call.argument("alpha") == 1:
        target, dim, index, rows = call.args[:4]
        is_of_rows = len(index.layout.shape) == 1
    elif call.op in _SCATTER_ADDS:
        target, dim, index, rows = call.args
        steps = (
            each
            for at, each in enumerate(index.layout.stride)
            if at != dim % len(index.layout.stride)
        )
        is_of_rows = set(steps) == {0} and index.layout.shape == rows.layout.shape
    elif call.op in _INDEX_PUTS and call.argument("accumulate") and len(call.args[1]) == 1:
        target, (index,), rows, dim = *call.args[:3], 0
        is_of_rows = (
            index.layout.dtype is torch.int64 and index.layout.shape == rows.layout.shape[:1]
        )
    else:
        return None
    shape, whole = rows.layout.shape, target.layout.shape
    if not (is_of_rows and len(shape) == len(whole) > 1 and call.made[0].source is None):
        return None
    dim %= len(shape)
    is_alike = (*shape[:dim], *shape[dim + 1 :]) == (*whole[:dim], *whole[dim + 1 :])
    is_plain = target.layout == call.made[0].layout == target.layout.row_major()
    return (rows, index, dim) if is_alike and is_plain else None


def _as_a_sum(call: Call, rows: Ref, index: Ref, dim: int, is_onto_zeros: bool) -> list[Call]:
    """Tiles can add up what they spread, but would each add the tensor that they spread it over."""
    total = call.made[0]
    term = total if is_onto_zeros else replace(total)
    args, bare = (rows, index, list(total.layout.shape), dim), replace(call, kwargs={}, writes=())
    spread = replace(bare, op=loops.spread, args=args, outputs=(Output(term),))
    add = replace(
        bare, op=aten.add.Tensor, args=(call.args[0], Ref(term)), outputs=(Output(total),)
    )
    return [spread] if is_onto_zeros else [spread, add]


def _is_grouped_by_rows(call: Call) -> bool:
    others = call.argument("bias"), call.argument("out_dtype")
    is_plain = len(call.args) > 2 and call.args[2] is not None and others == (None, None)
    return is_plain and len(call.args[0].layout.shape) == 2


def _may_be_edited(ref: Ref, call: Call) -> bool:
    """Whether it is a whole buffer of the step's, laid out as the result is and read only once."""
    return (
        ref.buffer.source is None
        and ref.layout == ref.buffer.layout == call.made[0].layout
        and sum(each.buffer is ref.buffer for each in call.refs) == 1
    )


def _by_rows(call: Call) -> list[Call]:
    """A negative log-likelihood as each row's loss, and a total weight from the labels alone."""
    scores, labels, weight, reduction, ignored = call.args
    (loss, _), (total, _) = call.outputs
    args = labels, weight, ignored, total.layout.dtype
    weigh = replace(call, op=loops.label_weight, args=args, outputs=(Output(total),))
    layout = loss.layout._replace(shape=labels.layout.shape).row_major()
    rows = Buffer(layout, layout.nbytes) if reduction else loss
    each = replace(call, args=(scores, labels, weight, 0, ignored), outputs=(Output(rows, (0,)),))
    if not reduction:
        return [weigh, each]
    op: Any = loops.weighted_mean if reduction == _MEAN else aten.sum.default
    operands = (Ref(rows), Ref(total)) if reduction == _MEAN else (Ref(rows),)
    return [weigh, each, replace(call, op=op, args=operands, outputs=(Output(loss),))]


def _is_one_of_each_row(call: Call, counting: set[Buffer]) -> bool:
    """Whether it indexes a matrix as `matrix[torch.arange(len(matrix)), columns]` does."""
    shape, indices = call.args[0].layout.shape, call.args[1]
    return (
        len(shape) == len(indices) == 2
        and all(each is not None and each.layout.shape == shape[:1] for each in indices)
        and all(each.layout.dtype is torch.int64 for each in indices)
        and indices[0].view is None
        and indices[0].buffer in counting
    )


def _added_to_each_row(call: Call) -> Call:
    rows, (_, columns), values, *accumulates = call.args
    is_whole = rows.view is None and rows.buffer.source is None and rows.layout.is_dense()
    if accumulates[:1] != [True] or not is_whole or values.layout.shape != columns.layout.shape:
        return call
    args, outputs = (rows, columns, values), (Output(call.made[0]),)
    return replace(call, op=loops.add_picked, args=args, kwargs={}, outputs=outputs, writes=())


def _added_in_place(call: Call, lookups: dict[Buffer, Call]) -> Call:
    """An embedding that is tied to a head adds its rows to the head's gradient, and needs no table
    of its own. In half precision that would round at every row."""
    if call.op is not aten.add.Tensor or call.kwargs or len(call.refs) != 2:
        return call
    total = call.made[0]
    for other, own in call.refs, call.refs[::-1]:
        lookup, layout = lookups.get(own.buffer), total.layout
        if (
            lookup is not None
            and not lookup.args[4]  # which would scale rows by their frequency
            and _may_be_edited(other, call)
            and _may_be_edited(own, call)
            and layout.dtype in (torch.float32, torch.float64)
        ):
            rows, indices, _, padding, _ = lookup.args
            args, writes = (other, rows, indices, padding), (Write(other.buffer, total),)
            return replace(call, op=loops.add_rows_, args=args, outputs=(), writes=writes)
    return call
