"""A pickle names one function of ours, and holds the rest as JSON."""

import copy
import json
import pickle
import pickletools
from dataclasses import fields, replace

import pytest
import torch

import checkmate_py
from checkmate_py import InputError
from checkmate_py.planning.known import Known
from checkmate_py.planning.request import Request
from checkmate_py.runtime.planned import runner_of
from checkmate_py.stored import pickles
from tests import support
from tests.released.models import BUDGET, KINDS, OPTIONS, batch, network

pytestmark = pytest.mark.usefixtures("brief_annealing")


def ours_in(value):
    found = pickletools.genops(pickle.dumps(value, protocol=2))
    return {name for code, name, _ in found if code.name == "GLOBAL" and "checkmate" in name}


def comparable(request):
    return replace(request, offload=repr(request.offload), known=replace(request.known, room=None))


@pytest.fixture(params=["tiled", "offloading", "live", "auto", "given"])
def planned(request, tmp_path):
    make, budget, options = KINDS.get(request.param, (network, BUDGET, {}))
    module = make()
    if request.param == "given":
        plan = support.solve(module, budget, batch()).plan
        return checkmate_py.solve(module, budget, plan=plan, outputs=[0, "loss"], **OPTIONS)
    if request.param == "auto":
        budget, options = "auto", {"optimizer": torch.optim.AdamW(module.parameters())}
    made = checkmate_py.solve(module, budget, cache_dir=tmp_path, **options, **OPTIONS)
    support.train_step(made, batch())
    return made


def test_a_planned_module_comes_back_with_its_whole_request(planned):
    assert ours_in(planned) == {"checkmate_py.stored.pickles restore"}
    want = runner_of(planned).planner.request
    for twin in pickle.loads(pickle.dumps(planned)), copy.deepcopy(planned):
        got = runner_of(twin).planner.request
        assert comparable(got) == comparable(want) and got.known.room is None
        assert got.offload is None or got.offload is not want.offload


def test_a_limit_is_pickled_the_same_way():
    limit = support.within("3MiB", seed=3)
    assert ours_in(limit) == {"checkmate_py.stored.pickles restore"}
    assert (
        pickle.loads(pickle.dumps(limit)).control.planner.request == limit.control.planner.request
    )


def test_each_field_is_stored_or_is_known_not_to_be():
    names = {each.name for kind in (Request, Known) for each in fields(kind)}
    assert names - pickles.FIELDS.keys() == {
        *("known", "room", "reuses", "always_recompute", "needs_tiles", "may_move", "hosted"),
    }
    assert pickles.FIELDS.keys() <= names


def test_a_newer_pickle_is_refused_by_name():
    with pytest.raises(InputError, match="newer format version"):
        pickles.loads(json.dumps({"version": pickles.VERSION + 1, "fields": {}}))
