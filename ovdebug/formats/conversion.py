"""Writing a file's tensors in another format, and saying what that format does not keep."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovdebug.errors import OvdebugError
from ovdebug.formats import registry
from ovdebug.tensors.elements import ElementType, element_type
from ovdebug.tensors.view import View, describe
from ovdebug.text import counted, listing


@dataclass(frozen=True, slots=True)
class Conversion:
    """What was written: each tensor's type and shape by name, and what a reader of the file must know."""

    target: Path
    tensors: dict[str, str]
    notes: tuple[str, ...]

    def __str__(self) -> str:
        if len(self.tensors) == 1:
            held = next(iter(self.tensors.values()))
        else:
            held = f"{counted(len(self.tensors), 'tensor')} ({listing(list(self.tensors))})"
        return "\n  ".join([f"wrote {self.target}: {held}", *self.notes])


def convert_file(
    source: Path,
    target: Path,
    name: str | None,
    dtype: Any,
    shape: tuple[int, ...] | None,
    layout: tuple[int, ...] | None,
) -> Conversion:
    """Write one tensor of `source`, or all of them, in the format that the suffix of `target` names."""
    suffix = registry.writable_suffix(target)
    if source.exists() and target.exists() and source.samefile(target):
        raise OvdebugError(f"{target} is the file to be converted. Write to another name.")
    wanted = registry.wanted_of(name, dtype, shape, layout)
    if name is None and (members := registry.members(source, dtype is not None)):
        views = {member.key: registry.conformed(source, member.open(wanted), wanted).view for member in members}
    else:
        views = {name or "data": registry.read_as(source, name, dtype, shape, layout).view}
    registry.save_all(target, views)
    tensors = {key: describe(_written_type(suffix, view.element), view.shape) for key, view in views.items()}
    notes = dict.fromkeys(note for view in views.values() if (note := _note(suffix, view)))
    return Conversion(target, tensors, tuple(notes))


def _written_type(suffix: str, element: ElementType) -> ElementType:
    is_widened = suffix in (".npy", ".npz") or (suffix == ".safetensors" and element.packed)
    return element_type(element.wide) if is_widened else element


def _note(suffix: str, view: View) -> str | None:
    if suffix in (".bin", ".txt", ".csv"):
        shape = ",".join(map(str, view.shape)) or '""'
        return f"{suffix} records no type and no shape: read it with --dtype {view.element} --shape {shape}"
    written = _written_type(suffix, view.element)
    return None if written is view.element else f"{suffix} has no {view.element}: widened to {written} without loss"
