"""Ask for fusion: by `fuse=True`, by a fused plan, or by the planned module's `compile()`."""

import warnings
from itertools import chain

import torch
from torch import nn

from ..errors import InputError
from ..fusion import toolchain
from ..planning.planner import Planner


def turn_on(planner: Planner, module: nn.Module) -> None:
    """Fails at once where it cannot be done, before anything is captured."""
    if planner.exact:
        raise InputError("a fused step differs from eager's by rounding: leave exact=True out")
    devices = {each.device for each in chain(module.parameters(), module.buffers())}
    for device in devices or [torch.get_default_device()]:
        if device.type != "meta" and planner.mode != "live":
            toolchain.require(device)
    planner.fuse = True


def by_compile(planner: Planner, module: nn.Module) -> None:
    """`compile()` is often called by a framework, and trained without fusion in release 7d8214f."""
    try:
        turn_on(planner, module)
    except InputError as error:
        warnings.warn(f"checkmate_py: compile() leaves the step unfused: {error}.", stacklevel=3)


def warn_of_live(reason: str) -> None:
    warnings.warn(
        f"checkmate_py: this step runs live, because {reason}, and live mode does not fuse.",
        stacklevel=2,
    )
