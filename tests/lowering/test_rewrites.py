"""Each rewrite takes effect, and changes no bit."""

import pytest
import torch
from torch import nn

from checkmate_py import _torch, operators
from checkmate_py.capture.recorder import Recorder
from checkmate_py.capture.shapes import Shapes
from checkmate_py.costs.memory import block_bytes
from tests.support import assert_like_eager, mlp, recomputed, rows, solve, step_peak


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
    sizes = plan._prices.buffer_bytes
    drawn = [op.outputs[0] for op in plan._prepared.table.outline if "draw_mask" in op.name]
    assert [sizes[mask] for mask in drawn] == [512 * 32] * 6


def test_an_operator_overwrites_an_input_that_dies():
    module = nn.Sequential(nn.Linear(32, 512), nn.Tanh())
    planned = solve(module, "1GiB", rows())
    assert any(
        node.name == "tanh" and "tanh_" in str(node.target)
        for node in planned.plan.graph_module.graph.nodes
    )
    assert step_peak(planned, rows()) <= step_peak(module, rows())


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
def test_fused_cuda_attention_is_replayed_if_it_drops_out(kind, rate):
    op = getattr(torch.ops.aten, f"_scaled_dot_product_{kind}_attention").default
    more = () if kind == "flash" else (None, True)
    (call,) = cuda_calls(lambda x: op(x, x, x, *more, rate), (2, 4, 128, 64))
    assert draws(call) == bool(rate) and operators.repeats_exactly(call)


def test_atomic_cuda_operators_are_never_rerun():
    calls = cuda_calls(lambda x: x.index_add(0, x[0].long(), x).cumsum(0).sin(), (8, 8))
    verdicts = {call.name: operators.repeats_exactly(call) for call in calls}
    assert verdicts == {"_to_copy": True, "index_add": False, "cumsum": False, "sin": True}


def test_cuda_blocks_are_counted_as_the_allocator_may_give_them():
    sizes = [block_bytes(size, torch.device("cuda")) for size in (0, 1, 513, 2**20, 2**20 + 1)]
    assert sizes == [0, 512, 1024, 2**20, 2**21 + 512]
