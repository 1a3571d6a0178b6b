"""Take the tensors out of nested arguments or results, and put others in their place.

Any object that `copy` can copy is opened the way `copy` does it, through `__reduce_ex__`. That
covers dataclasses, named tuples and Hugging Face's outputs and caches without knowing them.
"""

import copy
import enum
import types
from collections.abc import Sequence
from typing import Any

import torch

from ..ir import leaves
from .refusal import refusal

Spec = tuple[Any, ...]
"""A structure without its leaves. Equal specs mean equal structures and equal plain values."""

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_BY_VALUE = (
    type(None), int, str, bytes, range, enum.Enum, type, types.FunctionType, types.MethodType,
    types.BuiltinFunctionType, torch.dtype, torch.device, torch.layout, torch.memory_format,
)  # fmt: skip
_BY_IDENTITY = (torch.nn.Module, torch.Generator, types.ModuleType)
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


def flatten(value: object) -> tuple[list[Any], Spec]:
    """The tensors and symbolic numbers in `value`, and all the rest of it."""
    found: list[Any] = []
    return found, _describe(value, found, _MAX_DEPTH)


def _describe(value: Any, found: list[Any], depth: int) -> Spec:
    kind = type(value)
    if isinstance(value, (torch.Tensor, *SYMBOLIC)):
        found.append(value)
        return ("leaf", len(found) - 1)
    if not depth:
        raise refusal(
            f"a {kind.__name__} among the arguments or results contains itself, or is nested"
            f" more than {_MAX_DEPTH} deep",
            "Pass and return the tensors and plain values that it holds.",
        )
    if kind is tuple or kind is list:
        return ("sequence", kind, [_describe(item, found, depth - 1) for item in value])
    if kind is dict:
        return ("dict", list(value), [_describe(item, found, depth - 1) for item in value.values()])
    if kind is float:
        return ("float", value.hex())  # tells 0.0 from -0.0, and makes nan equal itself
    if isinstance(value, _BY_VALUE):
        return ("value", kind, value)
    parts = None if isinstance(value, _BY_IDENTITY) else _reduce(value)
    if parts is None:
        return ("object", _Same(value))
    return ("reduced", _describe(parts, found, depth - 1))


def _reduce(value: Any) -> tuple[Any, ...] | None:
    """How to rebuild `value`, or None if it is opaque or a bare sentinel."""
    try:
        parts = value.__reduce_ex__(4)
    except (TypeError, RuntimeError):  # what pickling raises for locks, files and native handles
        return None
    if isinstance(parts, str):
        return None
    build, args, state, items, pairs = (*parts, None, None, None)[:5]
    if args == (type(value),) and state is None and items is None and pairs is None:
        return None
    return build, args, state, items and list(items), pairs and list(pairs)


def unflatten(spec: Spec, found: Sequence[Any]) -> Any:
    match spec:
        case ("leaf", index):
            return found[index]
        case ("sequence", kind, items):
            return kind([unflatten(item, found) for item in items])
        case ("dict", keys, items):
            return {key: unflatten(item, found) for key, item in zip(keys, items, strict=True)}
        case ("value", _, value):
            return value
        case ("float", digits):
            return float.fromhex(digits)
        case ("object", same):
            return same.value
    return copy._reconstruct(None, None, *unflatten(spec[1], found))  # type: ignore[attr-defined]
