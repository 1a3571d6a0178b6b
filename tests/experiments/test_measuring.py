import torch

from experiments import measuring, models


def test_the_peak_is_what_is_held_at_once():
    def work():
        for _ in range(3):
            torch.empty(1000), torch.empty(500)

    assert measuring.peak_bytes(work) == 6000


def test_block_checkpoints_lower_the_peak_and_update_statistics_twice():
    plain = models.build("unet", "tiny", batch=16)
    by_hand = models.with_block_checkpoints(plain)
    want = measuring.results(plain.module, plain.inputs)
    assert measuring.differences(want, measuring.results(plain.module, plain.inputs)) == []
    wrong = measuring.differences(want, measuring.results(by_hand.module, by_hand.inputs))
    assert {name.split()[0] for name in wrong} == {"buffer"}
    peaks = [measuring.step_peak_bytes(each.module, each.inputs) for each in (by_hand, plain)]
    assert peaks[0] < peaks[1]


def test_tolerance_zero_compares_bits():
    want = {"tiny": 1e-9, "zero": 0.0, "nan": torch.nan, "same": 1.0}
    got = want | {"tiny": 2e-9, "zero": -0.0}
    want, got = ({name: torch.tensor(v) for name, v in each.items()} for each in (want, got))
    assert measuring.differences(want, got, 0) == ["tiny", "zero"]
    assert measuring.differences(want, got) == []


def test_rounds_are_compared_in_pairs(monkeypatch):
    """The machine gets ten times slower with each round, and the ratios do not show it."""
    clock = iter([{"a": 2, "b": 1}, {"a": 30, "b": 10}, {"a": 400, "b": 100}])
    orders = []

    def timed(steps, *_):
        orders.append("".join(steps))
        return next(clock)

    monkeypatch.setattr(measuring, "best_seconds", timed)
    rounds = measuring.Rounds(dict.fromkeys("ab"), [torch.empty(0)], 3)
    assert rounds.ratio("a", "b") == (3, 2.5, 3.5)
    assert orders == ["ab", "ba", "ab"]
