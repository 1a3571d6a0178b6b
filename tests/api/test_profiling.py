import pytest
import torch
import torchvision
from torch import nn
from torch.fx import symbolic_trace
from torch.fx.experimental.proxy_tensor import make_fx

from checkmate_py import CheckmateError, UnsupportedError, apply_regions, profile
from tests.support import differences, mlp, peak_bytes, rows, snapshot

FORMS = {
    "module": lambda module, x: module,
    "symbolic_trace": lambda module, x: symbolic_trace(module),
    "make_fx": lambda module, x: make_fx(module)(x),
    "export": lambda module, x: torch.export.export(module, (x,)).module(),
}


def eager_saved_bytes(module, *args):
    saved = {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        module(*args)
    for tensor in module.state_dict().values():
        saved.pop(tensor.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in saved.values())


@pytest.mark.parametrize("form", ["module", "symbolic_trace"])
def test_resnet18_from_meta_tensors_has_its_published_figures(form):
    with torch.device("meta"):
        model, x = torchvision.models.resnet18(), torch.empty(1, 3, 224, 224)
    result = profile(FORMS[form](model, x), (x,))
    assert result.total.parameters == 11_689_512
    assert sum(row.parameter_bytes for row in result) == 4 * 11_689_512
    assert round(sum(row.macs for row in result) / 1e9, 2) == 1.81
    eager = eager_saved_bytes(torchvision.models.resnet18(), torch.zeros(x.shape))
    assert sum(row.saved_bytes for row in result) == pytest.approx(eager, rel=0.02)
    assert result.by_module()["fc"].macs == 512_000


class Sharing(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(32, 32, bias=False), nn.Linear(32, 32, bias=False)
        self.second.weight = self.first.weight

    def forward(self, x):
        h = self.first(x).relu_()
        return self.second(h.view(-1, 32)), h.T


def test_views_edits_and_shared_tensors_count_once():
    gm, size = symbolic_trace(Sharing()), 8 * 32 * 4
    result = profile(gm, rows(8))
    assert [(r.name, r.output_bytes, r.parameter_bytes, r.saved_bytes) for r in result] == [
        ("x", 0, 0, 0),
        ("first", size, 32 * 32 * 4, size),
        ("relu_", 0, 0, size),
        ("view", 0, 0, 0),
        ("second", size, 0, 0),
        ("getattr_1", 0, 0, 0),
        ("output", 0, 0, 0),
    ]
    assert (result["first"].flops, result["first"].macs) == (2 * 8 * 32 * 32, 8 * 32 * 32)
    assert (result[-2].shape, result[-2].stride) == ((32, 8), (1, 32))


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_module_has_the_same_totals(form):
    total = profile(FORMS[form](Sharing(), rows(8)), rows(8)).total
    assert total == (2048, 1024, 4096, 2048, 32768, 16384)


def test_a_graph_modules_nodes_are_annotated():
    gm = symbolic_trace(Sharing())
    result = profile(gm, (rows(8),))
    assert [node.meta["profile"] for node in gm.graph.nodes] == list(result)
    x, first, *_, output = (node.meta["tensor_meta"] for node in gm.graph.nodes)
    assert x[:4] == ((8, 32), torch.float32, False, (32, 1))
    assert first.requires_grad
    assert [each.shape for each in output] == [(8, 32), (32, 8)]


@pytest.mark.parametrize(("weights", "inputs"), [("cpu", "meta"), ("meta", "cpu"), ("cpu", "cpu")])
def test_nothing_is_allocated_on_any_mix_of_devices(weights, inputs):
    model, x = mlp(4, 256).to(weights), torch.zeros(4096, 256, device=inputs)
    results = []
    assert peak_bytes(lambda: results.append(profile(model, x))) < 16_384
    assert results[0].total.saved_bytes == 8 * x.nbytes


class Untraceable(nn.Module):
    def __init__(self, reads_values=False):
        super().__init__()
        self.reads_values, self.history = reads_values, []
        self.body = mlp(2, extra=lambda: [nn.BatchNorm1d(32, momentum=None), nn.Dropout()])
        self.unused = nn.Linear(3, 3)

    def forward(self, x, *, scale=1):
        self.history.append(x)
        self.latest = self.body(x[x[:, 0] > 0] if self.reads_values else x)
        return {"loss": self.latest.square().mean() * scale if len(x) > 2 else None}


@pytest.mark.parametrize("reads_values", [False, True])
def test_any_module_is_profiled_and_left_as_it_was(reads_values):
    model, x = Untraceable(reads_values), rows(64)
    before = snapshot(model, None)
    with torch.no_grad():
        result = profile(model, (x,), example_kwargs={"scale": 2})
    assert differences(before, snapshot(model, None), tolerance=0) == []
    assert (model.history, hasattr(model, "latest")) == ([], False)
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())
    assert result.total.parameters == sum(each.numel() for each in model.parameters())
    assert result.total.saved_bytes == eager_saved_bytes(model, x)
    assert len({row.name for row in result}) == len(result)


def test_reading_the_values_of_meta_tensors_names_the_line():
    with pytest.raises(UnsupportedError, match=r"test_profiling.py, line \d+: self.latest"):
        profile(Untraceable(reads_values=True), rows(8).to("meta"))


def test_attention_under_autocast():
    layer, x = nn.TransformerEncoderLayer(32, 4, 64, 0.0, batch_first=True), torch.ones(2, 16, 32)
    with torch.autocast("cpu", torch.bfloat16):
        total, eager = profile(layer, x).total, eager_saved_bytes(layer, x)
    assert total.macs == 2 * 16 * (4 * 32 * 32 + 2 * 32 * 64 + 2 * 16 * 32)
    assert total.saved_bytes == pytest.approx(eager, rel=0.02)


def test_a_region_saves_only_its_input():
    gm = symbolic_trace(mlp(4))
    for node in gm.graph.nodes:
        node.meta["activation_checkpoint"] = 0
    total = profile(apply_regions(gm), rows(8)).total
    assert (total.saved_bytes, total.parameters) == (rows(8).nbytes, 4 * 33 * 32)


def test_the_table_and_the_sums_by_submodule():
    result = profile(symbolic_trace(mlp(2)), rows(8))
    header, *lines, total = str(result).splitlines()
    assert header.split()[:3] == ["name", "module", "shape"]
    assert [line.split()[0] for line in lines] == [row.name for row in result]
    assert total.split()[0] == "total"
    assert total.split()[-1] == "16,384"
    assert list(result.by_module()) == ["", "0", "1"]
    assert result.by_module(None)["1.0"].parameters == 33 * 32


def test_a_bad_argument_is_named():
    with pytest.raises(CheckmateError, match="module must"):
        profile(torch.sin, rows(8))
    with pytest.raises(CheckmateError, match="example_inputs"):
        profile(mlp(1), (rows(8), rows(8)))
    with pytest.raises(CheckmateError, match="depth"):
        profile(mlp(1), rows(8)).by_module(0)
    with pytest.raises(CheckmateError, match="lazy"):
        profile(nn.LazyLinear(2), rows(8))
