"""Judge what a checkpoint reads after the last tensor that autograd saves in it.

Torch's own rerun stops there, so that code may read state that changes. We go on when the result
itself has to be made again, which is right only if the rerun finds the same. An `Ending` says
beforehand whether it will, and an `Epilogue` afterwards whether it has taken the same branches.
"""

import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

from torch import Tensor, nn

from .. import _torch
from .keys import is_ordinary
from .signatures import Signature, tensors_within

_NOT_THE_USERS = "torch", "checkmate_py"


class Ending:
    """The tensors from outside, by storage, and the numbers that are no literals of its code."""

    def __init__(self) -> None:
        self.tensors: dict[int, Tensor] = {}
        self._numbers: set[float] = set()

    def add_numbers(self, arguments: Iterable[Any]) -> None:
        """They are those of the operator that is running."""
        if numbers := _magnitudes(arguments):
            frame: FrameType | None = sys._getframe(1)
            while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_USERS:
                frame = frame.f_back
            self._numbers |= numbers - _magnitudes(frame.f_code.co_consts if frame else ())

    def can_be_repeated(self, signature: Signature, modules: list[nn.Module]) -> bool:
        """Whether it all comes from the call's arguments and modules, as a rerun has them."""
        held = [each for module in modules for each in vars(module).values()]
        held += [each for table in held if isinstance(table, dict) for each in table.values()]
        named = (each for module in signature.modules for each in vars(module).values())
        given = *held, *named, *signature.form, *signature.lengths, 0, 1
        if not self._numbers <= _magnitudes(given):
            return False
        found = [each for n, each in enumerate(signature.tensors) if n not in signature.movable]
        found += _with_parts([each for each in held if isinstance(each, Tensor)])
        known = set(map(_torch.storage_id, filter(is_ordinary, found)))
        others = (each for key, each in self.tensors.items() if key not in known)
        return all(_torch.is_weight(each) or _is_cast(each) for each in others)


class Epilogue:
    """The autograd nodes that lead to a call's results, among those with the given numbers.

    `older` are the nodes of its arguments. Each thread counts for itself, so theirs say nothing.
    """

    def __init__(self, results: dict[int, Tensor], numbers: range, older: list[Any]) -> None:
        self._places, self._older = list(results), older
        self._nodes = self._walk(results.values(), numbers)

    def is_taken_by(self, results: list[Tensor], numbers: range) -> bool:
        again = (each for place, each in enumerate(results) if place in self._places)
        return self._walk(again, numbers) == self._nodes

    def _walk(self, results: Iterable[Tensor], numbers: range) -> list[tuple[str, str]]:
        found, seen, waiting = [], set(self._older), [each.grad_fn for each in results]
        while waiting:
            node = waiting.pop()
            if node is not None and node not in seen and _torch.node_number(node) in numbers:
                seen.add(node)
                found.append((node.name(), str(_torch.factor_of(node))))
                waiting += (each for each, _ in node.next_functions)
        return found


def _is_cast(tensor: Tensor) -> bool:
    """Whether it is a weight's cast, which autocast keeps for later calls."""
    node = tensor.grad_fn
    if node is None or node.name() != "ToCopyBackward0":
        return False
    return hasattr(node.next_functions[0][0], "variable")


def _magnitudes(values: Iterable[Any]) -> set[float]:
    return {abs(each) for each in values if isinstance(each, int | float)}


def _with_parts(tensors: list[Tensor]) -> list[Tensor]:
    """A quantized weight holds its scales."""
    seen = set(map(id, tensors))
    for tensor in tensors:  # it grows as we go
        parts = {id(each): each for each in tensors_within(vars(tensor)) if id(each) not in seen}
        seen.update(parts)
        tensors += parts.values()
    return tensors
