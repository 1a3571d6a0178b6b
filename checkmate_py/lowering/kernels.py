"""The functions, other than torch's own operators, that a lowered graph calls."""

from typing import Any

import torch
from torch import Tensor

from .. import _torch

CPU_RANDOM_STATE_BYTES = torch.default_generator.get_state().nbytes


def random_state(generator: torch.Generator) -> torch.Generator:
    return generator.clone_state()


def replay(
    state: torch.Generator, generator: torch.Generator, op: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Run `op` with the random numbers of its first run, and leave `generator` where it is."""
    now = generator.clone_state()
    generator.set_state(state.get_state())
    try:
        return op(*args, **kwargs)
    finally:
        generator.set_state(now.get_state())


def hand_over(sources: tuple[int, ...], *gradients: Tensor) -> None:
    """Marks the point from which autograd owns the gradients of `sources`."""


def restride(tensor: Tensor, stride: list[int]) -> Tensor:
    """A copy with the given strides."""
    return tensor.new_empty_strided(tensor.shape, stride).copy_(tensor)


def conform(tensor: Tensor, stride: list[int]) -> Tensor:
    """`tensor` at the start of a storage with the given strides, copied only if need be."""
    if tensor.stride() == tuple(stride) and not tensor.storage_offset():
        return tensor
    return restride(tensor, stride)


def draw_mask(shape: list[int], stride: list[int], keep: float) -> Tensor:
    """The mask that the CPU's dropout draws, in a byte an element."""
    return torch.empty_strided(shape, stride, dtype=torch.bool, device="cpu").bernoulli_(keep)


def scale_mask(mask: Tensor, dtype: torch.dtype, divisor: float) -> Tensor:
    # Converting from uint8 is vectorized, and converting from bool is not.
    return mask.view(torch.uint8).to(dtype).div_(divisor)


def lstm_layer(*args: Any) -> Any:
    """oneDNN's LSTM fills the workspace that its backward needs only while grad mode is on."""
    with torch.enable_grad(), _torch.below_autograd():
        return torch.ops.aten.mkldnn_rnn_layer.default(*args)
