"""Put one call off, and give deferred tensors in place of its results."""

from typing import Any

from torch import Tensor, nn

from .. import _torch
from ..deferred import calls, tensor
from ..deferred.calls import DeferredCall
from ..deferred.foreseeing import foresee, is_constant
from ..deferred.operands import Held
from ..deferred.tensor import is_deferred, result_of
from ..tracing.refusal import users_line
from . import forcing
from .keys import is_ordinary
from .watching import forward_tape

_MOST_CALLS = 64


def is_plain(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and is_ordinary(value)


def put_off(function: Any, args: Any, kwargs: Any, width: int, enter: Any) -> Any:
    """NotImplemented if the call must run now."""
    given, spec = _torch.tree_flatten((args, kwargs))
    if not all(is_deferred(each) or is_plain(each) or is_constant(each) for each in given):
        return NotImplemented
    read = [result_of(each) if is_deferred(each) else each for each in given]
    if (seen := foresee(function, spec, read, width)) is None:
        return NotImplemented
    if seen.same:
        return given[seen.same[0]] if isinstance(seen.result, Tensor) else NotImplemented
    leaves = [_held(each) if isinstance(each, Tensor) else each for each in read]
    notes = seen.obstacle, seen.effect, users_line()
    call = DeferredCall(function, spec, leaves, seen.forms, width, enter, *notes)
    made = tensor.tensors_for(call, given)
    if (tape := forward_tape()) is not None:
        tape.deferred.add(call)
    result = _torch.tree_unflatten(made, _torch.tree_flatten(seen.result)[1])
    narrow = [each for each in call.results if not each.form.is_wide]
    is_long = len(calls.leading_to(call.results)) > _MOST_CALLS
    # What a product makes is the stream of a network, which would draw all the rest in.
    if narrow and (seen.multiplies or is_long or tape is None):
        forcing.force(narrow)
    if tape is None:
        forcing.protect(call.results, None)
    return result


def _held(real: Tensor) -> Held:
    """NumPy or another process may refill one that is not torch's own, with no word to us."""
    held = Held(real)
    if not real.untyped_storage().resizable() and not held.is_weight:
        held.copy(Tensor.clone)
    return held
