"""Tell, from a list of operators, whether a call of backward is linear in its gradients."""

from ..ir import Buffer, Call, Ref, leaves

_ZEROS = {"new_zeros", "zeros", "zeros_like"}
# Linear in the first argument. So is each of torch's own backward operators.
_IN_THE_FIRST = {
    "_log_softmax_backward_data", "_softmax_backward_data", "_to_copy", "clone", "cumsum", "div",
    "flip", "gather", "index_select", "mean", "neg", "restride", "sum", "unpool",
}  # fmt: skip
_IN_EITHER = {"bmm", "mm", "mul"}
# Linear in the arguments at these places together, so each must be a gradient or zero.
_IN_ALL = {
    "add": (0, 1), "add_picked": (0, 2), "cat": (0,), "constant_pad_nd": (0, 2), "copy": (0, 1),
    "masked_fill": (0, 2), "scatter": (0, 3), "scatter_add": (0, 3), "stack": (0,), "sub": (0, 1),
    "where": (1, 2), "zero": (0,),
}  # fmt: skip


def makes_zeros(call: Call) -> bool:
    return call.name in _ZEROS or (call.name == "scalar_tensor" and call.args[0] == 0)


def is_linear(call: Call, scaled: set[Buffer], zeros: set[Buffer]) -> bool:
    """`scaled` are the gradients. An operator that is not listed is taken not to be linear."""
    name = call.name.removesuffix("_")

    def is_scaled(leaf: object) -> bool:
        return isinstance(leaf, Ref) and leaf.buffer in scaled

    def is_zero(leaf: object) -> bool:
        return leaf.buffer in zeros if isinstance(leaf, Ref) else leaf == 0

    count = sum(map(is_scaled, call.refs))
    has_options = "rounding_mode" in call.kwargs or "reduce" in call.kwargs
    if getattr(call.op, "namespace", "aten") != "aten" or has_options:
        return False
    if name in _IN_ALL:
        terms = list(leaves([call.args[at] for at in _IN_ALL[name] if at < len(call.args)]))
        return sum(map(is_scaled, terms)) == count and all(
            is_scaled(t) or is_zero(t) for t in terms
        )
    if count != 1 or any(ref.view for ref in call.refs[:1] if call.writes):
        return False
    is_first = is_scaled(call.args[0])
    return name in _IN_EITHER or (
        is_first and (name in _IN_THE_FIRST or name.endswith("_backward"))
    )
