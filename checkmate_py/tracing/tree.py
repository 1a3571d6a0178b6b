"""Take the tensors out of nested arguments or results, and put others in their place.

Any object that `copy` can copy is opened the way `copy` does it, through `__reduce_ex__`. That
covers dataclasses, named tuples and Hugging Face's outputs and caches without knowing them.
"""

import copy
import enum
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..ir import leaves
from ..ir.sizes import SYMBOLIC
from .code import is_users
from .refusal import refusal

Spec = tuple[Any, ...]
"""A structure without its leaves. Equal specs mean equal structures and equal plain values."""

_BY_VALUE = (
    type(None), int, str, bytes, range, enum.Enum, type, types.FunctionType, types.MethodType,
    types.BuiltinFunctionType, torch.dtype, torch.device, torch.layout, torch.memory_format,
)  # fmt: skip
_BY_IDENTITY = (torch.nn.Module, torch.Generator, types.ModuleType)
_LEAVES = (torch.Tensor, *SYMBOLIC)
_COMMONEST = (torch.Tensor, tuple, dict)  # every guard takes these apart, so they skip the tests
_MAX_DEPTH = 64


class _Same:
    """An object that equals only itself, whatever its own `__eq__` says."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def generators_in(spec: Any) -> list[torch.Generator]:
    objects = (leaf.value for leaf in leaves(spec) if isinstance(leaf, _Same))
    return [each for each in objects if isinstance(each, torch.Generator)]


def unopened_in(spec: Any) -> Iterator[Any]:
    """The values that `unflatten` hands on as they are."""
    match spec:
        case ("value", _, value):
            yield value
        case ("object", same):
            yield same.value
        case ("reduced", parts):
            yield from unopened_in(parts)
        case (("sequence" | "dict") as form, keys, items):
            if form == "dict":
                yield from keys
            for item in items:
                yield from unopened_in(item)


@dataclass
class _Walk:
    """What has been found so far in taking one value apart. `opened` holds each object that was
    taken apart, in the order that `unflatten` builds."""

    is_whole: Callable[[Any], bool] | None = None
    found: list[Any] = field(default_factory=list)
    opened: list[Any] = field(default_factory=list)
    places: dict[int, int] = field(default_factory=dict)


def flatten(value: object, is_whole: Callable[[Any], bool] | None = None) -> tuple[list[Any], Spec]:
    """The tensors and symbolic numbers in `value`, and all the rest of it.

    With `is_whole`, identities count. The objects that it picks are leaves too, and any other
    that occurs twice is built once.
    """
    walk = _Walk(is_whole)
    return walk.found, _describe(value, walk, _MAX_DEPTH)


def objects_in(value: object) -> list[Any]:
    """The objects that `flatten` takes apart. Values with equal specs have them in one order."""
    walk = _Walk()
    _describe(value, walk, _MAX_DEPTH)
    return walk.opened


def _describe(value: Any, walk: _Walk, depth: int) -> Spec:
    kind = type(value)
    if kind is float:
        return ("float", value.hex())  # tells 0.0 from -0.0, and makes nan equal itself
    if kind not in _COMMONEST:
        if isinstance(value, _BY_VALUE):
            return ("value", kind, value)
        if isinstance(value, _BY_IDENTITY):
            return ("object", _Same(value))
    if isinstance(value, _LEAVES) or (walk.is_whole and walk.is_whole(value)):
        walk.found.append(value)
        return ("leaf", len(walk.found) - 1)
    if id(value) in walk.places:
        return ("again", walk.places[id(value)])
    if not depth:
        raise refusal(
            f"a {kind.__name__} among the arguments or results contains itself, or is nested"
            f" more than {_MAX_DEPTH} deep",
            "Pass and return the tensors and plain values that it holds.",
        )
    spec: Spec
    if kind is tuple or kind is list:
        spec = ("sequence", kind, [_describe(item, walk, depth - 1) for item in value])
    elif kind is dict:
        spec = ("dict", list(value), [_describe(item, walk, depth - 1) for item in value.values()])
    elif parts := _reduce(value, may_be_bare=walk.is_whole is not None and is_users(kind)):
        spec = ("reduced", _describe(parts, walk, depth - 1))
    else:
        return ("object", _Same(value))
    if walk.is_whole:
        walk.places[id(value)] = len(walk.opened)
    walk.opened.append(value)
    return spec


def _reduce(value: Any, may_be_bare: bool) -> tuple[Any, ...] | None:
    """How to rebuild `value`, or None if it is opaque or is taken for a bare sentinel."""
    try:
        parts = value.__reduce_ex__(4)
    except (TypeError, RuntimeError):  # what pickling raises for locks, files and native handles
        return None
    if isinstance(parts, str):
        return None
    build, args = parts[:2]
    state, items, pairs = (*parts[2:], None, None, None)[:3]
    is_empty = state is None and items is None and pairs is None
    if is_empty and len(args) == 1 and args[0] is type(value) and not may_be_bare:
        return None
    return build, args, state, items and list(items), pairs and list(pairs)


def unflatten(spec: Spec, found: Sequence[Any], built: list[Any] | None = None) -> Any:
    """`built` collects the objects that are made, in the order of `objects_in`."""
    built = [] if built is None else built
    match spec:
        case ("leaf", index):
            return found[index]
        case ("value", _, value):
            return value
        case ("float", digits):
            return float.fromhex(digits)
        case ("object", same):
            return same.value
        case ("again", place):
            return built[place]
        case ("sequence", kind, items):
            made = kind([unflatten(item, found, built) for item in items])
        case ("dict", keys, items):
            made = dict(zip(keys, [unflatten(item, found, built) for item in items], strict=True))
        case _:
            parts = unflatten(spec[1], found, built)
            made = copy._reconstruct(None, None, *parts)  # type: ignore[attr-defined]
    built.append(made)
    return made


def loss_of(result: Any) -> Any:
    return result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)
