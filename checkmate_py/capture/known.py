"""Tensors whose values follow from shapes alone, such as positions and causal masks.

Forward may branch on those. We compute the answer for real, and compute it again before the
capture is used at other sizes.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from .. import _torch
from ..ir import Buffer, Call, Ref, View, map_leaves, operators
from ..ir.descriptions import describe
from ..ir.sizes import Sizes

_MOST_BYTES = 2**26  # for one answer, so that planning stays small


@dataclass(frozen=True)
class Question:
    """The last of `calls` returns a Python value, and the others make what it reads."""

    calls: tuple[Call, ...]

    def answer(self, sizes: Sizes) -> Any:
        values: dict[Buffer, torch.Tensor] = {}

        def viewed(base: torch.Tensor, view: View | None) -> torch.Tensor:
            if view is None:
                return base
            args, kwargs = map_leaves(sizes, (view.args, view.kwargs))
            result = view.op(viewed(base, view.parent), *args, **kwargs)
            return result if view.index is None else result[view.index]

        def value(leaf: Any) -> Any:
            return viewed(values[leaf.buffer], leaf.view) if isinstance(leaf, Ref) else sizes(leaf)

        with _torch.undisturbed(), _torch.function_modes_off(), _torch.autocast_off():
            for call in self.calls:
                values.update((after, values[before].clone()) for before, after in call.writes)
                editing = call.reading(dict(call.writes))
                args, kwargs = map_leaves(value, (editing.args, editing.kwargs))
                result = call.op(*args, **kwargs)
                for buffer, path in call.outputs:
                    values[buffer] = result[path[0]] if path else result
        return result


class KnownValues:
    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._makers: dict[Buffer, tuple[int, Call]] = {}

    def note(self, call: Call) -> None:
        if (
            all(ref.buffer in self._makers for ref in call.refs)
            and call.op.namespace == "aten"
            and describe(call.op).moves_data
            and not operators.is_random(call.op, call.args, call.kwargs)
        ):
            self._makers.update(dict.fromkeys(call.made, (len(self._makers), call)))

    def question(self, refs: tuple[Ref, ...], call: Call | None = None) -> Question | None:
        """How to compute `refs` and then `call`, if that takes no data and little memory."""
        pending, needed = [ref.buffer for ref in refs], {}
        while pending:
            if (found := self._makers.get(pending.pop())) is None:
                return None
            if found[0] not in needed:
                needed[found[0]] = found[1]
                pending += [ref.buffer for ref in found[1].refs]
        calls = [needed[place] for place in sorted(needed)]
        if sum(self._sizes(each.nbytes) for maker in calls for each in maker.made) > _MOST_BYTES:
            return None
        return Question((*calls, call) if call else tuple(calls))


@contextlib.contextmanager
def shown_as_real(is_known: Callable[[Any], bool]) -> Iterator[None]:
    """Transformers avoids looking at a fake tensor, and then builds a dense attention mask that
    eager does without. Let it look at the ones that we can answer for."""
    checks = sys.modules.get("transformers.utils.import_utils")
    is_fake = vars(checks).get("is_fake_tensor") if checks else None
    if is_fake is None:
        yield
        return
    with mock.patch.object(checks, "is_fake_tensor", lambda x: is_fake(x) and not is_known(x)):
        yield
