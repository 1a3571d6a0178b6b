"""Look at the storage under a tensor, and make tensors that stand in for the user's."""

from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .tree import flatten

_NOTHING = torch.empty(0, device="cpu")


def has_storage(value: object) -> bool:
    """Whether `value` is a tensor that its storage and its strides describe in full."""
    return (
        isinstance(value, Tensor)
        and value.layout == torch.strided
        and not (value.is_nested or value.is_quantized)
        and _torch.is_plain_tensor(value)
    )


def whole_storage(tensor: Tensor) -> Tensor:
    """All of the storage under `tensor`, as a flat tensor with no history."""
    plain = tensor.detach().conj() if tensor.is_conj() else tensor.detach()
    return plain.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


def witness_of(tensor: Tensor) -> Tensor:
    """It follows the version of `tensor`, and holds neither its memory nor its history."""
    with _torch.sharing_versions():
        witness = tensor.detach()
    if not witness.is_inference():
        _torch.DATA.__set__(witness, _NOTHING)
    return witness


def dense_tensors(value: Any) -> list[Tensor]:
    return list(filter(has_storage, flatten(value)[0]))


def with_history(tensor: Tensor) -> Tensor:
    """Make `tensor` require grad without being a leaf, which could not be edited in place."""
    return WithHistory.apply(tensor.new_empty(0, requires_grad=True), [tensor])


class WithHistory(torch.autograd.Function):
    """Gives a tensor a `grad_fn`, through which no gradient passes."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, boxed: list[Tensor]) -> Tensor:
        return boxed[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[None, None]:
        return None, None
