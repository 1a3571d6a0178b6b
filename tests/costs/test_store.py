"""Graphs and live steps keep their measurements in one store, each only for its own settings."""

import contextlib

import pytest
import torch

from checkmate_py import within
from checkmate_py.costs import allocator, measure, store
from checkmate_py.costs.kernel import Kernel


def alone():
    kernel = Kernel.of(torch.ops.aten.sin.default, (torch.ones(8),), {})
    return measure.measure(kernel), measure.times_ns([kernel])


def live(around_backward=contextlib.nullcontext):
    with within("1GiB"):
        loss = torch.ones(8, requires_grad=True).sin().sum()
    with around_backward():
        loss.backward()


@contextlib.contextmanager
def more_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(before + 1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def no_onednn():
    return torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)


@pytest.fixture(autouse=True)
def empty(monkeypatch):
    monkeypatch.setattr(store, "entries", {})


def entries_added_by(work):
    before = len(store.entries)
    work()
    return len(store.entries) - before


@pytest.mark.parametrize("change", [more_threads, no_onednn])
@pytest.mark.parametrize("work", [alone, live])
def test_a_measurement_serves_only_under_its_own_settings(work, change):
    first = entries_added_by(work)
    assert first and not entries_added_by(work)
    with change():
        assert entries_added_by(work) == first


def test_backward_is_measured_under_its_own_settings():
    live()
    assert entries_added_by(lambda: live(more_threads))


def test_a_live_step_measures_again_under_another_allocator(monkeypatch):
    first = entries_added_by(live)
    monkeypatch.setattr(allocator, "current", lambda: allocator.Allocator(divisions=(4,)))
    assert entries_added_by(live) == first


def test_it_is_bounded_and_keeps_what_planning_still_asks_for(monkeypatch):
    monkeypatch.setattr(store, "_MOST_ENTRIES", 8)
    kept = store.get_or_make("kept", object)
    for key in range(100):
        store.put(key, key)
        assert store.get_or_make("kept", object) is kept and len(store.entries) <= 8
