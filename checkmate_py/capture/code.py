"""What we can tell about Python code without running it."""

import dis
import os
import sys
import sysconfig
import types
from functools import lru_cache

_LIBRARIES = (
    *{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")},
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    "<frozen",
)


def is_users(value: type | types.ModuleType | types.CodeType) -> bool:
    """Whether it comes from outside the standard library and the installed packages."""
    if isinstance(value, types.CodeType):
        return not value.co_filename.startswith(_LIBRARIES)
    name = value.__module__ if isinstance(value, type) else value.__name__
    top = str(name).partition(".")[0]
    if top in sys.stdlib_module_names:
        return False
    package = sys.modules.get(top)
    path = None if package is None else vars(package).get("__file__")
    return not (path or "").startswith(_LIBRARIES)


@lru_cache(maxsize=1024)
def names_in(code: types.CodeType, kind: str) -> frozenset[str]:
    """The names that `code`, or code inside it, uses as a "GLOBAL" or as an "ATTR"."""
    endings = ("_GLOBAL",) if kind == "GLOBAL" else ("_ATTR", "_METHOD")
    names = {each.argval for each in dis.get_instructions(code) if each.opname.endswith(endings)}
    nested = (names_in(each, kind) for each in code.co_consts if isinstance(each, types.CodeType))
    return frozenset(names.union(*nested))
