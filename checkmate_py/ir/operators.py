"""What follows for one call from its operator's schema and description."""

from typing import Any

import torch

from .. import _torch
from . import switches
from .descriptions import describe
from .loops import Loop
from .step import Call, Ref, argument, leaves

aten = torch.ops.aten


def with_argument(
    op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], name: str, value: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments with `value` for `name`, if the operator has such an argument."""
    names = [declared.name for declared in _torch.schema(op).arguments]
    if name not in names:
        return args, kwargs
    if (position := names.index(name)) < len(args):
        return (*args[:position], value, *args[position + 1 :]), kwargs
    return args, kwargs | {name: value}


def has_shape_function(op: Any) -> bool:
    """Whether it is safe on tensors with no data. A kernel for all devices would be given those."""
    has = op.has_kernel_for_dispatch_key
    keys = torch.DispatchKey
    return has(keys.Meta) or not has(keys.CompositeExplicitAutograd)


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The tensors that the call edits in place."""
    if describe(op).without_statistics:
        written = list(args[3:5]) if args[5] else []
    else:
        written = [
            argument(op, args, kwargs, declared.name)
            for declared in _torch.schema(op).arguments
            if declared.alias_info is not None and declared.alias_info.is_write
        ]
    return [tensor for tensor in leaves(written) if tensor is not None]


def is_random(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    has_schema = isinstance(op, _torch.OpOverload)
    return describe(op).is_random and not (
        has_schema and argument(op, args, kwargs, "dropout_p") == 0
    )


def may_draw(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """A custom operator need not say that it is random."""
    return is_random(op, args, kwargs) or not describe(op).is_pure


def generator_of(call: Call) -> torch.Generator | None:
    """The generator that `call` draws from, if it draws."""
    return generator_for(call) if is_random(call.op, call.args, call.kwargs) else None


def generator_for(call: Call) -> torch.Generator:
    given = (leaf for leaf in leaves((call.args, call.kwargs)) if isinstance(leaf, torch.Generator))
    return next(given, None) or default_generator(call.device)


def default_generator(device: torch.device) -> torch.Generator:
    if device.type != "cuda":
        return torch.default_generator
    torch.cuda.init()
    return torch.cuda.default_generators[
        torch.cuda.current_device() if device.index is None else device.index
    ]


def repeats_exactly(call: Call, rewinds: bool = False) -> bool:
    """Whether a second run is known to give the same bits, once its random state is replayed."""
    known = describe(call.op)
    if call.device.type != "cpu":
        return not (is_opaque(call, rewinds) or _is_atomic_on_cuda(call))
    accumulates = known.is_atomic_if_accumulating and call.argument("accumulate")
    return not (is_opaque(call) or accumulates)


def adds_atomically_on_cuda(op: Any, args: tuple[Any, ...]) -> bool:
    """Whether a second run may round differently there, under the switches in force."""
    known = describe(op)
    if known.may_be_atomic_in_cudnn is None:
        return known.is_atomic_on_cuda
    is_told = torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    return not is_told and known.may_be_atomic_in_cudnn(*args)


def _is_atomic_on_cuda(call: Call) -> bool:
    if isinstance(call.op, Loop):
        return any(map(_is_atomic_on_cuda, call.op.body.forward))
    if call.switches is None:
        return adds_atomically_on_cuda(call.op, call.args)
    with switches.set_to(call.switches):
        return adds_atomically_on_cuda(call.op, call.args)


def needs_rewinding(call: Call) -> bool:
    """Whether only the shared generator stands in the way of rerunning a call on a card."""
    is_pure = describe(call.op).is_pure and not call.writes
    return is_pure and call.device.type == "cuda" and is_opaque(call)


def is_opaque(call: Call, rewinds: bool = False) -> bool:
    """Whether a second run could give quite other values, or would move a shared generator."""
    if rewinds and needs_rewinding(call):
        return False
    return may_draw(call.op, call.args, call.kwargs) and not describe(call.op).steered


def has_effect(call: Call) -> bool:
    """Whether the call must run even if nothing reads what it makes."""
    writes_a_source = any(write.before.source is not None for write in call.writes)
    return not call.made or writes_a_source or may_draw(call.op, call.args, call.kwargs)


def statistics_of(call: Call) -> list[Ref]:
    """The module's running statistics that a BatchNorm call moves but does not depend on."""
    if not describe(call.op).without_statistics or not call.args[5]:
        return []
    refs = [ref for ref in call.args[3:5] if ref is not None]
    return refs if all(ref.buffer.source is not None for ref in refs) else []


def rerun_form(call: Call) -> tuple[Any, tuple[Any, ...]]:
    """The operator and arguments that repeat `call` without moving BatchNorm statistics again."""
    if statistics_of(call):
        return describe(call.op).without_statistics, (*call.args[:3], None, None, *call.args[5:])
    return call.op, call.args


def executable(op: Any) -> Any:
    """What to call for `op` while grad mode is off."""
    return describe(op).runs_as or op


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
