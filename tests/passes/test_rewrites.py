"""Each rewrite takes effect, and changes no bit."""

import random

import pytest
import torch
from torch import nn

from checkmate_py import _torch
from checkmate_py.capture.recorder import Recorder
from checkmate_py.costs.memory import block_bytes
from checkmate_py.guards.shapes import Shapes
from checkmate_py.ir import operators, slices
from tests.support import (
    Function,
    assert_like_eager,
    mlp,
    peak_bytes,
    recomputed,
    rows,
    solve,
    step_peak,
    train_step,
)


def convnet(*extra):
    torch.manual_seed(0)
    layers = [
        layer for _ in range(5) for layer in (nn.Conv2d(6, 6, 1), *(make() for make in extra))
    ]
    return nn.Sequential(*layers, nn.Conv2d(6, 1, 1))


def images(layout=torch.contiguous_format):
    return (10 * torch.randn(8, 6, 33, 35)).contiguous(memory_format=layout)


def test_relu6_keeps_only_its_result():
    module, x = convnet(lambda: nn.ReLU6(inplace=True)), images()
    planned = assert_like_eager(module, (x,), budget="100%", tolerance=0)
    assert not recomputed(planned.plan) and step_peak(planned, x) < 0.75 * step_peak(module, x)


def test_max_pooling_does_not_keep_its_input():
    module, x = convnet(lambda: nn.MaxPool2d(3, 1, 1)), images()
    planned = assert_like_eager(module, (x,), budget="100%", tolerance=0)
    assert not recomputed(planned.plan) and step_peak(planned, x) < 0.85 * step_peak(module, x)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("affine", [False, True])
def test_batch_norm_reruns_from_its_statistics(layout, affine):
    module = convnet(lambda: nn.BatchNorm2d(6, affine=affine), nn.SiLU).to(memory_format=layout)
    for weight in module.parameters():
        nn.init.normal_(weight)
    plan = assert_like_eager(module, (images(layout),), budget="min", tolerance=0).plan
    assert any(node.name.startswith("normalize") for node in recomputed(plan))


def test_dropout_masks_are_kept_narrow():
    module = mlp(extra=lambda: [nn.Dropout(0.4)])
    plan = assert_like_eager(module, (rows(),), budget="60%", tolerance=0).plan
    sizes = plan.solution.prices.buffer_bytes
    drawn = [op.outputs[0] for op in plan.solution.prepared.table.outline if "draw_mask" in op.name]
    assert [sizes[mask] for mask in drawn] == [512 * 32] * 6


class Net(nn.Module):
    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.run(self, *inputs)


@pytest.mark.parametrize(
    "last", [lambda h: h + 1, lambda h: h.new_ones(512) + h, lambda h: h.new_ones(512) * h]
)
def test_an_operator_overwrites_an_input_that_dies(last):
    module = Net(lambda m, x: last(m.layer(x)).sum(), layer=nn.Linear(32, 512))
    planned = assert_like_eager(module, (rows(),), budget="1GiB", tolerance=0)
    with_graph = [peak_bytes(lambda each=each: each(rows())) for each in (planned, module)]
    assert with_graph[0] < 0.6 * with_graph[1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("gate", [torch.tensor(0.3037), torch.tensor(1027)])
def test_a_scalar_tensor_keeps_its_place_in_a_product(dtype, gate):
    module = Net(lambda m, x: m.gate * m.layer(x), layer=nn.Linear(32, 32), gate=gate)
    use = torch.autocast("cpu", dtype)(train_step)
    assert_like_eager(module, (rows(),), use, budget="1GiB", tolerance=0)


def awkward(shape, dtype):
    """Random values, with ties and zeros of both signs among them."""
    picked = torch.tensor([0.0, -0.0, 6, -1])[torch.randint(4, shape)]
    return torch.where(torch.rand(shape) < 0.3, picked, 3 * torch.randn(shape)).to(dtype)


def backward_from(gradient):
    def use(module, *inputs):
        (result := module(*inputs)).backward(gradient)
        return result

    return use


@pytest.mark.parametrize("seed", range(16))
def test_slices_gradients_keep_the_signs_of_their_zeros(seed):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    places = [0, 2, -1, slice(2), slice(2, None), slice(1, 6, 3), slice(-3, None), slice(4, 4)]
    keys = [
        (..., choose.choice(places), *[slice(None)] * (i % 4 == 3)) for i in range(seed % 4 + 2)
    ]

    def run(module, x):
        return torch.cat([(x[key] * 2).flatten() for key in keys] + [x.flatten()] * (seed > 11))

    x = torch.randn(9, 7, 7, requires_grad=True)
    use = backward_from(-torch.rand(run(None, x).shape).lt(0.3).float())
    assert_like_eager(Net(run), (x,), use, budget="1GiB", tolerance=0)


def test_the_zeros_of_many_slices_are_added_once():
    module = Net(lambda m, x: sum(x[i].sin() for i in range(8)))
    plan = assert_like_eager(
        module, (rows(8, requires_grad=True),), budget="1GiB", tolerance=0
    ).plan
    assert sum(node.target is slices.add_ for node in plan.graph_module.graph.nodes) == 1


STRIDED = {
    "transposed": lambda: torch.randn(8, 37, 6).mT,
    "overlapping": lambda: torch.randn(500).as_strided((8, 6, 37), (5, 1, 2)),
    "windows": lambda: torch.randn(8, 42).unfold(1, 37, 1),
    "every other": lambda: torch.randn(8, 6, 74)[..., ::2],
}


@pytest.mark.slow_but_first
@pytest.mark.parametrize("kind", STRIDED)
@pytest.mark.parametrize("first", [nn.LogSigmoid, lambda: nn.BatchNorm1d(6), nn.ReLU6])
def test_results_have_the_strides_that_eager_gives_them(kind, first):
    torch.manual_seed(0)
    layers = nn.Sequential(first(), nn.Dropout(0.3), nn.BatchNorm1d(6), nn.Tanh())
    module = Net(lambda m, x: m.layers(x).sum((0, 2)), layers=layers)
    assert_like_eager(module, (STRIDED[kind]().requires_grad_(),), budget="min", tolerance=0)


def test_strides_are_not_sought_from_a_kernel_whose_workspace_is_a_placeholder():
    torch.manual_seed(0)
    layer = nn.LSTM(6, 16, batch_first=True, bidirectional=True)
    module = Net(lambda m, x: m.layer(x)[0].sin(), layer=layer)
    assert_like_eager(module, (torch.randn(8, 37, 6),), budget="1GiB", tolerance=0)


def test_the_strides_of_dimensions_of_size_one_are_eagers_too():
    def run(module, x):
        return module.norm(x * 2).permute(0, 2, 3, 1).sin()

    torch.manual_seed(0)
    module, x = Net(run, norm=nn.BatchNorm2d(6)), torch.randn(16, 6, 1, 1, requires_grad=True)
    use = backward_from(torch.randn(16, 1, 1, 6))
    assert_like_eager(module, (x,), use, budget="1GiB", tolerance=0)


@pytest.mark.parametrize("strided", ["weight", "statistics"])
def test_batch_norm_with_a_strided_operand_reruns_to_the_same_bits(strided):
    def run(module, x):
        for weight, statistics in zip(module.weights.unbind(1), module.statistics, strict=True):
            given = (None, None, weight) if strided == "weight" else (*statistics.unbind(1), None)
            x = nn.functional.batch_norm(x * weight[0], *given, training=True).sin()
        return x

    torch.manual_seed(0)
    statistics = [torch.ones(6, 2) for _ in range(4)]
    module = Net(run, weights=nn.Parameter(torch.randn(6, 4)), statistics=statistics)
    assert_like_eager(module, (images(),), budget="min", tolerance=0)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("affine", [False, True])
def test_batch_norm_under_autocast_reruns_to_the_same_bits(layout, affine):
    module = convnet(lambda: nn.BatchNorm2d(6, affine=affine), nn.SiLU).to(memory_format=layout)
    use = torch.autocast("cpu")(train_step)
    plan = assert_like_eager(module, (images(layout),), use, budget="min", tolerance=0).plan
    assert any("batch_norm" in node.name for node in recomputed(plan))


def test_the_gradient_of_a_slice_is_added_in_its_place():
    class Slices(nn.Linear):
        def forward(self, x):
            h = super().forward(x)
            return h[0] * h[-1] + h[1::2].sum(0) * h[:, -3:].square().sum() + h.sum(0)

    plan = assert_like_eager(Slices(32, 32), (rows(),), budget="1GiB", tolerance=0).plan
    names = [node.name for node in plan.graph_module.graph.nodes]
    assert sum(name.startswith(("select_backward", "slice_backward")) for name in names) <= 1


def test_a_large_convolutions_backward_goes_in_two_parts():
    module, x = nn.Conv2d(32, 16, 3, padding=1), torch.randn(4, 32, 96, 96, requires_grad=True)
    planned = assert_like_eager(module, (x,), budget="100%", tolerance=0)
    assert step_peak(planned, x) < 0.9 * step_peak(module, x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_two_parts_give_a_convolutions_bits(kind, layout, dtype, monkeypatch):
    monkeypatch.setattr("checkmate_py.ir.kernels._WORTH_TWO_CALLS", 0)
    torch.manual_seed(0)
    module = nn.Sequential(kind(6, 5, 3, 2), nn.MaxPool2d(3, 2, 1), nn.Dropout(0.3))
    x = awkward((3, 6, 17, 19), dtype).contiguous(memory_format=layout)
    module = module.to(dtype).to(memory_format=layout)
    assert_like_eager(module, (x.requires_grad_(),), budget="1GiB", tolerance=0)


def cuda_calls(forward, *shapes):
    """What forward records on fake CUDA tensors, which need no GPU."""
    recorder = Recorder(Shapes(()))
    recorder.abstract = True
    with _torch.undisturbed(), recorder.fake_mode, recorder, torch.no_grad():
        forward(*(torch.empty(shape, device="cuda", dtype=torch.float16) for shape in shapes))
    return recorder.calls[len(shapes) :]


def draws(call):
    return operators.is_random(call.op, call.args, call.kwargs)


def test_fused_cuda_dropout_is_replayed():
    (call,) = cuda_calls(lambda x: nn.functional.dropout(x, 0.1), (64, 64))
    assert call.name == "native_dropout" and draws(call) and operators.repeats_exactly(call)
    assert call.outputs[1].buffer.layout.dtype is torch.bool


@pytest.mark.parametrize("rate", [0.0, 0.1])
@pytest.mark.parametrize("kind", ["flash", "efficient", "cudnn"])
def test_fused_cuda_attention_is_rerun_unless_it_drops_out(kind, rate):
    op = getattr(torch.ops.aten, f"_scaled_dot_product_{kind}_attention").default
    more = () if kind == "flash" else (None, True)
    (call,) = cuda_calls(lambda x: op(x, x, x, *more, rate), (2, 4, 128, 64))
    assert draws(call) == bool(rate) and operators.repeats_exactly(call) != bool(rate)


def test_atomic_cuda_operators_are_never_rerun():
    calls = cuda_calls(lambda x: x.index_add(0, x[0].long(), x).cumsum(0).sin(), (8, 8))
    verdicts = {call.name: operators.repeats_exactly(call) for call in calls}
    assert verdicts == {"_to_copy": True, "index_add": False, "cumsum": False, "sin": True}


def test_cuda_blocks_are_counted_as_the_allocator_may_give_them():
    sizes = [block_bytes(size, torch.device("cuda")) for size in (0, 1, 513, 2**20, 2**20 + 1)]
    assert sizes == [0, 512, 1024, 2**20, 2**21 + 512]


def test_a_slice_of_a_whole_free_axis_leaves_the_step_as_it_is_at_fixed_sizes():
    def forward(first, second, x):
        return second(first(x).tanh()[:, 0:]).square().sum()

    torch.manual_seed(0)
    module, structures = Function(forward, nn.Linear(4, 4), nn.Linear(4, 4)), set()
    planned = solve(module, "1GiB", mode="graph")
    for length in 5, 6:
        x, weights = torch.randn(2, length, 4), list(module.parameters())
        got, want = (torch.autograd.grad(each(x), weights) for each in (planned, module))
        assert all(map(torch.equal, got, want))
        structures.add(planned.plan.solution.prepared.structure)
    assert planned.plan.solution.sizes.symbols and len(structures) == 1
