"""What we can tell about Python code without running it."""

import dis
import os
import sys
import sysconfig
import types
from functools import lru_cache

import torch

_LIBRARIES = tuple(
    os.path.join(folder, "")
    for folder in (
        sysconfig.get_path("stdlib"),
        os.path.dirname(os.path.dirname(__file__)),
        *torch.__path__,
    )
)
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}


def is_users(value: type | types.ModuleType | types.CodeType) -> bool:
    """Whether it comes from outside the standard library and the installed packages."""
    if isinstance(value, types.CodeType):
        return _is_users_file(value.co_filename)
    name = value.__module__ if isinstance(value, type) else value.__name__
    top = str(name).partition(".")[0]
    if top in sys.stdlib_module_names:
        return False
    package = sys.modules.get(top)
    path = None if package is None else vars(package).get("__file__")
    return _is_users_file(path or "")


@lru_cache(maxsize=1024)
def _is_users_file(path: str) -> bool:
    installed = not _PACKAGE_FOLDERS.isdisjoint(path.split(os.sep))
    return not (installed or path.startswith((*_LIBRARIES, "<frozen")))


@lru_cache(maxsize=1024)
def names_in(code: types.CodeType, kind: str) -> frozenset[str]:
    """The names that `code`, or code inside it, uses as a "GLOBAL" or as an "ATTR"."""
    endings = ("_GLOBAL",) if kind == "GLOBAL" else ("_ATTR", "_METHOD")
    names = {each.argval for each in dis.get_instructions(code) if each.opname.endswith(endings)}
    nested = (names_in(each, kind) for each in code.co_consts if isinstance(each, types.CodeType))
    return frozenset(names.union(*nested))
