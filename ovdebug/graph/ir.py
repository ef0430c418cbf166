"""An IR as plain Python nodes, each given to the PyTorch module that it came from."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import openvino as ov

from ovdebug.errors import OvdebugError, native_reason
from ovdebug.models.exports import Export, part_name
from ovdebug.models.integrity import require_whole_ir

_MODULE = re.compile(r"__module\.([^/]+)")
_TRACED_OP = re.compile(r"(?:^|/)(?:aten|prim|ov_ext)::[^/]*/[A-Za-z]+(?:_(\d+))?")
# The path of the ops that the top module runs itself.
ROOT = ""
_WEIGHTED = ("MatMul", "Convolution", "GroupConvolution", "ConvolutionBackpropData")


@dataclass(eq=False, slots=True)
class Node:
    """One op. A "shape" node depends on the inputs' shapes only, a "constant" node not on the inputs at all."""

    index: int
    op: Any = field(repr=False)
    type: str
    name: str
    inputs: list["Port"] = field(repr=False)
    role: Literal["constant", "shape", "data"]
    module: str | None
    # Each consumer with the output of this node that it takes.
    consumers: list[tuple["Node", int]] = field(default_factory=list, repr=False)
    # Whether export folded the next module, such as a batch norm, into this op's weights, and dropped the op's name.
    folded: bool = False
    # Whether its value is one that no module gave: export has shared the op between two, or moved it across their edge.
    blurred: bool = False

    @property
    def outputs(self) -> list["Port"]:
        return [Port(self, number) for number in range(self.op.get_output_size())]

    @property
    def data_inputs(self) -> list["Port"]:
        return [port for port in self.inputs if port.node.role == "data"]

    @property
    def call_number(self) -> int | None:
        """How many ops of this kind the module ran before this one; None for a node that tracing did not make."""
        match = _TRACED_OP.search(self.name)
        return int(match[1] or 0) if match else None


class Port(NamedTuple):
    """One output of a node."""

    node: Node
    number: int

    @property
    def output(self) -> Any:
        return self.node.op.output(self.number)

    @property
    def element(self) -> str:
        return self.output.get_element_type().to_string()

    @property
    def is_float(self) -> bool:
        return self.output.get_element_type().is_real()

    @property
    def dims(self) -> tuple[int | None, ...] | None:
        return dims_of(self.output)

    @property
    def readers(self) -> list[Node]:
        """The nodes that take this port's values, and not merely its shape."""
        return [node for node, number in self.node.consumers if number == self.number and node.role == "data"]


class Graph:
    """A model and its nodes in an order of execution. The nodes stay as they were read when the model is edited."""

    def __init__(self, model: Any, path: Path | None = None) -> None:
        self.model = model
        self.path = path
        self.nodes: list[Node] = []
        by_id: dict[int, Node] = {}
        for op in model.get_ordered_ops():
            kind, name = op.get_type_name(), op.get_friendly_name()
            sources = () if kind == "Constant" else op.input_values()
            inputs = [Port(by_id[source.get_node().get_instance_id()], source.get_index()) for source in sources]
            node = Node(len(self.nodes), op, kind, name, inputs, _role(kind, inputs), _named_module(name))
            for port in inputs:
                port.node.consumers.append((node, port.number))
            by_id[op.get_instance_id()] = node
            self.nodes.append(node)
        self.inputs = {
            port_name(port, i): by_id[port.get_node().get_instance_id()] for i, port in enumerate(model.inputs)
        }
        self.outputs = {
            port_name(port, i, "output"): by_id[port.get_node().get_instance_id()]
            for i, port in enumerate(model.outputs)
        }
        self.has_modules = any(node.module for node in self.nodes if node.role == "data")
        # What the IR's names have before the source's paths.
        self.wrapper = self._unwrap()
        if self.has_modules:
            self._adopt_unnamed()
            self._release_shared()

    @classmethod
    def read(cls, xml: Path) -> "Graph":
        """Read an IR. Its weights are mapped, not loaded."""
        require_whole_ir(xml)
        try:
            return cls(core().read_model(xml), xml)
        except RuntimeError as error:
            raise OvdebugError(f"Cannot read {xml}: {native_reason(error)}. Copy or export the model again.") from error

    @property
    def is_stateful(self) -> bool:
        return any(node.type == "ReadValue" for node in self.nodes)

    def _unwrap(self) -> str:
        """Some language models are traced inside another module, which then holds even their head."""
        if not ("logits" in self.outputs and "input_ids" in self.inputs) or "encoder_hidden_states" in self.inputs:
            return ""
        behind = upstream(self.outputs["logits"], lambda port: port.node.role == "data")
        head = next((node.module for node in behind if node.type == "MatMul"), None) or ""
        top, dot, _ = head.partition(".")
        named = [node for node in self.nodes if node.module]
        if not (dot and self.is_stateful and all(within(node.module, top) for node in named)):
            return ""
        for node in named:
            node.module = (node.module or "").partition(".")[2]
        return top + dot

    def _release_shared(self) -> None:
        """Export keeps one of two equal ops, as in two norms of one value. Both modules then go on from it alike."""
        for node in self.nodes:
            readers = Port(node, 0).readers if node.module and node.role == "data" and node.outputs else []
            modules = {reader.module or ROOT for reader in readers}
            alike = len({reader.type for reader in readers}) == 1 and all(len(x.data_inputs) == 1 for x in readers)
            if not (alike and node.module in modules and len(modules) > 1 and readers[0].type == "Multiply"):
                continue
            own, parent = node.module, common_module(modules)
            if parent not in modules:
                for one in [*upstream(node, lambda port, own=own: port.node.module == own)]:  # type: ignore[misc]
                    one.module, one.blurred = parent, True

    def _adopt_unnamed(self) -> None:
        """Give a module to the nodes that transformations and edits have added under names of their own."""
        boundary = ("Parameter", "Result", "ReadValue", "Assign")
        orphans = [n for n in self.nodes if n.module is None and n.role == "data" and n.type not in boundary]
        # A node that alone takes a value continues the module that made it. Others begin their readers' module.
        for node in orphans:
            sources = {port.node.module for port in node.data_inputs}
            alone = all(reader.module is None or reader is node for p in node.data_inputs for reader in p.readers)
            weighted = node.type in _WEIGHTED and len(node.data_inputs) == 1
            node.folded = weighted and all(reader.module for reader, _ in node.consumers if reader.role == "data")
            if len(sources) == 1 and alone and not node.folded:
                node.module = sources.pop()
            # A parent's factor has changed places with its child's bias, whose Add took over the factor's name.
            after = Port(node, 0).readers if node.type == "Multiply" and len(node.data_inputs) == 1 else []
            node.blurred = any(one.type == "Add" and re.search(r"/Multiply(_\d+)?$", one.name) for one in after)
        for node in reversed(orphans):
            if node.module is None:
                near = [reader for reader, _ in node.consumers if reader.role == "data"]
                near += [port.node for port in node.data_inputs] if len(node.data_inputs) > 1 else []
                node.module = common_module(other.module for other in near if other.module is not None)


def read_graphs(export: Export) -> dict[str | None, Graph]:
    """Read an export's models under the names that events give them. A lone model has none."""
    return {part_name(xml) if len(export.irs) > 1 else None: Graph.read(xml) for xml in export.irs}


@cache
def core() -> Any:
    """Return the one `ov.Core` that ovdebug uses."""
    return ov.Core()


def dims_of(output: Any) -> tuple[int | None, ...] | None:
    """Return a port's shape, with None for what is known only at run time."""
    shape = output.get_partial_shape()
    return None if shape.rank.is_dynamic else tuple(dim.get_length() if dim.is_static else None for dim in shape)


def port_name(port: Any, index: int, kind: str = "input") -> str:
    """Return a name for a model's input or output. Tracing leaves numbers among the names, which say nothing."""
    names = sorted(port.get_names(), key=lambda name: (name != "logits", name.isdigit(), "." in name, name))
    return names[0] if names else f"{kind}{index}"


def ancestry(module: str) -> list[str]:
    """Return a module's path and its parents', innermost first, without the top module."""
    parts = module.split(".") if module else []
    return [".".join(parts[:length]) for length in range(len(parts), 0, -1)]


def within(module: str | None, parent: str) -> bool:
    """Whether a module is `parent` or inside it."""
    return module is not None and (parent in (ROOT, module) or module.startswith(parent + "."))


def common_module(modules: Iterable[str]) -> str:
    """Return the innermost module that holds all of these."""
    paths = list(modules)
    shared = (parent for parent in ancestry(paths[0]) if all(within(path, parent) for path in paths)) if paths else ()
    return next(iter(shared), ROOT)


def role(name: str) -> str:
    """Return what a layer has in common with its siblings in other blocks."""
    return re.sub(r"(?<=\.)\d+(?=[.:]|$)", "*", name)


def block(name: str) -> str:
    """Return the numbered block that a layer is in, or nothing."""
    match = re.match(r".*?\.\d+(?=[.:]|$)", name)
    return match[0] if match else ""


def upstream(start: Node, follow: Callable[[Port], bool]) -> Iterator[Node]:
    """Yield a node and those that feed it through the ports that `follow` accepts."""
    seen, pending = {start}, [start]
    while pending:
        node = pending.pop()
        yield node
        for port in node.inputs:
            if port.node not in seen and follow(port):
                seen.add(port.node)
                pending.append(port.node)


def _role(kind: str, inputs: list[Port]) -> Literal["constant", "shape", "data"]:
    roles = {port.node.role for port in inputs}
    if kind in ("Parameter", "ReadValue") or ("data" in roles and kind != "ShapeOf"):
        return "data"
    return "constant" if roles <= {"constant"} else "shape"


def _named_module(name: str) -> str | None:
    if match := _MODULE.match(name):
        return match[1]
    return ROOT if _TRACED_OP.match(name) else None
