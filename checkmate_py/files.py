"""Read a user's file, within a limit of size."""

import os

from .errors import InputError


def read_bounded(path: str | os.PathLike[str], most_bytes: int, name: str = "the file") -> bytes:
    try:
        with open(path, "rb") as file:
            content = file.read(most_bytes + 1)
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from error
    if len(content) > most_bytes:
        raise InputError(f"{name} is over the limit of {most_bytes >> 20} MiB")
    return content
