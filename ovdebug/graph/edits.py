"""Edits that change how a plugin compiles a model, and not what the model means. They touch the XML alone."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ovdebug.checks.precision import SCALE
from ovdebug.graph.extraction import OURS, Parts
from ovdebug.graph.xml_model import XmlModel
from ovdebug.text import counted, listing


@dataclass(frozen=True)
class Edit:
    """`ops` are labels. They stay in "f32", or their values become an "output" or pass through a "copy".

    Of those in f32, the ones kept `apart` get a copy too. A "scale" has a `factor` instead, by which the plugin divides
    activations.
    """

    kind: Literal["f32", "output", "copy", "scale"]
    ops: tuple[str, ...] = ()
    factor: float = 1.0
    apart: tuple[str, ...] = ()

    @property
    def data(self) -> dict[str, Any]:
        if self.kind == "scale":
            return {"edit": self.kind, "factor": self.factor}
        return {"edit": self.kind, "ops": list(self.ops), **({"apart": list(self.apart)} if self.apart else {})}

    @classmethod
    def of(cls, data: dict[str, Any]) -> "Edit":
        return cls(data["edit"], tuple(data.get("ops", ())), data.get("factor", 1.0), tuple(data.get("apart", ())))

    def __str__(self) -> str:
        if self.kind == "scale":
            return f"an activation scale of {self.factor:g}"
        if self.kind == "f32":
            return f"{counted(len(self.ops), 'op')} kept in f32" + " and out of a fused norm" * bool(self.apart)
        what = "an extra output" if self.kind == "output" else "a pass-through op"
        return f"{what} after {listing([short_name(label) for label in self.ops], 2)}"


def short_name(name: str) -> str:
    """Return an op's name without what tracing puts into every one."""
    module, *_, last = name.split("/") if "/" in name else ("", name)
    return f"{module.removeprefix('__module.')}/{last}" if module.startswith("__module") else name


def write_edited(parts: Parts, edit: Edit, path: Path) -> None:
    """Write the edited XML, which reads the same weights file."""
    assert parts.graph.path is not None
    xml = XmlModel(parts.graph.path)
    if edit.kind == "scale":
        xml.set_runtime_option(SCALE, str(edit.factor))
    for label in edit.ops if edit.kind == "f32" else ():
        xml.keep_precise(parts.nodes[label])
    nodes = [parts.nodes[label] for label in (edit.apart if edit.kind == "f32" else edit.ops)]
    for number, port in enumerate(port for node in nodes for port in node.outputs if port.readers):
        if edit.kind == "output":
            xml.add_last_result(xml.end(port), f"{OURS}boundary.{number}")
        else:
            xml.add_copy(xml.end(port), f"{OURS}boundary.{number}", precise=edit.kind == "f32")
    xml.write(path)
