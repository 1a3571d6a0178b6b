"""The names that a group's code may use. These run only while Inductor traces that code."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..ir.norms import other_axes

aten = torch.ops.aten


def example(shape: Any, stride: Any, offset: int, dtype: torch.dtype, device: Any) -> Tensor:
    tensor = torch.empty_strided(shape, stride, dtype=dtype, device=device)
    if not offset:
        return tensor
    extent = 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
    return tensor.new_empty(extent + offset).as_strided(shape, stride, offset)


def checked(tensor: Tensor, shape: Sequence[Any], dtype: torch.dtype) -> Tensor:
    if tensor.dim() != len(shape):
        raise ValueError(f"a result has the shape {tuple(tensor.shape)}, not {tuple(shape)}")
    return tensor.to(dtype)


def result(tensor: Tensor, stride: Sequence[Any]) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, stride).copy_(tensor)


def view(
    x: Tensor, shape: Any, order: Any, extents: Any, starts: Any, lengths: Any, dims: Any
) -> Tensor:
    """The last five are a `Recipe`."""
    x = x.permute(order).reshape(extents)
    for dim, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        x = aten.slice(x, dim, start, start + length)
    x = x.squeeze(-1).permute(sorted(range(len(dims)), key=dims.__getitem__))
    for dim in range(len(shape)):
        x = x if dim in dims else x.unsqueeze(dim)
    return x.expand(shape)


def _along_channels(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.dim() - 2))


def _channel_sums(x: Tensor) -> Tensor:
    """On the CPU, Inductor goes through the whole tensor once for each vector of channels. Summing
    each row of an image first has it read memory in order."""
    if x.dim() < 4 or x.device.type != "cpu":
        return x.sum(other_axes(x))
    rows = x.sum(-1)
    return rows.sum(other_axes(rows))


def batch_statistics(x: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    x, count = x.to(torch.promote_types(x.dtype, torch.float32)), x.numel() // x.shape[1]
    if x.device.type == "cpu":  # two plain passes are quicker there than Welford's one
        mean = _channel_sums(x) / count
        variance = _channel_sums((x - _along_channels(mean, x)).square()) / count
    else:
        variance, mean = torch.var_mean(x, other_axes(x), correction=0)
    return mean, (variance + eps).rsqrt(), variance * count / (count - 1)


def _batch_norm_backward(gradient: Tensor, x: Tensor, weight: Any, *rest: Any) -> Any:
    _, _, mean, invstd, is_training, _, _ = rest
    if not is_training:
        return aten.native_batch_norm_backward.default(gradient, x, weight, *rest)
    wide, count = torch.promote_types(x.dtype, torch.float32), x.numel() // x.shape[1]
    gradient, invstd = gradient.to(wide), invstd.to(wide)
    centred = x.to(wide) - _along_channels(mean, x)
    of_bias, of_weight = _channel_sums(gradient), _channel_sums(gradient * centred) * invstd
    shift, slope = (_along_channels(each / count, x) for each in (of_bias, of_weight * invstd))
    scale = _along_channels(invstd if weight is None else invstd * weight, x)
    return (gradient - shift - centred * slope) * scale, of_weight, of_bias


def normalize(x: Tensor, weight: Any, bias: Any, mean: Tensor, invstd: Tensor) -> Tensor:
    scale = invstd if weight is None else invstd * weight
    y = (x - _along_channels(mean, x)) * _along_channels(scale, x)
    return y if bias is None else y + _along_channels(bias, x)


def restride(x: Tensor, stride: Any) -> Tensor:
    return x


def _nll_loss_backward(
    gradient: Tensor,
    x: Tensor,
    labels: Tensor,
    weight: Any,
    reduction: int,
    ignored: int,
    total: Tensor,
) -> Tensor:
    """Torch's own formula scatters into zeros, which would take memory."""
    labels, classes = labels.unsqueeze(-1), torch.arange(x.shape[-1], device=x.device)
    scale = gradient / total if reduction == 1 else gradient
    scale = scale.reshape(labels.shape) if scale.numel() != 1 else scale
    scale = scale if weight is None else scale * weight
    return torch.where((labels == classes) & (labels != ignored), -scale, 0).reshape(x.shape)


def _pad(x: Tensor, amounts: Sequence[int], value: float = 0) -> Tensor:
    """Torch cannot trace negative amounts, which a padding's backward has, at free sizes."""
    for at, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        x = aten.slice(x, -1 - at, max(-before, 0), x.shape[-1 - at] + min(after, 0))
    added = [max(each, 0) for each in amounts]
    return aten.constant_pad_nd(x, added, value) if any(added) else x


_IN_PLACE_OF: dict[Any, Any] = {
    aten.constant_pad_nd.default: _pad,
    aten.native_batch_norm_backward.default: _batch_norm_backward,
    aten.nll_loss_backward.default: _nll_loss_backward,
}


def run(op: Any, *args: Any, **kwargs: Any) -> Any:
    return _IN_PLACE_OF.get(op, op)(*args, **kwargs)


def functions_in(code: str) -> tuple[Any, Any]:
    """`inputs` and `group`."""
    scope = globals() | {"inf": math.inf, "nan": math.nan}
    scope |= {"max": _folded(torch.sym_max), "min": _folded(torch.sym_min)}
    exec(compile(code, "<checkmate_py group>", "exec"), scope)
    return scope["inputs"], scope["group"]


def _folded(function: Any) -> Any:
    return lambda *values: functools.reduce(function, values)
