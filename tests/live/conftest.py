from collections import Counter

import pytest

from checkmate_py.layers.calls import BoundLayer
from checkmate_py.live import blocks, layers, scripts
from checkmate_py.live.layer_frame import LayerRecipe
from checkmate_py.live.ledger import Ledger
from checkmate_py.live.recipe import Kept, Recipe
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
    count(LayerRecipe, "__call__", "reruns")
    for label in "refills", "reruns", "graphs":
        count(BoundLayer, "refill", label)
    for name in "run", "run_for_hooks", "repeat":
        count(BoundLayer, name, "graphs")
    return seen


@pytest.fixture
def as_on_a_gpu(monkeypatch, counts):
    """Checkpoints leave the tape. No allocator says what they hold, so bundles are counted."""
    enter = Ledger.enter

    def counting(ledger, storage, counts=True):
        block = enter(ledger, storage, counts)
        if any(isinstance(each, Kept) for each in vars(storage).get("contents", ())):
            ledger.recount(block, storage.nbytes())
        return block

    monkeypatch.setattr(Tape, "spares_the_host", lambda tape: tape.profiles.for_speed)
    monkeypatch.setattr(layers, "_HIDDEN_NS", 10**12)
    monkeypatch.setattr(Ledger, "enter", counting)
    return counts
