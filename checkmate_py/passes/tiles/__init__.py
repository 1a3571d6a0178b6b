"""Tiles: run the calls that touch a large tensor a few rows at a time, so that it never exists.

`ir/splitting.py` says along which axes each operator can be cut. A *band* is the set of calls that
wide buffers join along one axis. Its calls in forward become a loop, and those in backward become
another, which first makes the wide values of its tile again. Each loop is one call to the solver.

A loop ends where a call needs the whole of a result, or where no wide buffer is in use. The stream
from block to block stays whole, or each loop's rerun would need all before it. A `Tiling` holds
only places of buffers, so it serves any size and goes in plan files, and the rules judge it again
each time. Sums over tiles are planned to have at most 256 terms.
"""

from .finding import tilings
from .restating import is_restated, restate
from .tiling import Choice, Tiling, UnsuitedError, apply, loops_of, with_lengths

__all__ = [
    "Choice",
    "Tiling",
    "UnsuitedError",
    "apply",
    "is_restated",
    "loops_of",
    "restate",
    "tilings",
    "with_lengths",
]
