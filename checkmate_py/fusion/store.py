"""Compiled code and the outcomes of timings, kept in a folder of Inductor's own cache."""

import hashlib
import json
import logging
from functools import cache
from pathlib import Path
from typing import Any

from .. import _inductor
from ..errors import InputError
from ..files import write_atomically

_log = logging.getLogger("checkmate_py")


def read(key: object) -> Any:
    """None if nothing is stored, or if it is damaged. Either way it is made again."""
    try:
        value, checksum = json.loads(_path(key).read_bytes())
    except (OSError, ValueError, TypeError):
        return None
    return value if checksum == _digest(value) else None


def write(key: object, value: Any) -> None:
    path = _path(key)
    try:
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, json.dumps([value, _digest(value)]).encode(), str(path))
    except (OSError, InputError) as error:
        _log.warning("checkmate_py could not cache a fused kernel: %s", error)


def _path(key: object) -> Path:
    return _inductor.cache_folder() / "checkmate_py" / f"{_digest((_release(), key))}.json"


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:40]


@cache
def _release() -> str:
    """What a group's code means depends on the formulas that it calls."""
    return _digest(Path(__file__).with_name("formulas.py").read_bytes())
