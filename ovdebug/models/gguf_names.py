"""Giving the IR that GenAI makes of a GGUF file the module paths of its original model. Its ops have no names."""

import math
import xml.etree.ElementTree as ET
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from pathlib import Path

# In the rt_info of such an IR.
FROM_GGUF = "from_gguf"


@dataclass(eq=False)
class _Op:
    """One that depends on the inputs' values. `sources` and `readers` are such ops too."""

    layer: ET.Element
    type: str
    # The most values that any of its constant operands has.
    constant: int = 0
    sources: list["_Op"] = field(default_factory=list)
    readers: list["_Op"] = field(default_factory=list)
    module: str | None = None


def name_modules(xml: Path) -> None:
    """Rename the ops of a decoder like Llama's, in place. Any other graph is left as it is."""
    tree = ET.parse(xml)
    ops = _read(root := tree.getroot())
    try:
        _assign(ops)
    except (StopIteration, ValueError, IndexError):
        return
    for op in (one for one in ops if one.module):
        op.layer.set("name", f"__module.{op.module}/{op.layer.attrib['name']}")
    ET.SubElement((root.findall("rt_info") or [ET.SubElement(root, "rt_info")])[0], FROM_GGUF, value="True")
    tree.write(xml)


def _read(root: ET.Element) -> list[_Op]:
    """Return the ops in an order of execution."""
    layers = {layer.attrib["id"]: layer for layer in root.iterfind("layers/layer")}
    inputs: dict[str, list[str]] = {number: [] for number in layers}
    for edge in sorted(root.iterfind("edges/edge"), key=lambda one: int(one.attrib["to-port"])):
        inputs[edge.attrib["to-layer"]].append(edge.attrib["from-layer"])
    ops, constants = dict[str, _Op](), set[str]()
    for number in TopologicalSorter(inputs).static_order():
        layer, kind, sources = layers[number], layers[number].attrib["type"], inputs[number]
        if kind in ("Parameter", "ReadValue") or (kind != "ShapeOf" and ops.keys() & {*sources}):
            shapes = (layers[one].findall("output/port/dim") for one in sources if one in constants)
            size = max((math.prod(int(dim.text or 0) for dim in shape) for shape in shapes), default=0)
            ops[number] = _Op(layer, kind, size, [ops[one] for one in sources if one in ops])
            for source in ops[number].sources:
                source.readers.append(ops[number])
        elif constants.issuperset(sources):
            constants.add(number)
    return [*ops.values()]


def _assign(ops: list[_Op]) -> None:
    _claim(next(one for one in ops if one.type == "Gather" and one.constant > 1), "model.embed_tokens")
    for table in (one for one in ops if one.type in ("Cos", "Sin")):
        _claim(table, "model.rotary_emb")
    for number, attention in enumerate(one for one in ops if one.type == "ScaledDotProductAttention"):
        _assign_mlp(_assign_attention(attention, path := f"model.layers.{number}"), path)
    head = _nearest(next(one for one in ops if one.type == "Result"), _is_matrix, "sources")
    _claim(head.sources[0], "model.norm")
    head.module = "lm_head"
    if any(one.module is None for one in ops if _is_matrix(one)):
        raise ValueError("it has matrices that a Llama lacks")


def _assign_attention(attention: _Op, path: str) -> _Op:
    """Return the residual sum after it."""
    for letter, operand in zip("qkv", attention.sources, strict=False):
        matrix = _nearest(operand, _is_matrix, "sources")
        _claim(matrix.sources[0], f"{path}.input_layernorm")
        end = _projection(matrix, f"{path}.self_attn.{letter}_proj")
        # Qwen3 has a norm for each head, after the projection is split into heads.
        if norm := next((one for one in _unclaimed(operand) if _is_vector(one, "Multiply")), None):
            _claim(end.readers[0], f"{path}.self_attn")
            _claim(norm, f"{path}.self_attn.{letter}_norm")
    output = _nearest(attention, _is_matrix, "readers")
    _claim(output.sources[0], f"{path}.self_attn")
    residual = _projection(output, f"{path}.self_attn.o_proj").readers[0]
    residual.module = path
    return residual


def _assign_mlp(residual: _Op, path: str) -> None:
    activation = _nearest(residual, lambda one: one.type in ("Swish", "Gelu"), "readers")
    gate, [product] = _nearest(activation, _is_matrix, "sources"), activation.readers
    [up] = (_nearest(one, _is_matrix, "sources") for one in product.sources if one is not activation)
    _claim(gate.sources[0], f"{path}.post_attention_layernorm")
    _projection(gate, f"{path}.mlp.gate_proj")
    _projection(up, f"{path}.mlp.up_proj")
    activation.module, product.module = f"{path}.mlp.act_fn", f"{path}.mlp"
    _projection(_nearest(product, _is_matrix, "readers"), f"{path}.mlp.down_proj").readers[0].module = path


def _is_matrix(op: _Op) -> bool:
    return op.type == "MatMul" and op.constant > 1


def _is_vector(op: _Op, kind: str) -> bool:
    return op.type == kind and op.constant > 1


def _projection(matrix: _Op, module: str) -> _Op:
    """Return its last op, which is its bias if it has one."""
    end = next((one for one in matrix.readers if _is_vector(one, "Add")), matrix)
    matrix.module = end.module = module
    return end


def _unclaimed(end: _Op) -> Iterator[_Op]:
    """Yield the ops that lead to this one and have no module yet."""
    pending, seen = [end], {end}
    while pending:
        if (op := pending.pop()).module is None and op.type not in ("Parameter", "ReadValue"):
            yield op
            pending += [one for one in op.sources if one not in seen]
            seen.update(op.sources)


def _claim(end: _Op, module: str) -> None:
    for op in [*_unclaimed(end)]:
        op.module = module


def _nearest(start: _Op, is_wanted: Callable[[_Op], bool], way: str) -> _Op:
    level = [start]
    while level and not any(map(is_wanted, level)):
        level = [*dict.fromkeys(other for op in level for other in getattr(op, way))]
    return next(filter(is_wanted, level))
