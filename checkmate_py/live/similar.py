"""Let a kernel at a new size borrow the demand of a larger call, and so go unmeasured."""

from collections.abc import Hashable
from operator import le
from typing import Any, NamedTuple

import torch

from .demands import Demand
from .traits import Traits

_LEAST_LENGTH = 64  # a smaller number is taken for an axis or a factor, and must be the same
_MOST_FORMS, _MOST_SIZES = 4096, 4


class Likeness(NamedTuple):
    """A kernel's key, parted into its lengths and all the rest."""

    form: Hashable
    lengths: list[int]

    @classmethod
    def of(cls, traits: Traits, key: tuple[Any, ...]) -> "Likeness | None":
        """None if a smaller call may take more: a kernel may choose its method by size, and a
        range grows as its start falls."""
        if traits.varies or traits.chooses_by_size or not traits.known.is_pure:
            return None
        form, lengths, numbers = list(key[:2]), [], 0
        for part in key[2:]:
            kind = type(part)
            if kind is torch.Size:
                lengths += part
                form.append(tuple(each > 1 for each in part))
            elif kind is tuple:  # strides
                form.append((*sorted(range(len(part)), key=part.__getitem__), 0 in part))
                lengths += part
            elif kind is int and part >= _LEAST_LENGTH:
                form.append(kind)
                lengths.append(part)
                numbers += 1
            else:
                form.append(part)
        is_range = numbers > 1 and "range" in traits.name
        return None if is_range else cls(tuple(form), lengths)


_known: dict[Hashable, list[tuple[list[int], Demand]]] = {}


def note(likeness: Likeness, demand: Demand) -> None:
    known = _known.pop(likeness.form, [])
    known = sorted([*known, (likeness.lengths, demand)], key=lambda each: each[1].total_bytes)
    _known[likeness.form] = known[-_MOST_SIZES:]
    if len(_known) > _MOST_FORMS:
        del _known[next(iter(_known))]


def larger(likeness: Likeness) -> Demand | None:
    """The least demand of a call that was alike, and no smaller in any length."""
    known = _known.get(likeness.form, ())
    return next((d for lengths, d in known if all(map(le, likeness.lengths, lengths))), None)
