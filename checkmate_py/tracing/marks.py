"""`mark_checkpoint`: the user's own word on what forward keeps."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

import torch

from ..errors import InputError
from ..ir import leaves

T = TypeVar("T")

listener: ContextVar[Callable[[torch.Tensor], None] | None] = ContextVar("marks", default=None)
"""Set during capture, to be told of each marked tensor."""


def mark_checkpoint(x: T) -> T:
    """Return `x`, a tensor or a tuple of them, and tell `solve` to keep it for backward.

    Under `solver="marks"`, backward recomputes everything else from the marked values.
    """
    items = [item for item in leaves(x) if item is not None]
    for item in items:
        if isinstance(item, torch.fx.Proxy):
            marked = item.tracer.create_proxy("call_function", mark_checkpoint, (x,), {})
            if isinstance(x, torch.fx.Proxy):
                return marked  # type: ignore[return-value]
            return x
    for item in items:
        if not isinstance(item, torch.Tensor):
            raise InputError(
                f"mark_checkpoint takes a tensor or a tuple of them, not {type(item).__name__}"
            )
        if not torch.compiler.is_dynamo_compiling() and (notify := listener.get()):
            notify(item)
    return x


torch.fx.node.has_side_effect(mark_checkpoint)
