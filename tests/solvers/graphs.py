"""Seeded problems for the solvers' tests."""

import random
from dataclasses import replace

from checkmate_py.solvers import Operator, Problem


def training_problem(layers: int, seed: int = 0) -> Problem:
    """A residual network of convolution, normalization and in-place ReLU, with its backward."""
    rng = random.Random(seed)
    operators: list[Operator] = []
    sizes: list[int] = []

    def add(name, cost, inputs, output_sizes, **options):
        outputs = tuple(range(len(sizes), len(sizes) + len(output_sizes)))
        sizes.extend(output_sizes)
        operators.append(Operator(name, cost, tuple(inputs), outputs, **options))
        return outputs

    (x,) = add("embed", 500, (), [4096])
    saved = []
    for _ in range(layers):
        size, cost = 4096 * rng.choice((1, 2, 4)), rng.randint(2000, 9000)
        (conv,) = add("conv", cost, [x], [size], workspace=size // 2)
        norm, statistics = add("norm", size // 8, [conv], [size, 16])
        (relu,) = add("relu", size // 16, [norm], [size], overwrites=(norm,))
        (back,) = add("project", cost, [relu], [4096])
        saved.append((x, conv, statistics, relu, size, cost))
        (x,) = add("add", 300, [x, back], [4096], overwrites=(back,))
    (loss,) = add("loss", 100, [x], [4])
    backward_start, results = len(operators), {loss}
    once = {"rerunnable": False}
    (gradient,) = add("boundary", 0, [loss], [4], **once)
    (gradient,) = add("loss'", 100, [gradient, x], [4096], **once)
    for x, conv, statistics, relu, size, cost in reversed(saved):
        inner, first = add("project'", 2 * cost, [gradient, relu], [size, 64], **once)
        (inner,) = add("relu'", size // 16, [inner, relu], [size], **once)
        (inner,) = add("norm'", size // 4, [inner, conv, statistics], [size], **once)
        inner, second = add("conv'", 2 * cost, [inner, x], [4096, 64], workspace=size, **once)
        (gradient,) = add("add'", 300, [gradient, inner], [4096], **once)
        results |= {first, second}
    return Problem(tuple(operators), tuple(sizes), frozenset(results), backward_start)


def random_problem(seed: int, length: int = 7, size_unit: int = 1, cost_spread: int = 1) -> Problem:
    """A small graph with every feature of `Operator`, zero sizes and zero costs included."""
    rng = random.Random(seed)
    operators: list[Operator] = []
    sizes: list[int] = []
    for index in range(length):
        inputs = set(operators[-1].outputs[:1]) if operators and rng.random() < 0.7 else set()
        if sizes and index >= length // 2:
            inputs.add(rng.randrange(min(len(sizes), length - index + 1)))
        count = rng.choice((1, 1, 1, 1, 1, 2, 2, 0))
        outputs = tuple(range(len(sizes), len(sizes) + count))
        sizes += [rng.randint(0, 9) * size_unit + rng.randrange(min(size_unit, 3)) for _ in outputs]
        operators.append(
            Operator(
                f"op{index}",
                cost=rng.randint(0, 9) * rng.choice((1, cost_spread)),
                inputs=tuple(sorted(inputs)),
                outputs=outputs,
                workspace=rng.choice((0, 0, 3, 8)) * size_unit,
                rerunnable=rng.random() < 0.9,
                overwrites=tuple(b for b in sorted(inputs) if rng.random() < 0.2),
            )
        )
    results = frozenset(b for b in range(len(sizes)) if rng.random() < 0.1)
    return Problem(tuple(operators), tuple(sizes), results)


def live_problem(seed: int, layers: int = 4) -> Problem:
    """A small step as live mode poses it: markers in forward, and no reruns before backward."""
    rng = random.Random(seed)
    operators: list[Operator] = []
    sizes: list[int] = []

    def add(cost, inputs, output_sizes, **options):
        outputs = tuple(range(len(sizes), len(sizes) + len(output_sizes)))
        sizes.extend(output_sizes)
        operators.append(Operator(f"op{len(operators)}", cost, tuple(inputs), outputs, **options))
        return outputs

    def some(buffers, chance):
        return tuple(buffer for buffer in buffers if rng.random() < chance)

    for _ in range(layers):
        inputs = sorted({*range(len(sizes))[-1:], *some(range(len(sizes)), 0.1)})
        made = [rng.randint(1, 9) for _ in range(rng.choice((1, 1, 2)))]
        add(rng.randint(1, 9), inputs, made, workspace=rng.choice((0, 0, 6)))
        if rng.random() < 0.5:
            add(0, [rng.randrange(len(sizes))], [], rerunnable=False)
    start, saved, gradient = len(operators), range(len(sizes)), ()
    for layer in reversed([operator for operator in operators if operator.outputs]):
        inputs = sorted({*gradient, *some(layer.outputs, 0.8), *some(saved, 0.1)})
        made = [rng.randint(1, 9)] if rng.random() < 0.6 else []
        options = {"workspace": rng.choice((0, 0, 9)), "overwrites": some(inputs, 0.7)}
        gradient = add(rng.randint(1, 9), inputs, made, rerunnable=False, **options)
    return Problem(tuple(operators), tuple(sizes), frozenset(gradient), start, rerun_start=start)


def with_markers(problem: Problem, count: int = 2) -> Problem:
    """`problem` with no reruns in forward, where `count` markers follow each operator."""
    operators = []
    for operator in problem.operators[: problem.backward_start]:
        operators += [operator, *[Operator("marker", 0, operator.inputs, (), 0, False)] * count]
    start = len(operators)
    operators += problem.operators[problem.backward_start :]
    return replace(problem, operators=tuple(operators), backward_start=start, rerun_start=start)
