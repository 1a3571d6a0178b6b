"""Put off a product whose result is too large for the budget, and all that then reads it."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from ..deferred import calls, picking, tensor
from ..deferred.calls import DeferredCall, OnACopy, Result
from ..deferred.foreseeing import foresee, is_constant
from ..deferred.operands import Held
from ..deferred.tensor import Deferred, is_deferred, result_of
from ..errors import UnsupportedError
from ..tracing.patching import Patches, unpatched
from ..tracing.refusal import users_line
from . import forcing
from .keys import is_ordinary
from .survey import is_fsdp_at_work
from .tape import Tape
from .watching import forward_tape

_WIDE, _HEAD = 2.5, 8  # times as many columns as its input has
_COPIES = 3  # in the backward of any nonlinear reader: its input or result, and two gradients
_COPIES_IN_A_LOSS = 8  # in float32, as with a teacher's logits; the calls that follow decide
_MOST_CALLS = 64
_MATRIX_PRODUCTS = (torch, "matmul"), (torch, "mm"), (Tensor, "matmul"), (Tensor, "__matmul__")
_TAKE_A_FORM = {Tensor.to, Tensor.type_as, Tensor.view_as, Tensor.reshape_as, Tensor.expand_as}
_REGISTER_HOOK = Tensor.register_hook  # a limit patches it
_WATCH_A_GRADIENT = {_REGISTER_HOOK, Tensor.retain_grad, torch.autograd.grad}
_NEVER_PUT_OFF = {
    *_WATCH_A_GRADIENT,
    *(Tensor.backward, torch.autograd.backward, Tensor.requires_grad_, Tensor.detach_),
    *(Tensor.data.__get__, Tensor.__deepcopy__, Tensor.__reduce_ex__, Tensor.share_memory_),  # type: ignore[attr-defined]
}
_EDITS = {
    *(f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "div", "pow")),
    *(
        "add_",
        "sub_",
        "mul_",
        "div_",
        "neg_",
        "exp_",
        "log_",
        "tanh_",
        "sigmoid_",
        "relu_",
        "clamp_",
    ),
    *("masked_fill_", "__setitem__"),
}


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


def _multiply(is_linear: bool, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) > 1 and (tape := forward_tape()) and tape.survey is None:
        with _torch.function_modes_off():
            count = _count_if_wide(tape, args[0], args[1], is_linear)
        if count and _may_begin(tape):
            made = _put_off(function, args, kwargs, count, tape.enter)
            if made is not NotImplemented:
                return made
    return function(*args, **kwargs)


def _count_if_wide(tape: Tape, left: Any, right: Any, is_linear: bool) -> int:
    if not (_is_plain(left) and _is_plain(right)) or min(left.dim(), right.dim()) < 2:
        return 0
    inner, columns = left.shape[-1], right.shape[-2 if is_linear else -1]
    count = left.numel() // max(inner, 1) * columns
    itemsize = 2 if torch.is_autocast_enabled(left.device.type) else left.itemsize
    is_counted = left.is_cuda == tape.ledger.on_card or left.is_cuda
    return (
        count if is_counted and is_too_wide(tape, count, itemsize, columns / max(inner, 1)) else 0
    )


def _is_plain(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and is_ordinary(value)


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


def _put_off(function: Any, args: Any, kwargs: Any, width: int, enter: Any) -> Any:
    """NotImplemented if the call must run now."""
    given, spec = _torch.tree_flatten((args, kwargs))
    if not all(is_deferred(each) or _is_plain(each) or is_constant(each) for each in given):
        return NotImplemented
    read = [result_of(each) if is_deferred(each) else each for each in given]
    if (seen := foresee(function, spec, read, width)) is None:
        return NotImplemented
    if seen.same:
        return given[seen.same[0]] if isinstance(seen.result, Tensor) else NotImplemented
    leaves = [_held(each) if isinstance(each, Tensor) else each for each in read]
    call = DeferredCall(
        function, spec, leaves, seen.forms, width, enter, seen.obstacle, seen.effect
    )
    made = tensor.tensors_for(call, given)
    if (tape := forward_tape()) is not None:
        tape.deferred.add(call)
    result = _torch.tree_unflatten(made, _torch.tree_flatten(seen.result)[1])
    narrow = [each for each in call.results if not each.form.is_wide]
    is_long = len(calls.leading_to(call.results)) > _MOST_CALLS
    # What a product makes is the stream of a network, which would draw all the rest in.
    if narrow and (seen.multiplies or is_long or tape is None):
        forcing.force(narrow)
    return result


def _held(real: Tensor) -> Held:
    """NumPy or another process may refill one that is not torch's own, with no word to us."""
    held = Held(real)
    if not real.untyped_storage().resizable() and not held.is_weight:
        held.copy(Tensor.clone)
    return held


def _handle(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    deferred = [each for each in _torch.tree_leaves((args, kwargs)) if is_deferred(each)]
    results, name = list(map(result_of, deferred)), getattr(function, "__name__", "")
    if not deferred:  # it is in a container that only torch looks into
        with _torch.function_modes_off():
            return function(*args, **kwargs)
    call = max((each.call for each in results), key=lambda each: each.width)
    is_first = bool(args) and is_deferred(args[0])
    if (function in _TAKE_A_FORM and not is_first) or (name.startswith("new_") and is_first):
        return function(*map(_of_its_form, args), **kwargs)
    if function is _REGISTER_HOOK and results[0].form.is_wide and is_fsdp_at_work():
        results[0].call.hooks.append(args[1])
        return None
    if function in _WATCH_A_GRADIENT and any(e.form.is_wide and e.call.was_tiled for e in results):
        raise UnsupportedError(
            "the gradient of a tensor that was too large for the budget is asked for after its loss"
            f" has run in tiles{users_line()}. Ask before the loss, and raise the budget"
        )
    made = NotImplemented
    if function not in _NEVER_PUT_OFF and _is_torchs(function) and forcing.may_put_off():
        if name not in _EDITS:
            if function is Tensor.__getitem__ and is_first:
                made = _picked(results[0], args[1])
            if made is NotImplemented:
                made = _put_off(function, args, kwargs, call.width, call.enter)
        elif is_first and _is_alone(results[0]) and torch.is_grad_enabled() == call.has_grad:
            made = _put_off(OnACopy(function), args, kwargs, call.width, call.enter)
            if made is not NotImplemented:
                tensor.turn_into(args[0], made)
                return None if name == "__setitem__" else args[0]
    if made is not NotImplemented:
        return made
    forcing.make_real(results, name)
    return function(*args, **kwargs)


def _picked(result: Result, index: Any) -> Any:
    """`logits[mask]` as the logits of those rows alone, where the whole would not fit."""
    tape = forward_tape()
    if tape is None or (found := picking.rows_of(result, index)) is None:
        return NotImplemented
    whole_bytes, layout = calls.least_bytes(calls.related([result])), result.form.layout
    picked_bytes = found.numbers.numel() * layout.shape[-1] * layout.dtype.itemsize
    if not forcing.is_too_much(tape, max(whole_bytes, 2 * layout.nbytes) + picked_bytes):
        return NotImplemented
    is_linear = found.product.function is unpatched(torch.nn.functional.linear)
    return picking.made_alone(found, partial(_multiply, is_linear))


def _is_torchs(function: Any) -> bool:
    home = getattr(function, "__module__", None) or "torch"
    return home.partition(".")[0] == "torch" and not home.startswith("torch.distributed")


def _is_alone(result: Result) -> bool:
    """Whether it is wide, and no other tensor would show an edit of it."""
    views = (each for each in calls.held_results() if each.form.storage is result.form.storage)
    return result.form.is_wide and list(views) == [result]


def _of_its_form(value: Any) -> Any:
    if not is_deferred(value):
        return value
    shape, _, _, dtype, device = result_of(value).form.layout
    return torch.empty((), dtype=dtype, device=device).expand(shape)


def are_among(value: Any) -> bool:
    """Whether there is a deferred tensor in these arguments."""
    return bool(calls.living) and any(map(is_deferred, _torch.tree_leaves(value)))


def make_real(value: Any, reader: str) -> None:
    """For a `reader` that is not one of torch's functions."""
    if calls.living and (found := [*filter(is_deferred, _torch.tree_leaves(value))]):
        forcing.make_real(list(map(result_of, found)), reader)


def has_wide_output(tape: Tape, layouts: list[Any], inputs: list[Tensor]) -> bool:
    """Whether a layer would make whole what its own Python could put off."""
    given = max((each.numel() for each in inputs), default=0) or 1
    counts = ((math.prod(each.shape), each.dtype.itemsize) for each in layouts)
    return any(n >= _HEAD * given and is_too_wide(tape, n, size, n / given) for n, size in counts)


Deferred.handle = staticmethod(_handle)

OF_PRODUCTS = Patches(
    (torch.nn.functional, "linear", partial(_multiply, True)),
    *((holder, name, partial(_multiply, False)) for holder, name in _MATRIX_PRODUCTS),
)
