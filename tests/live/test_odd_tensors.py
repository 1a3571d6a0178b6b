"""Calls on sparse tensors and on conjugate or negative views are rerun, and never wrongly."""

import contextlib

import pytest
import torch
from torch import nn

from tests.live.helpers import train_on
from tests.live.test_within import assert_holds, stepping
from tests.support import differences, peak_bytes, recomputed, within

pytestmark = [
    pytest.mark.filterwarnings("error:checkmate_py"),
    pytest.mark.filterwarnings("ignore:Sparse"),
]


def parts(count=1024):
    places = torch.randperm(512 * 512)[:count].sort().values
    return torch.stack([places // 512, places % 512]), torch.rand(count)


def matrix():
    return torch.sparse_coo_tensor(*parts(), (512, 512))


def hops(net, x, adjacency):
    """All that autograd saves is computed directly from the sparse tensor."""
    x = net[0](x)
    for _ in range(24):
        x = torch.sparse.mm(adjacency, x).sin()
    return x.sum()


FORMS = {
    "uncoalesced": lambda each: each,
    "coalesced": torch.Tensor.coalesce,
    "transposed": torch.t,
    "csr": torch.Tensor.to_sparse_csr,
    "csc": torch.Tensor.to_sparse_csc,
}


@pytest.mark.slow_but_first
@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_products_with_a_sparse_matrix(form, is_inside):
    given = matrix()
    ready = FORMS[form](given)
    job = stepping(lambda net, x: hops(net, x, FORMS[form](given) if is_inside else ready))
    assert recomputed(assert_holds(job, 0.6).plan)


def test_sparse_values_that_need_gradients():
    places, _ = parts()

    def loss_of(net, x):
        values = net[1](x).flatten()[:1024].sigmoid()
        return hops(net, x, torch.sparse_coo_tensor(places, values, (512, 512)))

    assert_holds(stepping(loss_of), 0.8)


def assert_right_or_raises(job):
    """Eager's own error will do."""
    try:
        got, _ = train_on([job] * 2, within("min"))
    except RuntimeError as error:
        assert "modified by an inplace" in str(error)
    else:
        assert differences(train_on([job] * 2, contextlib.nullcontext())[0], got, 0) == []


SPARSE_EDITS = {
    "itself": lambda adjacency, values: adjacency.mul_(2),
    "negated": lambda adjacency, values: adjacency.neg_(),
    "emptied": lambda adjacency, values: adjacency.zero_(),
    "its values": lambda adjacency, values: adjacency.values().data.add_(1),
    "what it was made of": lambda adjacency, values: values.add_(1),
    "numpy": lambda adjacency, values: values.numpy().fill(1),
}


@pytest.mark.slow_but_first
@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("edit", SPARSE_EDITS)
def test_an_edit_of_a_sparse_tensor(edit, is_compressed, is_inside):
    def job(net, limit):
        places, values = parts()
        adjacency = torch.sparse_coo_tensor(places, values, (512, 512), is_coalesced=True)
        if is_compressed:
            starts = adjacency.to_sparse_csr().crow_indices()
            adjacency = torch.sparse_csr_tensor(starts, places[1], values, (512, 512))
        x = torch.randn(512, 32)
        with limit:
            # Eager has no use for the matrix in backward, and so does not mind the edit.
            loss = sum((net[0](x) + adjacency @ x).sin().sum() for _ in range(8))
            if is_inside:
                SPARSE_EDITS[edit](adjacency, values)
        if not is_inside:
            SPARSE_EDITS[edit](adjacency, values)
        loss.backward()

    assert_right_or_raises(job)


def complex_rows(x):
    return torch.view_as_complex(x.view(len(x), -1, 2))


VIEWS = {
    "conjugate": lambda z, w: (z.conj() * w).sin(),
    "product": lambda z, w: (z.conj() @ w[:16].mH / 16).sin(),
    "negative": lambda z, w: torch.complex(z.conj().imag.sin(), z.real.cos()),
    "both": lambda z, w: torch._neg_view(z.conj()).sin() * w,
    "written": lambda z, w: (z * w).conj().copy_(z).sin(),
    "edited": lambda z, w: (z * w).conj().mul_(w).sin(),
}


def through_views(view, net, x):
    z, w = complex_rows(net[0](x)) / 4, complex_rows(x).sgn() / 2
    for _ in range(24):
        z = view(z, w)
    return z.abs().sum()


@pytest.mark.slow_but_first
@pytest.mark.parametrize("name", VIEWS)
def test_conjugate_and_negative_views(name):
    job = stepping(lambda net, x: through_views(VIEWS[name], net, x))
    assert recomputed(assert_holds(job, 0.5).plan)


VIEW_EDITS = {
    "the view": lambda base, view: view.mul_(2),
    "a copy into it": lambda base, view: view.copy_(base * 3),
    "its base": lambda base, view: base.mul_(2),
    "its data": lambda base, view: view.data.mul_(2),
    "its negative part": lambda base, view: view.imag.add_(1),
}


@pytest.mark.slow_but_first
@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize("origin", ["input", "weight", "forward"])
@pytest.mark.parametrize("edit", VIEW_EDITS)
def test_an_edit_of_a_conjugate_view(edit, origin, is_inside):
    def job(net, limit):
        x, base = torch.randn(512, 32), torch.randn(512, 16, dtype=torch.cfloat)
        base = nn.Parameter(base, requires_grad=False) if origin == "weight" else base
        with limit:
            base = base * 2 if origin == "forward" else base
            view, z = base.conj(), complex_rows(net[0](x))
            loss = sum((z + view).sin().abs().sum() for _ in range(8))
            if is_inside:
                VIEW_EDITS[edit](base, view)
        if not is_inside:
            VIEW_EDITS[edit](base, view)
        loss.backward()

    assert_right_or_raises(job)


@pytest.mark.cuda
def test_a_gpu_reruns_calls_on_conjugate_views():
    net, x = nn.Sequential(nn.Linear(32, 32)).cuda(), torch.randn(2**16, 32, device="cuda")

    def peak(limit):
        def step():
            with limit:
                z = complex_rows(net(x))
                for _ in range(24):
                    z = z.conj() * z
                loss = z.real.sum()
            loss.backward()

        net.zero_grad()
        return peak_bytes(step, "cuda")

    budget = min(peak(contextlib.nullcontext()) for _ in range(2)) * 6 // 10
    limit = within(budget)
    assert max(peak(limit) for _ in range(3)) <= budget


@pytest.mark.cuda
def test_a_gpu_reruns_no_call_on_a_sparse_tensor():
    places, values = (each.cuda() for each in parts())
    adjacency = torch.sparse_coo_tensor(places, values, (512, 512), is_coalesced=True)
    weight, limit = torch.ones(512, 512, device="cuda", requires_grad=True), within("1GiB")
    with limit:
        dense = torch.zeros(512, 512, device="cuda") + adjacency
        loss = (dense * weight).sum()
    loss.backward()
    calls = limit.plan.solution.prepared.step.forward
    assert [each.rerunnable for each in calls if each.op is torch.ops.aten.add.Tensor] == [False]
