from collections import Counter

import pytest

from checkmate_py.layers.calls import BoundLayer
from checkmate_py.live import blocks, layers, scripts
from checkmate_py.live.ledger import Ledger
from checkmate_py.live.recipe import Recipe
from checkmate_py.live.tape import Tape


@pytest.fixture
def counts(monkeypatch):
    """How often a block has run off the tape, has been rerun, and has run a graph."""
    seen = Counter()
    monkeypatch.setattr(scripts, "_LEAST_CALLS", 0)

    def count(holder, name, label):
        original = getattr(holder, name)
        monkeypatch.setattr(
            holder, name, lambda *args, **kwargs: seen.update([label]) or original(*args, **kwargs)
        )

    count(blocks.BlockCall, "run_off_tape", "off the tape")
    count(Recipe, "run", "reruns")
    count(BoundLayer, "run", "graphs")
    count(BoundLayer, "repeat", "graphs")
    return seen


@pytest.fixture
def as_on_a_gpu(monkeypatch, counts):
    """Blocks leave the tape. No allocator says what they hold, so their bundles are counted."""
    size = Ledger.size
    monkeypatch.setattr(Tape, "spares_the_host", lambda tape: tape.profiles.for_speed)
    monkeypatch.setattr(layers, "_HIDDEN_NS", 10**12)
    monkeypatch.setattr(
        Ledger,
        "size",
        lambda self, n, device: n if device.type == "meta" else size(self, n, device),
    )
    return counts
