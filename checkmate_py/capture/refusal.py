"""Errors that point at the user's own line."""

import os
import traceback

import torch

from ..errors import InputError, UnsupportedError

_OURS = os.path.dirname(os.path.dirname(__file__))
_CAPTURE = os.path.join(os.path.dirname(__file__), "trace.py")
_NOT_THE_USERS = tuple(
    folder + os.sep for folder in (_OURS, os.path.dirname(torch.__file__))
) + tuple(
    os.path.join(os.path.dirname(os.__file__), name) for name in ("contextlib.py", "unittest")
)

MOVE_IT_OUT = "Do that outside the planned module, or plan a submodule that does not do it."


class RejectedCallError(InputError, RuntimeError):
    """The module itself raises on these inputs. Like torch's own errors, it is a RuntimeError."""


def refusal(cause: str, way_round: str, error: BaseException | None = None) -> UnsupportedError:
    """An error naming the user's line: where `error` was raised, or else where we are now."""
    return UnsupportedError(f"cannot plan this step: {cause}{users_line(error)}. {way_round}")


def users_line(error: BaseException | None = None) -> str:
    frames = traceback.extract_tb(error.__traceback__) if error else traceback.extract_stack()
    for frame in reversed(frames):
        if frame.filename == _CAPTURE:
            break  # all further out is the caller, not forward
        if not frame.filename.startswith(_NOT_THE_USERS):
            code = f": {frame.line}" if frame.line else ""
            return f" ({frame.filename}, line {frame.lineno}{code})"
    return ""


def raised_by_us(error: BaseException) -> bool:
    """Whether it arose in our own bookkeeping, and not in a call that we merely passed on."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return frame.filename.startswith(_OURS + os.sep) and "(*" not in (frame.line or "(*")
