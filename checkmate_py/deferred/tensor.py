"""The tensor that a deferred call returns. It has no storage until it turns into the real one."""

import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from .. import _torch
from ..errors import UnsupportedError
from ..ir import map_leaves, operators
from ..tracing.patching import unpatched
from . import calls
from .calls import DeferredCall, Result
from .operands import Held

_RESULT = "_checkmate_result"
_ATTRIBUTES = (
    "shape ndim dtype device layout requires_grad grad_fn is_leaf output_nr retains_grad itemsize"
    " nbytes is_cpu is_cuda is_meta is_mps is_xpu is_sparse is_sparse_csr is_nested is_quantized"
    " is_mkldnn _version"
)
_METHODS = (
    "size dim ndimension numel nelement stride storage_offset is_contiguous element_size get_device"
    " is_floating_point is_complex is_conj is_neg is_signed is_inference __len__ __hash__ __dir__"
)
_ONLY_DESCRIBE = {
    *(getattr(Tensor, name).__get__ for name in _ATTRIBUTES.split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
    *(torch.numel, torch.is_floating_point, torch.is_complex, torch.result_type),
}


class Deferred(Tensor):
    """Torch's functions go to `handle`. Code that goes round those, such as a custom autograd
    function, still gets the right values and gradients, from whole tensors."""

    handle: ClassVar[Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]]
    make_real: ClassVar[Callable[[Any, str], None]]

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _ONLY_DESCRIBE:
            with _torch.function_modes_off():
                return func(*args, **kwargs or {})
        return cls.handle(unpatched(func), args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if any(map(is_deferred, operators.written_arguments(op, args, kwargs or {}))):
            raise UnsupportedError(
                "native code edits a tensor that was too large for the budget, and so has not been"
                " made. Give it a clone, or raise the budget"
            )
        args, kwargs = map_leaves(_value, (args, kwargs or {}))
        return op(*args, **kwargs)


def is_deferred(value: Any) -> bool:
    return type(value) is Deferred


def result_of(tensor: Tensor) -> Result:
    result: Result = vars(tensor)[_RESULT]
    return result


def _value(leaf: Any) -> Any:
    if not is_deferred(leaf):
        return leaf
    if not result_of(leaf).form.is_wide:
        Deferred.make_real(leaf, "native code")
        return leaf.detach()
    with torch.no_grad():
        return calls.computed([result_of(leaf)], {})[result_of(leaf)]


class _Whole(torch.autograd.Function):
    """Gives the deferred results of a call. Its backward runs that call, with no tiles."""

    @staticmethod
    def forward(ctx: Any, call: DeferredCall, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.call, made = call, []
        for form in call.forms:
            made.append(_torch.without_storage(Deferred, *form.layout))
            if not form.requires_grad:
                ctx.mark_non_differentiable(made[-1])
        ctx.set_materialize_grads(False)
        return (*made,)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        call, needs = ctx.call, ctx.needs_input_grad[1:]
        pairs = zip(call.operands(calls.computed(call.read, {})), needs, strict=True)
        given = [each.detach().requires_grad_(is_needed) for each, is_needed in pairs]
        with torch.enable_grad():
            made = call.run(given)
        rows = [(a, b) for a, b in zip(made, gradients, strict=True) if b is not None]
        wanted = [each for each in given if each.requires_grad]
        outputs, arrived = [a for a, _ in rows], [b for _, b in rows]
        found = iter(
            torch.autograd.grad(outputs, wanted, arrived, allow_unused=True) if rows else ()
        )
        return None, *(next(found, None) if is_needed else None for is_needed in needs)


_apply_whole = _torch.bare_apply(_Whole)


def tensors_for(call: DeferredCall, given: list[Any]) -> list[Tensor]:
    """`given` are the call's leaves, with the deferred tensors themselves."""
    pairs = zip(call.leaves, given, strict=True)
    tensors = [a.tensor if type(a) is Held else b for a, b in pairs if type(a) in (Held, Result)]
    with _torch.function_modes_off():
        made = list(_apply_whole(call, *tensors))
    for result, tensor in zip(call.results, made, strict=True):
        vars(tensor)[_RESULT] = result
    call.tensors = list(map(weakref.ref, made))
    calls.living.add(call)
    return made


def turn_into(tensor: Tensor, other: Tensor) -> None:
    """The object that the user holds becomes `other`, which is real or deferred, and is used up."""
    call, place = old = vars(tensor).pop(_RESULT)
    call.tensors[place] = None
    if is_deferred(other):
        call, place = vars(tensor)[_RESULT] = result_of(other)
        call.tensors[place] = weakref.ref(tensor)
    _torch.swap(tensor, other)
    vars(other)[_RESULT] = old  # autograd may still hold what it now is
