"""A layered layout of a small graph whose nodes are numbered so that each edge leads to a higher one."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from statistics import fmean

Link = tuple[int, int]
Stop = int | tuple[Link, int]
"""A node, or an edge on its way through a column."""

_SWEEPS = 5


def in_columns(edges: Sequence[Link]) -> tuple[list[list[Stop]], dict[Link, list[Stop]]]:
    """With each edge's stops, one in every column that it touches."""
    column: dict[int, int] = {}
    for source, target in sorted(edges):
        column[target] = max(column.get(target, 0), column.setdefault(source, 0) + 1)
    columns: list[list[Stop]] = [[] for _ in range(max(column.values()) + 1)]
    for node, number in sorted(column.items()):
        columns[number].append(node)
    ways: dict[Link, list[Stop]] = {}
    for edge in edges:
        passed = [(edge, number) for number in range(column[edge[0]] + 1, column[edge[1]])]
        ways[edge] = [edge[0], *passed, edge[1]]
        for stop in passed:
            columns[stop[1]].append(stop)
    return columns, ways


def stack(columns: list[list[Stop]], ways: Iterable[list[Stop]], room: Callable[[Stop], float]) -> dict[Stop, float]:
    """Heights from 0. Sweeping to and fro, each stop moves as near to its neighbours as the others leave room for."""
    before: dict[Stop, list[Stop]] = defaultdict(list)
    after: dict[Stop, list[Stop]] = defaultdict(list)
    for left, right in (step for way in ways for step in pairwise(way)):
        before[right].append(left)
        after[left].append(right)
    heights = {stop: 0.0 for column in columns for stop in column}
    for sweep in range(_SWEEPS):
        neighbours, step = (after, -1) if sweep % 2 else (before, 1)
        for column in columns[::step]:
            wanted = {stop: fmean(heights[each] for each in neighbours[stop] or [stop]) for stop in column}
            order = sorted(column, key=lambda stop: (wanted[stop], heights[stop]))
            gaps = [(room(upper) + room(lower)) / 2 for upper, lower in pairwise(order)]
            heights |= zip(order, _kept_apart([wanted[stop] for stop in order], gaps), strict=True)
    least = min(heights.values())
    return {stop: height - least for stop, height in heights.items()}


def _kept_apart(wanted: list[float], gaps: list[float]) -> list[float]:
    """Those that would touch move as one block, centred on what they want."""
    offsets = list(accumulate(gaps, initial=0.0))
    blocks: list[list[float]] = []
    for height, offset in zip(wanted, offsets, strict=True):
        blocks.append([height - offset])
        while len(blocks) > 1 and fmean(blocks[-2]) > fmean(blocks[-1]):
            blocks[-2:] = [blocks[-2] + blocks[-1]]
    tops = (fmean(block) for block in blocks for _ in block)
    return [top + offset for top, offset in zip(tops, offsets, strict=True)]
