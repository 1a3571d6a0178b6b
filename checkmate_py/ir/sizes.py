"""Dimensions as expressions in the input sizes that vary, and their values for one call."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import sympy
import torch

from .. import _torch
from .step import Buffer, Layout

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def expression(value: Any) -> Any:
    """A symbolic number as a sympy expression, or as a plain number if it is known."""
    if not isinstance(value, SYMBOLIC):
        return value
    expr = value.node.expr
    return expr if expr.free_symbols else value.node.pytype(expr)


def layout_of(tensor: torch.Tensor) -> Layout:
    return Layout(
        tuple(map(expression, tensor.shape)),
        tuple(map(expression, tensor.stride())),
        expression(tensor.storage_offset()),
        tensor.dtype,
        tensor.device,
    )


@lru_cache(maxsize=4096)
def compile_expression(expr: Any, symbols: tuple[Any, ...]) -> Callable[..., Any]:
    names = ", ".join(map(str, symbols))
    code = _torch.PythonPrinter().doprint(expr)
    function = eval(f"lambda {names}: {code}", {"math": math, "torch": torch})
    function.__name__, function.__module__ = "dimension", __name__
    return function


class Sizes:
    """Evaluates expressions at one value of each symbol."""

    def __init__(self, symbols: tuple[Any, ...] = (), values: tuple[int, ...] = ()) -> None:
        self.symbols, self.values = symbols, values
        self._known: dict[Any, Any] = {}

    def __call__(self, value: Any) -> Any:
        if not isinstance(value, sympy.Basic):
            return value
        if value not in self._known:
            self._known[value] = compile_expression(value, self.symbols)(*self.values)
        return self._known[value]

    def nbytes(self, buffer: Buffer) -> int:
        """Of its elements, which may not fill its storage."""
        return int(self(buffer.layout.nbytes))

    def layout(self, layout: Layout) -> Layout:
        if not self.symbols:
            return layout
        shape, stride = tuple(map(self, layout.shape)), tuple(map(self, layout.stride))
        return Layout(shape, stride, self(layout.offset), layout.dtype, layout.device)
