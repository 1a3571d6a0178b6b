"""Which calls may be members of a group."""

import torch

from ... import _torch
from ...ir import Call, Ref, kernels, leaves, norms
from ..inplace import POINTWISE_BACKWARDS
from ..tiles.axes import is_packed
from . import views

aten = torch.ops.aten

# Backward may work these out again. Where a last bit differs, no result jumps, though a ReLU may
# take the slope of its other side.
_CONTINUOUS = {
    "_to_copy", "abs", "add", "addcdiv", "addcmul", "celu", "clamp", "clamp_max", "clamp_min",
    "clone", "cos", "div", "elu", "erf", "exp", "expm1", "full", "gelu", "hardsigmoid", "hardswish",
    "hardtanh", "leaky_relu", "lerp", "log", "log1p", "masked_fill", "maximum", "minimum", "mish",
    "mul", "neg", "normalize", "ones", "pow", "reciprocal", "relu", "rsqrt", "rsub",
    "scalar_tensor", "sigmoid", "silu", "sin", "softplus", "sqrt", "sub", "tanh", "where",
    "zeros",
}  # fmt: skip
_COMPARISONS = {"eq", "ge", "gt", "le", "lt", "ne"}
# Nothing here takes an index that has not been checked, since a compiled kernel that meets a bad
# one ends the process.
_OTHERS = {
    *POINTWISE_BACKWARDS, *_COMPARISONS,
    "_log_softmax", "_log_softmax_backward_data", "_safe_softmax", "_softmax",
    "_softmax_backward_data", "amax", "amin", "batch_statistics", "bitwise_and", "bitwise_not",
    "bitwise_or", "cat", "constant_pad_nd", "full_like", "hardswish_backward", "logical_and",
    "logical_not", "logical_or", "mean", "mish_backward", "native_batch_norm_backward",
    "native_dropout_backward", "native_layer_norm", "native_layer_norm_backward",
    "nll_loss_backward", "ones_like", "restride", "select_backward", "sgn", "sign",
    "slice_backward", "stack", "sum", "tril", "triu", "var", "var_mean", "zeros_like",
    "_fused_rms_norm", "_fused_rms_norm_backward",
}  # fmt: skip
_OURS = kernels.normalize, kernels.restride, norms.batch_statistics
_MADE = torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.bool
_READ = *_MADE, torch.int64, torch.int32, torch.uint8
_CONSTANTS = bool, int, float, str, type(None), torch.dtype, torch.device, torch.layout
# One call of these is already several passes over memory.
_WORTH_IT_ALONE = {"batch_statistics", "native_batch_norm_backward", "_safe_softmax"}


def is_fusible(call: Call) -> bool:
    is_known = call.op in _OURS or (
        isinstance(call.op, _torch.OpOverload) and call.op.namespace == "aten"
    )
    if not is_known or not (call.name in _CONTINUOUS or call.name in _OTHERS):
        return False
    made = [buffer.layout for buffer in call.made]
    layouts = [*made, *(ref.layout for ref in call.refs)]
    return (
        bool(made)
        and not (call.writes or call.first or call.switches is not None)
        and len({each.device for each in layouts}) == 1
        and all(each.dtype in _READ and 0 not in each.shape for each in layouts)
        and all(each.dtype in _MADE and is_packed(each) for each in made)
        and all(map(_can_be_written, leaves((call.args, call.kwargs))))
        and not (_rounds_down(call) or _pads_by_a_size(call))
        and not (call.name.startswith("native_layer_norm") and norms.has_mixed_precision(call))
    )


def is_repeatable_inline(call: Call) -> bool:
    """Whether a group in backward may do this fusible call of forward's again."""
    is_float = call.made[0].layout.dtype.is_floating_point
    return call.name in _CONTINUOUS and is_float and call.rerunnable and call.region is None


def needs_forwards_bits(call: Call) -> bool:
    """The backward of a maximum looks for the elements that equal it."""
    return call.name in _COMPARISONS and len(call.refs) > 1


def moves_elements(call: Call) -> bool:
    return call.name in ("cat", "constant_pad_nd", "select_backward", "slice_backward", "stack")


def is_worth_it_alone(call: Call) -> bool:
    return call.name in _WORTH_IT_ALONE


def _rounds_down(call: Call) -> bool:
    return call.name == "div" and bool(call.argument("rounding_mode"))


def _pads_by_a_size(call: Call) -> bool:
    """Inductor would compile it for one value of that size."""
    return call.name == "constant_pad_nd" and any(map(views.is_whole_number, call.args[1]))


def _can_be_written(leaf: object) -> bool:
    if isinstance(leaf, Ref):
        return not leaf.is_lazy
    return isinstance(leaf, (*_CONSTANTS, torch.memory_format)) or views.is_whole_number(leaf)
