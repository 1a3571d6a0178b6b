"""What the tape needs to know of an operator, worked out once for each."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..ir import autocasting, leaves, operators
from ..ir.descriptions import Description, allowed, describe
from ..ir.filling import distinct

aten = _torch.aten

_BOOKKEEPING = ("prim", "profiler")
# They go on using their tensors after they return, and do not declare all that they write.
_ASYNCHRONOUS = ("c10d", "_c10d_functional", "c10d_functional", "symm_mem")
_HUNGRY = ("conv", "rnn", "sort", "topk", "unique", "isin", "linalg", "fft", "embedding_bag")
_MASKS = (torch.bool, torch.uint8)
# Its second result is empty unless an argument requires grad, which none of a rerun's does.
_SPARSE_REDUCE = aten._sparse_mm_reduce_impl.default


@dataclass(frozen=True, slots=True)
class Traits:
    """What the tape needs to know of one operator.

    Attributes:
        call: The quickest way to run it.
        name: What stands for it in keys, since an operator is slow to hash.
        is_steady: On the CPU, every call of it gives the same bits again.
        is_promised: Only the user's word, through `allow_rerun`, says that it may be rerun.
        writes_first: It edits its first argument, and no other.
        minds_switches: Its results may depend on torch's switches for kernels.
        is_free: It only makes views or answers questions, so the tape lets it pass.
        may_write: Some call of it edits an argument.
        reshapes: It changes a tensor's geometry or storage in place.
        is_asynchronous: It may read or write its tensors at any later time.
        varies: Its memory can depend on the values that it reads.
        chooses_by_size: It may take much workspace, by a method that depends on its sizes.
        sees_autocast: Autocast may apply inside its kernel.
        autocast: That which `call` sets for it.
    """

    op: Any
    call: Any
    known: Description
    is_free: bool = False
    may_write: bool = False
    reshapes: bool = False
    is_asynchronous: bool = False
    is_pointwise: bool = False
    varies: bool = False
    name: str = ""
    is_steady: bool = False
    minds_switches: bool = True
    writes_first: bool = False
    is_promised: bool = False
    chooses_by_size: bool = False
    sees_autocast: bool = False
    autocast: autocasting.Autocast = ()

    def written(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        if self.is_asynchronous:
            return [each for each in leaves((args, kwargs)) if isinstance(each, Tensor)]
        if self.writes_first and type(args[0]) is not list:
            return [args[0]]
        return operators.written_arguments(self.op, args, kwargs) if self.may_write else []

    def depends_on_values(self, args: tuple[Any, ...]) -> bool:
        if self.varies and self.op is aten.index.Tensor:
            return any(each is not None and each.dtype in _MASKS for each in args[1])
        return self.varies

    def repeats(self, args: tuple[Any, ...], kwargs: dict[str, Any], on_card: bool) -> bool:
        """Whether a second run gives the same bits, and on a card does not wait for the host."""
        known = self.known
        if self.op is _SPARSE_REDUCE:
            return False
        if self.is_steady and not on_card:
            return not torch.is_inference_mode_enabled()
        if (
            not known.is_pure
            or self.is_asynchronous
            or self.reshapes
            or torch.is_inference_mode_enabled()
        ):
            return False
        if known.is_random and not known.steered and operators.is_random(self.op, args, kwargs):
            return False
        if on_card:
            tensors = (each for each in args if isinstance(each, Tensor) and each.dim())
            is_transfer = self.op in (aten._to_copy.default, aten.copy_.default) and (
                len({each.device.type for each in tensors} | {_target(kwargs)}) > 1
            )
            is_atomic = operators.adds_atomically_on_cuda(self.op, args)
            return not (is_atomic or is_transfer or self.depends_on_values(args))
        return not (
            known.is_atomic_if_accumulating
            and operators.argument(self.op, args, kwargs, "accumulate")
        )


def _target(kwargs: dict[str, Any]) -> str:
    return "cuda" if kwargs.get("device") is None else kwargs["device"].type


_known: dict[int, Traits] = {}  # by the id of the operator, which they hold
_under_autocast: dict[tuple[int, autocasting.Autocast], Traits] = {}


def traits_of(op: Any) -> Traits:
    traits = _known.get(id(op))
    if traits is None or (allowed and traits.known is not describe(op)):
        traits = _known[id(op)] = _traits(op)
    return traits


def as_called(traits: Traits) -> Traits:
    """For the call that a dispatch mode has been given: under autocast it is another kernel."""
    if not (autocast := autocasting.inside(traits.op)):
        return traits
    found = _under_autocast.get(key := (id(traits.op), autocast))
    if found is None or found.known is not traits.known:
        call, name = autocasting.bound(traits.call, autocast), f"{traits.name} {autocast}"
        found = _under_autocast[key] = replace(traits, call=call, name=name, autocast=autocast)
    return found


def _traits(op: Any) -> Traits:
    known = describe(op)
    if not isinstance(op, _torch.OpOverload):
        return Traits(op, op, known, varies=True, name=str(op))
    declared = _torch.schema(op).arguments
    places = [n for n, each in enumerate(declared) if each.alias_info and each.alias_info.is_write]
    writes = bool(known.without_statistics or places)
    is_simple = places == [0] and not (known.without_statistics or declared[0].kwarg_only)
    reshapes, is_pointwise = torch.Tag.inplace_view in op.tags, torch.Tag.pointwise in op.tags
    is_unsteady = known.is_random or known.is_atomic_if_accumulating or reshapes
    is_asynchronous = op.namespace in _ASYNCHRONOUS or op is aten.record_stream.default
    only_views = op.is_view and op is not aten.lift_fresh.default and not _torch.is_composite(op)
    return Traits(
        op,
        _torch.fastest_callable(op),
        known,
        only_views or op is aten._unsafe_view.default or op.namespace in _BOOKKEEPING,
        writes or is_asynchronous,
        reshapes,
        is_asynchronous,
        is_pointwise,
        torch.Tag.dynamic_output_shape in op.tags or known.fill is distinct,
        str(op),
        known.is_pure and not (is_unsteady or is_asynchronous),
        not is_pointwise or "gelu" in op.__name__,  # oneDNN has a GELU of its own
        is_simple,
        op in allowed,
        any(part in op.__name__ for part in _HUNGRY),
        autocasting.may_apply_inside(op) and not is_asynchronous,
    )
