"""Write docs/reference.md from the public docstrings: python docs/make_reference.py

Signatures are read from the source, since their run-time form varies with Python and torch.
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import checkmate_py
from checkmate_py import solvers
from checkmate_py.api import limits, profiling
from checkmate_py.report import explanation

PAGE = Path(__file__).with_name("reference.md")

_WIDTH = 100
_SECTION = re.compile(r"^(Args|Attributes|Raises):\n((?: {4}.*\n?)+)", re.MULTILINE)
_RETURNED = {
    "Within": limits.Within,
    "Explanation": explanation.Explanation,
    "Row of an Explanation": explanation.Row,
    "Row of a Profile": profiling.Row,
}


class Entry(NamedTuple):
    """A public name. `members` are the methods and properties of a class."""

    title: str
    declaration: str
    docstring: str
    members: tuple["Entry", ...] = ()

    @property
    def heading(self) -> str:
        """A class says so, or `Frontier` and `frontier` would have one anchor."""
        return f"class {self.title}" if self.declaration.startswith("class ") else self.title


def parts() -> dict[str, list[Entry]]:
    """The entries under each heading of the page."""
    return {
        "Functions and classes": _exports(checkmate_py, ""),
        "Returned, but not imported": [_entry(*each) for each in _RETURNED.items()],
        "The solvers, without torch": _exports(solvers, "solvers."),
    }


def render() -> str:
    found = parts()
    blocks = [
        "# Reference",
        "The names in `checkmate_py` and `checkmate_py.solvers`. `python docs/make_reference.py`"
        " writes this page\nfrom the docstrings, so edit those.",
    ]
    for heading, entries in found.items():
        links = (f"[{each.title}](#{_anchor(each.heading)})" for each in entries)
        blocks.append(f"**{heading}:** {', '.join(links)}")
    for heading, entries in found.items():
        blocks.append(f"## {heading}")
        for entry in entries:
            blocks += _blocks(entry, "###")
    return "\n\n".join(blocks) + "\n"


def _exports(package: ModuleType, prefix: str) -> list[Entry]:
    """Functions first, since they are what a reader looks for."""
    entries = []
    for name in sorted(package.__all__, key=lambda name: (not name.islower(), name.lower())):
        value = getattr(package, name)
        is_defined = inspect.isfunction(value) or inspect.isclass(value)
        entries.append(
            _entry(prefix + name, value) if is_defined else _constant(prefix, name, package)
        )
    return entries


def _entry(title: str, value: object) -> Entry:
    [node] = ast.parse(inspect.getsource(value)).body
    if isinstance(node, ast.FunctionDef):
        return _function(title, node)
    methods = (each for each in node.body if isinstance(each, ast.FunctionDef))
    public = (each for each in methods if not each.name.startswith("_"))
    members = tuple(_function(f"{node.name}.{each.name}", each) for each in public)
    return Entry(title, _class_declaration(node), ast.get_docstring(node) or "", members)


def _function(title: str, node: ast.FunctionDef) -> Entry:
    result, docstring = ast.unparse(node.returns), ast.get_docstring(node) or ""
    if any(ast.unparse(each).endswith("property") for each in node.decorator_list):
        return Entry(title, f"{node.name}: {result}", docstring)
    arguments = list(_arguments(node.args))
    line = f"{node.name}({', '.join(arguments)}) -> {result}"
    if len(line) > _WIDTH:
        lines = "".join(f"    {each},\n" for each in arguments)
        line = f"{node.name}(\n{lines}) -> {result}"
    return Entry(title, line, docstring)


def _arguments(node: ast.arguments) -> Iterator[str]:
    def shown(argument: ast.arg, default: ast.expr | None) -> str:
        return ast.unparse(argument) + (f" = {ast.unparse(default)}" if default else "")

    positional = node.posonlyargs + node.args
    defaults = [None] * (len(positional) - len(node.defaults)) + node.defaults
    for argument, default in zip(positional, defaults, strict=True):
        if argument.arg != "self":
            yield shown(argument, default)
        if argument in node.posonlyargs[-1:]:
            yield "/"
    if node.vararg or node.kwonlyargs:
        yield "*" + (ast.unparse(node.vararg) if node.vararg else "")
    yield from map(shown, node.kwonlyargs, node.kw_defaults)
    if node.kwarg:
        yield f"**{ast.unparse(node.kwarg)}"


def _class_declaration(node: ast.ClassDef) -> str:
    bases = f"({', '.join(map(ast.unparse, node.bases))})" if node.bases else ""
    is_dataclass = any("dataclass" in ast.unparse(each) for each in node.decorator_list)
    fields = [each for each in node.body if is_dataclass and isinstance(each, ast.AnnAssign)]
    return f"class {node.name}{bases}" + "".join(f"\n    {ast.unparse(each)}" for each in fields)


def _constant(prefix: str, name: str, package: ModuleType) -> Entry:
    """Its docstring is the string that follows its assignment, in a module of the package."""
    for module in filter(inspect.ismodule, vars(package).values()):
        for node, after in pairwise(ast.parse(inspect.getsource(module)).body):
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
                docstring = ast.get_docstring(ast.Module([after], []))
                return Entry(prefix + name, ast.unparse(node), docstring or "")
    return Entry(prefix + name, name, "")


def _blocks(entry: Entry, level: str) -> Iterator[str]:
    yield f"{level} {entry.heading}"
    yield "```py\n" + entry.declaration.replace("'", '"') + "\n```"
    yield _SECTION.sub(_as_list, entry.docstring).rstrip()
    for member in entry.members:
        yield from _blocks(member, f"{level}#")


def _as_list(section: re.Match[str]) -> str:
    items = re.sub(r"^(\w+):", r"- `\1`:", textwrap.dedent(section[2]), flags=re.MULTILINE)
    heading = "Arguments" if section[1] == "Args" else section[1]
    return f"**{heading}**\n\n" + items.replace("\n    ", "\n  ")


def _anchor(heading: str) -> str:
    return heading.lower().replace(".", "").replace(" ", "-")


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
