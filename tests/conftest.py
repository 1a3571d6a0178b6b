import gc
import os

import pytest

from tests.cuda_stub import counters

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # torch.profiler is otherwise noisy
pytest.register_assert_rewrite("tests.support")


def pytest_collection_finish():
    gc.freeze()  # or each capture and each full collection walks all of torch and transformers


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = set()
    for item in (each for each in items if each.get_closest_marker("slow_but_first")):
        if (key := (item.function, bool(item.get_closest_marker("cuda")))) in seen:
            item.add_marker(pytest.mark.slow)
        seen.add(key)


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("each_device"):
        devices = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
        metafunc.parametrize("default_device", devices, indirect=True)


@pytest.fixture(autouse=True)
def default_device(request):
    if getattr(request, "param", "cpu") == "cpu":
        yield
        return
    import torch

    from tests.support import cublas_workspace

    # These tests are small, and a workspace for each product would be nearly all of their peak.
    with torch.device(request.param), cublas_workspace(0):
        yield


@pytest.fixture(autouse=True, scope="session")
def lint_after_each_pass():
    from checkmate_py.passes import pipeline
    from tests.ir.lint import linted

    with pytest.MonkeyPatch.context() as patch:
        for name in "AS_EAGER", "PASSES", "SETTLING", "AFTER_FUSION":
            patch.setattr(pipeline, name, tuple(map(linted, getattr(pipeline, name))))
        yield


@pytest.fixture
def brief_annealing(monkeypatch):
    """For tests in which any plan that fits will do. A search looks for one as usual, but then
    spends one round on making it cheaper, where it might have gone on to its time limit."""
    from checkmate_py.solvers.annealing.anneal import Annealer

    improve = Annealer.improve
    monkeypatch.setattr(Annealer, "improve", lambda self, **_: improve(self, 1, to_limit=False))


@pytest.fixture
def stub_settings():
    """The stub's settings, cleared afterwards. On a card they do nothing."""
    yield counters.settings
    for name, _ in counters.Settings._fields_:
        setattr(counters.settings, name, 0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a card or the CUDA stub")


def pytest_terminal_summary(terminalreporter):
    if counters.LOADED:
        terminalreporter.write_sep("!", "on the CUDA stub, not a card: no value was judged")
