"""Send a weight's gradient to the host as soon as backward has accumulated it."""

import torch
from torch import Tensor

from .. import _torch
from . import tensor
from .homes import Homes, may_move, norm_of
from .tensor import OnHost


class Gradients:
    """Those of the weights that it has been told to `move`."""

    def __init__(self, homes: Homes) -> None:
        self._homes, self._sender = homes, _Sender(homes)
        self._hooks: dict[Tensor, torch.utils.hooks.RemovableHandle] = {}

    def move(self, weight: Tensor) -> None:
        if weight not in self._hooks:
            self._hooks[weight] = weight.register_post_accumulate_grad_hook(self._sender)
            self._sender.send(weight)
            self._homes.settle()

    def keep(self, weight: Tensor) -> None:
        """Its next gradient stays. One that waits already is left there."""
        if (hook := self._hooks.pop(weight, None)) is not None:
            hook.remove()


class _Sender:
    """The hook. It refers to no weight, since Python's collector cannot see through such hooks."""

    def __init__(self, homes: Homes) -> None:
        self._homes, self._settles_after = homes, -1

    def __call__(self, weight: Tensor) -> None:
        self.send(weight)
        self._homes.settle(self._homes.window_bytes)
        if self._settles_after != (number := _torch.backward_number()):
            self._settles_after = number
            _torch.at_end_of_backward(self._homes.settle)

    def send(self, weight: Tensor) -> None:
        """Clipping will ask for the norm, which would otherwise cost a copy."""
        gradient = weight.grad
        if type(gradient) is Tensor and may_move(gradient) and not gradient.requires_grad:
            norm, home = norm_of(gradient), self._homes.keep(gradient)
            home.norm, weight.grad = norm, tensor.at(home)


def has_users_hooks(weight: Tensor) -> bool:
    return any(type(each) is not _Sender for each in _torch.gradient_hooks(weight))


def bring_back(weight: Tensor) -> None:
    if isinstance(weight.grad, OnHost):
        weight.grad = tensor.brought(weight.grad)
