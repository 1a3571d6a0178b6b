"""Tell the module's own complaint about its inputs from a failure that only capture provokes.

An error from one of torch's functions is never taken on trust. That one call is made again on
real, made-up tensors, and the module is blamed only if the real function fails too.
"""

import sys
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import _torch
from ..errors import CheckmateError
from ..ir import leaves, map_leaves, streams
from ..ir.sizes import SYMBOLIC
from ..tracing.refusal import MOVE_IT_OUT, RejectedCallError, raised_by_us, refusal, users_line
from ..tracing.shapes_only import why_untried
from . import interrupts

_MOST_FILLED = 2**24  # elements; a larger tensor stays unwritten, and so takes no real memory


class Witness(TorchFunctionMode):
    """Sees each torch function that forward calls. Between two of them Ctrl-C is safe."""

    def __init__(self) -> None:
        super().__init__()
        # For each call that failed: its name, and what the real function says, if that fails too.
        self._failures: dict[BaseException, tuple[str, str | None]] = {}
        self._callers_error = sys.exception()  # if capture began inside an `except`

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and isinstance(args[0], Tensor):  # other calls may be restoring a mode
            interrupts.safe_point()
        kwargs = kwargs or {}
        try:
            return func(*args, **kwargs)
        except Exception as error:
            if not isinstance(error, CheckmateError) and func is not torch.autograd.grad:
                name = getattr(func, "__name__", str(func))
                self._failures[error] = name, _real_complaint(func, args, kwargs)
            raise

    def explain(self, error: Exception) -> CheckmateError:
        """Forward may have caught an error and raised its own, so the causes are judged too."""
        for each in _with_causes(error, self._callers_error):
            if cause := self._our_failure(each):
                return refusal(f"{cause} ({_text(each)})", MOVE_IT_OUT, error)
            if each in self._failures:
                break
        text = self._failures[error][1] if error in self._failures else _text(error)
        return RejectedCallError(
            f"the module rejects these inputs with {text}{users_line(error)}."
            " Give inputs on which it runs, in the order and form that its forward takes."
        )

    def _our_failure(self, error: BaseException) -> str | None:
        name, complaint = self._failures.get(error, (None, None))
        # Torch marks what fakes lack as "NYI". The real one may fail too, as with no GPU driver.
        if name is not None and (complaint is None or str(error).startswith("NYI")):
            return f"checkmate_py cannot capture this call of {name} on fake tensors"
        if complaint is not None or error.__traceback__ is None:
            return None
        if any(sign in _text(error).lower() for sign in _torch.SIGNS_OF_FAKES):
            return "it needs real tensors"
        frames = traceback.walk_tb(error.__traceback__)
        in_fake_kernel = any(each.f_code.co_name == "__torch_dispatch__" for each, _ in frames)
        return "checkmate_py failed to record it" if in_fake_kernel or raised_by_us(error) else None


def _with_causes(error: BaseException | None, end: BaseException | None) -> Iterator[BaseException]:
    seen = {end}
    while error is not None and error not in seen:
        seen.add(error)
        yield error
        error = error.__cause__ or error.__context__


def _text(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


class _UntriedError(Exception):
    """The call has come to an operator that would leave a trace."""


class _Harmless(_torch.TorchDispatchMode):
    """Stops a real call before any operator that would leave a trace."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if why_untried(op, args, kwargs):
            raise _UntriedError
        return op(*args, **kwargs)


def _real_complaint(func: Callable[..., Any], args: Any, kwargs: Any) -> str | None:
    """What `func` raises on real tensors like these. An error that their values change is none."""
    if any(isinstance(each, SYMBOLIC) for leaf in leaves((args, kwargs)) for each in _sizes(leaf)):
        return None  # capture is tried again at fixed sizes
    complaints = set()
    with _torch.undisturbed(), _torch.function_modes_off():
        for value in 0, 1:
            try:
                made = map_leaves(partial(_made_up, value), (args, kwargs))
            except (RuntimeError, AssertionError):  # the device is missing or full
                return None
            try:
                with streams.on_copies(), _Harmless():
                    func(*made[0], **made[1])
            except (torch.OutOfMemoryError, _UntriedError):
                return None
            except Exception as error:
                complaints.add(_text(error))
            else:
                return None
    return complaints.pop() if len(complaints) == 1 else None


def _sizes(leaf: Any) -> tuple[Any, ...]:
    if isinstance(leaf, slice):
        return leaf.start, leaf.stop, leaf.step
    with _torch.function_modes_off():
        return tuple(leaf.shape) if isinstance(leaf, Tensor) and not leaf.is_nested else (leaf,)


def _made_up(value: int, like: Any) -> Any:
    if not isinstance(like, Tensor):
        return like
    device = "cpu" if like.is_meta else like.device
    made = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)
    if made.numel() > _MOST_FILLED and made.is_floating_point():
        return made
    made.fill_(value).requires_grad_(like.requires_grad)
    with torch.enable_grad():
        return made if like.is_leaf else made.clone()  # only a leaf refuses edits in place
