"""Give eager's formulas back where torch takes another branch for a tensor that is traced.

Under a dispatch mode, torch avoids whatever reads a tensor's values or assumes that no gradient is
wanted (`isTensorSubclassLike` in its source). Most such branches compute the same bits. These do
not, so capture would record arithmetic that eager never does.

Torch changes its formulas between releases. So before one of ours is used, an example is run in
eager and as if traced. Ours is used if it gives eager's bits, or else torch's traced one if that
does. If neither does, the step is refused.
"""

import contextlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _torch
from ..ir import agreement, leaves, operators
from ..ir.agreement import sample

aten = _torch.aten

Gradients = tuple[Any, ...]
Saved = Callable[[str], Any]
Mend = Callable[..., Gradients]
T = TypeVar("T")

# These want eigenvalues or singular values, and find the vectors only for the sake of a gradient.
SPECTRA = {
    "cond", "eigvals", "eigvalsh", "matrix_norm", "matrix_rank", "norm", "nuclear_norm", "svdvals",
}  # fmt: skip
_LOGITS_OPERANDS = "self", "target", "weight", "pos_weight"
_MEAN = 1  # as torch numbers the reductions of a loss


@torch.library.custom_op("checkmate_py::sum_selected", mutates_args=())
def sum_selected(values: Tensor, mask: Tensor) -> Tensor:
    """Zeros in place of the other values would change the order of the additions."""
    return values.masked_select(mask).sum()


@sum_selected.register_fake
def _(values: Tensor, mask: Tensor) -> Tensor:
    return values.new_empty(())


def eager_forward(func: Any, args: Any, kwargs: Any) -> contextlib.AbstractContextManager[Any]:
    """The context in which to trace a call of one of torch's functions."""
    name = getattr(func, "__name__", "").partition(".")[0].removeprefix("linalg_")
    if name in ("cross_entropy", "cross_entropy_loss"):
        weight = args[2] if len(args) > 2 else kwargs.get("weight")
        smoothing = args[-1] if len(args) > 5 else kwargs.get("label_smoothing")
        if weight is not None and smoothing and _needs_sum_of_class_weights(weight.dtype):
            return _SumOfClassWeights()
    if name in SPECTRA:
        tensors = (leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor))
        if not (torch.is_grad_enabled() and any(each.requires_grad for each in tensors)):
            return _NoVectors()
    return contextlib.nullcontext()


class _AsIfTraced(_torch.TorchDispatchMode):
    """Under any mode, torch takes the branches that it takes for a traced tensor."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return op(*args, **kwargs or {})


def _first_to_agree(
    what: str, plain: Callable[[], Any], ours: Mapping[T, Callable[[], Any]]
) -> T | None:
    """The key of the first of `ours` to give an example eager's bits, or None if torch's own traced
    formula does. `plain` computes the example with torch's formula."""
    eager = plain()
    with _AsIfTraced():
        for key, compute in (*ours.items(), (None, plain)):
            if agreement.same_bits(eager, compute()):
                return key
    raise agreement.refusal(what)


def _needs_mode(what: str, plain: Callable[[], Any], mode: _torch.TorchDispatchMode) -> bool:
    def ours() -> Any:
        with mode:
            return plain()

    return bool(_first_to_agree(what, plain, {True: ours}))


_SPECTRUM_OF = {
    aten._linalg_svd.default: "svdvals",
    aten._linalg_eigh.default: "eigvalsh",
    aten.linalg_eig.default: "eigvals",
}


class _NoVectors(_torch.TorchDispatchMode):
    """Has a decomposition find only its values, as eager does if no gradient is wanted."""

    def __init__(self, is_example: bool = False) -> None:
        super().__init__()
        self._is_example = is_example

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _SPECTRUM_OF.get(op)
        if name is None or not (self._is_example or _needs_no_vectors(name, args[0].dtype)):
            return op(*args, **kwargs)
        if name == "svdvals":
            return op(args[0], False, False, **kwargs)
        if name == "eigvalsh":
            return op(args[0], operators.argument(op, args, kwargs, "UPLO"), False)
        values = aten._linalg_eigvals.default(*args)
        return values, values.new_empty(0)


@agreement.check
def _needs_no_vectors(name: str, dtype: torch.dtype) -> bool:
    matrices = sample(dtype, 4, 9, 9)

    def plain() -> list[Tensor]:
        return [getattr(torch.linalg, name)(matrices)]

    return _needs_mode(f"linalg.{name}", plain, _NoVectors(is_example=True))


class _SumOfClassWeights(_torch.TorchDispatchMode):
    """Sums cross-entropy's class weights in eager's order. With label smoothing, the mean divides
    by the weights of the targets that are not ignored."""

    weights: Tensor | None = None
    ignored: Tensor | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is aten.sum.default and args[0] is self.weights and self.ignored is not None:
            return sum_selected(args[0], ~self.ignored)
        result = op(*args, **kwargs or {})
        if op is aten.gather.default:
            self.weights = result
        elif op is aten.masked_fill_.Scalar and args[0] is self.weights:
            self.ignored = args[1]
        return result


@agreement.check
def _needs_sum_of_class_weights(dtype: torch.dtype) -> bool:
    logits, targets = sample(dtype, 63, 9), sample(dtype, 63, 9, seed=1).argmax(1)
    targets[::3] = -100

    def plain() -> list[Tensor]:
        weights = sample(dtype, 12, 9).abs()
        return [F.cross_entropy(logits, targets, each, label_smoothing=0.5) for each in weights]

    what = "cross-entropy with class weights and label smoothing"
    return _needs_mode(what, plain, _SumOfClassWeights())


def nodes_behind(roots: Iterable[Any], ends: Container[Any] = ()) -> list[Any]:
    """The nodes of an autograd graph up to `ends`, in an order that depends only on its form."""
    found = list(dict.fromkeys(each for each in roots if each is not None))
    seen = {None, *found}
    for node in (each for each in found if each not in ends):
        for following, _ in node.next_functions:
            if following not in seen:
                seen.add(following)
                found.append(following)
    return found


class _Formula(NamedTuple):
    """Eager's gradients for one kind of autograd node.

    Attributes:
        mends: Each gives them as some release does, from what the node saved, the gradient that
            came, and the traced ones.
        case: All that an example must share with the node, from what it saved.
        example: From the gradient's dtype and the `case`, some such calls as (result, *inputs).
    """

    mends: tuple[Mend, ...]
    case: Callable[[Saved], tuple[Any, ...]]
    example: Callable[..., Iterable[tuple[Tensor, ...]]]


@contextlib.contextmanager
def eager_backward(nodes: Iterable[Any]) -> Iterator[None]:
    """While this lasts, these autograd nodes give the gradients that eager's give."""
    with contextlib.ExitStack() as stack:
        for node in nodes:
            if formula := _BACKWARDS.get(node.name()):
                stack.enter_context(node.register_hook(partial(_mended_if_right, formula, node)))
        yield


def _mended_if_right(formula: _Formula, node: Any, traced: Gradients, given: Gradients) -> Any:
    if given[0] is None or all(each is None for each in traced):
        return None
    unpacked: dict[str, Any] = {}  # in a live step, each unpacking may be a rerun

    def saved(name: str) -> Any:
        if name not in unpacked:
            unpacked[name] = _saved(node, name)
        return unpacked[name]

    case = given[0].dtype, *formula.case(saved)
    mend = _mend_for(formula, node.name(), torch.is_grad_enabled(), *case)
    return None if mend is None else _mended(mend, saved, traced, given)


def _mended(mend: Mend, saved: Saved, traced: Gradients, given: Gradients) -> Gradients:
    pairs = zip(mend(saved, given[0], *traced), traced, strict=True)
    return tuple(None if old is None else new.to(old.dtype) for new, old in pairs)


@agreement.check
def _mend_for(formula: _Formula, name: str, create_graph: bool, *case: Any) -> Mend | None:
    def gradients(mend: Mend | None) -> list[Tensor]:
        found: list[Tensor] = []
        for result, *inputs in formula.example(*case):
            with contextlib.ExitStack() as stack:
                for node in nodes_behind([result.grad_fn]):
                    if mend is not None and node.name() == name:
                        hook = partial(_mended, mend, partial(_saved, node))
                        stack.enter_context(node.register_hook(hook))
                given = sample(result.dtype, *result.shape)
                for each in given, -given:
                    found += torch.autograd.grad(result, inputs, each, True, create_graph)
        return found

    what = f"the gradient of {name.partition('Backward')[0]}"
    ours = {mend: partial(gradients, mend) for mend in formula.mends}
    return _first_to_agree(what, partial(gradients, None), ours)


def _saved(node: Any, name: str) -> Any:
    value = getattr(node, f"_saved_{name}")
    # A negative dimension comes back as an unsigned number.
    return value - 2**64 if isinstance(value, int) and value >= 2**63 else value


def _product(saved: Saved, gradient: Tensor, traced: Tensor) -> Gradients:
    """Eager divides the product by each factor, unless one is zero. With several it gives zeros,
    unless they are to be differentiated again."""
    x = saved("self").to(gradient.dtype)
    if not x.dim():
        return (traced,)
    zeros = (x == 0).sum()
    quotient = gradient * (saved("result") / _divisor(x)).conj()
    otherwise = traced if torch.is_grad_enabled() else traced.masked_fill(zeros > 1, 0)
    return (_either(zeros == 0, quotient, otherwise),)


def _product_along(saved: Saved, gradient: Tensor, traced: Tensor) -> Gradients:
    x, result = saved("self").to(gradient.dtype), saved("result")
    if not x.dim():
        return (traced,)
    if not saved("keepdim"):
        gradient, result = gradient.unsqueeze(saved("dim")), result.unsqueeze(saved("dim"))
    return (_either((x != 0).all(), gradient * (result / _divisor(x)).conj(), traced),)


def _as_traced(saved: Saved, gradient: Tensor, *traced: Any) -> Gradients:
    return traced


def _running_product(saved: Saved, gradient: Tensor, traced: Tensor) -> Gradients:
    """Eager divides by each factor before a row's first zero, and gives zeros after that one.
    Torch 2.11 traces a slower formula, and later releases trace this."""
    x, dim, result = saved("self").conj(), saved("dim"), saved("result").conj()
    if x.numel() <= 1 or x.shape[dim] == 1:
        return (traced,)
    gradient, zeros = gradient.to(x.dtype), (x == 0).cumsum(dim)
    terms = (result * gradient).masked_fill(zeros > 0, 0)
    before = terms.flip(dim).cumsum(dim).flip(dim) / _divisor(x)
    if torch.is_grad_enabled():
        return (_either((x != 0).all(), before, traced),)
    is_first = (x == 0) & (zeros == 1)
    place = (zeros == 1).max(dim, keepdim=True).indices
    head = result.gather(dim, (place - 1).relu()).masked_fill(place == 0, 1)
    tails = x.masked_fill((zeros != 1) | is_first, 1).cumprod(dim)
    at_first = (tails * gradient.masked_fill(zeros != 1, 0)).sum(dim, keepdim=True) * head
    return (torch.where(is_first, at_first, before.masked_fill(zeros > 0, 0)),)


def _divisor(x: Tensor) -> Tensor:
    """A quotient by zero is never chosen, but its derivative would still spread NaN."""
    return x.masked_fill(x == 0, 1) if torch.is_grad_enabled() else x


def _either(condition: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Both are computed, so that the step's memory does not depend on its data."""
    return torch.where(condition, first.to(second.dtype), second)


def _extreme(saved: Saved, gradient: Tensor, traced: Tensor) -> Gradients:
    """The traced form multiplies by the mask, which gives -0.0 or NaN where eager has 0.0."""
    x, result = saved("self"), saved("result")
    mask = (x == result) | (x.isnan() & result.isnan())
    share = gradient / mask.sum()
    if x.is_cuda:  # there eager multiplies too, so as not to wait for the device
        return (traced,)
    return (gradient.new_zeros(x.shape).masked_fill_(mask, share),)


def _filling(saved: Saved, gradient: Tensor, own: Any, value: Any) -> Gradients:
    if value is None:
        return own, None
    total = sum_selected(gradient, saved("mask"))
    return own, total if value.is_complex() else total.real


def _logits(
    slope: Callable[..., Tensor], saved: Saved, gradient: Tensor, own: Any, of_target: Any
) -> Gradients:
    """Eager works in place, and so in the precision of the logits even if the rest are wider."""
    x, target, weight, positive = map(saved, _LOGITS_OPERANDS)
    others = gradient, target, weight, positive
    is_uniform = all(each is None or each.dtype == x.dtype for each in others)
    if own is None or is_uniform or torch.is_grad_enabled():
        return own, of_target
    own = slope(x, target, positive).mul_(gradient)
    if weight is not None:
        own.mul_(weight)
    return own.div_(x.numel()) if saved("reduction") == _MEAN else own, of_target


def _slope_from_one_sigmoid(x: Tensor, target: Tensor, positive: Tensor | None) -> Tensor:
    """As in torch 2.11 and 2.14."""
    if positive is None:
        return x.sigmoid().sub_(target)
    weighted = positive * target
    return weighted.add(1).sub_(target).mul_(x.sigmoid()).sub_(weighted)


def _slope_from_two_sigmoids(x: Tensor, target: Tensor, positive: Tensor | None) -> Tensor:
    """As in torch 2.16."""
    missed = x.neg().sigmoid_().mul_(target)
    if positive is not None:
        missed = missed * positive
    return x.sigmoid().mul_(1 - target).sub_(missed)


def _dtypes(*names: str) -> Callable[[Saved], tuple[Any, ...]]:
    return lambda saved: tuple(getattr(saved(name), "dtype", None) for name in names)


def _products(axis: tuple[int, ...], wide: torch.dtype, dtype: torch.dtype) -> Iterator[Any]:
    for zeros in 0, 1, 3:
        x = sample(dtype, 4, 9) / 4 + 1
        x[0, :zeros] = 0
        yield x.requires_grad_().prod(*axis, dtype=sample(wide).dtype), x


def _running_case(saved: Saved) -> tuple[Any, ...]:
    return saved("self").dtype, torch.is_grad_enabled()


def _running_products(wide: torch.dtype, dtype: torch.dtype, create_graph: bool) -> Iterator[Any]:
    """With a zero among its factors, a gradient that is to be differentiated again may round
    otherwise than eager's, and in torch 2.11 eager fails if the result has another dtype."""
    for zeros in (0,) if create_graph or wide != dtype else (0, 1, 3):
        x = sample(dtype, 4, 9) / 4 + 1
        x[0, :zeros] = x[1, 3 : 3 + zeros] = 0
        yield x.requires_grad_().cumprod(1, dtype=sample(wide).dtype), x


def _extremes(extreme: Callable[[Tensor], Tensor], _: Any, dtype: torch.dtype) -> Iterator[Any]:
    for ties in 1, 3, 7:
        x = sample(dtype, 9).repeat(ties).requires_grad_()
        yield extreme(x), x


def _fillings(dtype: torch.dtype) -> Iterator[Any]:
    for length in range(60, 68):
        x, value = sample(dtype, length).requires_grad_(), sample(dtype).requires_grad_()
        yield x.masked_fill(sample(torch.float32, length, seed=1) > 0, value), x, value


def _logits_case(saved: Saved) -> tuple[Any, ...]:
    return saved("reduction"), *_dtypes(*_LOGITS_OPERANDS)(saved)


def _losses(_: Any, reduction: int, dtype: torch.dtype, *others: Any) -> Iterator[Any]:
    x = sample(dtype, 63, 9).requires_grad_()
    target, weight, positive = (
        None if each is None else sample(torch.float64, 63, 9, seed=seed).sigmoid().to(each)
        for seed, each in enumerate(others, 1)
    )
    yield aten.binary_cross_entropy_with_logits.default(x, target, weight, positive, reduction), x


_OF_INPUT = _dtypes("self")
_LOGITS = partial(_logits, _slope_from_one_sigmoid), partial(_logits, _slope_from_two_sigmoids)
_BACKWARDS = {
    "BinaryCrossEntropyWithLogitsBackward0": _Formula(_LOGITS, _logits_case, _losses),
    "CumprodBackward0": _Formula((_as_traced, _running_product), _running_case, _running_products),
    "MaskedFillBackward1": _Formula((_filling,), _dtypes(), _fillings),
    "MaxBackward1": _Formula((_extreme,), _OF_INPUT, partial(_extremes, torch.max)),
    "MedianBackward0": _Formula((_extreme,), _OF_INPUT, partial(_extremes, torch.median)),
    "MinBackward1": _Formula((_extreme,), _OF_INPUT, partial(_extremes, torch.min)),
    "NanmedianBackward0": _Formula((_extreme,), _OF_INPUT, partial(_extremes, torch.nanmedian)),
    "ProdBackward0": _Formula((_product,), _OF_INPUT, partial(_products, ())),
    "ProdBackward1": _Formula((_product_along,), _OF_INPUT, partial(_products, (1,))),
}
