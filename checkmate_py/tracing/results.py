"""`outputs=`: the parts of what forward returns, by name or by position, and leaving some out."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ..errors import InputError

Wanted = tuple[str | int, ...]


def read_outputs(outputs: object) -> Wanted | None:
    if outputs is None:
        return None
    is_list = isinstance(outputs, Sequence) and not isinstance(outputs, str | bytes)
    if not (is_list and outputs and all(type(each) in (str, int) for each in outputs)):  # type: ignore[attr-defined]
        raise InputError(
            'outputs must be a list of names or positions, such as ["loss"] or [0], not'
            f" {outputs!r:.100}"
        )
    return tuple(outputs)  # type: ignore[arg-type]


def parts(result: Any) -> dict[Any, Any]:
    """The parts of a result in their order, each by its name or else by its position."""
    if isinstance(result, Mapping):
        return dict(result)
    if isinstance(result, tuple | list):
        return dict(zip(getattr(result, "_fields", range(len(result))), result, strict=True))
    if dataclasses.is_dataclass(result):
        return {each.name: getattr(result, each.name) for each in dataclasses.fields(result)}
    has_attributes = not isinstance(result, Tensor) and hasattr(result, "__dict__")
    return dict(vars(result)) if has_attributes else {0: result}


def only(result: Any, wanted: Wanted | None) -> Any:
    """A result of the same kind, with None for each part that is not `wanted`."""
    if wanted is None:
        return result
    found = parts(result)
    kept = {_key(list(found), each) for each in wanted}
    dropped = [key for key, value in found.items() if key not in kept and value is not None]
    if not dropped:
        return result
    if isinstance(result, tuple | list):
        items = [value if key in kept else None for key, value in found.items()]
        return getattr(result, "_make", type(result))(items)
    if isinstance(result, Mapping) and not hasattr(result, "__setitem__"):
        return type(result)(found | dict.fromkeys(dropped))  # type: ignore[call-arg]
    result = copy.copy(result)
    for key in dropped:
        if isinstance(result, Mapping):
            result[key] = None  # type: ignore[index]
        else:
            object.__setattr__(result, key, None)  # a dataclass may be frozen
    return result


def _key(keys: list[Any], wanted: str | int) -> Any:
    if wanted in keys:
        return wanted
    if isinstance(wanted, int) and -len(keys) <= wanted < len(keys):
        return keys[wanted]
    raise InputError(
        f"outputs asks for {wanted!r}, but the result of this call has only"
        f" {', '.join(map(repr, keys)) or 'nothing'}. If that part comes only with some arguments,"
        " such as labels, pass those. Or leave outputs out: a large result that nobody reads is not"
        " made where the budget has no room for it"
    )
