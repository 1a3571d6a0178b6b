"""Tiles: run the calls that touch a large tensor a few rows at a time, so that it never exists.

`ir/splitting.py` says along which axes each operator can be cut. A *band* is the set of calls that
wide buffers join along one axis. Its calls in forward become a loop, and those in backward become
another, which first makes the wide values of its tile again. Each loop is one call to the solver.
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
