"""Find a data set's longest examples, where that runs none of the user's code, and cut a batch."""

import sys
from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

_MOST_ROWS = 2**22
_ROWS_AT_ONCE = 2**14


def longest_rows(dataset: Any, count: int) -> list[int] | None:
    """A batch is padded column by column, so these have each column's longest too. A text is as
    long as its characters. None if the lengths are not known."""
    lengths = _lengths(dataset)
    if lengths is None or not lengths.size:
        return None
    by_total = np.argsort(-lengths.sum(axis=1), kind="stable")
    rows = by_total[:1], by_total[lengths[by_total].argmax(axis=0)], by_total[:count]
    return [*dict.fromkeys(np.concatenate(rows).tolist())][:count]


def _lengths(dataset: Any) -> np.ndarray | None:
    """A row for each example, and a column for each of its fields."""
    if type(dataset) is Subset:
        whole = _lengths(dataset.dataset)
        return None if whole is None else whole[list(dataset.indices)]
    arrow = getattr(sys.modules.get("datasets"), "Dataset", ())
    if not isinstance(dataset, (list, tuple, arrow)) or not 0 < len(dataset) <= _MOST_ROWS:
        return None
    if not isinstance(dataset, list | tuple):
        return _of_arrow(dataset)
    if not all(isinstance(each, Mapping) for each in dataset):
        return None
    return np.array([[_length(row.get(name)) for name in dataset[0]] for row in dataset])


def _length(value: Any) -> int:
    if isinstance(value, Tensor | np.ndarray):
        return int(np.prod(value.shape))
    return len(value) if isinstance(value, Sized) else 1


def _of_arrow(dataset: Any) -> np.ndarray | None:
    import pyarrow.compute

    def lengths(column: Any) -> np.ndarray:
        kind, types = column.type, pyarrow.types
        if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
            return pyarrow.compute.list_value_length(column).fill_null(0).to_numpy()
        if types.is_string(kind) or types.is_large_string(kind):
            return pyarrow.compute.utf8_length(column).fill_null(0).to_numpy()
        return np.ones(len(column), int)

    if dataset.format["type"] == "custom" or not dataset.column_names:  # it has a transform
        return None
    tables = dataset.with_format("arrow").iter(_ROWS_AT_ONCE)
    return np.concatenate([np.stack([*map(lengths, each.columns)], axis=1) for each in tables])


def _holds_tokens(value: Any) -> bool:
    return torch.is_tensor(value) and value.dim() > 1 and not value.is_floating_point()


def tokens_shape(batch: Mapping[str, Any]) -> tuple[int, int] | None:
    """The rows and the length of its longest sequences, if it has any."""
    shapes = [(len(each), each.shape[-1]) for each in batch.values() if _holds_tokens(each)]
    return max(shapes, key=lambda each: each[1], default=None)


def cut(batch: Mapping[str, Any], length: int) -> dict[str, Any]:
    return {
        name: each[..., :length].contiguous() if _holds_tokens(each) else each
        for name, each in batch.items()
    }
