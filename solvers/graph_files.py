"""Read a graph from JSON in networkx's node-link form."""

import json
import os
from collections import Counter
from collections.abc import Hashable
from decimal import Decimal
from typing import Any

from ..budget import bounded
from ..errors import InputError
from ..files import read_bounded
from .graphs import Graph, Link, Node, build, check_size

MAX_FILE_BYTES = 2**28


def read_graph(path: str | os.PathLike[str]) -> Graph:
    """Read a graph in networkx's node-link JSON, for `solve`.

    The result's `.problem` is a `Problem` whose operator i is the node `.ids[i]`.

    Other spellings are accepted: `edges` for `links`, `name` for `id`, "0" and "1" for `source` and
    `target`, and `cost_cpu` and `cost_ram`, or `duration` and `out_cost`, for `cost` and `size`.

    Raises:
        InputError: The file has a fault. The message is one line, and names the file.
    """
    try:
        return _interpret(_load(path))
    except InputError as error:
        raise InputError(f"{os.fspath(path)}: {error}") from error.__cause__


def _load(path: str | os.PathLike[str]) -> Any:
    content = read_bounded(path, MAX_FILE_BYTES)
    try:
        # Decimals keep every digit of a whole number that is written as 1.125899906842624e15.
        return json.loads(
            content,
            parse_float=bounded(Decimal),
            parse_int=bounded(int),
            object_pairs_hook=_without_repeats,
        )
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise InputError("the file is empty") from error
        at_end = error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated")
        cause = "is cut short" if at_end else "is not valid JSON"
        where = f"line {error.lineno}, column {error.colno}"
        raise InputError(f"the file {cause}: {error.msg.removesuffix(' at')} at {where}") from error
    except InputError:
        raise
    except (ValueError, ArithmeticError, RecursionError) as error:
        raise InputError(f"the file is not valid JSON: {error}") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise InputError(f"an object has the key {key!r} twice")
    return found


def _interpret(data: Any) -> Graph:
    if not isinstance(data, dict):
        raise InputError('the file must hold one object, with "nodes" and "links"')
    if data.get("directed") is False:
        raise InputError('the graph is undirected ("directed" is false)')
    if data.get("links") and data.get("edges") and data["links"] != data["edges"]:
        raise InputError('the file has both "links" and "edges": keep one')
    link_key = (
        "edges" if data.get("edges") or ("edges" in data and "links" not in data) else "links"
    )
    nodes, links = _list(data, "nodes"), _list(data, link_key)
    check_size(len(nodes), len(links))
    id_key = "name" if nodes and _has(nodes[0], "name") and not _has(nodes[0], "id") else "id"
    ends = ("0", "1") if links and _has(links[0], "0") else ("source", "target")
    settings = data.get("graph")
    has_order = isinstance(settings, dict) and settings.get("order") is not None
    named: list[Node] = [(_field(nodes, i, id_key, "nodes"), node) for i, node in enumerate(nodes)]
    pairs: list[Link] = [
        (_field(links, i, ends[0], link_key), _field(links, i, ends[1], link_key))
        for i in range(len(links))
    ]
    order = [_id(node, "order") for node in _list(data["graph"], "order")] if has_order else None
    return build(named, pairs, order)


def _has(item: Any, key: str) -> bool:
    return isinstance(item, dict) and key in item


def _list(data: dict[str, Any], key: str) -> list[Any]:
    if not isinstance(data.get(key), list):
        raise InputError(f'"{key}" must be a list' if key in data else f'there is no "{key}" list')
    return data[key]


def _field(items: list[Any], index: int, key: str, name: str) -> Hashable:
    if not _has(items[index], key):
        raise InputError(f'{name}[{index}] must be an object with "{key}"')
    return _id(items[index][key], f"{name}[{index}]")


def _id(value: Any, where: str, depth: int = 0) -> Hashable:
    if type(value) in (int, str):
        return value
    if isinstance(value, Decimal) and value.adjusted() < 30:
        return int(value) if value == value.to_integral_value() else float(value)
    if isinstance(value, list) and depth < 8:  # how networkx writes a tuple
        return tuple(_id(part, where, depth + 1) for part in value)
    raise InputError(f"{where} has the id {value!r:.40}: an id is a number or a string")
