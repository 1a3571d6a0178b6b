"""Notice a product whose result is too large for the budget, and put it off."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..tracing.patching import Patches, unpatched
from . import forcing, putting_off
from .putting_off import is_plain
from .tape import Tape
from .watching import forward_tape

_WIDE, _HEAD = 2.5, 8  # times as many elements as its input has
_COPIES = 3  # in the backward of any nonlinear reader: its input or result, and two gradients
_COPIES_IN_A_LOSS = 8  # in float32, as with a teacher's logits; the calls that follow decide

_Sized = tuple[Tensor, int] | None
"""A product's input, and how many elements its result has."""


def is_too_wide(tape: Tape, count: int, itemsize: int, ratio: float) -> bool:
    """Whether a result of `count` elements, `ratio` times as many as its input, is put off."""
    request, room_bytes = tape.profiles.planner.request, tape.enforcer.room_bytes()
    if ratio < _WIDE or request.exact or not tape.profiles.for_memory:
        return False
    if request.budget.is_min:
        return request.exact is False and ratio >= _HEAD
    if ratio >= _HEAD or request.known.needs_tiles:
        return _COPIES_IN_A_LOSS * count * max(itemsize, 4) > room_bytes
    return _COPIES * count * itemsize > room_bytes


def has_wide_output(tape: Tape, layouts: list[Any], inputs: list[Tensor]) -> bool:
    """Whether a layer would make whole what its own Python could put off."""
    given = max((each.numel() for each in inputs), default=0) or 1
    counts = ((math.prod(each.shape), each.dtype.itemsize) for each in layouts)
    return any(n >= _HEAD * given and is_too_wide(tape, n, size, n / given) for n, size in counts)


def _of_matrices(first: int, axis: int, args: tuple[Any, ...]) -> _Sized:
    """The second factor has the result's columns along `axis`."""
    pair = args[first : first + 2]
    if len(pair) < 2 or not all(is_plain(each) and each.dim() > 1 for each in pair):
        return None
    return pair[0], pair[0].numel() // max(pair[0].shape[-1], 1) * pair[1].shape[axis]


def _of_einsum(args: tuple[Any, ...]) -> _Sized:
    if len(args) != 3 or not isinstance(args[0], str) or not all(map(is_plain, args[1:])):
        return None
    given, _, made = args[0].replace(" ", "").partition("->")
    named = zip(given.split(","), args[1:], strict=False)
    sizes = {a: b for names, each in named for a, b in zip(names, each.shape, strict=False)}
    if "." in args[0] or not sizes.keys() >= set(made):
        return None
    return min(args[1:], key=Tensor.numel), math.prod(map(sizes.__getitem__, made))


def _multiply(size: Callable[[Any], _Sized], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (tape := forward_tape()) is not None and tape.survey is None and tape.may_defer:
        with _torch.function_modes_off():
            count = _count_if_wide(tape, size(args))
        if count and _may_begin(tape):
            made = putting_off.put_off(function, args, kwargs, count, tape.enter)
            if made is not NotImplemented:
                return made
    return function(*args, **kwargs)


def multiply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For a product of some rows and a matrix."""
    axis = -2 if function is unpatched(torch.nn.functional.linear) else -1
    return _multiply(partial(_of_matrices, 0, axis), function, *args, **kwargs)


def _count_if_wide(tape: Tape, sized: _Sized) -> int:
    if sized is None or (tape.ledger.on_card and not sized[0].is_cuda):
        return 0
    given, count = sized
    itemsize = 2 if torch.is_autocast_enabled(given.device.type) else given.itemsize
    return count if is_too_wide(tape, count, itemsize, count / max(given.numel(), 1)) else 0


def _may_begin(tape: Tape) -> bool:
    """A mode of the user's would see these calls late or not at all."""
    modes = (type(each).__name__ for each in _torch.function_mode_stack())
    return (
        all(each == "DeviceContext" for each in modes)
        and tape.profiles.for_graphs
        and not (tape.is_rerunning or tape.is_on_side_stream() or _torch.under_transform())
        and not (torch.is_inference_mode_enabled() or torch.is_anomaly_enabled())
        and (not torch.is_grad_enabled() or forcing.has_tapes_hooks())
    )


_PLAINLY = partial(_multiply, partial(_of_matrices, 0, -1))

PATCHES = Patches(
    (torch.nn.functional, "linear", partial(_multiply, partial(_of_matrices, 0, -2))),
    *((holder, name, _PLAINLY) for holder in (torch, Tensor) for name in ("matmul", "mm")),
    (Tensor, "__matmul__", _PLAINLY),
    (torch, "addmm", partial(_multiply, partial(_of_matrices, 1, -1))),
    (torch, "einsum", partial(_multiply, _of_einsum)),
)
