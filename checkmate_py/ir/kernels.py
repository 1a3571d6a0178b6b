"""The functions, other than torch's own operators, that a lowered graph calls."""

from typing import Any

import torch
from torch import Tensor

from .. import _torch
from . import agreement

_WORTH_TWO_CALLS = 2**22


def hand_over(sources: tuple[int, ...], *gradients: Tensor) -> None:
    """Marks the point from which autograd owns the gradients of `sources`."""


def restride(tensor: Tensor, stride: list[int]) -> Tensor:
    """A copy with the given strides."""
    return tensor.new_empty_strided(tensor.shape, stride).copy_(tensor)


def is_lazy(tensor: Tensor) -> bool:
    """Whether its values are the conjugates or the negatives of what its storage holds."""
    return tensor.is_conj() or tensor.is_neg()


def conform(tensor: Tensor, stride: list[int]) -> Tensor:
    """`tensor`'s values at the start of a storage with the given strides, copied if need be."""
    if tensor.stride() == tuple(stride) and not tensor.storage_offset() and not is_lazy(tensor):
        return tensor
    copy = tensor.new_empty_strided(tensor.shape, stride)
    copy[None].copy_(tensor[None])  # to transpose a matrix, the CPU would take an unplanned buffer
    return copy


def draw_mask(
    shape: list[int], stride: list[int], keep: float, generator: torch.Generator | None = None
) -> Tensor:
    """The mask that the CPU's dropout draws, in a byte an element."""
    mask = torch.empty_strided(shape, stride, dtype=torch.bool, device="cpu")
    return mask.bernoulli_(keep, generator=generator)


def dropout(
    generator: torch.Generator, x: Tensor, rate: float, train: bool | None
) -> tuple[Tensor, Tensor]:
    """`native_dropout`, drawing from `generator`. Each branch is what torch does on that device."""
    if train is False or not x.numel() or (x.is_cuda and rate == 1):
        return torch.native_dropout(x, rate, train)  # these draw nothing
    if x.is_cuda:
        result, mask = _torch.aten._fused_dropout.default(x, 1 - rate, generator)
        return result, mask.view(torch.bool)
    if not _drops_as_torch_does(x.dtype):
        raise agreement.refusal("native_dropout")
    return _cpu_dropout(generator, x, rate)


def _cpu_dropout(generator: torch.Generator, x: Tensor, rate: float) -> tuple[Tensor, Tensor]:
    mask = torch.empty_like(x, dtype=torch.bool)
    mask.bernoulli_(1 - rate, generator=generator)
    scale = x.new_full((), 1 / (1 - rate) if rate != 1 else 0)  # rounded to the dtype of `x`
    return x.mul(mask).mul_(scale), mask


class _OwnGenerator(_torch.TorchDispatchMode):
    """Keeps a check of `native_dropout`, which takes no generator, away from the shared one."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.bernoulli_.float:
            return op(*args, generator=torch.Generator())
        return op(*args, **kwargs or {})


@agreement.check
def _drops_as_torch_does(dtype: torch.dtype) -> bool:
    x = agreement.sample(dtype, 63, 9)
    with _OwnGenerator():
        eager = _torch.run_cpu_kernel(torch.ops.aten.native_dropout.default, x, 0.3, True)
    return agreement.same_bits(eager, _cpu_dropout(torch.Generator(), x, 0.3))


def widen_mask(mask: Tensor, dtype: torch.dtype) -> Tensor:
    # Converting from uint8 is vectorized, and converting from bool is not.
    return mask.view(torch.uint8).to(dtype)


def normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor
) -> Tensor:
    """The CPU's BatchNorm from its statistics, in one pass over `x` and to the same bits.

    Its kernel folds everything into `x * scale + shift`. A variance of one gives it our scale.
    """
    scale = invstd if weight is None else invstd * weight
    return torch.native_batch_norm(x, scale, bias, mean, torch.ones_like(mean), False, 0.0, 0.0)[0]


def unpool(
    gradient: Tensor, indices: Tensor, shape: list[int], stride: list[int], *window: Any
) -> Tensor:
    """Max-pooling's backward. Of the input it needs only the layout, which its result has too."""
    result = gradient.new_empty_strided(shape, stride)
    backward = torch.ops.aten.max_pool2d_with_indices_backward.grad_input
    return backward(gradient, result, *window, indices, grad_input=result)


def convolution_backward(gradient: Tensor, x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """The weight's gradient and then the input's. Torch's order holds the input's gradient, which
    is large, beside the workspace for the weight's."""
    backward, (*shared, wanted) = torch.ops.aten.convolution_backward.default, arguments
    if x.nbytes < _WORTH_TWO_CALLS:
        return backward(gradient, x, *arguments)
    _, weight, bias = backward(gradient, x, *shared, [False, *wanted[1:]])
    return backward(gradient, x, *shared, [True, False, False])[0], weight, bias


def lstm_layer(*args: Any) -> Any:
    """oneDNN's LSTM fills the workspace that its backward needs only while grad mode is on."""
    with torch.enable_grad(), _torch.below_autograd():
        return torch.ops.aten.mkldnn_rnn_layer.default(*args)
