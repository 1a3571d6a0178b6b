"""Pick some rows of a deferred tensor, as `logits[mask]` does, by picking them of its source.

A row lies along the last dimension. Each is followed back by its number, through views and through
calls that treat rows alone, to the product that made it.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .calls import DeferredCall, Effect, Result, as_then, leading_to
from .operands import Held

_RESHAPES = {"clone", "contiguous", "flatten", "reshape"}


class Picked(NamedTuple):
    """Some rows of `result`, by their `numbers` in the `product`. The `maps` have changed them."""

    result: Result
    numbers: Tensor
    product: DeferredCall
    maps: list[DeferredCall]


def rows_of(result: Result, index: Any) -> Picked | None:
    """None unless `index` has a tensor, and takes whole rows that can be followed back."""
    parts = index if type(index) is tuple else (index,)
    if parts and type(parts[-1]) is slice and parts[-1] == slice(None):
        parts = parts[:-1]
    tensors = [each for each in parts if type(each) is Tensor]
    is_plain = {Tensor, slice, int}.issuperset(map(type, parts))
    taken = len(parts) + sum(each.dim() - 1 for each in tensors if each.dtype is torch.bool)
    if not (tensors and is_plain) or taken >= len(result.form.layout.shape):
        return None
    product, *later = chain = leading_to([result])
    if not (result.form.is_wide and _is_a_product(product) and all(map(_follows_rows, later))):
        return None
    if any(each.hooks for each in chain):
        return None
    (*shape, _), _, _, _, device = product.forms[0].layout
    numbers = torch.arange(math.prod(shape), device=device).view(shape)
    for made in [*(each.read[0] for each in later), result][1:]:
        if (found := _after(made, numbers)) is None:
            return None
        numbers = found
    maps = [each for each in later if Effect.MAPS in each.effect]
    return Picked(result, numbers[parts], product, maps)


def made_alone(picked: Picked, multiply: Callable[..., Tensor]) -> Tensor:
    """`multiply` takes the product's function and its arguments, and may put it off in its turn."""
    result, numbers, product, maps = picked
    source, *weights = product.operands({})
    with as_then(product.autocast, product.has_grad):
        rows = source.flatten(0, -2)[numbers.flatten()]
    (made,) = replace(product, function=partial(multiply, product.function)).run([rows, *weights])
    for call in maps:
        ones = (1,) * (len(call.forms[0].layout.shape) - 2)
        others = (each.get() for each in call.leaves if type(each) is Held)
        (made,) = call.run([made.view(*ones, *made.shape[-2:]), *others])
    for call in leading_to([result]):
        call.was_tiled = True
    return made.view(*numbers.shape, made.shape[-1])


def _is_a_product(call: DeferredCall) -> bool:
    """One of a batch of rows and a matrix."""
    held = [each.tensor for each in call.leaves if type(each) is Held]
    return not call.read and all(each.dim() <= 2 for each in held[1:])


def _follows_rows(call: DeferredCall) -> bool:
    first = call.leaves[0]
    if call.read != [first] or any(type(e) is Held and e.tensor.dim() > 1 for e in call.leaves):
        return False
    shape = first.form.layout.shape
    if Effect.MAPS in call.effect:
        is_alone = call.effect in Effect.MAPS | Effect.COPIES
        return is_alone and [each.layout.shape for each in call.forms] == [shape]
    has_rows = all(len(e.layout.shape) > 1 and e.layout.shape[-1] == shape[-1] for e in call.forms)
    return has_rows and Effect.OTHER not in call.effect and call.has_grad == first.call.has_grad


def _after(made: Result, numbers: Tensor) -> Tensor | None:
    """The numbers of the rows of a result, given those of its call's input."""
    call, old, new = made.call, made.call.read[0].form.layout, made.form.layout
    if Effect.MAPS in call.effect:
        return numbers
    if Effect.COPIES in call.effect:
        is_reshaped = getattr(call.function, "__name__", "") in _RESHAPES
        return numbers.reshape(new.shape[:-1]) if is_reshaped else None
    width = old.shape[-1]
    steps = [*old.stride[:-1], *new.stride[:-1], new.offset]
    is_by_rows = old.stride[-1] == new.stride[-1] == 1
    if not is_by_rows or any(each % width for each in steps) or 0 in old.stride:
        return None
    laid = numbers.new_empty_strided(numbers.shape, [e // width for e in old.stride[:-1]])
    strides = [each // width for each in new.stride[:-1]]
    return laid.copy_(numbers).as_strided(new.shape[:-1], strides, new.offset // width)
