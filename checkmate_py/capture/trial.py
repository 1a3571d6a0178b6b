"""Run a module's real forward and backward once, and leave no trace.

That is how an example gives a live plan. The trial is `Stopped` before anything that it
could not undo.
"""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .. import _torch
from ..errors import UnsupportedError
from ..guards.audit import Stopped
from ..guards.listening import Listener
from ..guards.state import Watcher
from ..ir import operators, streams
from ..ir.descriptions import describe
from ..tracing.dry_run import new_tensors
from ..tracing.patching import patched, unpatched
from ..tracing.restoring import fresh_call, untouched
from ..tracing.results import Wanted, only
from ..tracing.tensors import has_storage, whole_storage
from ..tracing.tree import flatten, generators_in, loss_of, unflatten
from .auditor import Auditor
from .formulas import nodes_behind
from .sandbox import BEYOND_OPERATORS, ONE_AT_A_TIME, reported_reads
from .trace import check_module

_ONLY_READ = (Tensor.tolist, Tensor.__repr__, Tensor.grad.__get__)  # type: ignore[union-attr]
_SET_FLAG = (Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]


def try_step(
    module: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    around: Callable[[], contextlib.AbstractContextManager[Any]],
    wanted: Wanted | None,
) -> None:
    """Forward runs inside `around()`, and backward starts from the `wanted` results."""
    tensors = [*module.parameters(), *module.buffers(), *flatten((args, kwargs))[0]]
    if any(nn.parameter.is_lazy(each) or not _torch.is_ordinary(each) for each in tensors):
        return
    with contextlib.suppress(Stopped, UnsupportedError):
        check_module(module)
        with contextlib.ExitStack() as stack:
            stack.enter_context(ONE_AT_A_TIME)
            stack.enter_context(_torch.versions_preserved(tensors))
            first_node = _torch.next_node_number()
            found, spec = flatten(fresh_call(args, kwargs))
            copies: list[Any] = []
            call = unflatten(spec, found, copies)
            stack.enter_context(untouched(module, generators_in(spec)))
            watcher = Watcher(module, streams.copy_too)
            stack.callback(watcher.undo)
            stack.enter_context(torch.enable_grad())
            stack.enter_context(_Undoing(stack))
            auditor = Auditor(listener := Listener(), (watcher, watcher), careful=True)
            audited = auditor.forward(call, copies)
            with around(), patched(reported_reads(watcher, listener)), _Stopping(stack), audited:
                result = only(module.forward(*call[0], **call[1]), wanted)
            outputs = tracked_outputs(result)
            del result
            _differentiate(outputs, range(first_node, _torch.next_node_number()), auditor, stack)


def tracked_outputs(result: Any) -> list[Tensor]:
    """Where backward starts: at the result's loss if it has one, or else at all of it."""
    return _tracked(loss_of(result)) or _tracked(result)


def _tracked(value: Any) -> list[Tensor]:
    return [each for each in flatten(value)[0] if each.grad_fn is not None]


def _differentiate(
    outputs: list[Tensor], own: range, auditor: Auditor, stack: contextlib.ExitStack
) -> None:
    """Only the nodes with these numbers are the trial's `own`. To run one of the user's would free
    its tensors, and call its hooks."""
    nodes = nodes_behind(each.grad_fn for each in outputs)
    weights = [each.variable for each in nodes if hasattr(each, "variable")]
    inner = (each for each in nodes if not hasattr(each, "variable"))
    is_own = all(_torch.node_number(each) in own for each in inner)
    if not weights or not is_own or _torch.any_gradient_hooks(weights):
        return
    del nodes
    for weight in weights:  # a custom backward may set it
        stack.callback(setattr, weight, "grad", weight.grad)
    given = list(map(torch.ones_like, outputs))
    on_this_thread = torch.autograd.set_multithreading_enabled(False)
    with on_this_thread, _torch.autocast_off(), auditor.backward():
        torch.autograd.grad(outputs, weights, given, allow_unused=True)


class _Stopping(TorchFunctionMode):
    """Stops a trial at a function that it could not undo, and has `requires_grad` put back."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        super().__init__()
        self._stack = stack

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        if unpatched(func) in BEYOND_OPERATORS and func not in _ONLY_READ:
            raise Stopped(func)
        if func in _SET_FLAG:
            self._stack.callback(_put_flag, weakref.ref(args[0]), args[0].requires_grad)
        return func(*args, **kwargs or {})


def _put_flag(known: weakref.ref[Tensor], flag: bool) -> None:
    if (tensor := known()) is not None and tensor.is_leaf:
        tensor.requires_grad_(flag)


class _Undoing(_torch.TorchDispatchMode):
    """Has `stack` put back whatever an operator writes into a storage that was there before."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        super().__init__()
        self._stack = stack
        self._safe: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        known = describe(op)
        if known.has_hidden_state or not (known.is_pure or op.namespace in ("prim", "profiler")):
            raise Stopped(op)
        for tensor in operators.written_arguments(op, args, kwargs):
            if not has_storage(tensor) or tensor.untyped_storage() not in self._safe:
                if not has_storage(tensor) or torch.Tag.inplace_view in op.tags:
                    raise Stopped(op)
                self._safe.add(tensor.untyped_storage())
                whole = whole_storage(tensor.data)
                self._stack.callback(whole.copy_, whole.to("cpu", copy=True))
        result = op(*args, **kwargs)
        is_lift = op is torch.ops.aten.lift_fresh.default
        made = [result] if is_lift else new_tensors(args, kwargs, result)
        self._safe.update(each.untyped_storage() for each in filter(has_storage, made))
        return result
