"""Read `device=`, take a module there, and decide whether its state may wait on the host."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..budget import format_bytes
from ..costs import available
from ..costs import optimizer as optimizers
from ..costs.kernel import indexed
from ..errors import BudgetError, InputError
from ..live.adviser import Adviser
from . import updates
from .placement import Placement


def read_device(value: Any) -> torch.device | None:
    if value is None:
        return None
    try:
        device = torch.device(value)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(f'device cannot be {value!r:.100}: give "cuda", "cuda:1" or "cpu"')
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"device={value!r} is not there: torch sees {torch.cuda.device_count()} GPUs"
        )
    return indexed(device)


def place(
    adviser: Adviser, module: nn.Module | None, optimizer: Optimizer | None, to: torch.device | None
) -> Placement | None:
    """None where nothing could move: a CPU's free memory is the host's too."""
    request = adviser.planner.request
    if to is None and not (request.budget.auto and request.offload):
        return None
    optimizer = None if optimizer is None else optimizers.innermost(optimizer)
    weights: list[Tensor] = list(module.parameters()) if module is not None else []
    weights += updates.weights_of(optimizer) if optimizer is not None else []
    devices = {each.device for each in weights}
    if to is not None and torch.device("meta") in devices:
        raise InputError("device= needs weights that have values, and these are on meta: load them")
    device = to or (devices.pop() if len(devices) == 1 else torch.device("meta"))
    is_sized = device.type == "cuda" or (device.type == "cpu" and request.budget.total is not None)
    placement = None
    if request.budget.auto and request.offload and request.mode != "graph" and is_sized:
        placement = Placement(adviser, device, module, optimizer)
    if module is not None and to is not None and any(each.device != to for each in weights):
        if placement is not None:
            placement.load()
        _check_fits(module, to)
        module.to(to)
        if optimizer is not None and optimizer.state:
            optimizer.load_state_dict(optimizer.state_dict())  # that takes it to its weights
    if placement is not None and module is not None:
        placement.begin()
    return placement


def _check_fits(module: nn.Module, device: torch.device) -> None:
    tensors = *module.parameters(), *module.buffers()
    nbytes = sum(each.nbytes for each in tensors if each.device != device)
    if nbytes > (free_bytes := available.on(device).total_bytes):
        raise BudgetError(
            f"the weights take {format_bytes(nbytes)}, and {device} has {format_bytes(free_bytes)}"
            ' free. With offload=True and "auto" or a total, the frozen ones in its layers would'
            f" wait on the host, in up to {format_bytes(nbytes)} that they take there already.",
            nbytes,
        )
