"""Objects that forward stores or returns: old ones stay themselves, and new ones are new."""

import types

import numpy as np
import pytest
import torch
from torch import nn

from checkmate_py.runtime.planned import runner_of
from tests.support import rows, solve

pytestmark = pytest.mark.usefixtures("brief_annealing")


class Box:
    pass


SHARED = types.SimpleNamespace(rate=1)


class Net(nn.Linear):
    """Returns its layer's output, and what `extra(self, output, *more)` gives."""

    def __init__(self, extra, **attributes):
        super().__init__(32, 32)
        self.extra = extra
        vars(self).update(attributes)

    def forward(self, x, *more):
        y = super().forward(x)
        return y, self.extra(self, y, *more)


def with_a_cycle():
    box = Box()
    box.parent = box
    return box


OBJECTS = {
    "namespace": lambda: types.SimpleNamespace(rate=1),
    "dict": lambda: {"rate": 1},
    "list": lambda: [1, 2],
    "set": lambda: {1},
    "bare": Box,
    "array": lambda: np.ones(3),
    "holder of a tensor": lambda: types.SimpleNamespace(scale=torch.ones(3)),
}


def activate(self, y):
    self.active = self.cfg
    return {"cfg": self.cfg}


@pytest.mark.slow_but_first
@pytest.mark.parametrize("make", [*OBJECTS.values(), with_a_cycle], ids=[*OBJECTS, "cycle"])
def test_an_object_of_the_modules_stays_itself(make):
    planned = solve(Net(activate, cfg=make()), "1GiB")
    for _ in range(2):
        first, second = planned(rows())[1], planned(rows())[1]
        assert planned.active is first["cfg"] is second["cfg"] is planned.cfg
        assert first is not second
        planned.cfg = make()


def test_storing_what_was_already_there_is_repeated():
    cfg = {"rate": 1}
    planned = solve(Net(activate, cfg=cfg, active=cfg), "1GiB", rows())
    planned.active = None
    planned(rows())
    assert planned.active is cfg


def test_a_global_stays_itself():
    assert solve(Net(lambda self, y: SHARED), "1GiB")(rows())[1] is SHARED


@pytest.mark.parametrize("name", OBJECTS)
def test_an_argument_stays_itself(name):
    def keep(self, y, batch):
        self.batch = batch
        return batch["meta"]

    planned = solve(Net(keep), "1GiB")
    for _ in range(3):
        batch = {"ids": torch.ones(2), "meta": OBJECTS[name]()}
        assert planned(rows(), batch)[1] is batch["meta"] and planned.batch is batch
    assert name == "bare" or len(runner_of(planned).graphs._entries) == 1


@pytest.mark.parametrize("name", OBJECTS)
def test_a_new_object_is_made_once_for_each_call(name):
    def make(self, y):
        self.last = OBJECTS[name]()
        return self.last

    planned = solve(Net(make), "1GiB")
    first, second = planned(rows())[1], planned(rows())[1]
    assert first is not second and planned.last is second


def test_a_view_of_an_array_stays_a_view():
    planned = solve(Net(lambda self, y: self.table[:2], table=np.ones(4)), "1GiB")
    assert planned(rows())[1].base is planned.table


@pytest.mark.parametrize("kind", ["Series", "DataFrame"])
def test_pandas_still_hears_edits(kind):
    pandas = pytest.importorskip("pandas")

    def scale(self, y):
        return y * float(self.table.sum().sum() + self.table.iloc[0].sum())

    module = Net(scale, table=getattr(pandas, kind)([1.0, 2.0], index=["a", "b"]))
    planned = solve(module, "1GiB")
    for value in 5.0, 7.0:
        planned(rows())
        module.table.iloc[0] = value
        assert module.table.sum().sum() == value + 2
        y, scaled = planned(rows())
        assert torch.equal(scaled, y * (2 * value + 2))
