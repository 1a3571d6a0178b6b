"""Bounded reads and atomic writes."""

import os
import subprocess
import sys
import tracemalloc

import pytest

from checkmate_py import files
from checkmate_py.errors import InputError
from tests.support import mlp, rows, solve

PAUSED_WRITER = """
import os, sys
from checkmate_py import files
os.fsync = lambda _: (print(flush=True), input())
files.write_atomically(sys.argv[1], b"theirs")
"""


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


def test_a_draft_is_removed_only_once_its_writer_is_dead(tmp_path):
    plan, command = solve(mlp(), "80%", rows()).plan, [sys.executable, "-c", PAUSED_WRITER]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*command, tmp_path / "theirs"], **pipes) as writer:
        writer.stdout.readline()
        (draft,) = tmp_path.iterdir()
        os.utime(draft, (0, 0))
        plan.save(tmp_path / "ours")
        assert draft.exists()
        os.utime(draft)
        writer.kill()
    plan.save(tmp_path / "ours")
    assert os.listdir(tmp_path) == ["ours"]


def test_another_machines_draft_is_removed_only_when_old(tmp_path):
    names = ".checkmate-elsewhere-new.tmp", ".checkmate-elsewhere-old.tmp", ".not-ours.tmp"
    for name in names:
        (tmp_path / name).write_bytes(b"{")
    for name in names[1:]:
        os.utime(tmp_path / name, (0, 0))
    files.write_atomically(tmp_path / "plan", b"{}")
    assert set(os.listdir(tmp_path)) == {names[0], names[2], "plan"}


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
