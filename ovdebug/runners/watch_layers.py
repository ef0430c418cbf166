"""In-line taps in a model that someone else compiles and runs."""

from collections.abc import Sequence
from typing import Any

from ovdebug.errors import OvdebugError
from ovdebug.graph.inline import Switchboard, insert_tap
from ovdebug.graph.ir import Graph
from ovdebug.graph.layers import Point, choose, find_layers, group
from ovdebug.runners.devices import has_taps


def tapped(model: Any, patterns: Sequence[str], device: str) -> tuple[Switchboard, list[Point]]:
    """Edit the model. Its inputs and outputs stay as they are, which a cut could not grant."""
    if not has_taps(device):
        raise OvdebugError(f"That needs the CPU and OpenVINO 2026.2 or later, and it is compiled for {device}.")
    board, points = Switchboard(), group(choose(find_layers(Graph(model)), patterns))
    for number, point in enumerate(points):
        insert_tap(point.port, board.key(number))
    model.validate_nodes_and_infer_types()
    return board, points
