"""Editing an IR's XML. GenAI reads models from files, and this way the weights file needs no change."""

import copy
import xml.etree.ElementTree as ET
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ovdebug.errors import OvdebugError
from ovdebug.graph.inline import OP_SET, OP_TYPE
from ovdebug.graph.ir import Node, Port

# A layer of the XML and one of its output ports.
End = tuple[ET.Element, ET.Element]
_XML_TYPES = {"Constant": "Const", "Softmax": "SoftMax", "Relu": "ReLU", "PRelu": "PReLU"}


class XmlModel:
    """An IR's XML, open for editing."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._tree = ET.parse(path)
        self._layers, self._edges = (self._tree.getroot().findall(tag)[0] for tag in ("layers", "edges"))
        self._by_name: dict[str, list[ET.Element]] = defaultdict(list)
        self._leaving: dict[tuple[str, str], list[ET.Element]] = defaultdict(list)
        self._by_id = {layer.attrib["id"]: layer for layer in self._layers}
        self._next_id = max(map(int, self._by_id)) + 1
        for layer in self._layers:
            self._by_name[layer.attrib["name"]].append(layer)
        for edge in self._edges:
            self._leaving[edge.attrib["from-layer"], edge.attrib["from-port"]].append(edge)

    def end(self, port: Port) -> End:
        """Find a graph's port in the XML."""
        layer = self._layer(port.node)
        return layer, layer.findall("output/port")[port.number]

    def tap(self, sources: Sequence[End], key: str, *, observed: Sequence[End] = ()) -> list[End]:
        """Add one tap that stands between `sources` and their readers, and also sees `observed`. Return its outputs."""
        ends = [*sources, *observed]
        layer = self._add_layer(OP_TYPE, OP_SET, f"ovdebug.tap.{key}", key=key)
        inputs, outputs = ET.SubElement(layer, "input"), ET.SubElement(layer, "output")
        for number, (source, port) in enumerate(ends):
            inputs.append(_port_like(port, number))
            outputs.append(_port_like(port, len(ends) + number))
            if number < len(sources):
                self._redirect((source, port), (layer, outputs[-1]))
            self._connect((source, port), layer, number)
        return [(layer, port) for port in outputs]

    def add_parameter(self, name: str, element: str = "i32") -> End:
        """Add an input that is a list of integers."""
        layer = self._add_layer("Parameter", "opset1", name, shape="?", element_type=element)
        port = ET.SubElement(ET.SubElement(layer, "output"), "port", id="0", precision=element.upper(), names=name)
        ET.SubElement(port, "dim").text = "-1"
        return layer, port

    def slice_head(self, head: Node, rows: End | None) -> None:
        """Let the head read only these rows of the batch or, without any, each row's last token."""
        layer = self._layer(head)
        edge = next(e for e in self._edges if (e.attrib["to-layer"], e.attrib["to-port"]) == (layer.attrib["id"], "0"))
        writer, port = edge.attrib["from-layer"], edge.attrib["from-port"]
        hidden = self._by_id[writer], self._by_id[writer].findall(f"output/port[@id='{port}']")[0]
        one = self._add_one(hidden)
        if rows is None:
            rows, axis = self._add_op("Negative", "opset1", [one], _integers(1)), one
        else:
            axis = self._add_op("Subtract", "opset1", [one, one], _integers(1), auto_broadcast="numpy")
        self._edges.remove(edge)
        self._leaving[writer, port].remove(edge)
        self._connect(self._add_op("Gather", "opset8", [hidden, rows, axis], hidden[1], batch_dims="0"), layer, 0)

    def widen(self, mask: End, positions: End) -> End:
        """Give a mask's readers a column for each token of the positions, which have three axes."""
        readers = [*self._leaving[mask[0].attrib["id"], mask[1].attrib["id"]]]
        one = self._add_one(positions)
        zero = self._add_op("Subtract", "opset1", [one, one], _integers(1), auto_broadcast="numpy")
        last = self._add_op("Negative", "opset1", [one], _integers(1))
        shape = self._add_op("ShapeOf", "opset3", [positions], _integers(3), output_type="i64")
        tokens = self._add_op("Gather", "opset8", [shape, last, zero], _integers(1), batch_dims="0")
        wide = self._add_op("Broadcast", "opset3", [mask, tokens], mask[1], mode="bidirectional")
        self._redirect(mask, wide, readers)
        return wide

    def add_last_result(self, source: End, name: str) -> None:
        layer = self._add_layer("Result", "opset1", name)
        ET.SubElement(layer, "input").append(_port_like(source[1], 0))
        source[1].set("names", source[1].get("names") or name)
        self._connect(source, layer, 0)

    def add_copy(self, source: End, name: str, precise: bool) -> None:
        """Give a port's readers the maximum of it and itself, which no plugin sees through."""
        layer = self._add_layer("Maximum", "opset1", name, auto_broadcast="numpy")
        ET.SubElement(layer, "input").extend(_port_like(source[1], number) for number in (0, 1))
        ET.SubElement(layer, "output").append(output := _port_like(source[1], 2))
        self._redirect(source, (layer, output))
        for number in (0, 1):
            self._connect(source, layer, number)
        if precise:
            _mark_precise(layer)

    def add_floor(self, source: End) -> None:
        """Give a port's readers its values rounded down."""
        layer = self._add_layer("Floor", "opset1", "ovdebug.floor")
        ET.SubElement(layer, "input").append(_port_like(source[1], 0))
        ET.SubElement(layer, "output").append(output := _port_like(source[1], 1))
        self._redirect(source, (layer, output))
        self._connect(source, layer, 0)

    def keep_precise(self, node: Node) -> None:
        """Mark an op as one that plugins leave in f32."""
        _mark_precise(self._layer(node))

    def set_runtime_option(self, name: str, value: str) -> None:
        _child(_child(_child(self._tree.getroot(), "rt_info"), "runtime_options"), name).set("value", value)

    def write(self, path: Path) -> None:
        self._tree.write(path, encoding="utf-8", xml_declaration=True)

    def _layer(self, node: Node) -> ET.Element:
        found = self._by_name[node.name]
        if len(found) > 1:
            found = [layer for layer in found if layer.attrib["type"] == _XML_TYPES.get(node.type, node.type)]
        if len(found) != 1:
            raise OvdebugError(
                f"{self._path} has {len(found)} layers called {node.name!r}, so a pipeline cannot be tapped there. "
                "Leave that tap out, or use the Stepper."
            )
        return found[0]

    def _add_layer(self, kind: str, version: str, name: str, **data: str) -> ET.Element:
        layer = ET.SubElement(self._layers, "layer", id=str(self._next_id), name=name, type=kind, version=version)
        if data:
            ET.SubElement(layer, "data", data)
        self._by_id[layer.attrib["id"]] = layer
        self._next_id += 1
        return layer

    def _add_op(self, kind: str, version: str, sources: Sequence[End], like: ET.Element, **data: str) -> End:
        layer = self._add_layer(kind, version, f"ovdebug.{self._next_id}", **data)
        ET.SubElement(layer, "input").extend(_port_like(port, number) for number, (_, port) in enumerate(sources))
        ET.SubElement(layer, "output").append(output := _port_like(like, len(sources)))
        for number, source in enumerate(sources):
            self._connect(source, layer, number)
        return layer, output

    def _add_one(self, source: End) -> End:
        """A constant would need bytes in the weights file. The shape of the shape of any shape is [1]."""
        for length in (3, 1, 1):
            source = self._add_op("ShapeOf", "opset3", [source], _integers(length), output_type="i64")
        return source

    def _connect(self, source: End, target: ET.Element, number: int) -> None:
        ends = {"from-layer": source[0].attrib["id"], "from-port": source[1].attrib["id"]}
        edge = ET.SubElement(self._edges, "edge", ends | {"to-layer": target.attrib["id"], "to-port": str(number)})
        self._leaving[ends["from-layer"], ends["from-port"]].append(edge)

    def _redirect(self, old: End, new: End, edges: Sequence[ET.Element] = ()) -> None:
        old_key, new_key = ((layer.attrib["id"], port.attrib["id"]) for layer, port in (old, new))
        for edge in list(edges or self._leaving[old_key]):
            reader = self._by_id[edge.attrib["to-layer"]].attrib["type"]
            if reader == "ShapeOf":
                continue
            if reader == "Result" and old[0].attrib["type"] != "Parameter" and "names" in old[1].attrib:
                new[1].set("names", old[1].attrib.pop("names"))
            edge.attrib.update({"from-layer": new_key[0], "from-port": new_key[1]})
            self._leaving[old_key].remove(edge)
            self._leaving[new_key].append(edge)


def _mark_precise(layer: ET.Element) -> None:
    marks = _child(layer, "rt_info")
    if marks.find("attribute[@name='precise']") is None:
        ET.SubElement(marks, "attribute", name="precise", version="0")


def _child(parent: ET.Element, tag: str) -> ET.Element:
    found = parent.find(tag)
    return ET.SubElement(parent, tag) if found is None else found


def _integers(length: int) -> ET.Element:
    port = ET.Element("port", precision="I64")
    ET.SubElement(port, "dim").text = str(length)
    return port


def _port_like(port: ET.Element, number: int) -> ET.Element:
    result = ET.Element("port", id=str(number), precision=port.attrib["precision"])
    result.extend(copy.copy(dim) for dim in port.findall("dim"))
    return result
