"""Rules that give an operator's integer and boolean arguments values on which to measure it.

They must be valid, since a kernel that rejects them on CUDA does so by killing the context. Where
time or workspace depends on values, they are those of a real batch or worse: indices are spread
out, sets have no repeats, and masks select all that they may.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .step import leaves

_CHUNK = 2**16  # elements filled at once, so that filling takes no memory to speak of
_STRIDE = 1_000_003  # a prime, so that its multiples visit every index before they repeat one

Arguments = dict[str, Any]
Rule = Callable[[Arguments], None]


def assign(tensor: Any, values: Callable[[Tensor], Tensor]) -> None:
    """Give each element a value from its place in the storage, so that expanded ones work too."""
    if not isinstance(tensor, Tensor) or not tensor.numel():
        return
    flat = tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.element_size()], [1], 0)
    for start in range(0, len(flat), _CHUNK):
        part = flat[start : start + _CHUNK]
        part.copy_(values(torch.arange(start, start + len(part), device=tensor.device)))


def _spread(tensor: Any, limit: int) -> None:
    assign(tensor, lambda place: place * _STRIDE % max(limit, 1))


def _lengths(tensor: Any, total: int) -> None:
    """Each row sums to `total`."""
    if isinstance(tensor, Tensor) and tensor.numel():
        count = tensor.shape[-1] if tensor.dim() else 1
        ends = torch.arange(count + 1, device=tensor.device) * total // count
        tensor.copy_(ends.diff().view(tensor.shape[-1:]))


def _size(tensor: Tensor, dim: int) -> int:
    return tensor.shape[dim] if tensor.dim() else 1


def _along_dim(given: Arguments) -> None:
    _spread(given["index"], _size(given["self"], given["dim"]))


def _advanced_index(given: Arguments) -> None:
    dim = 0
    for index in given["indices"]:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if is_mask:
            _select_for(index, given.get("values"), given["self"].shape[dim + index.dim() :])
        elif index is not None:
            _spread(index, given["self"].shape[dim])
        dim += index.dim() if is_mask else 1


def _select_for(mask: Tensor, values: Tensor | None, trailing: torch.Size) -> None:
    """`x[mask] = values` needs one row of `values` for each true, unless it has one for all."""
    has_rows = values is not None and values.dim() > len(trailing)
    rows = values.shape[-len(trailing) - 1] if has_rows else 1  # type: ignore[union-attr]
    assign(mask, lambda place: place < rows if rows != 1 else place >= 0)


def _select_at_most(mask: Tensor, shape: torch.Size, count: int) -> None:
    stored = math.prod(size for size, step in zip(mask.shape, mask.stride(), strict=True) if step)
    repeats = math.prod(torch.broadcast_shapes(mask.shape, shape)) // max(stored, 1)
    assign(mask, lambda place: place < count // max(repeats, 1))


def distinct(given: Arguments) -> None:
    for tensor in leaves(given):
        if isinstance(tensor, Tensor) and tensor.dtype is not torch.bool:
            assign(tensor, lambda place: place)


def _divisors(given: Arguments) -> None:
    other = given.get("other")
    if isinstance(other, Tensor) and not other.dtype.is_floating_point:
        assign(other, torch.ones_like)


def _bags(given: Arguments) -> None:
    """The workspace of a bag's backward grows with the number of bags that are not empty."""
    indices, offsets = given["indices"], given.get("offsets", ())
    rows = given.get("num_weights") or len(given["weight"])
    bags = len(given["grad"]) if "grad" in given else len(offsets) - given["include_last_offset"]
    count = len(indices)

    def start(bag: Tensor) -> Tensor:
        return -(-bag * count // max(bags, 1))

    _spread(indices, rows)
    _spread(given.get("maximum_indices"), rows)
    assign(offsets, start)
    assign(given.get("offset2bag"), lambda place: place * bags // max(count, 1))
    assign(given.get("bag_size"), lambda bag: start(bag + 1) - start(bag))


def _sequences(given: Arguments) -> None:
    """Packed attention: sequences follow one another, and none is longer than the stated most."""
    for starts, longest, tokens in _packings(given):
        assign(starts, lambda place, a=longest, b=tokens: (place * a).clamp(max=b))  # type: ignore[misc]


def _packings(given: Arguments) -> Iterator[tuple[Tensor, int, int]]:
    for side, tensor in ("q", given["query"]), ("k", given["key"]):
        starts = given.get(f"cum_seq_{side}", given.get(f"cu_seqlens_{side}"))
        longest = given.get(f"max_{side}", given.get(f"max_seqlen_{side}"))
        if starts is not None and starts.dim() == 1 and longest:
            yield starts, longest, tensor.shape[-3]


def _segments(given: Arguments) -> None:
    total = given["data"].shape[given["axis"]]
    _lengths(given["lengths"], total)
    if (offsets := given["offsets"]) is not None:
        count = offsets.shape[-1]
        assign(offsets, lambda place: place % count * total // max(count - 1, 1))


def _pivots(given: Arguments) -> None:
    """LAPACK counts from one."""
    assign(given.get("pivots", given.get("LU_pivots")), torch.ones_like)


def _for_each(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


# By the operator's name without its outer underscores. Zero is a valid index for all the rest.
RULES: dict[str, Rule] = {
    **_for_each("gather index_add index_copy index_fill index_reduce index_select", _along_dim),
    **_for_each("scatter scatter_add scatter_reduce", _along_dim),
    **_for_each("index index_put index_put_impl unsafe_index unsafe_index_put", _advanced_index),
    **_for_each("put take", lambda given: _spread(given["index"], given["self"].numel())),
    **_for_each("div floor_divide fmod remainder", _divisors),
    **_for_each("embedding_bag embedding_bag_forward_only embedding_bag_backward", _bags),
    **_for_each("embedding_bag_dense_backward embedding_bag_per_sample_weights_backward", _bags),
    **_for_each("flash_attention_forward flash_attention_backward", _sequences),
    **_for_each("efficient_attention_forward efficient_attention_backward", _sequences),
    **_for_each("cudnn_attention_forward cudnn_attention_backward", _sequences),
    **_for_each("segment_reduce segment_reduce_backward", _segments),
    **_for_each("linalg_ldl_solve linalg_lu_solve lu_unpack", _pivots),
    "assert_async": lambda given: assign(given["self"], torch.ones_like),
    "embedding": lambda given: _spread(given["indices"], len(given["weight"])),
    "embedding_dense_backward": lambda given: _spread(given["indices"], given["num_weights"]),
    "embedding_renorm": lambda given: _spread(given["indices"], len(given["self"])),
    "isin": distinct,
    "masked_scatter": lambda given: _select_at_most(
        given["mask"], given["self"].shape, given["source"].numel()
    ),
    "masked_scatter_backward": lambda given: _select_at_most(
        given["mask"], given["grad_output"].shape, math.prod(given["sizes"])
    ),
    "repeat_interleave": lambda given: _lengths(given["repeats"], given["output_size"]),
}
