"""The ways in which a call can be run in parts: rules for the operators that any model uses.

A rule gives each axis along which the operator treats rows alone, or only sums them. It speaks of
the call's own arguments, and knows nothing of the views that lead to them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .. import _torch
from . import grouped, kernels, loops, slices
from .step import Call, Dim, Ref, leaves

EDITION = 1

Axis = int | None


class Split(NamedTuple):
    """An axis on which to cut a call. Its operands' sizes there may differ by a whole factor.

    Attributes:
        inputs: For each of the call's `refs`, its dimension on the axis, or None to read it whole.
        outputs: For each output its dimension on the axis, or None if the parts' results add up.
        shape_at: The place of an argument that states the output's shape.
        count_at: The place of an argument that counts along the axis, as `groups` does.
        start_at: The place of the arguments that say where the input starts and stops along the
            axis, in an output that is longer.
        origin_at: The place of an argument that says at which row of the whole the part begins.
        joins: Its inputs lie one after another along the axis.
        edition: That of the rules which brought it. A stored tiling is grown by its own edition's.
        averages: It divides by the length of the axis.
        is_strict: Its kernel cannot take a part with no rows, or may take a tensor to have no gaps
            without looking.
    """

    inputs: tuple[Axis, ...]
    outputs: tuple[Axis, ...]
    shape_at: int | None = None
    count_at: int | None = None
    start_at: int | None = None
    origin_at: int | None = None
    joins: bool = False
    edition: int = 0
    averages: bool = False
    is_strict: bool = False


Rule = Callable[[Call], Iterator[Split]]


def split(call: Call, inputs: Mapping[Any, Axis], outputs: Sequence[Axis], **more: Any) -> Split:
    """`inputs` is by the place or the keyword of an argument, and `outputs` by that of a result."""
    named = (*enumerate(call.args), *call.kwargs.items())
    dims = (inputs.get(key) for key, value in named for each in leaves(value) if type(each) is Ref)
    results = (outputs[path[0] if path else 0] for _, path in call.outputs)
    return Split(tuple(dims), tuple(results), **more)


def shape(operand: Any) -> tuple[Dim, ...]:
    return operand.layout.shape if isinstance(operand, Ref) else ()


def broadcast(operand: Any, rank: int, dim: int) -> Axis:
    """The dimension of `operand` that meets `dim` of a result, unless it is broadcast along it."""
    own = dim - rank + len(shape(operand))
    return own if own >= 0 and shape(operand)[own] != 1 else None


def _result_shape(call: Call) -> tuple[Dim, ...]:
    return call.outputs[0].buffer.layout.shape if call.outputs else shape(call.args[0])


def _pointwise(call: Call) -> Iterator[Split]:
    whole = _result_shape(call)
    if all(buffer.layout.shape == whole for buffer, _ in call.outputs):
        for dim in range(len(whole)):
            inputs = tuple(broadcast(ref, len(whole), dim) for ref in call.refs)
            yield Split(inputs, (dim,) * len(call.outputs))


def _pointwise_loss(call: Call) -> Iterator[Split]:
    """Its reduction is 0 for none, 1 for the mean and 2 for the sum."""
    reduction = call.argument("reduction")
    if not reduction or call.name.endswith("_backward"):
        yield from (each._replace(averages=reduction == 1) for each in _pointwise(call))
        return
    rank = max(len(shape(ref)) for ref in call.refs)
    for dim in range(rank):
        inputs = tuple(broadcast(ref, rank, dim) for ref in call.refs)
        yield Split(inputs, (None,), averages=reduction == 1)


def _filled(call: Call) -> Iterator[Split]:
    for dim in range(len(_result_shape(call))):
        yield split(call, {}, [dim], shape_at=0)


def _reduction(call: Call) -> Iterator[Split]:
    rank, asked = len(shape(call.args[0])), call.argument("dim")
    asked = [asked] if isinstance(asked, int) else asked or range(rank)
    gone = {dim % max(rank, 1) for dim in asked}
    keeps_rank = len(_result_shape(call)) == rank
    for dim in range(rank):
        if dim not in gone:
            kept = dim if keeps_rank else dim - sum(each < dim for each in gone)
            yield split(call, {0: dim}, [kept, kept])
        elif call.name in ("sum", "mean"):
            yield split(call, {0: dim}, [None], averages=call.name == "mean")


def _across(call: Call, busy: set[int], **more: Any) -> Iterator[Split]:
    """Every dimension but the `busy` ones, where all operands have the result's rank and size."""
    whole = _result_shape(call)
    shapes = [shape(ref) for ref in call.refs]
    if all(len(each) == len(whole) for each in shapes):
        for dim in sorted(set(range(len(whole))) - {each % max(len(whole), 1) for each in busy}):
            if all(each[dim] == whole[dim] for each in shapes):
                yield Split((dim,) * len(shapes), (dim,) * len(call.outputs), **more)


def _along_dim(call: Call) -> Iterator[Split]:
    return _across(call, {call.argument("dim")})


def _cat(call: Call) -> Iterator[Split]:
    yield from _along_dim(call)
    rank = len(_result_shape(call))
    if all(len(shape(ref)) == rank for ref in call.refs):
        dim = call.argument("dim") % rank
        yield Split((dim,) * len(call.refs), (dim,), joins=True, edition=1)


def _gather(call: Call) -> Iterator[Split]:
    """Along its own dimension, each index may name any row."""
    yield from _along_dim(call)
    if rank := len(_result_shape(call)):
        dim = call.argument("dim") % rank
        yield split(call, {2: dim}, [dim], edition=1)


def _index_select(call: Call) -> Iterator[Split]:
    if shape(call.args[0]) and len(shape(call.args[2])) == 1:
        yield split(call, {2: 0}, [call.args[1] % len(shape(call.args[0]))], edition=1)


def _index(call: Call) -> Iterator[Split]:
    """By one tensor of integers, in the first dimension."""
    index, *others = call.args[1]
    if index is not None and not others and index.layout.dtype in (torch.int32, torch.int64):
        for dim in range(len(shape(index))):
            yield split(call, {1: dim}, [dim], edition=1)


def _spread(call: Call) -> Iterator[Split]:
    _, index, _, dim = call.args
    yield split(call, {0: dim, 1: dim if len(shape(index)) > 1 else 0}, [None])


def _grouped(call: Call) -> Iterator[Split]:
    if len(shape(call.args[1])) == 3:
        yield split(call, {0: 0}, [0], origin_at=3, is_strict=True)
    else:
        yield split(call, {0: 1, 1: 0}, [None], origin_at=3, is_strict=True)


def _pad(call: Call) -> Iterator[Split]:
    pads = call.args[1]
    return _across(call, {-1 - place // 2 for place, pad in enumerate(pads) if pad != 0})


def _stack(call: Call) -> Iterator[Split]:
    rank = len(_result_shape(call))
    for dim in range(rank - 1):
        yield split(call, {0: dim}, [dim + (dim >= call.argument("dim") % rank)])


def _slice_backward(call: Call) -> Iterator[Split]:
    _, whole, dim, _, _, step = call.args
    yield from _across(call, {dim}, shape_at=1)
    if step == 1:
        yield split(call, {0: dim % len(whole)}, [dim % len(whole)], shape_at=1, start_at=3)


def _select_backward(call: Call) -> Iterator[Split]:
    rank = len(call.args[1])
    for dim in range(rank - 1):
        yield split(call, {0: dim}, [dim + (dim >= call.args[2] % rank)], shape_at=1)


def _add_into_slice(call: Call) -> Iterator[Split]:
    whole, part, axis = call.args[:3]
    axis, lost = axis % len(shape(whole)), len(shape(whole)) - len(shape(part))
    for dim in range(len(shape(whole))):
        if dim != axis:
            yield split(call, {0: dim, 1: dim - lost * (dim > axis)}, [])


def _product(call: Call) -> Iterator[Split]:
    """A product with a term added cannot be summed in parts, which would add the term to each."""
    has_term, rank = len(call.refs) == 3, len(_result_shape(call))
    left, right = (1, 2) if has_term else (0, 1)
    for dim in range(rank):
        inputs = {left: dim if dim < rank - 1 else None, right: dim if dim != rank - 2 else None}
        term = {0: broadcast(call.args[0], rank, dim)} if has_term else {}
        yield split(call, inputs | term, [dim])
    if not has_term:
        yield split(call, {left: rank - 1, right: rank - 2}, [None])


def _likelihood(call: Call) -> Iterator[Split]:
    """The classes are the second dimension of the scores, and the labels have all the others.

    Backward is given what a mean divides by, so it treats rows alone under any reduction.
    """
    is_backward, is_reduced = call.name.endswith("_backward"), call.argument("reduction") != 0
    scores = int(is_backward)
    if is_backward or (not is_reduced and [path for _, path in call.outputs] == [(0,)]):
        for dim in range(len(shape(call.args[scores])) - 1):
            wide = dim + (dim > 0)
            inputs: dict[int, Axis] = {scores: wide, scores + 1: dim}
            if is_backward and not is_reduced:
                inputs[0] = dim
            yield split(call, inputs, [wide if is_backward else dim])


def _embedding(call: Call) -> Iterator[Split]:
    for dim in range(len(shape(call.args[1]))):
        yield split(call, {1: dim}, [dim])


def _by_rows(call: Call) -> Iterator[Split]:
    yield Split((0,) * len(call.refs), (0,))


def for_each(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


# By the operator's name, without the underscore of an in-place form.
RULES: dict[str, Rule] = {
    **for_each("_to_copy copy fill zero masked_fill where floor_divide", _pointwise),
    **for_each("empty_like full_like ones_like zeros_like", _pointwise),
    **for_each("elu gelu hardsigmoid hardswish hardtanh leaky_relu mish softplus", _pointwise),
    **for_each("elu_backward gelu_backward hardsigmoid_backward hardswish_backward", _pointwise),
    **for_each("hardtanh_backward leaky_relu_backward mish_backward softplus_backward", _pointwise),
    **for_each("log_sigmoid_forward log_sigmoid_backward native_dropout_backward", _pointwise),
    **for_each("binary_cross_entropy binary_cross_entropy_backward", _pointwise_loss),
    **for_each("binary_cross_entropy_with_logits huber_loss huber_loss_backward", _pointwise_loss),
    **for_each(
        "mse_loss mse_loss_backward smooth_l1_loss smooth_l1_loss_backward", _pointwise_loss
    ),
    **for_each("empty full ones zeros", _filled),
    **for_each("sum mean amax amin argmax argmin max min logsumexp all any", _reduction),
    **for_each("var std var_mean std_mean linalg_vector_norm", _reduction),
    **for_each("_softmax _log_softmax _safe_softmax cumsum topk glu glu_backward", _along_dim),
    **for_each("_softmax_backward_data _log_softmax_backward_data", _along_dim),
    **for_each("scatter scatter_add", _along_dim),
    **for_each("mm bmm addmm baddbmm", _product),
    **for_each("nll_loss_forward nll_loss_backward", _likelihood),
    **for_each("nll_loss2d_forward nll_loss2d_backward", _likelihood),
    "cat": _cat,
    "constant_pad_nd": _pad,
    "embedding": _embedding,
    "gather": _gather,
    "index": _index,
    "index_select": _index_select,
    "select_backward": _select_backward,
    "slice_backward": _slice_backward,
    "stack": _stack,
}
OURS: dict[Any, Rule] = {
    kernels.widen_mask: _pointwise,
    slices.add_: _add_into_slice,
    grouped.from_row: _grouped,
    loops.spread: _spread,
    loops.pick: _by_rows,
    loops.add_picked: _by_rows,
}


def rule_for(op: Any, more: Mapping[str, Rule]) -> Rule | None:
    """That of one of torch's operators. One that draws, or is told where to write, has none."""
    arguments = _torch.schema(op).arguments
    if op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags:
        is_attention = any(each.name == "dropout_p" for each in arguments)
        return more.get(op.__name__.partition(".")[0]) if is_attention else None
    if any(each.is_out for each in arguments):
        return None
    name = op.__name__.partition(".")[0].removesuffix("_")
    if torch.Tag.pointwise in op.tags or (name in ("max", "min") and ".other" in op.__name__):
        return _pointwise
    return RULES.get(name) or more.get(name)
