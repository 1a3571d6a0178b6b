"""`outputs=`, in a graph and live."""

import dataclasses
import types

import pytest
import torch

import checkmate_py
from checkmate_py import BudgetError, InputError
from tests.support import differences, solve, step_peak
from tests.tiles.helpers import LOGITS_BYTES, Language, Result, seen, tokens, with_logits

pytestmark = pytest.mark.usefixtures("brief_annealing")


@dataclasses.dataclass(frozen=True)
class Frozen:
    loss: torch.Tensor
    logits: torch.Tensor


PACKS = {
    "tuple": (lambda *parts: parts, 0, lambda result: result),
    "list": (lambda *parts: list(parts), -2, lambda result: result),
    "named tuple": (Result, "loss", lambda result: result),
    "dict": (lambda a, b: {"loss": a, "logits": b}, 0, lambda result: result.values()),
    "dataclass": (Frozen, "loss", lambda result: (result.loss, result.logits)),
    "object": (lambda a, b: types.SimpleNamespace(a=a, b=b), "a", lambda got: (got.a, got.b)),
}


@pytest.mark.parametrize("mode", ["graph", "live"])
@pytest.mark.parametrize("kind", PACKS)
def test_the_other_results_are_none_while_gradients_are_on(kind, mode):
    pack, wanted, unpack = PACKS[kind]
    module = Language(pack=pack)
    planned = solve(module, "1GiB", outputs=[wanted], mode=mode)
    result, want = planned(tokens(9)), module(tokens(9))
    loss, logits = unpack(result)
    assert type(result) is type(want) and logits is None
    assert torch.equal(loss, next(iter(unpack(want)))) and loss.requires_grad
    with torch.no_grad():
        assert all(map(torch.is_tensor, unpack(planned(tokens(9)))))


def test_leaving_an_output_out_changes_no_bit():
    want = seen(Language(), (tokens(),))
    got = seen(with_logits(), (tokens(),), lambda module: solve(module, "min", outputs=["loss"]))
    assert got.pop("result 1") is None and differences(want, got, tolerance=0) == []


def test_the_error_and_the_summary_give_the_outputs_to_pass():
    with pytest.raises(BudgetError, match=r"\('logits'\) .* pass outputs=\['loss'\]"):
        solve(with_logits(), LOGITS_BYTES // 2, tokens(), mode="graph")
    assert "outputs=['loss']" in str(solve(with_logits(), "min", tokens(), mode="graph").plan)
    planned = solve(with_logits(), LOGITS_BYTES // 2, tokens(), mode="graph", outputs=["loss"])
    assert "outputs=" not in str(planned.plan)
    assert step_peak(planned, tokens()) <= LOGITS_BYTES // 2
    assert checkmate_py.verify(planned, tokens()).output_difference < 1e-5


def test_a_double_backward_passes_through_tiles_without_the_other_outputs():
    def penalty(module):
        loss = module(tokens()).loss
        (gradient,) = torch.autograd.grad(loss, module.head.weight, create_graph=True)
        return torch.autograd.grad(loss + gradient.square().sum(), module.embed.weight)[0]

    planned = solve(with_logits(), LOGITS_BYTES // 2, outputs=["loss"], mode="auto")
    with pytest.warns(UserWarning, match="over the budget"):
        torch.testing.assert_close(penalty(planned), penalty(with_logits()))


@pytest.mark.parametrize("outputs", ["loss", [], [1.5], [True], 0, {"loss"}])
def test_outputs_must_be_a_list_of_names_or_positions(outputs):
    with pytest.raises(InputError, match="list of names or positions"):
        solve(with_logits(), "1GiB", outputs=outputs)


@pytest.mark.parametrize("mode", ["graph", "live"])
@pytest.mark.parametrize("wanted", ["los", 2])
def test_an_output_that_is_not_there_is_named(wanted, mode):
    with pytest.raises(InputError, match=f"asks for {wanted!r}, .* only 'loss', 'logits'"):
        solve(with_logits(), "1GiB", outputs=[wanted], mode=mode)(tokens(9))
