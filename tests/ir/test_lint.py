from dataclasses import replace

import pytest

from checkmate_py.ir import Ref, map_leaves
from checkmate_py.passes.shrink import each_call
from tests.ir.lint import faults, linted
from tests.support import Function, mlp, rows, solve


def drop_the_first_call(step):
    return replace(step, forward=step.forward[1:])


def run_a_call_twice(step):
    return replace(step, forward=(step.forward[0], *step.forward))


def forget_the_last_call(step):
    return replace(step, backward=step.backward[:-1])


def lose_the_offsets(step):
    def moved(leaf):
        if not (isinstance(leaf, Ref) and leaf.view):
            return leaf
        return replace(leaf, view=replace(leaf.view, layout=leaf.layout._replace(offset=0)))

    return each_call(step, lambda call: [replace(call, args=map_leaves(moved, call.args))])


@pytest.mark.parametrize(
    "spoil", [drop_the_first_call, run_a_call_twice, forget_the_last_call, lose_the_offsets]
)
def test_it_names_the_pass_at_fault(spoil):
    def forward(net, x):
        h = net(x)
        return h[1].sin() * h[-1].cos() * h[2:5].sum(0) * h[-3:].prod(0)

    step = solve(Function(forward, mlp(1)), "1GiB", rows()).plan.solution.prepared.step
    assert list(faults(step)) == []
    with pytest.raises(AssertionError, match=f"after the pass {spoil.__name__}"):
        linted(spoil)(step)
