"""The memory that an optimizer has yet to take."""

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..errors import InputError
from . import twin
from .twin import Taken

_SIDES = (2, 3, 4, 5, 6, 7, 8, 9)  # distinct, so that a state's shape shows which axes it follows
_LEAST_PAGED = 100_000  # elements of a weight; bitsandbytes pages no state for a smaller one

_log = logging.getLogger("checkmate_py")


@dataclass(frozen=True)
class Needs:
    """The memory that an optimizer has yet to take: the bytes of each tensor of state, and of each
    temporary that one step holds at once. It has `held_bytes` of state already."""

    name: str
    state: tuple[int, ...]
    temporaries: tuple[int, ...]
    held_bytes: int = 0


def of_adam(weight_bytes: Iterable[int]) -> Needs:
    sizes = tuple(weight_bytes)
    return Needs("Adam", tuple(size for size in sizes for _ in range(2)), sizes)


def innermost(optimizer: object) -> torch.optim.Optimizer:
    """Without the wrappers that keep nothing of their own, as Accelerate's and Lightning's."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(
            f"optimizer cannot be a {type(optimizer).__name__}: give the torch.optim.Optimizer that"
            " you train with"
        )
    inner = vars(optimizer).get("optimizer")
    if isinstance(inner, torch.optim.Optimizer) and inner.state is optimizer.state:
        return innermost(inner)
    return optimizer


def by_weight(optimizer: torch.optim.Optimizer) -> tuple[str, dict[Tensor, Taken]]:
    """Its name, and what it takes for each trained weight. It is never stepped itself."""
    name = type(optimizer).__name__
    if isinstance(optimizer, torch.optim.LBFGS | torch.optim.SparseAdam):
        raise InputError(f'"auto" cannot tell what {name} will take: give the budget as a size')
    if type(optimizer).__module__.split(".")[:2] == ["torch", "optim"]:
        taken = _taken_by_torchs(optimizer)
    else:
        try:
            taken = twin.taken_by(optimizer)
        except Exception as error:  # another's code, on tensors that it was not written for
            _log.info("cannot step a copy of %s", name, exc_info=error)
            name = f"{name}, taken to be Adam"
            sizes = {
                w: (w.nbytes,) * 2 for group in optimizer.param_groups for w in _trained(group)
            }
            taken = {weight: Taken(each, each, True) for weight, each in sizes.items()}
    if getattr(optimizer, "is_paged", False):
        taken = {weight: _paged(weight, each) for weight, each in taken.items()}
    for group in (each for each in optimizer.param_groups if each.get("fused")):
        taken |= {weight: taken[weight]._replace(temporaries=()) for weight in _trained(group)}
    return name, taken


def of(given: object) -> Needs:
    """State that exists already is left out."""
    name, taken = by_weight(optimizer := innermost(given))
    state: list[int] = []
    temporaries: list[int] = []
    for group in optimizer.param_groups:
        steps = {weight: taken[weight] for weight in _trained(group)}
        state += [n for w, each in steps.items() if not optimizer.state.get(w) for n in each.state]
        together = [size for each in steps.values() if each.at_once for size in each.temporaries]
        alone = (list(each.temporaries) for each in steps.values())
        temporaries = max(temporaries, together, *alone, key=sum)
    held_bytes = sum(sum(each.state) for each in taken.values()) - sum(state)
    return Needs(name, tuple(state), tuple(temporaries), held_bytes)


def _trained(group: dict[str, Any]) -> list[Tensor]:
    return [each for each in group["params"] if each.requires_grad]


def _paged(weight: Tensor, taken: Taken) -> Taken:
    """The driver moves bitsandbytes' paged state to the host when the card is full, so it needs
    room only while its own weight is stepped."""
    if not weight.is_cuda or weight.numel() < _LEAST_PAGED:
        return taken
    paged = tuple(size for size in taken.state if size >= weight.numel())
    resident = tuple(size for size in taken.state if size < weight.numel())
    return taken._replace(state=resident, temporaries=taken.temporaries + paged)


def _taken_by_torchs(optimizer: torch.optim.Optimizer) -> dict[Tensor, Taken]:
    found = {}
    for group in optimizer.param_groups:
        shapes_at = cache(partial(_state_shapes, type(optimizer), group))
        at_once, copies = group.get("foreach") is not False, _copies_in_a_step(optimizer, group)
        for weight in _trained(group):
            sides = dict(zip(_SIDES, weight.shape, strict=False))
            counts = (math.prod(sides.get(n, 1) for n in each) for each in shapes_at(weight.dim()))
            state = tuple(count * weight.element_size() for count in counts)
            held = copies if at_once else 2 * bool(copies)
            found[weight] = Taken(state, (weight.nbytes,) * held, at_once)
    return found


def _copies_in_a_step(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> int:
    """How many temporaries of each weight's size the step holds at once."""
    adjusts_gradients = bool(group.get("weight_decay")) and not group.get("decoupled_weight_decay")
    if isinstance(optimizer, torch.optim.SGD):
        return int(adjusts_gradients or group["maximize"])
    return 1 + adjusts_gradients if isinstance(optimizer, torch.optim.Adam) else 2


def _state_shapes(kind: Any, group: dict[str, Any], rank: int) -> list[torch.Size]:
    """Step a new optimizer with the same options on one tiny weight, and see what it keeps."""
    with _torch.undisturbed(), _torch.autograd_on(), torch.device("cpu"):
        weight = torch.ones(_SIDES[:rank], dtype=torch.float32, requires_grad=True)
        weight.grad = torch.ones_like(weight)
        plain = {
            "lr": 0.1,
            "fused": None,
            "foreach": False,
            "capturable": False,
            "params": [weight],
        }
        options = {
            key: value for key, value in group.items() if key not in ("param_names", "betas")
        }
        other = kind([options | plain])
        other.step()
    kept = other.state[weight].items()
    return [value.shape for key, value in kept if isinstance(value, Tensor) and key != "step"]
