"""The memory that an optimizer has yet to take."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..errors import InputError

_SIDES = (2, 3, 4, 5, 6, 7, 8, 9)  # distinct, so that a state's shape shows which axes it follows


@dataclass(frozen=True)
class Needs:
    """The bytes of each tensor of state, and of each temporary that one step holds at once."""

    name: str
    state: tuple[int, ...]
    temporaries: tuple[int, ...]


def of_adam(weight_bytes: Iterable[int], name: str = "Adam") -> Needs:
    sizes = tuple(weight_bytes)
    return Needs(name, tuple(size for size in sizes for _ in range(2)), sizes)


def of(optimizer: object) -> Needs:
    """State that exists already is left out. The optimizer itself is never stepped."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(
            f"optimizer cannot be a {type(optimizer).__name__}: give the torch.optim.Optimizer that"
            " you train with"
        )
    kind, name = type(optimizer), type(optimizer).__name__
    if isinstance(optimizer, torch.optim.LBFGS | torch.optim.SparseAdam):
        raise InputError(f'"auto" cannot tell what {name} will take: give the budget as a size')
    is_torchs = kind.__module__.split(".")[:2] == ["torch", "optim"]
    state: list[int] = []
    temporaries: list[int] = []
    for group in optimizer.param_groups:
        shapes_at = cache(partial(_state_shapes, kind, group))
        weights = [each for each in group["params"] if each.requires_grad]
        sizes = []
        for weight in weights:
            if is_torchs:
                sides = dict(zip(_SIDES, weight.shape, strict=False))
                counts = [
                    math.prod(sides.get(n, 1) for n in each) for each in shapes_at(weight.dim())
                ]
            else:
                counts = [weight.numel()] * 2
            sizes += [weight.nbytes] * _copies_in_a_step(optimizer, group)
            if not optimizer.state.get(weight):
                state += [count * weight.element_size() for count in counts]
        if not group.get("fused"):
            one_by_one = group.get("foreach") is False
            in_group = sorted(sizes)[-1:] * 2 if one_by_one else sizes
            temporaries = max(temporaries, in_group, key=sum)
    return Needs(
        name if is_torchs else f"{name}, taken to be Adam", tuple(state), tuple(temporaries)
    )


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
        twin = kind([options | plain])
        twin.step()
    kept = twin.state[weight].items()
    return [value.shape for key, value in kept if isinstance(value, Tensor) and key != "step"]
