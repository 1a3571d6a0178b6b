"""Read a user's file within a limit of size, and write one whole or not at all."""

import os
import uuid
from pathlib import Path

from .errors import InputError

_CHUNK_BYTES = 2**16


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
    """Write a temporary file beside `path` and rename it, so that no reader sees a part of it."""
    target = Path(os.path.realpath(path))
    # Not by `tempfile`, whose files only their owner may read.
    temporary = target.parent / f".checkmate-{uuid.uuid4().hex}.tmp"
    try:
        try:
            with temporary.open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {name}: {error.strerror}") from error
