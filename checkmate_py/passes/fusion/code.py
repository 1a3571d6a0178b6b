"""Write a group's body as Python, which is all that the process that compiles it is told.

The code defines `inputs(*sizes)`, which makes examples, and `group(*sizes, *tensors)`. Its free
names are those of `fusion/formulas.py`. It holds numbers, operators and quoted options only.
"""

from typing import Any

import sympy
import torch

from ... import _torch
from ...ir import Buffer, Layout, Ref, Step
from . import views


def write(body: Step) -> str:
    symbols = {each: sympy.Symbol(f"n{at}", integer=True) for at, each in enumerate(body.symbols)}
    names: dict[Buffer, str] = {each: f"x{each.source}" for each in body.sources}

    def text(value: Any) -> str:
        if isinstance(value, Ref):
            return tensor(value)
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(text, value))}]"
        if isinstance(value, sympy.Basic):
            return str(_torch.PythonPrinter().doprint(value.xreplace(symbols)))
        if isinstance(value, torch.device):
            return f"torch.device({str(value)!r})"
        return repr(float(value) if isinstance(value, float) else value)

    def tensor(ref: Ref) -> str:
        if ref.layout == ref.buffer.layout:
            return names[ref.buffer]
        recipe = views.recipe(ref.buffer.layout, ref.layout)
        assert recipe is not None
        return f"view({names[ref.buffer]}, {text(ref.layout.shape)}, *{text(recipe)})"

    def placed(layout: Layout) -> str:
        return ", ".join(map(text, layout))

    lines = []
    for call in body.forward:
        is_torchs = isinstance(call.op, _torch.OpOverload)
        function = f"aten.{call.op.__name__}" if is_torchs else call.name
        keywords = (f"{key}={text(value)}" for key, value in call.kwargs.items())
        lines.append(f"made = run({', '.join([function, *map(text, call.args), *keywords])})")
        for buffer, path in call.outputs:
            names[buffer], layout = f"x{len(names)}", buffer.layout
            item = "".join(f"[{index}]" for index in path)
            lines.append(
                f"{names[buffer]} = checked(made{item}, {text(layout.shape)}, {layout.dtype})"
            )
    results = (f"result({tensor(ref)}, {text(ref.layout.stride)})" for ref in body.outputs)
    examples = (f"example({placed(each.layout)})" for each in body.sources)
    sizes = [str(each) for each in symbols.values()]
    parameters = ", ".join([*sizes, *(names[each] for each in body.sources)])
    return "\n".join([
        f"def inputs({', '.join(sizes)}):",
        f"    return [{', '.join(examples)}]",
        f"def group({parameters}):",
        *(f"    {line}" for line in lines),
        f"    return [{', '.join(results)}]",
    ])  # fmt: skip
