"""Dumps of OpenVINO's GPU plugin (`OV_GPU_DUMP_TENSORS_PATH`), as text and as binary."""

import re
from pathlib import Path

from ovdebug.errors import OvdebugError
from ovdebug.formats import text
from ovdebug.formats.buffers import count_of, mapped, require_bytes, reshaped
from ovdebug.formats.nodes import DumpedPort
from ovdebug.formats.stored import Rounding, Stored, UndecodableError, Wanted
from ovdebug.tensors.elements import element_type
from ovdebug.tensors.view import View, describe

# Parsed from the right, because layer names hold double underscores too.
BINARY_NAME = re.compile(r"(.+)__(boolean|(?:[fiu]|bf|nf)\d[a-z0-9]*)_((?:_\d+)+)__([a-z]\w*)")
HEADER = re.compile(r"shape: \[(b:[^\]]*)\]|Empty\s*\Z")
_STEM = re.compile(r".*?program(\d+)_network(\d+)_(?:(\d+)_)?(.+?)_((?:updated_src_|intermediates_|src|dst)\d+)")
_AXES = "bfvuwzyx"
_ADVICE = "Dump it with OV_GPU_DUMP_TENSORS_FORMAT=text, which writes the values in order."


def read_text(path: Path, wanted: Wanted) -> Stored:
    header, _, rest = text.head(path).partition("\n")
    match = HEADER.match(header)
    if match is None or match[1] is None:
        raise UndecodableError("the GPU plugin had no memory to dump for this port. Choose another port.")
    sizes = {axis: int(size) for axis, size in re.findall(r"\b([a-z]): ?(\d{1,18})\b", match[1])}
    facts = re.search(r"count: (\d{1,18})\b.*original format: (\w+)", header)
    if facts is None or not {*"bfyx"} <= sizes.keys() or count_of([*sizes.values()]) != int(facts[1]):
        raise OvdebugError("its first line is a damaged header of a GPU dump. Copy or dump it again.")
    count, layout = int(facts[1]), facts[2]
    in_layout = "wzyx" if "wzyx" in layout else "zyx" if "zyx" in layout else "yx"
    shape = [sizes.get(axis, 1) for axis in f"g{_AXES}" if axis in f"bf{in_layout}" or sizes.get(axis, 1) != 1]
    if count and not rest.strip():
        raise UndecodableError("it has a header and no values, as for a 4-bit tensor. Dump it as binary.")
    values = text.read_column(path) if count else text.no_values()
    if header.rstrip().endswith("raw data") and values.size >= count:
        view = _in_order(values, shape, layout, exact=values.size == count)
    else:
        text.require_count(values, count)
        view = reshaped(values, shape)
    return Stored(view, has_type=False, has_rank=False, rounding=Rounding(decimals=6))


def read_binary(path: Path, wanted: Wanted) -> Stored:
    match = BINARY_NAME.fullmatch(path.stem)
    assert match is not None
    element, shape = element_type(match[2]), [int(size) for size in match[3].split("_")[1:]]
    data, count = mapped(path), count_of(shape)
    needed = element.nbytes(count)
    require_bytes(data[:needed], needed, describe(element, shape))
    values = View.of_bytes(data[:needed], element, (count,))
    return Stored(_in_order(values, shape, match[4], exact=data.size == needed or not count), has_rank=False)


def port_of(path: Path) -> DumpedPort | None:
    """Return what a file's name says of its tensor, or None if this plugin did not name it."""
    binary = BINARY_NAME.fullmatch(path.stem)
    match = _STEM.fullmatch(binary[1] if binary else path.stem)
    if match is None:
        return None
    kind, _, node = match[4].partition("_")
    if (at := match[4].find("__module.")) >= 0:
        kind, node = match[4][:at].rstrip("_"), match[4][at:]
    port = "in0" if match[5] == "src0" else match[5].replace("dst", "out")
    graph = f"program{match[1]}_network{match[2]}"
    return DumpedPort(path, "GPU", step=int(match[3] or 0), kind=kind, node=node or kind, port=port, graph=graph)


def _in_order(values: View, shape: list[int], layout: str, exact: bool) -> View:
    """Undo a layout that only orders the axes. Nothing in a dump says where padding lies."""
    axes = [axis for axis in _AXES if axis in layout]
    if len(axes) != len(layout) or len(axes) != len(shape):
        raise UndecodableError(f"its values are in the blocked layout {layout}, which is not decoded. {_ADVICE}")
    if not exact:
        raise UndecodableError(
            f"it holds more than the shape {shape}, so its memory is padded in a way that it does not record. {_ADVICE}"
        )
    return reshaped(values, shape, [axes.index(axis) for axis in reversed(layout)])
