"""By default no rerun rewinds a card's generator, which another thread may be drawing from."""

import pytest
import torch
import torch.nn.functional as F

from checkmate_py import BudgetError
from checkmate_py.budget import Budget
from checkmate_py.stored.cache import Key
from tests.support import Function, mlp, solve, solve_auto

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error:checkmate_py")]


def attend(layers, x):
    for layer in layers:
        x = F.scaled_dot_product_attention(layer(x), x, x, dropout_p=0.25)
    return x.float().sum()


def test_attention_with_dropout_is_rerun_only_in_a_graph_that_was_asked_for():
    module = Function(attend, mlp(16, 64)).cuda().half()
    x = torch.empty(32, 8, 512, 64, device="cuda", dtype=torch.half)
    lowest = solve_auto(module, "min", x).plan.peak_bytes
    with pytest.raises(BudgetError, match='mode="graph" lets fused attention'):
        solve_auto(module, int(0.8 * lowest), x, exact=True)
    with pytest.warns(UserWarning, match="rewinds"):
        plan = solve(module, int(0.8 * lowest), x, exact=True).plan
    with pytest.warns(UserWarning, match="replaces the given plan"):
        again = solve_auto(module, 2 * lowest, x, plan=plan).plan
    assert not again.solution.prepared.step.rewinds


def test_a_plan_that_was_cached_with_no_rewinding_does_not_stand_in_for_one_with_it():
    key = Key("", "", "", Budget(9), "anneal", "estimate", 1, 0, True, None, False, None, False)
    assert key.file_name != key._replace(may_rewind=True).file_name
