"""`mark_checkpoint`: the user's own word on what forward keeps."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import torch

from ..errors import InputError
from ..ir import leaves

T = TypeVar("T")

listener: ContextVar[Callable[[torch.Tensor], None] | None] = ContextVar("marks", default=None)
"""Set during capture, to be told of each marked tensor."""


def record_if_traced(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Under `symbolic_trace`, which also loads pickled graphs, make the call one node."""
    for leaf in leaves(args):
        if isinstance(leaf, torch.fx.Proxy):
            return leaf.tracer.create_proxy("call_function", function, args, kwargs)
    return None


def mark_checkpoint(x: T) -> T:
    """Return `x`, a tensor or a tuple of them, and tell `solve` to keep it for backward.

    Under `solver="marks"`, backward recomputes everything else from the marked values.
    """
    if (marked := record_if_traced(mark_checkpoint, x)) is not None:
        return marked if isinstance(x, torch.fx.Proxy) else x
    for item in (each for each in leaves(x) if each is not None):
        if not isinstance(item, torch.Tensor):
            raise InputError(
                f"mark_checkpoint takes a tensor or a tuple of them, not {type(item).__name__}"
            )
        if not torch.compiler.is_dynamo_compiling() and (notify := listener.get()):
            notify(item)
    return x


torch.fx.node.has_side_effect(mark_checkpoint)
