"""An operator call without its data: all that its time and its workspace depend on."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..ir import Layout, Ref, leaves, map_leaves
from ..ir.sizes import Sizes, layout_of
from ..ir.switches import Switches

Weights = Mapping[int, weakref.ref[torch.Tensor]]
"""The module's own tensors, by their places among a step's sources."""


@dataclass(frozen=True)
class Operand:
    """A tensor argument, and the weight that it is a part of, if there is one."""

    layout: Layout
    weight: weakref.ref[torch.Tensor] | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Kernel:
    """The description of a call by which it is measured. Those that differ only in data are equal.

    `switches` is None where they are those in force. `in_backward` is for CUDA's kernels, whose
    libraries choose their algorithms anew on autograd's thread.
    """

    op: Any
    key: tuple[Any, ...]
    args: tuple[Any, ...] = field(compare=False)
    kwargs: dict[str, Any] = field(compare=False)
    switches: Switches | None = None
    in_backward: bool = False

    @classmethod
    def of(
        cls, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], weights: Weights | None = None
    ) -> Kernel:
        """Describe a call whose arguments hold tensors, real or fake, or `Ref`s."""
        args, kwargs = map_leaves(lambda leaf: _describe(leaf, weights or {}), (args, kwargs))
        values = ((type(leaf), leaf) for leaf in leaves((args, kwargs)))
        return cls(op, (*kwargs, *values), args, kwargs)

    def at(self, sizes: Sizes) -> Kernel:
        """This kernel with numbers in place of symbols."""
        if not sizes.symbols:
            return self

        def evaluate(leaf: Any) -> Any:
            if isinstance(leaf, Operand):
                return Operand(sizes.layout(leaf.layout), leaf.weight)
            return sizes(leaf)

        sized = Kernel.of(self.op, *map_leaves(evaluate, (self.args, self.kwargs)))
        return replace(sized, switches=self.switches, in_backward=self.in_backward)

    @property
    def layouts(self) -> list[Layout]:
        found = leaves((self.args, self.kwargs))
        return [leaf.layout for leaf in found if isinstance(leaf, Operand)]

    @property
    def device(self) -> torch.device:
        """Where the work is done. A CPU scalar may take part in a CUDA operator."""
        devices = [self.kwargs.get("device"), *(layout.device for layout in self.layouts)]
        others = (device for device in devices if device is not None and device.type != "cpu")
        return indexed(next(others, torch.device("cpu")))

    def arguments(self, make: Callable[[Operand], torch.Tensor]) -> tuple[Any, Any]:
        def fill(leaf: Any) -> Any:
            return make(leaf) if isinstance(leaf, Operand) else leaf

        return map_leaves(fill, (self.args, self.kwargs))


def indexed(device: torch.device) -> torch.device:
    """The card that a bare "cuda" stands for."""
    if device.type == "cuda" and device.index is None and torch.cuda.is_initialized():
        return torch.device("cuda", torch.cuda.current_device())
    return device


def _describe(leaf: Any, weights: Weights) -> Any:
    if isinstance(leaf, Ref):
        source = leaf.buffer.source
        weight = None if source is None else weights.get(source)
        return Operand(leaf.layout._replace(offset=0), weight)
    if isinstance(leaf, torch.Tensor):
        return Operand(layout_of(leaf)._replace(offset=0))
    return None if isinstance(leaf, torch.Generator) else leaf
