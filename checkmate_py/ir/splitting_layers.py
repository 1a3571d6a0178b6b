"""How norms, convolutions, pooling and fused attention can be run in parts."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from . import kernels, norms
from .splitting import Axis, Rule, Split, broadcast, for_each, shape, split
from .step import Call

CUDA_ATTENTION = (
    "_scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention"
    " _scaled_dot_product_cudnn_attention"
)

_strict = partial(split, is_strict=True)


def _unless_mixed(rule: Rule) -> Rule:
    def guarded(call: Call) -> Iterator[Split]:
        if not norms.has_mixed_precision(call):
            yield from rule(call)

    return guarded


@_unless_mixed
def _norm(call: Call) -> Iterator[Split]:
    """A layer norm or an RMS norm. Backward sums the gradients of the weight and the bias."""
    is_backward = call.name.endswith("_backward")
    rows = len(shape(call.args[0])) - len(call.argument("normalized_shape"))
    statistics = (3, 4) if "layer" in call.name else (3,)
    for dim in range(rows):
        if is_backward:
            yield _strict(call, dict.fromkeys((0, 1, *statistics), dim), [dim, None, None])
        else:
            yield _strict(call, {0: dim}, [dim] * 3)


@_unless_mixed
def _group_norm(call: Call) -> Iterator[Split]:
    if call.name.endswith("_backward"):
        inputs = dict.fromkeys(range(4), 0)
        yield _strict(call, inputs, [0, None, None], count_at=5)
    else:
        yield _strict(call, {0: 0}, [0] * 3, count_at=3)


@_unless_mixed
def _batch_norm(call: Call) -> Iterator[Split]:
    """In training each channel is alone. Otherwise the saved statistics are placeholders."""
    is_backward = call.name.endswith("_backward")
    if call.argument("train" if is_backward else "training"):
        inputs = dict.fromkeys(range(7), 0) | dict.fromkeys(range(1 + is_backward), 1)
        yield _strict(call, inputs, [1, 0, 0])


def _convolution(call: Call) -> Iterator[Split]:
    _, _, bias, *_, transposed, _, groups = call.args
    yield _strict(call, {0: 0}, [0])
    if transposed:
        return
    if groups != 1:
        yield _strict(call, {0: 1, 1: 0, 2: 0}, [1], count_at=8)
        return
    yield _strict(call, {1: 0, 2: 0}, [1])
    if bias is None:
        yield _strict(call, {0: 1, 1: 1}, [None])


def _convolution_backward(call: Call) -> Iterator[Split]:
    """It takes the gradient, the input and the weight, and gives the input's, the weight's and the
    bias's gradients. The size of the bias, which it is also told, serves only for empty inputs."""
    *_, transposed, _, groups, wanted = call.args
    yield _strict(call, {0: 0, 1: 0}, [0, None, None])
    if transposed:
        return
    if groups != 1:
        yield _strict(call, {0: 1, 1: 1, 2: 0}, [1, 0, 0], count_at=9)
        return
    yield _strict(call, {0: 1, 2: 0}, [None, 0, 0])
    if not wanted[2]:
        yield _strict(call, {1: 1, 2: 1}, [1, 1, None])


def _planes(call: Call) -> Iterator[Split]:
    """It works on the last two dimensions, one plane at a time."""
    for dim in range(len(shape(call.args[0])) - 2):
        yield _strict(call, dict.fromkeys(range(len(call.args)), dim), [dim, dim])


def _attention(call: Call) -> Iterator[Split]:
    """By batch, by heads, and without a causal mask by queries. Grouped queries go with the head
    that they share."""
    if call.argument("dropout_p"):
        return
    is_backward = call.name.endswith("_backward")
    places = range(6 if is_backward else 3)
    keys, mask = (is_backward + 1, is_backward + 2), call.kwargs.get("attn_mask")
    for dim in range(2 if call.argument("is_causal") else 3):
        of_keys: Axis = dim if dim < 2 else None
        inputs: dict[Any, Axis] = {each: of_keys if each in keys else dim for each in places}
        inputs["attn_mask"] = broadcast(mask, 4, dim)
        outputs = [dim, of_keys, of_keys] if is_backward else [dim, dim]
        yield _strict(call, inputs, outputs)


def is_plain_cuda_attention(call: Call) -> bool:
    """It draws nothing, and has no mask, whose rows a copy would not align as the kernel wants."""
    if call.name.removesuffix("_backward") not in CUDA_ATTENTION.split():
        return False
    has_mask = "flash" not in call.name and call.argument("attn_bias") is not None
    return not (call.argument("dropout_p") or has_mask)


def _cuda_attention(call: Call) -> Iterator[Split]:
    """By batch and by heads. Its small tensors are placeholders for dropout and ragged batches."""

    def cut(shapes: Iterable[tuple[Any, ...]], dim: int) -> tuple[Axis, ...]:
        return tuple(dim if len(each) > 2 else None for each in shapes)

    if is_plain_cuda_attention(call):
        given, made = list(map(shape, call.refs)), [each.layout.shape for each, _ in call.outputs]
        for dim in 0, 1:
            yield Split(cut(given, dim), cut(made, dim), is_strict=True, edition=1)


RULES: dict[str, Rule] = {
    **for_each(CUDA_ATTENTION, _cuda_attention),
    **{f"{name}_backward": _cuda_attention for name in CUDA_ATTENTION.split()},
    **for_each("native_layer_norm native_layer_norm_backward", _norm),
    **for_each("_fused_rms_norm _fused_rms_norm_backward", _norm),
    **for_each("native_group_norm native_group_norm_backward", _group_norm),
    **for_each("native_batch_norm native_batch_norm_backward", _batch_norm),
    **for_each("avg_pool2d avg_pool2d_backward max_pool2d_with_indices", _planes),
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention,
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
}
OURS: dict[Any, Rule] = {kernels.convolution_backward: _convolution_backward}
