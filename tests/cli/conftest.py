import pytest

from checkmate_py.planning import progress


@pytest.fixture(autouse=True)
def no_progress(monkeypatch):
    """These tests count the lines on stderr, however slow the machine is."""
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 3600)
