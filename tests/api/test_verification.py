import contextvars

import pytest
from torch import nn

import checkmate_py
from tests.support import differences, mlp, rows, snapshot, solve, train_step


def noisy():
    return mlp(6, extra=lambda: [nn.BatchNorm1d(32), nn.Dropout(0.2)])


def test_it_finds_no_difference_and_leaves_the_state_alone():
    module, x = noisy(), rows(requires_grad=True)
    planned = solve(module, "60%", x)
    train_step(planned, x)
    before = snapshot(module, (), [x])
    found = checkmate_py.verify(planned, x)
    assert (found.output_difference, found.gradient_difference, found.buffer_difference) == (
        0,
        0,
        0,
    )
    assert found.peak_bytes < 0.7 * found.baseline_peak_bytes
    assert "0 in gradients" in str(found)
    assert differences(before, snapshot(module, (), [x]), 0) == []


def test_a_small_batch_tries_the_real_schedule_and_keeps_no_plan():
    planned = solve(noisy(), "60%", rows(2048))
    plan = planned.plan
    found = checkmate_py.verify(planned, rows(256))
    assert found.peak_bytes < 0.7 * found.baseline_peak_bytes and planned.plan is plan


def test_it_does_not_turn_a_share_into_bytes():
    planned = solve(noisy(), "60%")
    checkmate_py.verify(planned, rows(256))
    train_step(planned, rows(2048))
    assert planned.plan.budget_bytes == int(0.6 * planned.plan.baseline_peak_bytes)


def test_it_finds_what_a_graph_has_frozen():
    gain = contextvars.ContextVar("gain", default=1.0)

    class Unseen(nn.Linear):
        def forward(self, x):
            return super().forward(x) * gain.get()

    planned = solve(Unseen(32, 32), "1GiB", rows())
    gain.set(2.0)
    found = checkmate_py.verify(planned, rows())
    assert found.output_difference > 0.1 and found.gradient_difference > 0.1


def test_the_plain_step_gets_inputs_as_they_are():
    seen = []

    class Tagged(nn.Linear):
        def forward(self, x, y):
            return super().forward(x * getattr(x, "gain", 1.0)) * y

    module, base = Tagged(32, 32), rows(width=64, requires_grad=True) * 1
    x, y = base[:, ::2], base[:, :32]
    x.gain = 3.0
    planned = solve(module, "1GiB")
    difference = float((planned(x, y) - module(x, y)).detach().abs().max())
    assert checkmate_py.verify(planned, x, y).output_difference == difference

    module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs))
    checkmate_py.verify(planned, x, y)
    a, b = seen[-1]
    assert a is not x and a.gain == 3.0 and not a.is_leaf
    assert a.stride() == x.stride() and a.data_ptr() == b.data_ptr() != x.data_ptr()


def test_it_needs_a_planned_module():
    with pytest.raises(checkmate_py.CheckmateError, match="solve"):
        checkmate_py.verify(mlp(), rows())
