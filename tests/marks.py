"""Divide a test's cases between `make test` and `make test-slow`."""

from collections.abc import Iterable
from typing import Any

import pytest


def slow_except(cases: Iterable[Any], *quick: Any) -> list[Any]:
    """All the `cases`, of which those that are not among `quick` are marked slow."""
    return [each if each in quick else pytest.param(each, marks=pytest.mark.slow) for each in cases]


def seeds(count: int, quick: int) -> list[Any]:
    """The first `count` seeds, of which those after the first `quick` are marked slow."""
    return slow_except(range(count), *range(quick))
