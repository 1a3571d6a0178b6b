"""What each operator is, beyond its schema. Every other module asks `describe`.

One of torch's operators needs a line in `_TORCHS` with only the fields that differ; `grouped.py` is
a full example. A function of ours that a pass puts in a step needs a line in `_OURS`, or it is
never rerun. Rules for valid indices and masks are in `filling.py`.
"""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from .. import _torch
from ..errors import InputError
from . import (
    arithmetic,
    fakes,
    filling,
    grouped,
    kernels,
    loops,
    norms,
    slices,
    splitting,
    splitting_layers,
)
from .groups import Group
from .step import announce, boundary, hold

aten = _torch.aten


@dataclass(frozen=True)
class Description:
    """What planning needs to know of an operator. The defaults describe one that is never rerun.

    Attributes:
        is_pure: It changes only what its schema declares, and reads only its arguments.
        has_hidden_state: A run may leave a trace that cannot be undone, so planning never runs it.
        is_random: It draws from a generator, unless its `dropout_p` is zero.
        steered: The same operator, taking the generator to draw from as an extra first argument.
        is_atomic_on_cuda: It adds in no fixed order there, so a second run may round differently.
        may_be_atomic_in_cudnn: Says from its arguments whether cuDNN may choose such an algorithm.
        is_atomic_if_accumulating: On the CPU it adds in no fixed order if `accumulate` is set.
        without_statistics: For a BatchNorm, the operator that repeats it with no running ones.
        flops: Its arithmetic, from its arguments and `out_val=`, if that can outweigh its memory.
        moves_data: False if it only allocates.
        fake: What to run on fake tensors, where torch's own fake kernel will not do.
        fill: Gives its made-up arguments valid values.
        runs_as: What to call in its place while grad mode is off.
        splits: Gives the ways in which a call of it can be run in tiles.
    """

    is_pure: bool = False
    has_hidden_state: bool = False
    is_random: bool = False
    steered: Callable[..., Any] | None = None
    is_atomic_on_cuda: bool = False
    may_be_atomic_in_cudnn: Callable[..., bool] | None = None
    is_atomic_if_accumulating: bool = False
    without_statistics: Any = None
    flops: Callable[..., int] | None = None
    moves_data: bool = True
    fake: Callable[..., Any] | None = None
    fill: filling.Rule | None = None
    runs_as: Callable[..., Any] | None = None
    splits: splitting.Rule | None = None


def _with_generator(
    op: Any, place: int, generator: torch.Generator, /, *args: Any, **kwargs: Any
) -> Any:
    if place < len(args):
        return op(*args[:place], generator, *args[place + 1 :], **kwargs)
    return op(*args, **kwargs | {"generator": generator})


_PURE_NAMESPACES = ("aten", "prims", "torchvision", "checkmate_py")
# These unpack frozen weights, or multiply by them. What reads them could not be rerun otherwise.
_PURE_ELSEWHERE = re.compile(
    r"bitsandbytes\.(dequantize_(4bit|blockwise)|gem[mv]_4bit|int8_vectorwise_dequant)\.\w+"
)
# They keep dropout state of their own, or write statistics that their schemas do not declare.
_STATEFUL = {"_cudnn_rnn", "miopen_rnn", "batch_norm_update_stats"}
# On CUDA these add atomically, so a second run may round differently. The list is the forward
# operators in the documentation of torch.use_deterministic_algorithms.
_ATOMIC_ON_CUDA = {
    "_index_put_impl", "bincount", "cumsum", "histc", "index_add", "index_copy", "index_put",
    "index_reduce", "kthvalue", "max_unpool2d", "max_unpool3d", "median", "nll_loss2d_forward",
    "put", "scatter", "scatter_add", "scatter_reduce",
}  # fmt: skip
# Torch warns of all convolutions alike. cuDNN's guide, under "Reproducibility", names only the two
# gradients, and a transposed convolution is the input's gradient of an ordinary one.
_ATOMIC_IN_CUDNN: dict[str, Callable[..., bool]] = {
    **dict.fromkeys(("convolution", "_convolution"), lambda *args: bool(args[6])),  # transposed
    **dict.fromkeys(("convolution_backward", "cudnn_convolution_transpose"), lambda *args: True),
}

_PURE = Description(is_pure=True)
_OURS: dict[Any, Description] = {
    **dict.fromkeys((announce, boundary, hold, kernels.normalize, kernels.restride), _PURE),
    **dict.fromkeys((kernels.unpool, kernels.widen_mask, slices.add_, *loops.KERNELS), _PURE),
    **dict.fromkeys((norms.batch_statistics, norms.move_statistics_), _PURE),
    loops.spread: replace(_PURE, is_atomic_on_cuda=True),
    grouped.from_row: replace(_PURE, flops=grouped.flops),
    kernels.convolution_backward: replace(_PURE, flops=flop_registry[aten.convolution_backward]),
    kernels.draw_mask: replace(
        _PURE, is_random=True, steered=functools.partial(_with_generator, kernels.draw_mask, 3)
    ),
}

# Where one of torch's operators differs from what its name, schema and tags imply.
_TORCHS: dict[Any, dict[str, Any]] = {
    # In training these move their running statistics, declared or not, and their results do not
    # depend on them. All take (input, weight, bias, running_mean, running_var, training, ...).
    aten.native_batch_norm.default: {"without_statistics": aten.native_batch_norm.default},
    aten._native_batch_norm_legit.default: {"without_statistics": aten.native_batch_norm.default},
    aten.cudnn_batch_norm.default: {"without_statistics": aten.cudnn_batch_norm.default},
    aten.miopen_batch_norm.default: {"without_statistics": aten.miopen_batch_norm.default},
    aten._grouped_mm.default: {"flops": grouped.flops, "fake": grouped.fake, "fill": grouped.fill},
    aten._scaled_dot_product_flash_attention_for_cpu.default: {"fake": fakes.cpu_attention},
    aten.bmm.default: {"fake": fakes.bmm},
    aten.embedding.default: {"fake": fakes.embedding},
    aten.mkldnn_rnn_layer.default: {"runs_as": kernels.lstm_layer},
    aten.native_dropout.default: {"steered": kernels.dropout},
    aten.rrelu_with_noise_.default: {"steered": None},  # it reads what it writes
}

allowed: set[Any] = set()
"""The custom operators that users have declared safe to rerun."""


def allow_rerun(op: Any) -> None:
    """Let planning measure a custom operator on made-up data, and let plans rerun it.

    By default neither happens, and a step that has such an operator runs live. You promise that it
    gives the same bits for the same arguments, and changes nothing but the arguments that its
    schema says it writes. A random one is rerun only if it has the tag `nondeterministic_seeded`
    and an argument named `generator`.

    Args:
        op: What `torch.library.custom_op` returned, or an entry of `torch.ops`.
    """
    if not (overloads := _torch.overloads_of(op)):
        raise InputError(
            f"allow_rerun cannot take a {type(op).__name__}: register the function with"
            " torch.library.custom_op, and give the result"
        )
    allowed.update(overloads)
    describe.cache_clear()


@functools.cache
def describe(op: Any) -> Description:
    if isinstance(op, loops.Loop):
        return _PURE
    if isinstance(op, Group):
        return replace(_PURE, runs_as=op.run)
    if not isinstance(op, _torch.OpOverload):
        splits = splitting.OURS.get(op) or splitting_layers.OURS.get(op)
        return replace(_OURS.get(op, Description()), splits=splits)
    name = op.__name__.partition(".")[0]
    is_pure = op in allowed or (op.namespace in _PURE_NAMESPACES and name not in _STATEFUL)
    is_pure |= bool(_PURE_ELSEWHERE.fullmatch(str(op)))
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    is_resizing_backward = name.startswith("upsample_") and op.__name__.endswith(
        "_backward.default"
    )
    steered = _steered(op) if is_pure and is_random else None
    is_harmless = is_pure and (steered is not None or not is_random)
    implied = Description(
        is_pure,
        not is_harmless and op.namespace not in (*_PURE_NAMESPACES, "prim", "profiler"),
        is_random,
        steered,
        torch.Tag.nondeterministic_bitwise in op.tags or name.rstrip("_") in _ATOMIC_ON_CUDA,
        may_be_atomic_in_cudnn=_ATOMIC_IN_CUDNN.get(name) if op.namespace == "aten" else None,
        is_atomic_if_accumulating=name.startswith("index_put"),
        flops=arithmetic.formula_for(op),
        moves_data="empty" not in name,
        # Torch's own would fix the sizes.
        fake=(lambda x, _, shape, *a, **k: x.new_empty(shape)) if is_resizing_backward else None,
        fill=filling.RULES.get(name.strip("_")) if op.namespace == "aten" else None,
        splits=splitting.rule_for(op, splitting_layers.RULES),
    )
    return replace(implied, **_TORCHS.get(op, {}))


def _steered(op: Any) -> Callable[..., Any] | None:
    """The overload that takes the same arguments and a generator. Fused attention has none."""

    def names(overload: Any) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in _torch.schema(overload).arguments]

    wanted = [each for each in names(op) if each[0] != "generator"]
    for form in (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads()):
        declared = names(form)
        place = next((i for i, each in enumerate(declared) if each[0] == "generator"), None)
        if place is not None and declared[:place] + declared[place + 1 :] == wanted:
            return functools.partial(_with_generator, form, place)
    return None
