"""Numba's cache is a convenience, and never a reason to fail."""

import pytest
from numba.core import caching

from checkmate_py.solvers.annealing.compiling import CachedIfPossible


def add(a, b):
    return a + b


def full(*_):
    raise OSError(28, "No space left on device")


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (caching._CacheLocator, "ensure_cache_path"),
        (caching.IndexDataCacheFile, "load"),
        (caching.IndexDataCacheFile, "save"),
    ],
)
def test_it_compiles_without_the_cache(owner, name, monkeypatch, tmp_path):
    monkeypatch.setattr(caching.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(owner, name, full)
    with pytest.warns(RuntimeWarning, match="NUMBA_CACHE_DIR"):
        assert CachedIfPossible(add)(1, 2) == 3
