"""What we know about torch's operators beyond their schemas."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from . import _torch
from .ir import Call, Ref, leaves
from .lowering import kernels

aten = torch.ops.aten

# In training these move their running statistics, declared or not, and their results do not
# depend on them. All take (input, weight, bias, running_mean, running_var, training, ...).
_BATCH_NORMS = {
    aten.native_batch_norm.default: aten.native_batch_norm.default,
    aten._native_batch_norm_legit.default: aten.native_batch_norm.default,
    aten.cudnn_batch_norm.default: aten.cudnn_batch_norm.default,
    aten.miopen_batch_norm.default: aten.miopen_batch_norm.default,
}
_PURE_NAMESPACES = ("aten", "prims", "torchvision")
# They keep dropout state of their own, or write statistics that their schemas do not declare.
_STATEFUL = {"_cudnn_rnn", "miopen_rnn", "batch_norm_update_stats"}
# On CUDA these add atomically, so a second run may round differently. The list is the forward
# operators in the documentation of torch.use_deterministic_algorithms.
_ATOMIC_ON_CUDA = {
    "_index_put_impl", "bincount", "cumsum", "histc", "index_add", "index_copy", "index_put",
    "index_reduce", "kthvalue", "max_unpool2d", "max_unpool3d", "median", "nll_loss2d_forward",
    "put", "scatter", "scatter_add", "scatter_reduce",
}  # fmt: skip


def argument(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], name: str) -> Any:
    """The value of the argument `name`, or None if the operator has none."""
    for position, declared in enumerate(_torch.schema(op).arguments):
        if declared.name == name:
            given = position < len(args) and not declared.kwarg_only
            return args[position] if given else kwargs.get(name, declared.default_value)
    return None


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The tensors that the call edits in place."""
    if op in _BATCH_NORMS:
        written = list(args[3:5]) if args[5] else []
    else:
        written = [
            argument(op, args, kwargs, declared.name)
            for declared in _torch.schema(op).arguments
            if declared.alias_info is not None and declared.alias_info.is_write
        ]
    return [tensor for tensor in leaves(written) if tensor is not None]


def is_random(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if not isinstance(op, _torch.OpOverload):
        return op is kernels.draw_mask
    seeded = torch.Tag.nondeterministic_seeded in op.tags
    return seeded and argument(op, args, kwargs, "dropout_p") != 0


def may_draw(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """A custom operator need not say that it is random."""
    return is_random(op, args, kwargs) or not declares_its_writes(op)


def declares_its_writes(op: Any) -> bool:
    """Whether we know all that the operator changes."""
    if not isinstance(op, _torch.OpOverload):
        return True
    return op.namespace in _PURE_NAMESPACES and op.__name__.partition(".")[0] not in _STATEFUL


def generator_of(call: Call) -> torch.Generator | None:
    """The generator that `call` draws from, if it draws."""
    return generator_for(call) if is_random(call.op, call.args, call.kwargs) else None


def generator_for(call: Call) -> torch.Generator:
    given = (leaf for leaf in leaves((call.args, call.kwargs)) if isinstance(leaf, torch.Generator))
    return next(given, None) or default_generator(call.device)


@functools.cache
def steered(op: Any) -> Callable[..., Any] | None:
    """A random operator as a function of a generator and then its own arguments.

    None if it can draw only from the shared generator, as fused attention's dropout does.
    """
    if op is kernels.draw_mask:
        return functools.partial(_with_generator, op, 3)
    if op is aten.native_dropout.default:
        return kernels.dropout
    if not (isinstance(op, _torch.OpOverload) and declares_its_writes(op)):
        return None
    if torch.Tag.nondeterministic_seeded not in op.tags or op is aten.rrelu_with_noise_.default:
        return None  # the latter reads what it writes, so it could not be drawn a second time

    def names(overload: Any) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in _torch.schema(overload).arguments]

    wanted = [each for each in names(op) if each[0] != "generator"]
    for form in (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads()):
        declared = names(form)
        place = next((i for i, each in enumerate(declared) if each[0] == "generator"), None)
        if place is not None and declared[:place] + declared[place + 1 :] == wanted:
            return functools.partial(_with_generator, form, place)
    return None


def _with_generator(
    op: Any, place: int, generator: torch.Generator, /, *args: Any, **kwargs: Any
) -> Any:
    if place < len(args):
        return op(*args[:place], generator, *args[place + 1 :], **kwargs)
    return op(*args, **kwargs | {"generator": generator})


def default_generator(device: torch.device) -> torch.Generator:
    if device.type != "cuda":
        return torch.default_generator
    torch.cuda.init()
    return torch.cuda.default_generators[
        torch.cuda.current_device() if device.index is None else device.index
    ]


def repeats_exactly(call: Call) -> bool:
    """Whether a second run is known to give the same bits, once its random state is replayed."""
    op = call.op
    if not isinstance(op, _torch.OpOverload):
        return True
    if is_opaque(call):
        return False
    if call.device.type == "cpu":
        return not (call.name.startswith("index_put") and _accumulates(call))
    return (
        torch.Tag.nondeterministic_bitwise not in op.tags
        and call.name.rstrip("_") not in _ATOMIC_ON_CUDA
    )


def is_opaque(call: Call) -> bool:
    """Whether a second run could give quite other values, or would move a shared generator."""
    if is_random(call.op, call.args, call.kwargs) and steered(call.op) is None:
        return True
    return not declares_its_writes(call.op)


def has_effect(call: Call) -> bool:
    """Whether the call must run even if nothing reads what it makes."""
    return (
        not call.made
        or any(write.before.source is not None for write in call.writes)
        or is_random(call.op, call.args, call.kwargs)
        or getattr(call.op, "namespace", "aten") not in _PURE_NAMESPACES
    )


def _accumulates(call: Call) -> bool:
    return bool(argument(call.op, call.args, call.kwargs, "accumulate"))


def statistics_of(call: Call) -> list[Ref]:
    """The module's running statistics that a BatchNorm call moves but does not depend on."""
    if call.op not in _BATCH_NORMS or not call.args[5]:
        return []
    refs = [ref for ref in call.args[3:5] if ref is not None]
    return refs if all(ref.buffer.source is not None for ref in refs) else []


def rerun_form(call: Call) -> tuple[Any, tuple[Any, ...]]:
    """The operator and arguments that repeat `call` without moving BatchNorm statistics again."""
    if statistics_of(call):
        return _BATCH_NORMS[call.op], (*call.args[:3], None, None, *call.args[5:])
    return call.op, call.args


def executable(op: Any) -> Any:
    """What to call for `op` while grad mode is off."""
    return kernels.lstm_layer if op is aten.mkldnn_rnn_layer.default else op


def sibling(op: Any, name: str) -> Any:
    """The overload of `aten.<name>` that takes the same arguments as `op`, or None."""
    packet = getattr(aten, name, None) if op.namespace == "aten" else None
    if packet is None:
        return None

    def signature(overload: Any) -> list[tuple[str, str]]:
        arguments = _torch.schema(overload).arguments
        return [(str(each.type), str(each.default_value)) for each in arguments]

    overloads = (getattr(packet, overload) for overload in packet.overloads())
    return next((other for other in overloads if signature(other) == signature(op)), None)
