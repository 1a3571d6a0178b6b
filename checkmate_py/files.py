"""Read a user's file within a limit of size, and write one whole or not at all."""

import logging
import os
import platform
import sys
import time
import uuid
import zlib
from pathlib import Path
from typing import BinaryIO

from .errors import InputError

if sys.platform != "win32":
    import fcntl

_CHUNK_BYTES = 2**16
_DRAFT = ".checkmate-"
_ABANDONED_SECONDS = 24 * 3600

_log = logging.getLogger("checkmate_py")


def read_bounded(path: str | os.PathLike[str], most_bytes: int, name: str = "the file") -> bytes:
    content = bytearray()
    try:
        with open(path, "rb") as file:
            # `read(n)` allocates n bytes however short the file is, and a pipe has no size to ask.
            while len(content) <= most_bytes and (chunk := file.read(_CHUNK_BYTES)):
                content += chunk
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from error
    if len(content) > most_bytes:
        raise InputError(f"{name} is over the limit of {most_bytes >> 20} MiB")
    return bytes(content)


def write_atomically(path: str | os.PathLike[str], content: bytes, name: str = "the file") -> None:
    """Write a draft beside `path` and rename it, so that a reader never sees a part of the file.

    A writer that is killed leaves its draft behind, and a later write to that folder removes it.
    """
    target = Path(os.path.realpath(path))
    local = f"{_DRAFT}{zlib.crc32(platform.node().encode()):08x}-"
    draft = target.parent / f"{local}{uuid.uuid4().hex}.tmp"
    try:
        _remove_abandoned_drafts(target.parent, local)
        try:
            with draft.open("xb") as file:
                _lock(file, wait=True)
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
                if sys.platform == "win32":
                    file.close()  # Windows cannot rename an open file
                draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {name}: {error.strerror}") from error


def _remove_abandoned_drafts(folder: Path, local: str) -> None:
    """A writer locks its draft before the first byte, and the lock ends with its process.

    A lock may not show on another machine, so only age tells that such a draft is abandoned.
    """
    for draft in folder.glob(f"{_DRAFT}*.tmp"):
        try:
            with draft.open("rb") as file:
                status = os.fstat(file.fileno())
                is_begun_here = draft.name.startswith(local) and status.st_size > 0
                is_old = time.time() - status.st_mtime > _ABANDONED_SECONDS
                is_abandoned = _lock(file, wait=False) and is_begun_here
            if is_abandoned or (is_old and not is_begun_here):
                draft.unlink()
        except OSError as error:  # its writer has just finished, or it is another user's
            _log.debug("cannot remove %s: %s", draft, error)


def _lock(file: BinaryIO, wait: bool) -> bool:
    """Take a writer's lock, or with no `wait` test for one. Some file systems have no locks."""
    if sys.platform == "win32":
        return False
    try:
        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        _log.debug("cannot lock %s: %s", file.name, error)
        return False
    return True
