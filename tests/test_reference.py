"""The reference is what the docstrings say today, and leaves no public name unexplained."""

import inspect
import re

import checkmate_py
from checkmate_py import solvers
from docs import make_reference


def test_the_page_is_up_to_date():
    page = make_reference.PAGE.read_text("utf-8")
    assert page == make_reference.render(), "run python docs/make_reference.py"


def test_each_public_name_has_a_docstring():
    entries = [entry for part in make_reference.parts().values() for entry in part]
    exported = {*checkmate_py.__all__, *(f"solvers.{name}" for name in solvers.__all__)}
    assert exported <= {entry.title for entry in entries}
    entries += [member for entry in entries for member in entry.members]
    assert [entry.title for entry in entries if not entry.docstring] == []


def test_each_signature_on_the_page_has_the_functions_own_arguments():
    declared = {e.title: e.declaration for part in make_reference.parts().values() for e in part}
    for prefix, package in (("", checkmate_py), ("solvers.", solvers)):
        for name in filter(str.islower, package.__all__):
            arguments = list(inspect.signature(getattr(package, name)).parameters)
            assert re.findall(r"(\w+): ", declared[prefix + name]) == arguments
