"""A training step as data, and what is known about the operators in it."""

from .step import (
    Buffer,
    Call,
    Dim,
    Layout,
    Output,
    Ref,
    Step,
    Twin,
    View,
    Write,
    announce,
    boundary,
    hold,
    leaves,
    map_leaves,
    tensors_in,
    written_sources,
)  # fmt: skip

__all__ = [
    "Buffer", "Call", "Dim", "Layout", "Output", "Ref", "Step", "Twin", "View", "Write",
    "announce", "boundary", "hold", "leaves", "map_leaves", "tensors_in", "written_sources",
]  # fmt: skip
