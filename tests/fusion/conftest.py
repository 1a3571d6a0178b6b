from dataclasses import replace

import pytest

from checkmate_py.fusion import choosing, compiling, formulas, workers
from checkmate_py.passes import fusion
from tests.ir.lint import faults


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("inductor")))
        yield


@pytest.fixture(autouse=True)
def every_group_is_worth_compiling(monkeypatch):
    monkeypatch.setattr(choosing, "_LEAST_SHARE", 0)
    fuse = fusion.fuse

    def linted(step, sizes):
        assert list(faults(step)) == []
        return fuse(step, sizes)

    monkeypatch.setattr(fusion, "fuse", linted)


@pytest.fixture
def interpreted(monkeypatch):
    """Run each group's code in eager, in place of a kernel that would take a second to compile.

    Gives the groups that have been asked for.
    """
    asked = []

    def interpret(group):
        _, function = formulas.functions_in(group.code)
        asked.append(group)

        def run(values, *tensors):
            return function(*values, *tensors)

        return replace(group, is_compiled=True, machine="eager", run=run)

    monkeypatch.setattr(compiling, "compiled", lambda groups, *_: {g: interpret(g) for g in groups})
    return asked


@pytest.fixture
def jobs(monkeypatch):
    """The code of each group that is sent to be compiled."""
    sent, compile_all = [], workers.compile_all

    def noting(found, *args):
        sent.extend(code for code, _ in found)
        return compile_all(found, *args)

    monkeypatch.setattr(workers, "compile_all", noting)
    return sent
