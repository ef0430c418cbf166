"""In-line taps in a model that someone else compiles and runs."""

import os
from collections.abc import Sequence
from typing import Any

import openvino as ov

from ovdebug.errors import OvdebugError
from ovdebug.graph.inline import Switchboard, insert_tap
from ovdebug.graph.ir import Graph
from ovdebug.graph.layers import Point, choose, find_layers, group
from ovdebug.runners.devices import has_taps, property_name


def tap_in_place(arguments: dict[str, Any], patterns: Sequence[str], device: str) -> tuple[Switchboard, list[Point]]:
    """Put a tapped copy of the model into the arguments of `compile_model`."""
    try:
        model = arguments["model"]
        model = ov.Core().read_model(model) if isinstance(model, str | os.PathLike) else model.clone()
        found = _tapped(model, patterns, device)
    except (OvdebugError, RuntimeError, AttributeError) as error:
        raise OvdebugError(f"This model's layers are not tapped. {error}") from error
    config = arguments.get("config") or {}
    arguments |= {"model": model, "config": {k: v for k, v in config.items() if property_name(k) != "CACHE_DIR"}}
    return found


def _tapped(model: Any, patterns: Sequence[str], device: str) -> tuple[Switchboard, list[Point]]:
    """Edit the model. Its inputs and outputs stay as they are, which a cut could not grant."""
    if not has_taps(device):
        raise OvdebugError(f"That needs the CPU and OpenVINO 2026.2 or later, and it is compiled for {device}.")
    board, points = Switchboard(), group(choose(find_layers(Graph(model)), patterns))
    for number, point in enumerate(points):
        insert_tap(point.port, board.key(number))
    model.validate_nodes_and_infer_types()
    return board, points
