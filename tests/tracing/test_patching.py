"""Patches leave torch as it was, in whatever order they end."""

import itertools
import sys
import types

import pytest
import torch
from torch import nn

from checkmate_py.capture.trace import capture
from checkmate_py.guards.guard import Invocation
from checkmate_py.live.patches import IN_FORWARD
from checkmate_py.tracing.patching import Announced, Patches, is_patch, patched
from tests.support import Function, mlp, rows


def tagging(tag):
    return lambda plain, *args: [*plain(*args), tag]


@pytest.mark.parametrize("order", list(itertools.permutations("abc")))
def test_overlapping_patches_end_in_any_order(order):
    holder = types.SimpleNamespace(tags=list)
    contexts = {tag: patched((holder, "tags", tagging(tag))) for tag in "abc"}
    for context in contexts.values():
        context.__enter__()
    for tag in order:
        assert holder.tags() == list(contexts) and is_patch(holder.tags)
        contexts.pop(tag).__exit__(None, None, None)
    assert holder.tags is list and not is_patch(holder.tags)


def test_a_class_method_is_given_the_class_that_it_is_called_on():
    class Base:
        tags = classmethod(lambda cls: [cls])

    class Derived(Base):
        pass

    before = vars(Base)["tags"]
    with patched((Base, "tags", tagging("a"))):
        assert Derived.tags() == [Derived, "a"]
    assert vars(Base)["tags"] is before


def test_what_another_has_put_in_its_place_is_kept_and_patched_in_turn():
    holder = types.SimpleNamespace(tags=list)
    with patched((holder, "tags", tagging("a"))):
        holder.tags = tuple
    with patched((holder, "tags", tagging("b"))):
        assert holder.tags() == ["b"]
    assert holder.tags is tuple


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_as_any_function_begins_leaves_nothing_behind():
    def attempt(place):
        holder, calls = types.SimpleNamespace(tags=list, flag=False), itertools.count()

        def interrupt(*_):
            if next(calls) == place:
                raise KeyboardInterrupt

        tracer = sys.gettrace()
        try:
            sys.settrace(interrupt)
            with patched((holder, "tags", tagging("a")), (holder, "flag", True)):
                pass
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(tracer)
        assert vars(holder) == {"tags": list, "flag": False}, place
        return next(calls) > place

    assert len(list(itertools.takewhile(attempt, itertools.count()))) > 10


@pytest.mark.parametrize("begins_first", [False, True])
def test_a_live_forward_may_begin_or_end_during_a_capture(begins_first):
    def tables():
        holders = nn.Module, torch.utils.checkpoint, torch.autograd.Function
        return [dict(vars(each)) for each in holders], torch._dynamo.eval_frame._stance

    def forward(body, x):
        (IN_FORWARD.release if begins_first else IN_FORWARD.hold)(owner)
        return body(x)

    owner, invocation = Patches(), Invocation.of((rows(),), {})
    capture(mlp(1), invocation)
    before = tables()
    if begins_first:
        IN_FORWARD.hold(owner)
    try:
        capture(Function(forward, mlp(1)), invocation)
    finally:
        IN_FORWARD.release(owner)
    assert tables() == before


def test_two_kinds_of_replacement_cannot_share_an_attribute():
    class Silent(Announced):
        def announce(self, tensor):
            pass

    holder = type("Holder", (), {"method": (method := lambda self: ())})
    with patched((holder, "method", tagging("first"))):
        with pytest.raises(TypeError, match="another kind"), patched((holder, "method", Silent)):
            pass
        assert is_patch(holder.method)
    assert holder.method is method
