"""Decide, for each function that is given a deferred tensor, whether that too is put off."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..deferred import calls, picking, tensor
from ..deferred.calls import OnACopy, Result
from ..deferred.tensor import Deferred, is_deferred, result_of
from ..errors import UnsupportedError
from ..tracing.refusal import users_line
from . import forcing, products
from .putting_off import is_plain, put_off
from .survey import is_fsdp_at_work
from .tape import Tape
from .watching import forward_tape

_TAKE_A_FORM = {Tensor.to, Tensor.type_as, Tensor.view_as, Tensor.reshape_as, Tensor.expand_as}
_REGISTER_HOOK = Tensor.register_hook  # a limit patches it
_WATCH_A_GRADIENT = {_REGISTER_HOOK, Tensor.retain_grad, torch.autograd.grad}
_NEVER_PUT_OFF = {
    *_WATCH_A_GRADIENT,
    *(Tensor.backward, torch.autograd.backward, Tensor.requires_grad_, Tensor.detach_),
    *(Tensor.data.__get__, Tensor.__deepcopy__, Tensor.__reduce_ex__, Tensor.share_memory_),  # type: ignore[attr-defined]
}
_ONLY_READ = {"item", "tolist", "cpu", "to", "__repr__", "__format__", "__float__", "__bool__"}
_EDITS = {
    "__setitem__",
    *(f"__i{each}__" for each in ("add", "sub", "mul", "truediv", "div", "pow")),
}


def _handle(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    deferred = [each for each in _torch.tree_leaves((args, kwargs)) if is_deferred(each)]
    results, name = list(map(result_of, deferred)), getattr(function, "__name__", "")
    if not deferred:  # it is in a container that only torch looks into
        with _torch.function_modes_off():
            return function(*args, **kwargs)
    is_first = bool(args) and is_deferred(args[0])
    if function in _TAKE_A_FORM and not is_first:
        return function(*map(_of_its_form, args), **kwargs)
    if name.startswith("new_") and is_first:
        make_real((args[1:], kwargs), name)
        return function(_of_its_form(args[0]), *args[1:], **kwargs)
    if function is _REGISTER_HOOK and results[0].form.is_wide and is_fsdp_at_work():
        results[0].call.hooks.append(args[1])
        return None
    if function in _WATCH_A_GRADIENT and any(e.form.is_wide and e.call.was_tiled for e in results):
        raise UnsupportedError(
            "the gradient of a tensor that was too large for the budget is asked for after its loss"
            f" has run in tiles{users_line()}. Ask before the loss, and raise the budget"
        )
    if function not in _NEVER_PUT_OFF and _is_torchs(function) and forcing.may_put_off():
        with contextlib.ExitStack() as stack:
            if torch.is_inference_mode_enabled():
                stack.enter_context(torch.inference_mode(False))
                stack.enter_context(torch.no_grad())
            if (made := _without_making(function, args, kwargs, results)) is not NotImplemented:
                return made
    is_a_piece = results[0].form.is_wide and forcing.is_small(results[0])
    if name in _ONLY_READ and is_first and len(results) == 1 and is_a_piece:
        args = (args[0].clone(), *args[1:])  # the rest of its storage need not be made
        results = [result_of(args[0])] if is_deferred(args[0]) else []
    forcing.make_real(results, name)
    return function(*args, **kwargs)


def _without_making(function: Any, args: Any, kwargs: Any, results: list[Result]) -> Any:
    """NotImplemented if the call needs real tensors."""
    call, name = (
        max((each.call for each in results), key=lambda each: each.width),
        function.__name__,
    )
    is_first = bool(args) and is_deferred(args[0])
    if name in _EDITS or (name.endswith("_") and not name.startswith("_")):
        may_record = torch.is_grad_enabled() or not (is_first and args[0].requires_grad)
        if not (is_first and may_record and _is_alone(results[0])):
            return NotImplemented
        made = put_off(OnACopy(function), args, kwargs, call.width, call.enter)
        if made is NotImplemented or not is_deferred(args[0]):
            return NotImplemented
        tensor.turn_into(args[0], made)
        return None if name == "__setitem__" else args[0]
    if name == "broadcast_tensors" and all(isinstance(each, Tensor) for each in args):
        shape = torch.broadcast_shapes(*(each.shape for each in args))
        return tuple(each if each.shape == shape else each.expand(shape) for each in args)
    if name in ("__getitem__", "masked_select") and is_first and len(args) == 2:
        picked = (_picked if name == "__getitem__" else _selected)(args[0], args[1])
        if picked is not NotImplemented:
            return picked
    return put_off(function, args, kwargs, call.width, call.enter)


def _picked(logits: Tensor, index: Any) -> Any:
    """`logits[mask]` as the logits of those rows alone, where the whole would not fit. So is
    `logits[rows, labels]`, with a gather."""
    result, parts = result_of(logits), index if type(index) is tuple else (index,)
    if (tape := forward_tape()) is None:
        return NotImplemented
    parts = tuple(torch.tensor(e, device=logits.device) if type(e) is range else e for e in parts)
    columns = None
    if len(parts) == logits.dim() and all(is_plain(e) and e.dtype is torch.int64 for e in parts):
        *rows, columns = torch.broadcast_tensors(*(each.to(logits.device) for each in parts))
        parts = tuple(rows)
    if (numbers := picking.rows_in(result, parts)) is None:
        return NotImplemented
    whole_bytes, layout = calls.least_bytes(calls.related([result])), result.form.layout
    picked_bytes = numbers.numel() * layout.shape[-1] * layout.dtype.itemsize
    least_bytes = max(whole_bytes, 2 * layout.nbytes) + picked_bytes
    if not (result.call.was_tiled or forcing.is_too_much(tape, least_bytes)):
        return NotImplemented
    made = picking.made_alone(result, numbers, products.multiply)
    tape.contents.step.is_exact = False
    if columns is None:
        return made
    columns = columns.where(columns >= 0, columns + layout.shape[-1])
    return made.gather(-1, columns.unsqueeze(-1)).squeeze(-1)


def _selected(logits: Tensor, mask: Any) -> Any:
    """`masked_select`, by a mask that takes whole rows."""
    if not (is_plain(mask) and mask.dtype is torch.bool and 0 < mask.dim() <= logits.dim()):
        return NotImplemented
    if mask.shape[-1] > 1 and mask.stride(-1):
        return NotImplemented
    rows = _picked(logits, mask[..., 0].expand(logits.shape[:-1]))
    return rows if rows is NotImplemented else rows.flatten()


def _is_torchs(function: Any) -> bool:
    home = getattr(function, "__module__", None) or "torch"
    return home.partition(".")[0] == "torch" and not home.startswith("torch.distributed")


def _is_alone(result: Result) -> bool:
    """Whether no other tensor would show an edit of it."""
    views = (each for each in calls.held_results() if each.form.storage is result.form.storage)
    return list(views) == [result]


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


def make_real_if_it_fits(tape: Tape, tensors: list[Tensor]) -> bool:
    """For compiled code, which holds at least each of them and its gradient."""
    results = [result_of(each) for each in tensors if is_deferred(each)]
    if results and forcing.is_too_much(tape, 2 * calls.least_bytes(results)):
        return False
    make_real(tensors, "compiled code")
    return True


def round_ddps_sink(apply: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """DDP passes a model's outputs through a function that only notes the start of backward."""
    is_wide = [is_deferred(each) and result_of(each).form.is_wide for each in args]
    given = [None if skips else each for each, skips in zip(args, is_wide, strict=True)]
    make_real(given, "DDP")
    rows = zip(args[1:], apply(*given), is_wide[1:], strict=True)
    return tuple(own if skips else passed for own, passed, skips in rows)


Deferred.handle, Deferred.make_real = staticmethod(_handle), staticmethod(make_real)
