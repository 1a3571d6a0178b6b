"""All that a forward call leaves behind, and how to leave the same from a step's outputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..ir import Ref
from .recorder import Recorder
from .shapes import Sizes, expression
from .state import MISSING, Effect
from .tree import flatten, unflatten


def loss_of(result: Any) -> Any:
    return result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)


class Outcome:
    """The result, the attributes that forward sets, and the new values of inputs that it edits.

    `tensors` are the step's outputs, those that require grad first. `expected` lists the ones
    that should get a gradient: the result's `loss` if it has one, else all of the result.
    """

    def __init__(
        self, recorder: Recorder, result: Any, effects: list[Effect], edited: dict[int, Tensor]
    ) -> None:
        self._places = [(effect.container, effect.key) for effect in effects]
        self._edited = list(edited)
        values = [effect.value for effect in effects]
        found, self._spec = flatten((result, values, list(edited.values())))
        found = [recorder.stand_in(leaf) for leaf in found]
        sources = {id(fake): index for index, fake in enumerate(recorder.fakes)}
        made = {
            id(each): each for each in found if torch.is_tensor(each) and id(each) not in sources
        }
        self.tensors = sorted(made.values(), key=lambda tensor: not tensor.requires_grad)
        self.refs: tuple[Ref, ...] = tuple(map(recorder.ref, self.tensors))
        self.differentiable = sum(tensor.requires_grad for tensor in self.tensors)
        outputs = {id(tensor): index for index, tensor in enumerate(self.tensors)}
        self._leaves = [
            ("output", outputs[id(leaf)]) if id(leaf) in outputs
            else ("source", sources[id(leaf)]) if id(leaf) in sources
            else ("number", expression(leaf))
            for leaf in found
        ]  # fmt: skip

        def differentiable_in(value: Any) -> tuple[int, ...]:
            indices = {outputs.get(id(leaf), len(outputs)) for leaf in flatten(value)[0]}
            return tuple(sorted(index for index in indices if index < self.differentiable))

        self.expected = (
            differentiable_in(loss_of(result))
            or differentiable_in(result)
            or tuple(range(self.differentiable))
        )

    def deliver(self, outputs: Sequence[Tensor], sources: Sequence[Tensor], sizes: Sizes) -> Any:
        """Repeat forward's effects, and return its result."""
        found = [
            outputs[which] if kind == "output" else sources[which] if kind == "source"
            else sizes(which)
            for kind, which in self._leaves
        ]  # fmt: skip
        result, values, edited = unflatten(self._spec, found)
        for (container, key), value in zip(self._places, values, strict=True):
            if value is MISSING:
                container.pop(key, None)
            else:
                container[key] = value
        for source, value in zip(self._edited, edited, strict=True):
            sources[source].copy_(value)
        return result
