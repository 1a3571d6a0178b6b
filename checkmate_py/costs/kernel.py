"""An operator call without its data: all that its time and its workspace depend on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ..capture.shapes import Sizes, layout_of
from ..ir import Layout, Ref, leaves, map_leaves


@dataclass(frozen=True)
class Operand:
    layout: Layout


@dataclass(frozen=True)
class Kernel:
    """Calls that differ only in their data have equal kernels."""

    op: Any
    key: tuple[Any, ...]
    args: tuple[Any, ...] = field(compare=False)
    kwargs: dict[str, Any] = field(compare=False)

    @classmethod
    def of(cls, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Kernel:
        """Describe a call whose arguments hold tensors, real or fake, or `Ref`s."""
        args, kwargs = map_leaves(_describe, (args, kwargs))
        values = ((type(leaf), leaf) for leaf in leaves((args, kwargs)))
        return cls(op, (*kwargs, *values), args, kwargs)

    def at(self, sizes: Sizes) -> Kernel:
        """This kernel with numbers in place of symbols."""
        if not sizes.symbols:
            return self

        def evaluate(leaf: Any) -> Any:
            return Operand(sizes.layout(leaf.layout)) if isinstance(leaf, Operand) else sizes(leaf)

        return Kernel.of(self.op, *map_leaves(evaluate, (self.args, self.kwargs)))

    @property
    def layouts(self) -> list[Layout]:
        found = leaves((self.args, self.kwargs))
        return [leaf.layout for leaf in found if isinstance(leaf, Operand)]

    @property
    def device(self) -> torch.device:
        """Where the work is done. A CPU scalar may take part in a CUDA operator."""
        devices = [self.kwargs.get("device"), *(layout.device for layout in self.layouts)]
        others = (device for device in devices if device is not None and device.type != "cpu")
        return next(others, torch.device("cpu"))

    def arguments(self, make: Callable[[Layout], torch.Tensor]) -> tuple[Any, Any]:
        def fill(leaf: Any) -> Any:
            return make(leaf.layout) if isinstance(leaf, Operand) else leaf

        return map_leaves(fill, (self.args, self.kwargs))


def _describe(leaf: Any) -> Any:
    if isinstance(leaf, (Ref, torch.Tensor)):
        layout = leaf.layout if isinstance(leaf, Ref) else layout_of(leaf)
        return Operand(layout._replace(offset=0))
    return None if isinstance(leaf, torch.Generator) else leaf
