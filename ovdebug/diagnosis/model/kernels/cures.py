"""Edits that may cure a fault, the least of them first, and the like of each for innocent ops."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace

from ovdebug.checks.precision import F16_MAX
from ovdebug.diagnosis.model.kernels.faults import Fault, FaultKind
from ovdebug.diagnosis.model.kernels.isolation import Isolation
from ovdebug.graph.edits import Edit
from ovdebug.graph.extraction import Parts
from ovdebug.graph.ir import Node, Port, block

# Another input may take a value further than this one does, so a cure leaves this much room.
_ROOM = 2


def boundaries(region: Isolation, fault: Fault, edited: Callable[[Edit], str]) -> Iterator[Edit]:
    """Yield the boundaries between a fault's ops with which those ops alone are right."""
    parts, part = region.parts, fault.outcome.part
    inner = [node for node in fault.ops if any(reader in fault.ops for port in node.outputs for reader in port.readers)]
    for node in inner:
        shown = (*part.ends, *(parts.values[port] for port in node.outputs if port.readers))
        outcome = region.alone(replace(part, ends=tuple(dict.fromkeys(shown))))
        if outcome and not region.is_wrong(outcome):
            yield Edit("output", (parts.labels[node],))
    for node in inner:
        edit = Edit("copy", (parts.labels[node],))
        if (outcome := region.alone(part, region.edited(edited(edit)))) and not region.is_wrong(outcome):
            yield edit


def against_overflow(parts: Parts, fault: Fault, peaks: Mapping[str, float]) -> Iterator[Edit]:
    """Keep in f32 whatever makes or reads a value that is too large, here and wherever a matrix does the same."""
    large = {parts.ports[label] for label, peak in peaks.items() if peak > F16_MAX / _ROOM}
    alike = counterparts(parts, fault.ops)
    first = [port for port in large if port.node in alike or port.node.type in ("MatMul", "Convolution")]
    reached = _onward(first, large)
    kept = {*fault.ops, *(node for port in reached for node in (port.node, *port.readers))}
    # Between two such ops lie values that are too small instead, as a norm's factor is.
    kept |= {node for node in parts.labels if _lies_between(node, kept)}
    # A fused norm takes f16 whatever its ops are marked with, and squares in f32 by itself.
    squares = {port for port in reached if port.node.type == "Power"}
    yield (in_f32 := Edit("f32", _labels(parts, kept)))
    if scaled := _onward([port for port in first if port not in squares], large - squares):
        peak = max(peaks[parts.values[port]] for port in scaled)
        yield Edit("scale", factor=2.0 ** math.ceil(math.log2(peak * _ROOM / F16_MAX)))
    if squares:
        yield replace(in_f32, apart=_labels(parts, (port.node for port in squares)))


def against_rounding(parts: Parts, fault: Fault) -> Iterator[Edit]:
    if fault.is_right_in_f32 and fault.kind != FaultKind.OVERFLOW:
        yield Edit("f32", _labels(parts, [*fault.ops, *(node for ops in fault.further for node in ops)]))


def widened(parts: Parts, edit: Edit, blocks: Collection[str]) -> list[Edit]:
    """Return an edit for the blocks that were seen to be wrong, and then for all of them."""
    own = [parts.nodes[label] for label in edit.ops]
    every = counterparts(parts, own)
    seen = [node for node in every if node in own or block(node.module or "") in blocks]
    return list(dict.fromkeys(replace(edit, ops=_labels(parts, nodes)) for nodes in (seen, every)))


def counterparts(parts: Parts, ops: Iterable[Node]) -> list[Node]:
    """Return these ops and the same ones of other blocks."""
    roles = {_role(node) for node in ops}
    return [node for node in parts.labels if _role(node) in roles]


def control_of(parts: Parts, edit: Edit, fault: Fault) -> Edit | None:
    """Return the same edit for as many ops that have no part in the fault, if the model has any."""
    touched = {*counterparts(parts, fault.ops), *(parts.nodes[label] for label in edit.ops)}
    # An edit beside the faulty ops would reach their fusion too.
    beside = {port.node for node in touched for port in node.inputs}
    beside |= {reader for node in touched for reader, _ in node.consumers}
    others = [node for node in parts.labels if node not in touched | beside and _feeds_an_op(parts, node)]
    if edit.kind == "scale" or not others:
        return None
    types = {parts.nodes[label].type for label in edit.ops}
    others.sort(key=lambda node: node.type not in types)
    return Edit(edit.kind, _labels(parts, others[: len(edit.ops)]))


def _onward(start: Iterable[Port], among: Collection[Port]) -> set[Port]:
    """Return these values, and those `among` some others that they flow into."""
    reached, pending = set[Port](), list(start)
    while pending:
        if (port := pending.pop()) not in reached:
            reached.add(port)
            pending += [one for reader in port.readers for one in reader.outputs if one in among]
    return reached


def _feeds_an_op(parts: Parts, node: Node) -> bool:
    return all(port.is_float and any(reader in parts.labels for reader in port.readers) for port in node.outputs)


def _lies_between(node: Node, kept: Collection[Node]) -> bool:
    readers = [reader for port in node.outputs for reader in port.readers]
    is_fed = bool(node.data_inputs) and all(port.node in kept for port in node.data_inputs)
    return is_fed and node.type != "MatMul" and bool(readers) and all(reader in kept for reader in readers)


def _labels(parts: Parts, nodes: Iterable[Node]) -> tuple[str, ...]:
    return tuple(parts.labels[node] for node in sorted({*nodes}, key=lambda one: one.index) if node in parts.labels)


def _role(node: Node) -> tuple[str, str]:
    return node.type, re.sub(r"(?<=\.)\d+(?=[./])", "*", node.name, count=1) if node.module else node.name
