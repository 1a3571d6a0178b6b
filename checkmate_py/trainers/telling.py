"""Say once in a run what its plan is."""

import logging

from ..api.limits import Within

_UPDATES = 2  # by then its layers are blocks, and it is known what waits on the host

_log = logging.getLogger("checkmate_py.trainers")
if _log.level == logging.NOTSET:
    _log.setLevel(logging.INFO)


class Teller:
    """For one run of a trainer. Only the first rank `speaks`."""

    def __init__(self, limit: Within, speaks: bool, first_update: int) -> None:
        self._limit, self._speaks, self._first_update = limit, speaks, first_update
        self._has_told = False

    def say(self, text: str, level: int = logging.INFO) -> None:
        """On stderr, unless the user has set up logging."""
        if not self._speaks:
            return
        handler = logging.NullHandler() if _log.hasHandlers() else logging.StreamHandler()
        _log.addHandler(handler)
        try:
            _log.log(level, "checkmate_py: %s", text)
        finally:
            _log.removeHandler(handler)

    def after(self, updates: int) -> None:
        if updates - self._first_update >= _UPDATES:
            self.tell()

    def tell(self) -> None:
        if not self._has_told and (plan := self._limit.plan) is not None:
            self._has_told = True
            self.say(f"the plan for this trainer's step\n{plan}")
