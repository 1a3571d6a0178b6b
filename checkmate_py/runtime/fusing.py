"""Ask for fusion: by `fuse=True`, by a fused plan, or by the planned module's `compile()`."""

from dataclasses import replace
from itertools import chain

import torch
from torch import nn

from ..errors import InputError, SpeedWarning
from ..fusion import toolchain
from ..notices import Notice
from ..planning.plans import Planner
from ..planning.request import Request


def with_fusion(request: Request, module: nn.Module) -> Request:
    """Fails at once where it cannot be done, before anything is captured."""
    devices = {each.device for each in chain(module.parameters(), module.buffers())}
    for device in devices or [torch.get_default_device()]:
        if device.type != "meta":
            toolchain.require(device)
    return replace(request, fuse=True)


def by_compile(planner: Planner, module: nn.Module) -> None:
    """`compile()` is often called by a framework, so training goes on if it cannot be done."""
    try:
        planner.request = with_fusion(planner.request, module)
    except InputError as error:
        message = f"checkmate_py: compile() leaves the step unfused: {error}."
        planner.warner.warn(Notice(SpeedWarning, "unfused", message))
