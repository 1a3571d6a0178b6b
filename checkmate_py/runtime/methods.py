"""Notice when a method other than `forward` trains a module's weights outside its plan."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from ..capture.sandbox import capturing
from ..errors import BudgetWarning
from ..live.watching import is_live
from ..notices import Notice, Warner

_FEW_NODES = 8  # a method that returns no tensor, and makes fewer, is not running the model

# While such a method runs: the numbers of the autograd nodes that it need not answer for.
_spans: ContextVar[list[range] | None] = ContextVar("spans", default=None)
_NOTHING_TO_NOTE = contextlib.nullcontext()


def accounted() -> contextlib.AbstractContextManager[None]:
    """Stand round code that is planned, or that has been warned of."""
    spans = _spans.get()
    return _NOTHING_TO_NOTE if spans is None else _noted(spans)


@contextlib.contextmanager
def _noted(spans: list[range]) -> Iterator[None]:
    first, token = _torch.next_node_number(), _spans.set(None)
    try:
        yield
    finally:
        _spans.reset(token)
        spans.append(range(first, _torch.next_node_number()))


def watched_methods(base: type, original: Callable[[Any], nn.Module]) -> dict[str, Any]:
    """The public methods that `base` adds to torch's own. `original` gives the plain module."""
    found = {}
    for name in dir(base):
        function = inspect.getattr_static(base, name, None)
        if inspect.isfunction(function) and name != "forward" and not name.startswith("_"):
            if _torch.is_fsdps(function.__module__):
                found[name] = _of_original(function, original)
            elif not function.__module__.startswith("torch.") and not hasattr(nn.Module, name):
                found[name] = _watched(function)
    return found


def _of_original(function: Any, original: Callable[[Any], nn.Module]) -> Any:
    """FSDP finds its state by the identity of the module that it was applied to."""

    @functools.wraps(function)
    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return function(original(self), *args, **kwargs)

    return method


def _watched(function: Any) -> Any:
    warner = Warner()

    @functools.wraps(function)
    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or torch.compiler.is_compiling():
            return function(self, *args, **kwargs)
        if is_live() or capturing():
            return function(self, *args, **kwargs)
        result, is_outside = _run_watched(self, lambda: function(self, *args, **kwargs))
        if is_outside:
            message = (
                f"checkmate_py: {function.__qualname__} uses the module's weights without going"
                " through forward, so that part is not planned and may be over the budget. Call it"
                " under checkmate_py.within(budget), which covers any code."
            )
            warner.warn(Notice(BudgetWarning, function.__qualname__, message))
        return result

    return method


def _run_watched(module: nn.Module, work: Callable[[], Any]) -> tuple[Any, bool]:
    """What `work` returns, and whether that comes from the module's weights by way of no plan."""
    first, spans = _torch.next_node_number(), list[range]()
    token = _spans.set(spans)
    try:
        result = work()
    finally:
        _spans.reset(token)
    made = range(first, _torch.next_node_number())
    is_outside = _trains_outside(module, result, made, spans)
    if (outer := _spans.get()) is not None:
        outer += [made] if is_outside else spans
    return result, is_outside


def _trains_outside(module: nn.Module, result: Any, made: range, planned: list[range]) -> bool:
    if len(made) == sum(map(len, planned)):
        return False
    pending = [each.grad_fn for each in _tensors(result) if each.grad_fn is not None]
    if not pending:
        return not planned and len(made) > _FEW_NODES
    weights, seen = functools.cache(lambda: set(map(id, module.parameters()))), set(pending)
    first = made.start  # the first node outside any plan, which may feed one
    for span in sorted(planned, key=lambda each: each.start):
        first = span.stop if first in span else first
    while pending:
        number = _torch.node_number(node := pending.pop())
        if first <= number < made.stop:
            following = {each for each, _ in node.next_functions if each is not None}
            leaves = (each.variable for each in following if hasattr(each, "variable"))
            is_planned = any(number in each for each in planned)
            if not is_planned and any(id(each) in weights() for each in leaves):
                return True
            following -= seen
            seen |= following
            pending += following
    return False


def _tensors(result: Any) -> list[Tensor]:
    """A VAE's `encode` may return a distribution, so objects are opened one level down."""
    leaves = _torch.tree_leaves(result)
    inside = (getattr(each, "__dict__", {}) for each in leaves if not isinstance(each, Tensor))
    with contextlib.suppress(RecursionError):  # an attribute may hold itself
        leaves += _torch.tree_leaves([list(each.values()) for each in inside])
    return [each for each in leaves if isinstance(each, Tensor)]
