import pytest
import torch

import checkmate_py
from checkmate_py.ir import Call, operators
from tests.support import Function, assert_like_eager, mlp, recomputed, rows, solve, step_peak


def cube_named(name):
    @torch.library.custom_op(f"tests::{name}", mutates_args=())
    def cube(x: torch.Tensor) -> torch.Tensor:
        return x.tanh() ** 3

    cube.register_fake(torch.empty_like)
    return cube


def network(cube):
    def forward(layers, x):
        for layer in layers:
            x = layer(x) * cube(x.detach())
        return x.sum()

    return Function(forward, mlp(8))


def cubes_rerun(plan):
    return sum("cube" in node.name for node in recomputed(plan))


@pytest.mark.parametrize("form", ["definition", "packet", "overload"])
def test_a_custom_operator_is_rerun_only_once_it_is_allowed(form):
    cube = cube_named(f"cube_{form}")
    module, packet = network(cube), getattr(torch.ops.tests, f"cube_{form}")
    before = solve(module, "min", rows()).plan
    checkmate_py.allow_rerun(
        {"definition": cube, "packet": packet, "overload": packet.default}[form]
    )
    planned = assert_like_eager(module, (rows(),), budget="min", tolerance=0)
    assert cubes_rerun(before) == 0 < cubes_rerun(planned.plan)
    assert step_peak(planned, rows()) <= planned.plan.peak_bytes < before.peak_bytes


def test_only_an_operator_can_be_allowed():
    with pytest.raises(checkmate_py.InputError, match="custom_op"):
        checkmate_py.allow_rerun(lambda x: x)


def test_a_function_with_no_description_is_never_rerun_or_dropped():
    call = Call(lambda: None, ())
    assert not operators.repeats_exactly(call) and operators.has_effect(call)


def test_an_allowed_operator_that_draws_without_saying_so_is_refused():
    @torch.library.custom_op("tests::noise", mutates_args=())
    def noise(x: torch.Tensor) -> torch.Tensor:
        return torch.rand_like(x)

    noise.register_fake(torch.empty_like)
    assert_like_eager(network(noise), (rows(),), budget="min", tolerance=0)
    checkmate_py.allow_rerun(noise)
    with pytest.raises(checkmate_py.UnsupportedError, match="draws random numbers"):
        solve(network(noise), "min", rows())
