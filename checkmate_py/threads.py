"""Look at what the process's threads are running."""

import gc
import sys
from types import FrameType


def frames() -> dict[int, FrameType]:
    """By its identifier, each thread's innermost frame.

    Python 3.11 may collect garbage while it holds the lock on its list of threads. If that frees a
    `threading.local`, it waits for the same lock for ever.
    """
    collects = gc.isenabled()
    try:
        gc.disable()
        return sys._current_frames()
    finally:
        if collects:
            gc.enable()
