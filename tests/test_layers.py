"""Each folder imports only from those below it, and no module reaches into another."""

import ast
import graphlib
import tomllib
from collections import Counter
from pathlib import Path

import pytest

import checkmate_py

ROOT = Path(checkmate_py.__file__).parent
# From the top down. Folders in one string may not import each other.
LAYERS = [
    "cli", "trainers", "api", "runtime", "state", "live", "layers", "deferred", "report", "regions",
    "planning", "stored", "fusion",
    "capture lowering",
    "guards", "tracing", "passes", "offload", "costs", "ir", "solvers", "_inductor",
    "_torch budget files notices text",
    "errors threads",
]  # fmt: skip
HEIGHTS = {name: -place for place, layer in enumerate(LAYERS) for name in layer.split()}
CENTRAL = ["Call", "Candidate", "Plan", "Program", "Request", "Route", "Run", "Solution", "Step"]

FILES = {*ROOT.rglob("*.py"), *(ROOT / "solvers").rglob("*.py")}  # the latter may be a link
MODULES = {
    path.relative_to(ROOT).with_suffix("").parts: ast.parse(path.read_text("utf-8"))
    for path in FILES
    if path.parent != ROOT or not path.name.startswith("__")
}


def imports(module):
    """Each of our modules that it imports, anywhere in it, with the name that it takes."""
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = module[: -node.level] + tuple(filter(None, (node.module or "").split(".")))
            for name in (alias.name for alias in node.names):
                forms = (*base, name), (*base, name, "__init__"), base, (*base, "__init__")
                yield next(form for form in forms if form in MODULES), name
        elif isinstance(node, ast.Import | ast.ImportFrom):
            assert "checkmate_py" not in ast.unparse(node), module


def test_no_import_runs_upward():
    upward = [
        (module, target)
        for module in MODULES
        for target, _ in imports(module)
        if target[0] != module[0] and HEIGHTS[target[0]] >= HEIGHTS[module[0]]
    ]
    assert len(MODULES) > 100 and upward == []


def test_a_wheel_would_have_every_folder():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))
    folders = {".".join(("checkmate_py", *module[:-1])) for module in MODULES}
    assert set(project["tool"]["setuptools"]["packages"]) == folders


def test_no_import_runs_in_a_circle():
    graph = {module: {target for target, _ in imports(module)} for module in MODULES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(MODULES)


def private_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield getattr(node, "id", None) or getattr(node, "attr", "")


def test_no_module_reads_anothers_private_members():
    own = {
        module: {name for name in private_names(tree) if name[:1] == "_" and name[:2] != "__"}
        for module, tree in MODULES.items()
    }
    ours = set().union(*own.values())
    reaching = [
        (module, name)
        for module, tree in MODULES.items()
        for name in [getattr(node, "attr", "") for node in ast.walk(tree)]
        + [name for target, name in imports(module) if name != target[-1]]
        if name in ours and name not in own[module] and module != ("_torch",)  # it reads torch's
    ]
    assert reaching == []


def test_the_central_names_each_mean_one_class():
    classes = (node for tree in MODULES.values() for node in tree.body)
    counts = Counter(node.name for node in classes if isinstance(node, ast.ClassDef))
    assert [counts[name] for name in CENTRAL] == [1] * len(CENTRAL)


@pytest.mark.parametrize("name", checkmate_py.__all__)
def test_each_export_has_a_docstring(name):
    assert getattr(checkmate_py, name).__doc__.strip()
