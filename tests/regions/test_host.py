import weakref

import pytest
import torch
from torch import nn

from checkmate_py import apply_regions
from checkmate_py.regions import host
from tests.regions.helpers import assert_applies_like_eager, labelled
from tests.support import mlp, rows, same_bits, step_peak

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.T,
    "row": lambda x: x[3],
    "columns": lambda x: x[:, 1::2],
    "expanded": lambda x: x[2].expand(5, -1),
    "scalar": lambda x: x[1, 1],
    "conjugate": lambda x: torch.view_as_complex(x.view(8, 16, 2)).conj(),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("view", VIEWS)
def test_unpack_returns_what_was_packed(view, device):
    base = rows(8).to(device)
    tensor = VIEWS[view](base)
    want, saved = tensor.clone(), host.Host().pack(tensor)
    base.zero_()
    got = saved()
    assert same_bits(got, want)
    assert (got.stride(), got.device) == (tensor.stride(), tensor.device)


def test_views_share_one_copy_until_an_edit_and_a_small_slice_takes_little():
    x, store = rows(8), host.Host()
    whole, transposed, row = (store.pack(each) for each in (x, x.T, x[0]))
    assert whole().data_ptr() == transposed().data_ptr() != x.data_ptr()
    assert row().untyped_storage().nbytes() == x[0].nbytes
    assert torch.equal(store.pack(x.add_(1))(), x)


@pytest.mark.parametrize(
    ("regions", "offload", "kept"),
    [
        ([], [], [True, True, True]),
        ([], [None, *[[0, True, False]] * 3], [False, True, True]),
        ([], [None, *[[0, False, True]] * 3], [True, False, False]),
        ([], [None, *[[0, True, True]] * 3], [False, False, False]),
        ([None, 0, 0, 0], [], [True, False, False]),
        ([None, 0, 0, 0], [None, True], [False, False, False]),
        ([None, 0, 1, 1], [None, *[[0, False, True]] * 3], [True, False, False]),
    ],
)
def test_what_is_offloaded_leaves_its_storage(regions, offload, kept):
    applied = assert_applies_like_eager(labelled(mlp(2), regions, offload), (rows(8),))
    storages = []
    for name in ("0.0", "0.1", "1.0"):
        applied.get_submodule(name).register_forward_hook(
            lambda *call: storages.append(weakref.ref(call[2].untyped_storage()))
        )
    result = applied(rows(8))
    assert [storage() is not None for storage in storages] == kept
    assert result.requires_grad


def test_weights_stay_where_they_are(monkeypatch):
    moved, original = [], host.HostCopy
    monkeypatch.setattr(host, "HostCopy", lambda flat: moved.append(len(flat)) or original(flat))
    apply_regions(labelled(mlp(2), offload=[[0, True, True]] * 4))(rows(8))
    assert moved == [8 * 32] * 4


RANGE = [0, True, True]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("regions", "offload"),
    [
        ([], [RANGE] * 6),
        ([0] * 6, [None, RANGE, RANGE, RANGE]),
        ([None, None, 0, 0, 1], [RANGE] * 6),
        ([None, None, 0, 0, [1, 0], 1], [None, None, True, None, True]),
    ],
    ids=["alone", "in a region", "around regions", "edited input"],
)
def test_offload_gives_eagers_results(regions, offload, device):
    layers = (nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU(True), nn.Dropout(), nn.RReLU())
    gm = labelled(nn.Sequential(*layers, nn.Linear(32, 32)).to(device), regions, offload)
    assert_applies_like_eager(gm, (rows(8).to(device),))


@pytest.mark.cuda
def test_host_memory_is_pinned():
    flat = torch.ones(8, device="cuda")
    lease = host.HostCopy(flat).host.lease
    assert [place.is_pinned() for _, place in lease.pool.pieces(lease, flat)] == [True]


@pytest.mark.cuda
def test_offload_lowers_the_peak_on_cuda():
    def peak(regions, offload):
        return step_peak(apply_regions(labelled(mlp(32).cuda(), regions, offload)), x)

    x, pairs = rows(65536).cuda(), [place // 2 for place in range(64)]
    assert peak([], [RANGE] * 64) < 0.3 * peak([], [])
    assert peak(pairs, [True] * 64) < 0.5 * peak(pairs, [])
