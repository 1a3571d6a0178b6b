"""Pick some rows of a deferred tensor, as `logits[mask]` does, by picking them of its sources.

A row lies along the last dimension. Each is followed back by its number, through views and through
calls that treat rows alone, to the products that made it.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..ir import Layout
from .calls import DeferredCall, Effect, Result, as_then, leading_to
from .operands import Held

_RESHAPES = {"clone", "contiguous", "flatten", "reshape"}
_BY_ROWS = {"linear", "matmul", "mm", "__matmul__"}

Multiply = Callable[..., Tensor]
"""It takes a product's function and its arguments, and may put it off in its turn."""


def rows_in(result: Result, index: tuple[Any, ...]) -> Tensor | None:
    """Their numbers. None unless `index` has a tensor, and takes rows that can be followed back."""
    if index and type(index[-1]) is slice and index[-1] == slice(None):
        index = index[:-1]
    tensors = [each for each in index if type(each) is Tensor]
    is_plain = {Tensor, slice, int}.issuperset(map(type, index))
    taken = len(index) + sum(each.dim() - 1 for each in tensors if each.dtype is torch.bool)
    if not (tensors and is_plain) or taken >= len(result.form.layout.shape):
        return None
    if not (result.form.is_wide and all(map(_follows_rows, leading_to([result])))):
        return None
    return _numbered(result.form.layout)[index]


def made_alone(result: Result, numbers: Tensor, multiply: Multiply) -> Tensor:
    """The rows with these numbers, made by the same calls."""
    known: dict[tuple[Result, int], tuple[Tensor, Tensor]] = {}

    def picked(result: Result, numbers: Tensor) -> Tensor:
        if (key := (result, id(numbers))) not in known:
            known[key] = numbers, rows_of(result.call, result, numbers)
        return known[key][1]

    def rows_of(call: DeferredCall, result: Result, numbers: Tensor) -> Tensor:
        if not call.read:
            source, *weights = call.operands({})
            with as_then(call.autocast, call.has_grad):
                rows = source.flatten(0, -2)[numbers]
            return replace(call, function=partial(multiply, call.function)).run([rows, *weights])[0]
        if Effect.MAPS not in call.effect:
            return picked(call.read[0], _origins(result)[numbers])
        *shape, _ = result.form.layout.shape
        ones, operands = (1,) * (len(shape) - 1), []
        for each in (leaf for leaf in call.leaves if type(leaf) in (Result, Held)):
            found = picked(each, numbers) if type(each) is Result else each.get()
            if type(each) is Held and found.dim() > 1:
                found = found.expand(*shape, -1)[torch.unravel_index(numbers, shape)]
            operands.append(found.view(*ones, *found.shape) if found.dim() > 1 else found)
        made = call.run(operands)[0]
        return made.view(made.shape[-2:])

    for call in leading_to([result]):
        call.was_tiled = True
    return picked(result, numbers.flatten()).view(*numbers.shape, result.form.layout.shape[-1])


def _numbered(layout: Layout) -> Tensor:
    shape = layout.shape[:-1]
    return torch.arange(math.prod(shape), device=layout.device).view(shape)


def _follows_rows(call: DeferredCall) -> bool:
    name, read = getattr(call.function, "__name__", ""), call.read
    if call.hooks or not all(each.form.is_wide for each in read):
        return False
    if not read:
        held = [each.tensor for each in call.leaves if type(each) is Held]
        return name in _BY_ROWS and all(each.dim() <= 2 for each in held[1:])
    shapes = {each.form.layout.shape for each in (*read, *call.results)}
    if Effect.MAPS in call.effect:
        is_alone = call.effect in Effect.MAPS | Effect.COPIES
        return is_alone and len(shapes) == len(call.forms) == 1
    old = read[0].form.layout
    has_rows = all(len(each) > 1 and each[-1] == old.shape[-1] for each in shapes)
    is_plain = read == call.leaves[:1] and call.has_grad == read[0].call.has_grad
    if not (has_rows and is_plain) or Effect.OTHER in call.effect:
        return False
    if Effect.COPIES in call.effect:
        return name in _RESHAPES
    layouts = [old._replace(offset=0), *(each.layout for each in call.forms)]
    steps = (step for each in layouts for step in (*each.stride[:-1], each.offset))
    is_by_rows = all(each.stride[-1] == 1 for each in layouts) and 0 not in old.stride
    return is_by_rows and not any(each % old.shape[-1] for each in steps)


def _origins(made: Result) -> Tensor:
    """For each row of a view or a reshaped copy, its number in the call's input."""
    old, new = made.call.read[0].form.layout, made.form.layout
    numbers, width = _numbered(old), old.shape[-1]
    if Effect.COPIES in made.call.effect:
        return numbers.flatten()
    laid = numbers.new_empty_strided(numbers.shape, [each // width for each in old.stride[:-1]])
    strides = [each // width for each in new.stride[:-1]]
    return laid.copy_(numbers).as_strided(new.shape[:-1], strides, new.offset // width).flatten()
