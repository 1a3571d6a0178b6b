"""Compare a container with a copy of its earlier contents, and put those back."""

from operator import is_
from typing import Any, NamedTuple

import numpy as np

from .probes import MISSING


class Effect(NamedTuple):
    """Forward sets `container[key]`, or deletes it if `value` is MISSING."""

    container: dict[Any, Any]
    key: Any
    value: Any


def put(container: dict[Any, Any], key: Any, value: Any) -> None:
    if value is not MISSING:
        container[key] = value
    elif key in container:
        del container[key]


def changes_in(container: dict[Any, Any], before: dict[Any, Any]) -> list[Effect]:
    values = ((key, dict.get(container, key, MISSING)) for key in before | dict(container))
    return [
        Effect(container, key, new) for key, new in values if new is not before.get(key, MISSING)
    ]


def revert(container: dict[Any, Any], before: dict[Any, Any], changes: list[Effect]) -> None:
    """Entry by entry, since another thread may be using the others."""
    for _, key, _ in changes:
        put(container, key, before.get(key, MISSING))
    kept = [key for key in before if key in container]
    if changes and kept != [key for key in list(container) if key in before]:
        for key in kept:  # to put them in order again
            container[key] = container.pop(key)


def differs(container: Any, before: Any) -> bool:
    if isinstance(container, np.ndarray):
        return container.tobytes() != before.tobytes()
    return len(container) != len(before) or not all(map(is_, container, before))


def refill(container: Any, before: Any) -> None:
    if isinstance(container, np.ndarray):
        container[...] = before
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(before)
