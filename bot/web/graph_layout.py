"""Layout of a plan's dependency graph. Stages run top to bottom, to suit scrolling on a phone."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from operator import itemgetter
from statistics import fmean

from crewboard.models.plans.views import PlanSliceView
from crewboard.models.tasks.views import TaskSummary

NODE_WIDTH, NODE_HEIGHT = 164, 78
_HORIZONTAL_GAP, _VERTICAL_GAP, _MARGIN = 14, 38, 4
# An edge that crosses a stage gets a narrow lane there, so that it passes behind no node.
_EDGE_LANE_WIDTH = 6
_ARROWHEAD_LENGTH = 6
_LINE_LENGTH = 19
# Beyond these limits, the graph is less readable than the list.
_MAX_NODES, _MAX_EDGES = 120, 400


@dataclass(frozen=True)
class Node:
    x: float
    y: float
    lines: list[str]
    task: TaskSummary


@dataclass(frozen=True)
class Graph:
    width: float
    height: float
    nodes: list[Node]
    # SVG paths.
    arrows: list[str]
    node_width: int = NODE_WIDTH
    node_height: int = NODE_HEIGHT


# A stage, and the key of a slice in that stage or of the slice whose edges cross it.
type _Vertex = tuple[int, str]


def compute_layout(slices: Sequence[PlanSliceView]) -> Graph | None:
    slices_by_vertex = {(plan_slice.stage, plan_slice.key): plan_slice for plan_slice in slices}
    stages = {plan_slice.key: plan_slice.stage for plan_slice in slices}
    edges = [(key, plan_slice) for plan_slice in slices for key in plan_slice.after if key in stages]
    if not 0 < len(slices) <= _MAX_NODES or len(edges) > _MAX_EDGES:
        return None
    routes = [
        [
            *((stage, key) for stage in range(stages[key], plan_slice.stage)),
            (plan_slice.stage, plan_slice.key),
        ]
        for key, plan_slice in edges
    ]
    predecessors: dict[_Vertex, set[_Vertex]] = {vertex: set() for vertex in slices_by_vertex}
    for route in routes:
        for upper, lower in pairwise(route):
            predecessors.setdefault(lower, set()).add(upper)

    centers: dict[_Vertex, float] = {}
    width = 0.0
    get_stage = itemgetter(0)
    for _, vertices in groupby(sorted(predecessors, key=get_stage), key=get_stage):
        # Sort by the mean position of the predecessors, which avoids most edge crossings.
        row = sorted(
            vertices, key=lambda vertex: fmean([centers[upper] for upper in predecessors[vertex]] or [0])
        )
        widths = [NODE_WIDTH if vertex in slices_by_vertex else _EDGE_LANE_WIDTH for vertex in row]
        span = sum(widths) + _HORIZONTAL_GAP * (len(row) - 1)
        left = -span / 2
        width = max(width, span + 2 * _MARGIN)
        for vertex, vertex_width in zip(row, widths, strict=True):
            centers[vertex] = left + vertex_width / 2
            left += vertex_width + _HORIZONTAL_GAP
    centers = {vertex: center + width / 2 for vertex, center in centers.items()}

    nodes = [
        Node(
            centers[vertex] - NODE_WIDTH / 2,
            _get_stage_top(vertex[0]),
            textwrap.wrap(plan_slice.title, _LINE_LENGTH, max_lines=2, placeholder="…"),
            TaskSummary(**dict(plan_slice)),
        )
        for vertex, plan_slice in slices_by_vertex.items()
    ]
    height = _get_stage_top(max(stages.values())) + NODE_HEIGHT + _MARGIN
    return Graph(width, height, nodes, [_build_svg_path(route, centers) for route in routes])


def _get_stage_top(stage: int) -> float:
    return _MARGIN + (stage - 1) * (NODE_HEIGHT + _VERTICAL_GAP)


def _build_svg_path(route: list[_Vertex], centers: dict[_Vertex, float]) -> str:
    segments = []
    for upper, lower in pairwise(route):
        start = _get_stage_top(upper[0]) + NODE_HEIGHT
        end = _get_stage_top(lower[0]) - _ARROWHEAD_LENGTH
        middle = (start + end) / 2
        start_x, end_x = centers[upper], centers[lower]
        segments.append(
            f"{start_x:g} {start:g}C{start_x:g} {middle:g} {end_x:g} {middle:g} {end_x:g} {end:g}"
        )
    return "M" + "L".join(segments)
