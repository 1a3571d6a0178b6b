"""Ask for fusion: by `fuse=True`, by a fused plan, or by the planned module's `compile()`."""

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
