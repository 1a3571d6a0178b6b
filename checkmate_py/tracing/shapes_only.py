"""Keep planning from running an operator's real kernel, where that would leave a trace."""

import contextlib
from collections.abc import Iterator
from typing import Any

from .. import _torch
from ..ir import leaves, operators, streams
from ..ir.descriptions import describe
from .patching import patched


def why_untried(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """What a trial of this call would leave behind, if anything, as a clause."""
    if operators.is_random(op, args, kwargs) and not streams.can_be_diverted(op, args, kwargs):
        return f"it runs {op}, which cannot be measured without moving a shared generator"
    if describe(op).has_hidden_state:
        return f"it runs {op}, which may have effects unless it is given to allow_rerun"
    return None


@contextlib.contextmanager
def shapes_only(fake_mode: Any, op: Any, args: Any, kwargs: Any) -> Iterator[None]:
    """Fake mode runs the real kernel on small constants, and on zeros if it has no other."""
    is_stateful = describe(op).has_hidden_state
    if not (is_stateful or describe(op).is_random):
        yield
        return
    if is_stateful and not operators.has_shape_function(op):
        raise _torch.UnsupportedOperatorException(op)
    with contextlib.ExitStack() as stack:
        stack.enter_context(patched((fake_mode, "allow_fallback_kernels", False)))
        written = operators.written_arguments(op, args, kwargs)
        for fake in leaves((args, kwargs)):
            if not is_stateful or getattr(fake, "constant", None) is None:
                continue
            if any(fake is each for each in written):
                fake_mode.fake_tensor_converter.invalidate_constant_aliases(fake.constant)
            else:
                stack.enter_context(patched((fake, "constant", None)))
        yield
