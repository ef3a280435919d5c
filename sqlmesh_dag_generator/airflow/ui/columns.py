"""The lineage of one column across models, in layers for the page to draw."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from sqlmesh_dag_generator.common.formatting import unquoted

#: On each side. A drawing with more would help nobody.
MOST_COLUMNS = 100

#: A model's quoted name, and one of its columns. `*` stands for columns that are not known.
Node = tuple[str, str]


def column_lineage(details: Mapping[str, Any], start: Node) -> dict[str, Any]:
    """Upstream layers are negative. An edge leads from a column to one that is made of it."""
    readers: dict[Node, list[Node]] = defaultdict(list)
    unknown_readers: dict[str, list[Node]] = defaultdict(list)
    for name, model in details.items():
        for column, inputs in model["columns"]["lineage"].items():
            for node in _nodes(inputs):
                readers[node].append((name, column))
        for parent in model["parents"] if model["columns"]["why_unknown"] else ():
            unknown_readers[parent].append((name, "*"))

    def upstream(node: Node) -> list[Node]:
        if not (model := details.get(node[0])):
            return []
        if (inputs := model["columns"]["lineage"].get(node[1])) is not None:
            return _nodes(inputs)
        return [(parent, "*") for parent in model["parents"]] if node[1] != "*" else []

    def downstream(node: Node) -> list[Node]:
        if node[1] == "*":
            return []
        return [*readers[node], *readers[node[0], "*"], *unknown_readers[node[0]]]

    above, upper, is_cut_above = _walk(start, upstream)
    below, lower, is_cut_below = _walk(start, downstream)
    layers = {**{node: -layer for node, layer in above.items()}, **below}
    numbers = {node: number for number, node in enumerate(layers)}
    edges = {*((b, a) for a, b in upper), *lower}
    return {
        "nodes": [_described(details, node, layer) for node, layer in layers.items()],
        "edges": sorted([numbers[a], numbers[b]] for a, b in edges),
        "is_cut": is_cut_above or is_cut_below,
    }


def _nodes(inputs: Mapping[str, list[str]]) -> list[Node]:
    return [(table, column) for table, columns in inputs.items() for column in columns]


def _walk(
    start: Node, step: Callable[[Node], Iterable[Node]]
) -> tuple[dict[Node, int], list[tuple[Node, Node]], bool]:
    """Returns the nearest columns, each with its longest distance, so that edges run one way."""
    layers, edges, waiting, is_cut = {start: 0}, [], [start], False
    for node in waiting:
        # A model that reads itself would make a cycle.
        for other in (each for each in step(node) if each[0] != node[0]):
            if other not in layers and len(layers) > MOST_COLUMNS:
                is_cut = True
                continue
            waiting += [other] * (other not in layers)
            layers.setdefault(other, 1)
            edges.append((node, other))
    for _ in layers:
        if not (short := [(a, b) for a, b in edges if layers[b] <= layers[a]]):
            break
        for near, far in short:
            layers[far] = max(layers[far], layers[near] + 1)
    return layers, edges, is_cut


def _described(details: Mapping[str, Any], node: Node, layer: int) -> dict[str, Any]:
    model = details.get(node[0])
    return {
        "fqn": node[0] if model else None,
        "model": model["name"] if model else unquoted(node[0]),
        "column": None if node[1] == "*" else node[1],
        "layer": layer,
    }
