"""Compile a function with Numba, through its cache on disk wherever that can be used."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numba

from ... import notices
from ...errors import SolverWarning

T = TypeVar("T")


class CachedIfPossible(Generic[T]):
    """Compiles `function` at its first call. That must do no input or output of its own."""

    def __init__(self, function: Callable[..., T]) -> None:
        self._function = function
        try:
            self._compiled = numba.njit(function, cache=True, nogil=True)
        except RuntimeError as error:  # Numba found no folder that it may write to
            self._do_without_cache(error)

    def __call__(self, *arguments: Any) -> T:
        try:
            return self._compiled(*arguments)
        except OSError as error:  # the folder is full, or a file in it is another user's
            self._do_without_cache(error)
            return self._compiled(*arguments)

    def _do_without_cache(self, error: Exception) -> None:
        self._compiled = numba.njit(self._function, nogil=True)
        message = (
            "checkmate_py compiles its annealer in every process, since Numba's cache cannot be"
            f" used ({error}). Set NUMBA_CACHE_DIR to a folder that can be written"
        )
        notices.warn(notices.Notice(SolverWarning, "Numba's cache", message))
