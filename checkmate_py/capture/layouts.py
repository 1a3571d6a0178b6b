"""Mend fake kernels where they disagree with real ones about a result."""

from typing import Any

import torch

from .. import _torch, operators
from ..costs import measure
from ..costs.kernel import Kernel
from ..errors import UnsupportedError
from ..ir import Call, Layout
from .shapes import Sizes, layout_of


def as_the_kernel_lays_out(call: Call, result: Any, sizes: Sizes) -> Any:
    """`result` with the real kernel's order of dimensions, if `call` reads channels-last data.

    Any other disagreement shows when the step is priced, and is mended there by a copy.
    """
    layouts = (sizes.layout(ref.layout) for ref in call.refs if len(ref.layout.shape) in (4, 5))
    if torch.Tag.pointwise in call.op.tags or not any(map(_is_channels_last, layouts)):
        return result
    try:
        with _torch.function_modes_off():
            real = measure.measure(Kernel.of(call.op, call.args, call.kwargs).at(sizes)).outputs
    except UnsupportedError:
        return result  # pricing measures it again, with the true dtypes, and reports any failure

    def mended(fake: Any, path: tuple[int, ...]) -> Any:
        if (
            not isinstance(fake, torch.Tensor)
            or path not in real
            or _torch.schema(call.op).is_mutable
        ):
            return fake
        true, believed = real[path][0], sizes.layout(layout_of(fake))
        if true.shape != believed.shape or true.same_order(believed) or not true.is_dense():
            return fake
        order = sorted(range(fake.dim()), key=lambda axis: -true.stride[axis])
        with fake.fake_mode:  # type: ignore[attr-defined]
            return torch.empty_permuted(fake.shape, order, dtype=fake.dtype, device=fake.device)

    if isinstance(result, tuple):
        return tuple(mended(each, (index,)) for index, each in enumerate(result))
    return mended(result, ())


def fake_result(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call `op` on fakes, going round two fake kernels. Resizing's backward would fix the sizes,
    and the grouped product of a mixture of experts lacks the real one's float32."""
    if op.__name__.startswith("upsample_") and op.__name__.endswith("_backward.default"):
        return args[0].new_empty(args[2])
    if op is not torch.ops.aten._grouped_mm.default or args[0].dtype is torch.bfloat16:
        return op(*args, **kwargs)
    a, b = args[:2]
    groups = a.shape[:1] if a.dim() == 3 else operators.argument(op, args, kwargs, "offs").shape
    shape = [*(groups if a.dim() == b.dim() else ()), a.shape[-2], b.shape[-1]]
    return a.new_empty(shape, dtype=operators.argument(op, args, kwargs, "out_dtype"))


def _is_channels_last(layout: Layout) -> bool:
    return layout.stride[1] == 1 and layout.shape[1] > 1 and layout.stride[-1] > 1
