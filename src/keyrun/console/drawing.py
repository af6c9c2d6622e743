"""Where a graph's nodes and edges go, from left to right."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from keyrun.console.layering import in_columns, stack
from keyrun.plan.course import Edge, Node

WIDTH, HEIGHT = 196, 42
_COLUMN, _ROW, _MARGIN = WIDTH + 48, HEIGHT + 10, 4
_LOOSE_COLUMNS = 4
_LABEL = 22

Point = tuple[int, int]


class Box(NamedTuple):
    node: Node
    label: str
    x: int
    y: int


class Drawing(NamedTuple):
    width: int
    height: int
    boxes: list[Box]
    paths: list[tuple[str, bool]]
    """Each with whether it is critical. Those come last, so they lie on top."""
    box_width: int = WIDTH
    box_height: int = HEIGHT


def draw(nodes: Sequence[Node], edges: Sequence[Edge]) -> Drawing:
    places, bends = _laid_out(len(nodes), tuple(edge[:2] for edge in edges))
    boxes = [Box(node, _shortened(node.task or ""), *places[n]) for n, node in enumerate(nodes)]
    paths = [
        (_path(places[edge.source], bends.get(edge[:2], []), places[edge.target]), edge.critical)
        for edge in sorted(edges, key=lambda edge: edge.critical)
    ]
    points = [*places.values(), *(point for passed in bends.values() for point in passed)]
    right, bottom = (max(point[axis] for point in points) + _MARGIN for axis in (0, 1))
    return Drawing(right + WIDTH, bottom + HEIGHT, sorted(boxes, key=lambda box: box[2:]), paths)


@lru_cache(256)
def _laid_out(count: int, edges: tuple[Point, ...]) -> tuple[dict[int, Point], dict[Point, list[Point]]]:
    """Each node's corner, and where the edges pass that skip a column. A live page asks for the same one often."""
    places: dict[int, Point] = {}
    bends: dict[Point, list[Point]] = {}
    top = _MARGIN
    for members in _components(edges):
        own = [edge for edge in edges if edge[0] in members]
        columns, ways = in_columns(own)
        heights = stack(columns, ways.values(), lambda stop: _ROW if isinstance(stop, int) else _ROW / 4)
        corners = {s: (_MARGIN + n * _COLUMN, top + round(heights[s])) for n, each in enumerate(columns) for s in each}
        places |= {node: corners[node] for node in members}
        bends |= {edge: [corners[stop] for stop in way[1:-1]] for edge, way in ways.items()}
        top = max(y for _, y in corners.values()) + _ROW
    loose = [n for n in range(count) if n not in places]
    rows = math.ceil(len(loose) / _LOOSE_COLUMNS)
    for position, n in enumerate(loose):
        places[n] = _MARGIN + position // rows * _COLUMN, top + position % rows * _ROW
    return places, bends


def _components(edges: tuple[Point, ...]) -> list[list[int]]:
    groups: list[set[int]] = []
    for edge in edges:
        joined = set(edge).union(*(group for group in groups if not group.isdisjoint(edge)))
        groups = [*(group for group in groups if group.isdisjoint(edge)), joined]
    return sorted(map(sorted, groups))


def _path(source: Point, bends: list[Point], target: Point) -> str:
    stops = [source, *bends, target]
    parts = [f"M{source[0] + WIDTH} {source[1] + HEIGHT // 2}"]
    for (left, start), (right, end) in pairwise(stops):
        middle, start, end = (left + WIDTH + right) // 2, start + HEIGHT // 2, end + HEIGHT // 2
        parts.append(f"H{left + WIDTH}C{middle} {start} {middle} {end} {right} {end}")
    return "".join(parts)


def _shortened(name: str) -> str:
    """Names tend to differ at their ends."""
    return name if len(name) <= _LABEL else f"{name[:7]}…{name[8 - _LABEL :]}"
