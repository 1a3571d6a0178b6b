"""Bounded reads and atomic writes."""

import os
import tracemalloc

import pytest

from checkmate_py import files
from checkmate_py.errors import InputError
from tests.support import mlp, rows, solve


def test_a_small_file_takes_little_memory(tmp_path):
    (path := tmp_path / "graph.json").write_bytes(b"{}")
    tracemalloc.start()
    try:
        assert files.read_bounded(path, 2**28) == b"{}"
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_the_limit_is_exact(tmp_path):
    (path := tmp_path / "graph.json").write_bytes(bytes(2**20))
    assert len(files.read_bounded(path, 2**20)) == 2**20
    with pytest.raises(InputError, match="over the limit"):
        files.read_bounded(path, 2**20 - 1)


def test_a_write_follows_a_link_and_leaves_nothing_else(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "plan")
    files.write_atomically(tmp_path / "link", b"{}")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "plan").read_bytes() == b"{}"
    assert set(os.listdir(tmp_path)) == {"link", "plan"}


def test_a_written_file_has_ordinary_permissions(tmp_path):
    (tmp_path / "ordinary").touch()
    files.write_atomically(tmp_path / "plan", b"{}")
    assert (tmp_path / "plan").stat().st_mode == (tmp_path / "ordinary").stat().st_mode


@pytest.mark.parametrize("name", ["folder", "missing/plan"])
def test_a_path_that_cannot_be_written_is_named(tmp_path, name):
    (tmp_path / "folder").mkdir()
    with pytest.raises(InputError, match="cannot write the plan: "):
        files.write_atomically(tmp_path / name, b"{}", "the plan")
    assert os.listdir(tmp_path) == ["folder"]


def test_an_unreadable_cache_folder_only_warns(tmp_path, monkeypatch):
    """Permissions do not bind root, so the system's answers are made up."""

    def denying(function):
        def call(path, *args, **kwargs):
            if str(path).startswith(f"{tmp_path}{os.sep}"):
                raise PermissionError(13, "Permission denied")
            return function(path, *args, **kwargs)

        return call

    for name in "stat", "unlink":
        monkeypatch.setattr(os, name, denying(getattr(os, name)))
    monkeypatch.setattr(files.Path, "open", denying(files.Path.open))
    with pytest.warns(UserWarning, match="could not cache its plan.*Permission denied"):
        assert solve(mlp(), "80%", rows(), cache_dir=tmp_path).plan is not None
