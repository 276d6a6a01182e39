"""Lays a workboard's items out as a graph: each stands one column to the right of its deepest dependency."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter

BOX_WIDTH, BOX_HEIGHT = 176, 52
_STEP_X, _STEP_Y, _MARGIN = 232, 72, 4
_GAP = _STEP_X - BOX_WIDTH


@dataclass(frozen=True, kw_only=True)
class Graph:
    boxes: dict[str, tuple[int, int]]  # top left corners
    edges: list[str]  # SVG paths
    width: int
    height: int


def lay_out(dependencies: Mapping[str, Sequence[str]]) -> Graph:
    columns: dict[str, int] = {}
    for key in TopologicalSorter(dependencies).static_order():
        columns[key] = max((columns[needed] + 1 for needed in dependencies[key]), default=0)
    filled: Counter[int] = Counter()
    boxes = {}
    for key in dependencies:
        boxes[key] = _MARGIN + columns[key] * _STEP_X, _MARGIN + filled[columns[key]] * _STEP_Y
        filled[columns[key]] += 1
    return Graph(
        boxes=boxes,
        edges=[_curve(boxes[needed], boxes[key]) for key, needs in dependencies.items() for needed in needs],
        width=max(x for x, _ in boxes.values()) + BOX_WIDTH + _MARGIN,
        height=max(y for _, y in boxes.values()) + _STEP_Y - _MARGIN,
    )


def _curve(source: tuple[int, int], target: tuple[int, int]) -> str:
    (x1, y1), (x2, y2) = (source[0] + BOX_WIDTH, source[1] + BOX_HEIGHT // 2), (target[0], target[1] + BOX_HEIGHT // 2)
    if x2 - x1 == _GAP:
        return f"M{x1} {y1}{_bend(x1, y1, y2)}"
    lane = min(y1, y2) + _STEP_Y // 2  # between two rows, so that it passes behind no box
    return f"M{x1} {y1}{_bend(x1, y1, lane)}H{x2 - _GAP}{_bend(x2 - _GAP, lane, y2)}"


def _bend(x: int, from_y: int, to_y: int) -> str:
    return f"C{x + _GAP // 2} {from_y} {x + _GAP // 2} {to_y} {x + _GAP} {to_y}"
