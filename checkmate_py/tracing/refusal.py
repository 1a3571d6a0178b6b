"""Errors that point at the user's own line."""

import os
import traceback

import torch

from ..errors import InputError, UnsupportedError

_OURS = os.path.dirname(os.path.dirname(__file__))
_CAPTURE = os.path.join(_OURS, "capture", "trace.py")
_NOT_THE_USERS = tuple(
    folder + os.sep for folder in (_OURS, os.path.dirname(torch.__file__))
) + tuple(
    os.path.join(os.path.dirname(os.__file__), name)
    for name in ("contextlib.py", "copy.py", "unittest")
)

MOVE_IT_OUT = "Do that outside the planned module, or plan a submodule that does not do it."
_SWITCHES = {
    "torch/nn/modules/transformer.py:_detect_is_causal_mask": "Pass is_causal=True or False.",
    "torch/nn/modules/batchnorm.py:forward": "Give BatchNorm a momentum.",
    "torch/distributions/distribution.py:__init__": "Pass validate_args=False.",
}


class RejectedCallError(InputError, RuntimeError):
    """The module itself raises on these inputs. Like torch's own errors, it is a RuntimeError."""


def refusal(cause: str, way_round: str, error: BaseException | None = None) -> UnsupportedError:
    """An error naming the user's line: where `error` was raised, or else where we are now."""
    cause += users_line(error)
    refused = UnsupportedError(f"cannot plan this step: {cause}. {way_round}")
    refused.cause = cause
    return refused


def way_round_reading_values() -> str:
    """Some of torch's own layers read values, and each has a switch that stops it."""
    for frame in traceback.extract_stack():
        place = f"{frame.filename.replace(os.sep, '/')}:{frame.name}"
        for ending, advice in _SWITCHES.items():
            if place.endswith(ending):
                return advice
    return f"Use tensor operators such as torch.where. {MOVE_IT_OUT}"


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
